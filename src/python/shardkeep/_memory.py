"""How much memory is free."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from shardkeep import _core
from shardkeep._errors import Error
from shardkeep._torch import _tensors

if TYPE_CHECKING:
    import torch


class MemoryInfo(NamedTuple):
    """What `memory_info` returns.

    Attributes:
        free: How many bytes could be allocated now.
        total: How many bytes there are, or the limit if that is less.
    """

    free: int
    total: int


def memory_info(device: str | torch.device | None = None) -> MemoryInfo:
    """Returns how much memory is free on the host or, if one is given, on `device`.

    On the host, cgroup limits count. No device but the one given is touched.

    A CUDA device must be one that this process already uses. Where a back end has no figure for
    free memory this is an Error: what PyTorch has allocated says nothing of other processes.
    """
    if device is None or str(device).partition(":")[0] == "cpu":
        return MemoryInfo(*_core.memory_info(None))
    import torch

    named = torch.device(device)
    if _tensors.is_native(named):
        index = torch.cuda.current_device() if named.index is None else named.index
        return MemoryInfo(*_core.memory_info(index))
    query = getattr(getattr(torch, named.type, None), "mem_get_info", None)
    if query is None:
        reason = f"PyTorch's {named.type} back end does not say how much memory is free"
        raise Error(_core.ErrorCode.UNSUPPORTED, reason)
    try:
        return MemoryInfo(*query(named))
    except (RuntimeError, AssertionError) as cause:
        reason = f"cannot tell how much memory is free on {device}: {cause}"
        raise Error(_core.ErrorCode.DEVICE, reason) from cause
