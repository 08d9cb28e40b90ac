"""Refuses the tensors and arrays whose memory is not simply their elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._errors import UnfitError, name_of
from shardkeep._torch._kinds import cached, derives


def check_gathered(parameter: Any) -> None:
    """DeepSpeed's ZeRO-3 leaves an empty tensor in place of each parameter that it partitions."""
    if hasattr(parameter, "ds_numel") and parameter.ds_numel > parameter.numel():
        raise UnfitError(
            "it is only a placeholder for a parameter that ZeRO-3 has partitioned; make the call "
            "inside deepspeed.zero.GatheredParameters, or give each rank's part as a Shard"
        )


def _span_of(tensor: Any) -> int:
    """How many elements of its storage lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + int(sum((length - 1) * step for length, step in steps))


@cached
def _check_class(kind: Any) -> None:
    if derives(kind, "torch.nn.parameter", "UninitializedTensorMixin"):
        raise UnfitError("it belongs to a lazy module that has not run yet")
    if any("__torch_dispatch__" in vars(base) for base in kind.__mro__[:-3]):
        name = name_of(kind)
        if hasattr(kind, "__tensor_flatten__"):
            raise UnfitError(f"a {name} cannot be in a value, a PerRank, Shards or a gather")
        raise UnfitError(f"a {name} cannot be stored, since it has no __tensor_flatten__")


def check_dense(tensor: Any) -> Any:
    """Refuses a tensor whose elements are not simply those in its storage, and returns that."""
    import torch

    if type(tensor) is not torch.Tensor:
        _check_class(type(tensor))
        check_gathered(tensor)
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnfitError("a sparse, quantized or nested tensor cannot be stored")
    if tensor.is_meta:
        raise UnfitError(
            "it is on the meta device and has no memory; call to_empty first, and then compute "
            "again any buffer that is not persistent, such as a rotary embedding's inv_freq, since "
            "no checkpoint has those"
        )
    span = tensor.numel() if tensor.is_contiguous() else _span_of(tensor)
    storage = tensor.untyped_storage()
    if span and (tensor.storage_offset() + span) * tensor.itemsize > storage.nbytes():
        raise UnfitError(
            "its storage has been freed or cut short, as offloading does; bring it back first",
            _core.ErrorCode.INVALID_ARGUMENT,
        )
    return storage


def check_array(array: Any) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise UnfitError("a masked array cannot be stored; store its data and its mask")
