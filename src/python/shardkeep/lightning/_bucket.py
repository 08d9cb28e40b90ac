"""Does for checkpoints in a bucket what `_files` does for those in a folder.

A bucket cannot rename, so each is saved under its own name, and counts once it has a manifest.
Lightning reaches a bucket through fsspec, and so do the copies and removals here.
"""

from __future__ import annotations

import contextlib
import posixpath
from pathlib import Path
from typing import Any

import fsspec

from shardkeep import commit_time
from shardkeep.lightning._files import FILE_OF_A_SAVE, LIGHTNINGS_METADATA, MANIFEST, is_replaced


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


def _delete(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        store().rm_file(url_of(path))


def _is_lightnings(path: Path) -> bool:
    return any(store().isfile(url_of(each)) for each in (path, path / LIGHTNINGS_METADATA))


def exists(path: Path) -> bool:
    return commit_time(path) is not None or _is_lightnings(path)


def is_for_shardkeep(path: Path) -> bool:
    return commit_time(path) is not None or not _is_lightnings(path)


def staging_folder(path: Path) -> Path:
    return path


def publish(staged: Path, path: Path) -> None:
    """Removes a checkpoint of Lightning's that had the name."""
    _delete(path)
    for name in _names_in(path):
        if is_replaced(name) and not FILE_OF_A_SAVE.fullmatch(name):
            _delete(path / name)


def clone(source: Path, path: Path) -> None:
    """The store copies the files, beside those of the save that they replace."""
    names = set(filter(FILE_OF_A_SAVE.fullmatch, _names_in(source)))
    for step in (sorted(names), [MANIFEST]):
        store().copy([url_of(source / x) for x in step], [url_of(path / x) for x in step])
    _delete(path)
    if stale := [url_of(path / name) for name in _names_in(path) - names if is_replaced(name)]:
        store().rm(stale)


link = clone


def remove(path: Path) -> None:
    _delete(path / MANIFEST)
    with contextlib.suppress(FileNotFoundError):
        store().rm(url_of(path), recursive=True)
