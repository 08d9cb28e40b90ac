"""Makes the tensors of a save's `Computed` parts, one at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from shardkeep._errors import UnfitError, naming
from shardkeep._paths import Key
from shardkeep._torch._checks import check_dense
from shardkeep._wrappers import Computed


def _bytes_of(item: Computed) -> Any:
    import torch

    device = torch.device(item.device)
    with contextlib.ExitStack() as stack, torch.no_grad():
        if device.type == "cuda":  # A new thread's current device is the first.
            stack.enter_context(torch.cuda.device(device))
        tensor = item.compute()
    if (list(tensor.shape), tensor.dtype) != (list(item.shape), item.dtype):
        raise UnfitError(
            f"it was computed as {tensor.dtype} {list(tensor.shape)}, and not as {item.dtype} "
            f"{list(item.shape)}"
        )
    check_dense(tensor)
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


class LatestComputed:
    """Keeps the tensor that was last asked for. The engine's threads take turns with it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._item: Computed | None = None
        self._bytes: Any = None

    def use(self, key: Key, item: Computed, read: Callable[[Any], None], is_last: bool) -> None:
        """Calls `read` with the bytes of `item`, and then, if it `is_last`, lets them go."""
        with self._lock:
            if self._item is not item:
                self._item = self._bytes = None
                self._item, self._bytes = item, naming(key, lambda: _bytes_of(item))
            read(self._bytes)
            if is_last:
                self._item = self._bytes = None
