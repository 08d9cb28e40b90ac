"""FSDP1's flat parameters, as parts of the original ones. Nothing is gathered or copied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardkeep._torch._kinds import derives
from shardkeep._torch._names import Unwrapper
from shardkeep._wrappers import FlatShard


def _reshard(unit: Any) -> None:
    """After a forward pass FSDP may keep the gathered weights, and would use them after a load."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = unit._handle
    if hasattr(handle.flat_param, "_local_shard"):
        _reshard(unit, handle, handle.uses_sharded_strategy and not handle.needs_unshard())


def _pieces(flat: Any) -> Iterator[tuple[str, FlatShard]]:
    strides = getattr(flat, "_strides", None) or [()] * flat._num_params
    by_owner = {}
    for index, place in enumerate(flat._shard_param_infos):
        at, shape = place.offset_in_shard or 0, flat._shapes[index]
        if flat._params is None:
            tensor = flat.detach()[at : at + (place.numel_in_shard or 0)]
        else:  # With use_orig_params, they are such views already.
            tensor = flat._params[index]
        axes = sorted(range(len(shape)), key=lambda a: -strides[index][a] if strides[index] else a)
        piece = FlatShard(tensor, shape, (), place.intra_param_start_idx or 0, axes, flat, at)
        owner = flat._param_infos[index]
        by_owner[owner.module_name, owner.param_name] = piece
        yield flat._fqns[index], piece
    for tied in flat._shared_param_infos:
        name = f"{tied.module_name}.{tied.param_name}".lstrip(".")
        yield name, by_owner[tied.prim_module_name, tied.prim_param_name]


def pieces_of(modules: list[tuple[str, Any]], unwrapped: Unwrapper) -> dict[str, FlatShard]:
    """This rank's part of each parameter that FSDP1 has flattened, by its unwrapped name.

    There are none inside `summon_full_params`, or if tensor parallelism has cut them as well.
    """
    units = [
        (path, unit)
        for path, unit in modules
        if derives(type(unit), "torch.distributed.fsdp", "FullyShardedDataParallel")
        and unit._handle
    ]
    for _, unit in units:
        is_idle = unit.training_state.name == "IDLE"
        if not is_idle or any(
            each is not None for each in unit._handle.flat_param._param_extensions
        ):
            return {}
    pieces = {}
    for path, unit in units:
        _reshard(unit)
        for name, piece in _pieces(unit._handle.flat_param):
            pieces[unwrapped(f"{path}.{name}".lstrip("."))] = piece
    return pieces


def other_state(modules: list[tuple[str, Any]]) -> dict[str, Any]:
    """What `state_dict` has besides the flattened parameters. It would gather those."""
    state: dict[str, Any] = {}
    for path, part in modules:
        part._save_to_state_dict(state, f"{path}.".lstrip("."), True)
    return {name: item for name, item in state.items() if not hasattr(item, "_fsdp_flattened")}
