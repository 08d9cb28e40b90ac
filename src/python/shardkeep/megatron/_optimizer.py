"""The distributed optimizer's flat ranges as boxes of the model's tensors.

The keys and shapes are those of Megatron's "fully_reshardable" form, which gets there by gathering
whole buffers. Here each rank saves and loads just the state that it has.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import dict_utils, mapping, utils

from shardkeep import ErrorCode
from shardkeep.megatron._shared import MegatronError

_WAY_OUT = "use the sharding type dp_reshardable, with install(reshardable_optimizer=False)"

_Box = tuple[tuple[int, ...], tuple[int, ...]]  # The offset and the extent.


def _boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """The elements `start` to `stop` of `shape`, in row-major order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inner = divmod(start, row)
        if inner == 0 and (rows := (stop - start) // row) > 0:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
            continue
        end = min(row, stop - index * row)
        for offset, extent in _boxes_of(shape[1:], inner, end):
            yield (index, *offset), (1, *extent)
        start = index * row + end


def _runs_of(sharded: Any) -> list[tuple[int, Any]]:
    """The ShardedTensors of one parameter, each with where it starts among the elements."""
    if isinstance(sharded, mapping.ShardedTensor):
        return [(0, sharded)]
    probe = torch.empty(sharded.data.shape, dtype=sharded.data.dtype, device="meta")
    parts = list(dict_utils.nested_values([dataclasses.replace(sharded, data=probe).build()]))
    for view in (part.data for part in parts):
        if not (view is probe or view._base is probe) or not view.is_contiguous():
            raise MegatronError(
                ErrorCode.UNSUPPORTED,
                f"the factory of {sharded.key!r} does not cut it into runs of its elements, so its "
                f"optimizer state cannot be placed; {_WAY_OUT}",
            )
    return [(part.data.storage_offset(), part) for part in parts]


def _cut(
    runs: list[tuple[int, Any]], first: int, name: str, key: str, flat: Any, replica: Any, _: Any
) -> list[Any]:
    """A factory's `build_fn`. `flat` starts at the element `first` of the parameter `name`."""
    shards = []
    for begin, part in runs:
        start = max(first - begin, 0)
        stop = min(first + len(flat) - begin, math.prod(part.local_shape))
        for offset, extent in _boxes_of(part.local_shape, start, stop):
            corner = [0] * part.prepend_axis_num + list(offset)
            shard = dataclasses.replace(
                part,
                key=key.removesuffix(name) + part.key,
                data=flat.narrow(0, begin + start - first, math.prod(extent)).view(extent),
                dtype=flat.dtype,
                local_shape=extent,
                global_offset=tuple(a + b for a, b in zip(part.global_offset, corner, strict=True)),
                axis_fragmentations=None,
                replica_id=replica,
            )
            shards.append(shard)
            start += math.prod(extent)
    return shards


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
    identify = getattr(mapping, "get_checkpoint_parameter_id", id)
    tensors = utils.extract_sharded_tensors_and_factories(model_state)[0]
    by_parameter = {identify(item.data): item for item in dict_utils.nested_values(tensors)}
    states = {}
    for position, (parameter, first) in enumerate(_local_ranges(optimizer)):
        if (sharded := by_parameter.get(id(parameter))) is None:
            raise MegatronError(
                ErrorCode.INVALID_ARGUMENT,
                f"a parameter of shape {list(parameter.shape)} is not in the model's sharded "
                f"state; {_WAY_OUT}",
            )
        build = functools.partial(_cut, _runs_of(sharded), first, sharded.key)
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
