"""Transformer Engine's quantized weights, such as FP8, which are stored in their nominal dtype."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core import fp8_utils
from megatron.core.dist_checkpointing import mapping

import shardkeep
from shardkeep.megatron._shared import parts_of, with_data


def is_quantized(item: Any) -> bool:
    is_tensor = isinstance(item, mapping.ShardedTensor | mapping.ShardedTensorFactory)
    return is_tensor and item.data is not None and bool(fp8_utils.is_float8tensor(item.data))


def for_save(item: Any) -> Any:
    """If `item` is quantized, ShardedTensors that are converted only while they are copied."""
    if not is_quantized(item):
        return item
    weight = item.data

    def computed(tensor: Any, compute: Callable[[], Any]) -> Any:
        like = tensor.data
        return with_data(tensor, shardkeep.Computed(compute, like.shape, like.dtype, weight.device))

    def whole() -> Any:
        return fp8_utils.dequantize_fp8_tensor(weight)

    def part(index: int) -> Callable[[], Any]:
        return lambda: parts_of(item, whole())[index].data

    if isinstance(item, mapping.ShardedTensor):
        return computed(item, whole)
    # To cut the weight itself would convert it, in the formats that have no views.
    probes = parts_of(item, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    return [
        computed(probe, part(index)) if isinstance(probe, mapping.ShardedTensor) else probe
        for index, probe in enumerate(probes)
    ]


def assign(weight: Any, values: Any) -> None:
    """Quantizes all of `values` at once, so that the scales are those of the whole."""
    weight.copy_(values.to(weight.device))


def _has_delayed_scaling(weight: Any) -> bool:
    """Transformer Engine 1 has no quantizers, and no other scaling."""
    quantizer = getattr(weight, "_quantizer", None)
    return quantizer is None or type(quantizer).__name__ == "Float8Quantizer"


def fit_for_streaming(weights: Iterable[Any]) -> set[int]:
    """The ids of those that come out right if each is quantized by itself, during a load.

    A delayed scale is not known before `load_state_dict`, and the views of a weight may share one.
    """
    by_scale = collections.defaultdict(list)
    for weight in weights:
        scale = getattr(weight, "_scale_inv", None)
        by_scale[id(weight) if scale is None else scale.data_ptr()].append(weight)
    alone = (first for first, *others in by_scale.values() if not others)
    return {id(weight) for weight in alone if not _has_delayed_scaling(weight)}
