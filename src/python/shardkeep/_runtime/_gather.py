"""Brings tensors together in the host memory of one rank."""

from __future__ import annotations

import operator
from typing import Any

from shardkeep import _core
from shardkeep._errors import UnfitError, name_of
from shardkeep._runtime._calls import Calls
from shardkeep._torch import _dtypes
from shardkeep._torch._kinds import Kind, is_numpy, is_sharded, kind_of
from shardkeep._torch._tensors import Views


def _as_state(item: Any, dst: int) -> _core.State:
    if not 0 <= operator.index(dst) < 2**31:
        raise UnfitError(f"dst is {dst}, which is no rank", _core.ErrorCode.INVALID_ARGUMENT)
    if kind_of(item) is not Kind.TENSOR:
        reason = f"it is given a {name_of(type(item))}, not a tensor"
        raise UnfitError(reason, _core.ErrorCode.INVALID_ARGUMENT)
    views = Views(writable=False)
    views.add(("tensor",), item if is_sharded(item) or item.shape else item.reshape(1))
    return views.state


def gather(calls: Calls, item: Any, dst: int) -> Any:
    state = calls.agreed("gather", lambda: _as_state(item, dst))
    work = calls.session.gather if is_sharded(item) else calls.session.gather_batches
    gathered = work(state, operator.index(dst))
    if gathered is None:
        return None
    return _dtypes.over(*gathered, as_numpy=is_numpy(item))
