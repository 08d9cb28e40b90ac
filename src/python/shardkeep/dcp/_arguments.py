"""What DCP's writers, readers, planners and stagers ask for. None of them is ever run."""

from __future__ import annotations

import dataclasses
import datetime
import os
from typing import Any, NoReturn

import shardkeep
from shardkeep import Checkpointer, Error, ErrorCode

CheckpointId = str | os.PathLike[str] | None
Timeout = float | datetime.timedelta | None


@dataclasses.dataclass
class Settings:
    timeout: Timeout = None
    compress: bool = False
    per_rank: str = "own"


settings = Settings()  # `install` changes them.


def _refuse(what: str, remedy: str) -> NoReturn:
    raise Error(
        ErrorCode.UNSUPPORTED,
        f"shardkeep.dcp cannot honour {what}; {remedy}, or make this call with PyTorch's own "
        "function, after shardkeep.dcp.uninstall()",
    )


def _class_of(item: object) -> str:
    return f"{type(item).__module__}.{type(item).__qualname__}"


def is_stock(item: object, *names: str) -> bool:
    """Whether `item` is of one of these classes of DCP. A subclass may do anything."""
    kind = type(item)
    return kind.__name__ in names and kind.__module__.startswith("torch.distributed.checkpoint.")


def _check_class(argument: str, item: object, *names: str) -> None:
    if item is not None and not is_stock(item, *names):
        _refuse(f"the {argument} {_class_of(item)}", f"pass a {names[0]} or none")


def store_options(storage: Any) -> list[str]:
    """Those that tell fsspec which store to use, and how. The engine would use another."""
    client: Any = getattr(storage.fs, "fs", None)
    return sorted(client.storage_options) if "s3" in getattr(client, "protocol", ()) else []


def _path_of(argument: str, storage: Any, checkpoint_id: CheckpointId) -> str:
    if storage is not None:
        storage.reset(checkpoint_id)
        checkpoint_id = storage.checkpoint_id
        if own := store_options(storage):
            remedy = "give them in the environment, as for AWS's own tools"
            _refuse(f"the options {own} of the {argument}", remedy)
    if not checkpoint_id:
        raise Error(ErrorCode.INVALID_ARGUMENT, f"give a checkpoint_id or a {argument}")
    return os.fspath(checkpoint_id).removeprefix("file://")


def destination_of(writer: Any, checkpoint_id: CheckpointId) -> tuple[str, dict[str, Any]]:
    """The path, and the keywords for the save."""
    _check_class("storage_writer", writer, "FileSystemWriter", "FsspecWriter")
    path = _path_of("storage_writer", writer, checkpoint_id)
    options = {"overwrite": True, "keep_others": True, "compress": settings.compress}
    if writer is None:
        return path, options
    if writer.serialization_format.name != "TORCH_SAVE":
        _refuse(f"the serialization_format {writer.serialization_format.name}", "leave it out")
    for extension in writer.transforms.extensions:
        _check_class("extension", extension, "ZStandard")
        options["compress"] = True
    return path, options | {"overwrite": writer.overwrite}


def source_of(reader: Any, checkpoint_id: CheckpointId) -> str:
    _check_class("storage_reader", reader, "FileSystemReader", "FsspecReader")
    return _path_of("storage_reader", reader, checkpoint_id)


def check_save_options(planner: Any, use_collectives: bool) -> None:
    _check_class("planner", planner, "DefaultSavePlanner")
    if not use_collectives:
        _refuse("use_collectives=False", "leave it out, since no rank gathers the plans anyway")


def check_load_planner(planner: Any) -> None:
    _check_class("planner", planner, "DefaultLoadPlanner", "_EmptyStateDictLoadPlanner")


def check_stager(stager: Any) -> None:
    known = ("DefaultStager", "BlockingAsyncStager", "FileSystemWriter", "FsspecWriter")
    _check_class("async_stager", stager, *known)


def flattens(planner: Any) -> bool:
    return planner is None or bool(planner.flatten_state_dict)


def checkpointer_for(process_group: Any, no_dist: bool) -> Checkpointer:
    group = shardkeep.SINGLE_PROCESS if no_dist else process_group
    return shardkeep.default_checkpointer(group, timeout=settings.timeout)
