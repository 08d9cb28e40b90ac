"""Saves, in the foreground and in the background."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any

from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from shardkeep import Checkpointer, Error, ErrorCode, FlatState, Saving
from shardkeep.dcp import _arguments
from shardkeep.dcp._arguments import CheckpointId
from shardkeep.dcp._errors import as_dcp_error, as_dcp_errors, describe
from shardkeep.dcp._leaves import leaves_of, with_states
from shardkeep.dcp._metadata import SavedMetadata
from shardkeep.dcp._shards import placed

_logger = logging.getLogger("shardkeep")

# DCP meets these only in the background, so its callers expect them from the future.
_STORAGE_FAULTS = (ErrorCode.ALREADY_EXISTS, ErrorCode.STORAGE)


def _collect(
    checkpointer: Checkpointer, state_dict: Mapping[Any, Any], path: str, planner: Any
) -> FlatState:
    def flatten() -> FlatState:
        flattens = _arguments.flattens(planner)
        leaves = leaves_of(with_states(state_dict.items()), is_whole=lambda _: not flattens)
        return FlatState(
            {leaf.path: placed(name, leaf.item, is_loading=False) for name, leaf in leaves.items()}
        )

    return checkpointer.agree(describe("save", path), flatten)


def save(
    state_dict: Mapping[Any, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Writes `state_dict` as a Shardkeep checkpoint, with the keys that DCP would give it.

    Nothing is pickled, so an object that `shardkeep.save` refuses is an error here too. Where DCP
    keeps one rank's copy of what differs between ranks, this keeps each rank's value or small
    tensor, and fails for a large tensor.

    Args:
        state_dict: Tensors, values and `Stateful` objects. A tensor may be a DTensor, a
            ShardedTensor or a `CheckpointableTensor`, or have `__create_write_items__`.
        checkpoint_id: The folder. A checkpoint that is there stays whole until it is replaced, and
            other files are left alone.
        storage_writer: A `FileSystemWriter`, or an `FsspecWriter` for a local path. Its path and
            `overwrite` count, and its `ZStandard` extension turns compression on. Its options for
            threads, files and syncing have no effect.
        planner: A `DefaultSavePlanner`.
        process_group: The ranks that make the call. Nothing is sent on it.
        no_dist: Whether this process saves by itself.
        use_collectives: It must be true.

    Returns:
        A `Metadata`, in which each tensor is one chunk. It reads the keys from the checkpoint when
        they are first asked for.

    Raises:
        CheckpointException: On all ranks. It is also a `shardkeep.Error`, whose code is
            UNSUPPORTED for any other writer, planner or option.
    """
    with as_dcp_errors():
        _arguments.check_save_options(planner, use_collectives)
        path, options = _arguments.destination_of(storage_writer, checkpoint_id)
        checkpointer = _arguments.checkpointer_for(process_group, no_dist)
        checkpointer.save(_collect(checkpointer, state_dict, path, planner), path, **options)
        return SavedMetadata(path)


def _complete(future: Future[Any], started: SimpleQueue[Saving | None], metadata: Any) -> None:
    if (saving := started.get()) is None:
        return
    try:
        with as_dcp_errors():
            saving.wait()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(metadata)


def _future_of(start: Callable[[], Saving], metadata: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    started: SimpleQueue[Saving | None] = SimpleQueue()
    saving = None
    try:
        # To start a thread waits for it to get a core, so that comes before the engine is busy.
        Thread(target=_complete, args=(future, started, metadata), name="shardkeep.dcp").start()
        saving = start()
    except Error as error:
        if error.code not in _STORAGE_FAULTS:
            raise
        _logger.error("%s", error)
        future.set_exception(as_dcp_error(error))
    finally:
        started.put(saving)
    return future


def _response(upload: Future[Any], stager: Any) -> Any:
    """The stager decides what DCP returns."""
    if not (_arguments.is_stock(stager, "DefaultStager") and stager._config.use_async_staging):
        return upload
    staged: Future[None] = Future()
    staged.set_result(None)
    return state_dict_saver.AsyncSaveResponse(staging_completion=staged, upload_completion=upload)


def async_save(
    state_dict: Mapping[Any, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Captures `state_dict`, and writes it in the background. See `save`.

    The state may change as soon as this returns. The group needs no CPU backend, and the next call
    waits for this save.

    Args:
        async_checkpointer_type: It has no effect, since the engine's threads do not take the GIL.
        async_stager: A `DefaultStager` or a `BlockingAsyncStager`. Shardkeep's own staging pool is
            used in its place.

    Returns:
        A `Future` of what `save` returns or, for a stager with `use_async_staging`, an
        `AsyncSaveResponse`. A failure of the storage is raised by that future, and is logged.

    Raises:
        CheckpointException: If the state or an argument is at fault.
    """
    with as_dcp_errors():
        _arguments.check_save_options(planner, use_collectives)
        _arguments.check_stager(async_stager)
        path, options = _arguments.destination_of(storage_writer, checkpoint_id)
        checkpointer = _arguments.checkpointer_for(process_group, no_dist)
        state = _collect(checkpointer, state_dict, path, planner)
        start = functools.partial(checkpointer.save_async, state, path, **options)
        return _response(_future_of(start, SavedMetadata(path)), async_stager)
