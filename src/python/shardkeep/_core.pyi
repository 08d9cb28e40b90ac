"""The engine, as the C++ of src/python binds it."""

import enum
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shardkeep._errors import Error
from shardkeep._paths import Key
from shardkeep._runtime._gloo import GlooCommunicator

_Path = str | os.PathLike[str]
_Fields = dict[str, Any]
_Gathered = tuple[npt.NDArray[np.uint8], str, list[int]] | None

version: str

class ErrorCode(enum.Enum):
    INVALID_ARGUMENT = 0
    MISMATCH = 1
    NOT_FOUND = 2
    ALREADY_EXISTS = 3
    CORRUPT = 4
    REPLACED = 5
    UNSUPPORTED = 6
    STORAGE = 7
    DEVICE = 8
    OUT_OF_MEMORY = 9
    TIMEOUT = 10
    COMMUNICATION = 11
    INTERRUPTED = 12
    INTERNAL = 13

class Observer:
    def __init__(
        self, progress: Callable[[str, int, int], object] | None, log: Callable[[int, str], object]
    ) -> None: ...

class SaveOptions:
    def __init__(
        self,
        overwrite: bool,
        compress: bool,
        lazy: bool,
        check_replicas: bool,
        observer: Observer,
        on_captured: Callable[[], None],
        /,
    ) -> None: ...

class LoadOptions:
    def __init__(
        self,
        strict: bool,
        cast: bool,
        per_rank: int,
        replicas: int,
        observer: Observer,
        complete: bool,
        /,
    ) -> None: ...

class LoadReport:
    def fields(self) -> _Fields: ...

class Region:
    def __init__(
        self, size: int, copy: Callable[[bool, memoryview, int, int, int, int, int], None], /
    ) -> None: ...

class Placement:
    def __init__(
        self, shape: Sequence[int], offset: Sequence[int], padded: bool, changes_early: bool, /
    ) -> None: ...

class State:
    def add(self, key: Key, array: object, stream: int, dtype: str, at: Placement, /) -> None: ...
    def add_lent(
        self,
        key: Key,
        region: Region,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: str,
        at: Placement,
        /,
    ) -> None: ...
    def set(self, key: Key, value: object, per_rank: bool, /) -> None: ...
    def mark_as_buffer(self, key: Key, /) -> None: ...
    def asked_keys(self) -> list[Key]: ...
    def release_tensors(self) -> None: ...
    def value(self, key: Key, /) -> Any: ...

class PendingSave:
    def done(self) -> bool: ...
    def wait_staged(self) -> None: ...
    def finish(self) -> None: ...
    def wait(self) -> _Fields: ...

class Session:
    def __init__(
        self, gloo: GlooCommunicator | None, staging_bytes: int, threads: int, timeout_ms: int
    ) -> None: ...
    def set_limits(self, staging_bytes: int, timeout_ms: int, /) -> None: ...
    def hurry(self) -> None: ...
    def end_call(self) -> None: ...
    def agree(self, action: str, error: Error | None) -> None: ...
    def save(self, state: State, path: _Path, options: SaveOptions, /) -> _Fields: ...
    def save_async(self, state: State, path: _Path, options: SaveOptions, /) -> PendingSave: ...
    def take_inventory(
        self, path: _Path, /
    ) -> tuple[str, list[tuple[Key, int, str, list[int]]]]: ...
    def load(
        self, state: State, path: _Path, options: LoadOptions, version: str, /
    ) -> LoadReport: ...
    def gather(self, state: State, root: int, /) -> _Gathered: ...
    def gather_batches(self, state: State, root: int, /) -> _Gathered: ...
    def release(self) -> None: ...

class LoadRetry:
    def allows(self, code: ErrorCode, session: Session, /) -> bool: ...

class Restoration:
    def next(self) -> int | None: ...
    def path(self) -> pathlib.Path: ...
    def failed(self, error: Error, /) -> None: ...
    def finish(self, loaded: LoadReport, /) -> _Fields: ...

class Manager:
    def __init__(
        self, session: Session, root: _Path, keep: int, keep_every: int, signals: list[int], /
    ) -> None: ...
    def save(self, state: State, step: int, options: SaveOptions, /) -> _Fields: ...
    def save_async(self, state: State, step: int, options: SaveOptions, /) -> PendingSave: ...
    def restoration(
        self, step: int | None, fall_back: bool, options: LoadOptions
    ) -> Restoration: ...
    def steps(self) -> list[int]: ...
    def sweep(self) -> tuple[int, int, list[str]]: ...
    def save_requested(self) -> bool: ...
    def path_of(self, step: int, /) -> pathlib.Path: ...

def memory_info(cuda_device: int | None, /) -> tuple[int, int]: ...
def print_unreported_failures() -> bool: ...
def abandon(kept: object, /) -> None: ...
