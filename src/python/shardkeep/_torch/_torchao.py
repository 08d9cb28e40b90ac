"""The moments of torchao's low-bit optimizers, which are tensor subclasses."""

from __future__ import annotations

from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._paths import Step
from shardkeep._torch import _dtensor, _subclasses
from shardkeep._torch._kinds import is_dtensor

_FEWEST_QUANTIZED = 4096  # Elements of a shard.


def has_mixed_shards(optimizer: Any, state: Any) -> bool:
    """Whether torchao quantizes `state` on some ranks only, as it may if its shards are uneven."""
    if not hasattr(optimizer, "_subclass_zeros") or not is_dtensor(state):
        return False
    sizes = _dtensor.shard_sizes(state)
    return (
        len({size >= _FEWEST_QUANTIZED and not size % optimizer.block_size for size in sizes}) > 1
    )


def make_moment(optimizer: Any, parameter: Any, name: Step, is_quantized: bool) -> Any:
    """A moment of the kind that is stored, whichever a first step would choose on this layout."""
    import torch

    local = _subclasses.local_of(parameter)
    if not is_quantized or not local.numel():
        moment = torch.zeros(local.shape, dtype=local.dtype, device=local.device)
    elif not hasattr(optimizer, "_subclass_zeros"):
        raise UnfitError(
            f"its {name!r} is stored as a tensor subclass, which this optimizer has not made; use "
            "the optimizer that saved it, and let it take a step before the load",
            ErrorCode.MISMATCH,
        )
    elif local.numel() % optimizer.block_size:
        raise UnfitError(
            f"its {name!r} is quantized in blocks of {optimizer.block_size}, which a shard of "
            f"{list(local.shape)} would cut; load it on another number of ranks",
            ErrorCode.MISMATCH,
        )
    else:
        moment = optimizer._subclass_zeros(local, name == "exp_avg", optimizer.block_size)
    if not is_dtensor(parameter):
        return moment
    mesh, placements = parameter.device_mesh, parameter.placements
    whole = {"shape": parameter.shape, "stride": parameter.stride()}
    made = type(parameter).from_local(moment, mesh, placements, run_check=False, **whole)
    return made.to(parameter.device)  # That is not the mesh's if it is offloaded.
