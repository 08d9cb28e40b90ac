"""The distributed optimizer's flat ranges as boxes of the model's tensors.

The keys and shapes are those of Megatron's "fully_reshardable" form, which gets there by gathering
whole buffers. Here each rank saves and loads just the state that it has.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import dict_utils, mapping, utils

from shardkeep import ErrorCode
from shardkeep.megatron import _flattened
from shardkeep.megatron._shared import MegatronError, parts_of

_Runs = list[tuple[int, Any]]  # Each has where it starts among the elements of a parameter.


class UnplacedError(Exception):
    """It is not known where a parameter's elements are in the model's sharded state."""

    def for_user(self) -> MegatronError:
        return MegatronError(
            ErrorCode.UNSUPPORTED,
            f"{self}, so its optimizer state cannot be placed; use the sharding type "
            "dp_reshardable",
        )


def _address_of(tensor: Any) -> tuple[str, int] | None:
    """None unless its memory is simply its elements, in order."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_contiguous()
    return (str(tensor.device), tensor.data_ptr()) if is_plain and tensor.numel() else None


class _ModelState:
    """Finds the ShardedTensors and factories that stand for a parameter."""

    def __init__(self, state: Any) -> None:
        identify = getattr(mapping, "get_checkpoint_parameter_id", id)
        tensors = utils.extract_sharded_tensors_and_factories(state)[0]
        items = list(dict_utils.nested_values(tensors))
        self._by_parameter = {identify(item.data): item for item in items}
        self._by_address = {at: item for item in items if (at := _address_of(item.data))}

    def items_of(self, parameter: Any) -> _Runs:
        """A fused parameter is not there itself, but as views that lie end to end."""
        if (item := self._by_parameter.get(id(parameter))) is not None:
            return [(0, item)]
        views: _Runs = []
        start, address = 0, _address_of(parameter)
        while address and start < parameter.numel():
            view = self._by_address.get((address[0], address[1] + start * parameter.itemsize))
            if view is None or view.data.dtype != parameter.dtype:
                break
            views.append((start, view))
            start += view.data.numel()
        if not views or start != parameter.numel():
            raise UnplacedError(
                f"a parameter of shape {list(parameter.shape)} is not in the model's sharded state"
            )
        return views


def _runs_of(sharded: Any) -> _Runs:
    """Its ShardedTensors."""
    if isinstance(sharded, mapping.ShardedTensor):
        return [(0, sharded)]
    probe = torch.empty(sharded.data.shape, dtype=sharded.data.dtype, device="meta")
    parts = parts_of(sharded, probe)
    views: list[Any] = [getattr(part, "data", None) for part in parts]
    runs = [
        v for v in views if (v is probe or getattr(v, "_base", None) is probe) and v.is_contiguous()
    ]
    if len(runs) < len(parts) or sum(run.numel() for run in runs) != probe.numel():
        raise UnplacedError(
            f"the factory of {sharded.key!r} does not cut it into runs of its elements"
        )
    return [(part.data.storage_offset(), part) for part in parts]


def _cut(
    runs: _Runs, first: int, name: str, key: str, flat: Any, replica: Any, _: Any
) -> list[Any]:
    """A factory's `build_fn`. `flat` starts at the element `first` of the parameter `name`."""
    prefix = key.removesuffix(name)
    return [
        box
        for begin, part in runs
        for box in _flattened.cut(
            part, flat, first - begin, key=prefix + part.key, replica_id=replica
        )
    ]


def _join(parts: list[Any]) -> Any:
    return torch.cat([part.flatten() for part in parts])


def _local_ranges(optimizer: Any) -> Iterator[tuple[Any, int]]:
    """In the order in which `load_parameter_state_from_fs_model_space` counts them."""
    for buffer in optimizer.gbuf_ranges:
        for buckets in buffer.values():
            for bucket in buckets:
                for parameter, ranges in bucket["param_map"].items():
                    yield parameter, ranges["param"].start


def sharded_state(optimizer: Any, model_state: Any, main_name: str) -> dict[int, Any]:
    """`main_name` is what the keys call the full-precision copy of a parameter."""
    model, states = _ModelState(model_state), {}
    for position, (parameter, first) in enumerate(_local_ranges(optimizer)):
        items = model.items_of(parameter)
        runs = [(start + at, part) for start, item in items for at, part in _runs_of(item)]
        sharded = items[0][1]
        build = functools.partial(_cut, runs, first, sharded.key)
        replica = (*sharded.replica_id[:2], optimizer.distributed_optimizer_instance_id)
        states[position] = {
            field: mapping.ShardedTensorFactory(
                f"optimizer.state.{main_name if field == 'param' else field}.{sharded.key}",
                flat.detach(),
                build,
                _join,
                replica,
            )
            for field, flat in optimizer._get_main_param_and_optimizer_states(parameter).items()
            if field != "step"
        }
    return states


def regroup(state: Any, chain: list[Any]) -> Any:
    """`state` for `chain`, which may have another length than the chain that saved it.

    With expert parallelism the experts have an optimizer of their own, and without it they do not.
    """
    if not isinstance(state, dict) or not all(hasattr(part, "gbuf_ranges") for part in chain):
        return state
    parts = [state, *(part for index, part in state.items() if isinstance(index, int))]
    saved = [part for part in parts if "optimizer" in part]
    kinds = {part.get("param_state_sharding_type") for part in saved}
    if not saved or not kinds <= {"fully_reshardable", "fully_sharded_model_space"}:
        return state
    groups = [group for part in saved for group in part["optimizer"]["param_groups"]]
    # Of the groups that match, Megatron takes the last.
    moved = [g | {"is_expert_parallel": not g.get("is_expert_parallel")} for g in groups]

    def state_for(index: int) -> Any:
        own = state if len(chain) == 1 else state.get(index, {})
        like = own if len(saved) == len(chain) else saved[0]
        first = groups if like is not own else own["optimizer"]["param_groups"]
        settings = like["optimizer"] | {"param_groups": [*moved, *groups, *first]}
        return like | {"optimizer": settings, "param_state": own.get("param_state", {})}

    return state_for(0) if len(chain) == 1 else {i: state_for(i) for i in range(len(chain))}
