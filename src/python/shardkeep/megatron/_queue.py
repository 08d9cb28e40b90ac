"""Saves in the background, as Megatron's training loop expects to see them."""

from __future__ import annotations

import collections
from typing import Any

from shardkeep import Saving
from shardkeep.megatron import _release
from shardkeep.megatron._shared import as_megatron_errors


def _wait(saving: Saving) -> None:
    with as_megatron_errors():
        saving.wait()


def request_for(saving: Saving) -> Any:
    """It has no work for another process, and is right in any queue, though others block on it."""
    return _release.request_class()(None, (saving,), [lambda: _wait(saving)])


def _saving_of(request: Any) -> Saving | None:
    first = next(iter(request.async_fn_args or ()), None)
    return first if request.async_fn is None and isinstance(first, Saving) else None


def _do_work_of(request: Any) -> None:
    arguments = list(request.async_fn_args)
    if request.preload_fn is not None:
        arguments[1] = request.preload_fn()
    if request.async_fn is not None:
        request.async_fn(*arguments, **(request.async_fn_kwargs or {}))


class AsyncQueue:
    """In place of Megatron's AsyncCallsQueue. It starts no process, and polling never blocks."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[int, Saving, Any]] = collections.deque()
        self._count = 0

    def schedule_async_request(self, async_request: Any) -> int:
        """Queues a request, and returns its number. One that `save` did not make is done now."""
        number, self._count = self._count, self._count + 1
        if (saving := _saving_of(async_request)) is not None:
            self._waiting.append((number, saving, list(async_request.finalize_fns)))
            return number
        # Only some ranks may have it, so it gets no place in the queue, and no barrier.
        _do_work_of(async_request)
        if self._waiting:
            self._waiting[-1][2].extend(async_request.finalize_fns)
        else:
            for finalize in async_request.finalize_fns:
                finalize()
        return number

    def maybe_finalize_async_calls(
        self, blocking: bool = False, no_dist: bool = False
    ) -> list[int]:
        """Runs the finalizers of the saves that have ended on all ranks, and gives their numbers.

        It is collective unless `no_dist`. A save that failed raises here, and is not finalized.
        """
        finalized = []
        while self._waiting and (blocking or self._has_ended(self._waiting[0][1], no_dist)):
            number, saving, finalizers = self._waiting.popleft()
            _wait(saving)
            for finalize in finalizers:
                finalize()
            finalized.append(number)
        return finalized

    def get_num_unfinalized_calls(self) -> int:
        """Returns how many saves have been scheduled and not yet finalized."""
        return len(self._waiting)

    def close(self, abort: bool = False) -> None:
        """Waits for the saves and finalizes them. With `abort`, they only go on."""
        if abort:
            self._waiting.clear()
        self.maybe_finalize_async_calls(blocking=True)

    @staticmethod
    def _has_ended(saving: Saving, no_dist: bool) -> bool:
        with as_megatron_errors():
            return saving.done() if no_dist else saving.done_on_all_ranks()
