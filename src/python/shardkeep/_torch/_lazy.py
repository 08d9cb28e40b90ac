"""Guards the tensors that a lazy save has yet to capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._paths import Key, quoted


def _resize_after(wait: Callable[[], None], storage: Any, size: int) -> Any:
    wait()
    return type(storage).resize_(storage, size)


class LateTensors:
    """The engine compares samples of them, which finds a change to much of a tensor, however it is
    made. This finds a change to any of it, by the count that PyTorch keeps of in-place operations.
    """

    def __init__(self) -> None:
        self.state: _core.State | None = None  # That keeps the tensors alive.
        self._lock = threading.Lock()
        self._versions: list[tuple[Key, Any, int]] = []
        self._storages: dict[Any, tuple[Key, int]] = {}

    def watch(self, key: Key, tensor: Any) -> None:
        self._versions.append((key, tensor, tensor._version))

    def watch_memory(self, key: Key, storage: Any) -> None:
        self._storages[storage] = (key, storage.data_ptr())

    def delay_resizing(self, wait: Callable[[], None]) -> None:
        """Offloading frees a storage by resizing it, whoever else refers to it."""
        with self._lock:
            for storage in self._storages:
                storage.resize_ = functools.partial(_resize_after, wait, storage)

    def confirm_unchanged(self) -> None:
        """For when the engine has read them. Its error fails the save."""
        with self._lock:
            changed = [key for key, tensor, old in self._versions if tensor._version != old]
            changed += [
                key for memory, (key, old) in self._storages.items() if memory.data_ptr() != old
            ]
        self.release()
        if changed:
            raise RuntimeError(
                f"{quoted(changed[0])} was changed before the lazy save had captured it; call "
                "wait_staged before changing it, or a tensor that shares its storage"
            )

    def release(self) -> None:
        with self._lock:
            for storage in self._storages:
                vars(storage).pop("resize_", None)
            if self.state is not None:
                self.state.release_tensors()
            self.state, self._versions, self._storages = None, [], {}
