"""Tells a folder from a bucket."""

from __future__ import annotations

import datetime
import os
from pathlib import Path
from typing import Any, Protocol

from shardkeep import Error, ErrorCode, commit_time
from shardkeep.lightning import _bucket, _files

PathLike = str | os.PathLike[str]


class Place(Protocol):
    """The module `_files` or `_bucket`."""

    def exists(self, path: Path) -> bool: ...
    def is_for_shardkeep(self, path: Path) -> bool: ...
    def staging_folder(self, path: Path) -> Path: ...
    def publish(self, staged: Path, path: Path) -> None: ...
    def clone(self, source: Path, path: Path) -> None: ...
    def link(self, source: Path, path: Path) -> None: ...
    def remove(self, path: Path) -> None: ...


def _expanded(given: PathLike) -> str:
    return os.path.expanduser(os.fspath(given).removeprefix("file://"))


def is_in_bucket(given: PathLike) -> bool:
    return _bucket.holds(Path(given))


def is_out_of_reach(given: PathLike) -> bool:
    return "://" in _expanded(given) and not is_in_bucket(given)


def full_path(given: PathLike) -> Path:
    text = _expanded(given)
    if is_out_of_reach(given):
        reason = f"{text!r} is a URL; shardkeep.lightning needs a file system, or s3://"
        raise Error(ErrorCode.UNSUPPORTED, reason, file=text)
    if "s3:" in Path(text).parts[1:]:
        reason = f"Lightning has taken a URL for the local folder {text!r}; give it as a str"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason, file=text)
    return Path(os.path.normpath(text) if is_in_bucket(text) else os.path.abspath(text))


def text_of(path: Path) -> str:
    return _bucket.url_of(path) if is_in_bucket(path) else str(path)


def place_of(path: Path) -> Place:
    return _bucket if is_in_bucket(path) else _files


def is_for_shardkeep(given: PathLike) -> bool:
    """Whether to load it with Shardkeep. Lightning's own are files, or folders with a meta.pt."""
    if is_out_of_reach(given):
        return False
    path = full_path(given)
    return place_of(path).is_for_shardkeep(path)


class _Candidates:
    """What ckpt_path="last" asks of a file system. To fsspec, a prefix in a bucket has no time."""

    @staticmethod
    def exists(url: str) -> bool:
        return _bucket.exists(Path(url))

    @staticmethod
    def modified(url: str) -> Any:
        if (committed := commit_time(url)) is None:
            return _bucket.store().modified(url)
        return datetime.datetime.fromtimestamp(committed, datetime.timezone.utc)


def file_system_for_last(stock: Any, path: PathLike) -> Any:
    return _Candidates if is_in_bucket(path) else stock(path)
