"""Does for checkpoints in a bucket what `_files` does for those in a folder.

A bucket cannot rename, so each is saved under its own name, and counts once it has a manifest.
Lightning reaches a bucket through fsspec, and so do the copies and removals here.
"""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import fsspec.asyn

from shardkeep import commit_time
from shardkeep.lightning._files import (
    FILE_OF_A_SAVE,
    LIGHTNINGS_METADATA,
    MANIFEST,
    UNFINISHED,
    is_replaced,
)


def holds(path: Path) -> bool:
    """pathlib keeps one of the two slashes of a URL."""
    return path.parts[:1] == ("s3:",)


def url_of(path: Path) -> str:
    return "s3://" + "/".join(path.parts[1:])


def store() -> Any:
    """It would not show what the engine has written since it last listed a folder."""
    return fsspec.filesystem("s3", use_listings_cache=False)


def _names_in(path: Path) -> set[str]:
    return {posixpath.basename(key) for key in store().ls(url_of(path), detail=False)}


def _for_each(request: Callable[..., Awaitable[object]], *columns: Iterable[Path]) -> None:
    """fsspec's own calls for several files would take a name such as "run[1]" for a pattern."""

    async def make_all() -> None:
        await asyncio.gather(*(request(*map(url_of, row)) for row in zip(*columns, strict=True)))

    fsspec.asyn.sync(store().loop, make_all)


def _delete(*paths: Path) -> None:
    _for_each(store()._rm_file, paths)


def _is_lightnings(path: Path) -> bool:
    return any(store().isfile(url_of(each)) for each in (path, path / LIGHTNINGS_METADATA))


def exists(path: Path) -> bool:
    return commit_time(path) is not None or _is_lightnings(path)


def is_for_shardkeep(path: Path) -> bool:
    return commit_time(path) is not None or not _is_lightnings(path)


def staging_folder(path: Path) -> Path:
    """The engine makes no folder that has the name of a file."""
    if not store().isfile(url_of(path)):
        return path
    hidden = path.with_name(f".{path.name}{UNFINISHED}")
    remove(hidden)
    return hidden


def publish(staged: Path, path: Path) -> None:
    """Removes a checkpoint of Lightning's that had the name."""
    if staged != path:
        clone(staged, path)
        remove(staged)
    names = _names_in(path)
    _delete(*(path / x for x in names if is_replaced(x) and not FILE_OF_A_SAVE.fullmatch(x)))


def clone(source: Path, path: Path) -> None:
    """The store copies the files, beside those of the save that they replace."""
    names = set(filter(FILE_OF_A_SAVE.fullmatch, _names_in(source)))
    for step in (names, {MANIFEST}):
        _for_each(store()._cp_file, [source / x for x in step], [path / x for x in step])
    _delete(path)
    _delete(*(path / name for name in _names_in(path) - names if is_replaced(name)))


link = clone


def remove(path: Path) -> None:
    _delete(path / MANIFEST)
    _delete(*(Path("s3:", key) for key in store().find(url_of(path))))
