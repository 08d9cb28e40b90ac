"""Makes PyTorch's functions call ours, and puts them back as they were.

A program may have taken one of them under any name, at any time. So no name is bound anew: each
function stays the object that it is, and gets other code.
"""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.distributed.checkpoint import FileSystemReader, state_dict_loader, state_dict_saver

import shardkeep
from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode
from shardkeep.dcp import _arguments
from shardkeep.dcp._arguments import Timeout, settings
from shardkeep.dcp._errors import as_dcp_errors
from shardkeep.dcp._load import load
from shardkeep.dcp._metadata import metadata_of
from shardkeep.dcp._save import async_save, save

_TESTED = "2.16"

_undo = contextlib.ExitStack()


def _save_state_dict(
    state_dict: Any,
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> Any:
    options = {"planner": planner, "process_group": process_group, "no_dist": no_dist}
    return save(state_dict, storage_writer=storage_writer, **options)


def _load_state_dict(
    state_dict: Any,
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    options = {"planner": planner, "process_group": process_group, "no_dist": no_dist}
    load(state_dict, storage_reader=storage_reader, **options)


def _replacements() -> list[tuple[Any, Callable[..., Any]]]:
    """Each function of PyTorch's, without its decorators, and ours."""
    pairs: list[tuple[Any, Callable[..., Any]]] = []
    for module, name, ours in (
        (state_dict_saver, "save", save),
        (state_dict_saver, "async_save", async_save),
        (state_dict_saver, "save_state_dict", _save_state_dict),
        (state_dict_loader, "load", load),
        (state_dict_loader, "_load_state_dict", _load_state_dict),  # All other loads call it.
    ):
        decorated: Any = getattr(module, name, None)
        theirs = inspect.unwrap(decorated)
        if not _fits(theirs, ours):
            raise Error(
                ErrorCode.UNSUPPORTED,
                f"{module.__name__}.{name} of PyTorch {torch.__version__} is not as shardkeep.dcp "
                f"knows it from {_TESTED}, so nothing was changed",
            )
        pairs.append((theirs, ours))
    return pairs


def _fits(theirs: Any, ours: Callable[..., Any]) -> bool:
    if not inspect.isfunction(theirs) or theirs.__closure__:
        return False
    return inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys()


def _forward(*arguments: Any, shardkeep_function: Any, **keywords: Any) -> Any:
    return shardkeep_function(*arguments, **keywords)


def _set(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name, None))
    setattr(owner, name, value)


def _redirect(theirs: Any, ours: Callable[..., Any]) -> None:
    _set(theirs, "__signature__", inspect.signature(theirs))
    _set(theirs, "__kwdefaults__", {"shardkeep_function": ours})
    _set(theirs, "__code__", _forward.__code__)


def _reading_ours_too(stock: Callable[..., Any]) -> Callable[..., Any]:
    def read_metadata(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with as_dcp_errors():
            if _arguments.is_stock(self, "FileSystemReader", "FsspecReader"):
                path = os.fspath(self.checkpoint_id).removeprefix("file://")
                is_in_reach = path.startswith("s3://") or "://" not in path
                is_in_reach = is_in_reach and not _arguments.store_options(self)
                if is_in_reach and shardkeep.commit_time(path) is not None:
                    metadata = metadata_of(shardkeep.inspect(path), path)
                    metadata.storage_meta.load_id = self.load_id
                    return metadata
        return stock(self, *arguments, **keywords)

    return read_metadata


def install(
    *, compress: bool = False, per_rank: Literal["own", "first"] = "own", timeout: Timeout = None
) -> None:
    """Makes `torch.distributed.checkpoint` save and load through Shardkeep.

    Call it on every rank, before the first save. It also holds for functions that were imported
    earlier, for `save_state_dict`, `load_state_dict`, `load_sharded_optimizer_state_dict` and
    `dcp_to_torch_save`, and for `FileSystemReader.read_metadata`. A second call only changes the
    options, which hold for direct calls of this module too.

    Args:
        compress: Compress tensors without loss.
        per_rank: With "first", a load on another number of ranks gives all of them the first
            rank's copy of what differed. With "own", that is an error.
        timeout: How many seconds to wait for a rank that makes no progress. The default is 600.

    Raises:
        shardkeep.Error: If this PyTorch's functions take arguments that ours do not.
    """
    Checkpointer(SINGLE_PROCESS, timeout=timeout)  # It refuses a bad timeout now, not at a save.
    if per_rank not in ("own", "first"):
        raise Error(ErrorCode.INVALID_ARGUMENT, f"per_rank is {per_rank!r}, not 'own' or 'first'")
    replacements = _replacements()
    uninstall()
    settings.compress, settings.per_rank, settings.timeout = compress, per_rank, timeout
    for theirs, ours in replacements:
        _redirect(theirs, ours)
    _set(FileSystemReader, "read_metadata", _reading_ours_too(FileSystemReader.read_metadata))


def uninstall() -> None:
    """Undoes `install`. A save that is under way goes on."""
    _undo.close()
    settings.compress, settings.per_rank, settings.timeout = False, "own", None
