"""Gives checkpoints in a folder their names. One rank does this, after the engine has written them.

Lightning and its users take whatever has a checkpoint's name for a whole checkpoint. So each is
made under a hidden name, and gets its own last.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from shardkeep import commit_time

UNFINISHED = ".unfinished"
_ABANDONED_AFTER_SECONDS = 24 * 3600
# As docs/format.md specifies. The other files of a save have its id in their names.
MANIFEST = "manifest"
FILE_OF_A_SAVE = re.compile(r"[a-z]+-[0-9a-f]{32}-\d+")
LIGHTNINGS_METADATA = "meta.pt"
_FILE_OF_LIGHTNINGS = re.compile(r"meta\.pt|\.metadata|__\d+_\d+\.distcp")


def exists(path: Path) -> bool:
    return path.exists()


def is_for_shardkeep(path: Path) -> bool:
    if not path.is_dir():
        return False
    return commit_time(path) is not None or not (path / LIGHTNINGS_METADATA).exists()


def is_replaced(name: str) -> bool:
    """Whether a file of this name goes when another checkpoint takes over its folder."""
    return bool(FILE_OF_A_SAVE.fullmatch(name) or _FILE_OF_LIGHTNINGS.fullmatch(name))


def _is_folder_to_keep(path: Path) -> bool:
    """A link to a checkpoint is replaced, since that checkpoint has a name of its own."""
    if not path.is_dir():
        return False
    is_checkpoint = commit_time(path) is not None or (path / LIGHTNINGS_METADATA).exists()
    return not (path.is_symlink() and is_checkpoint)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden_name(path: Path) -> Path:
    hidden = path.with_name(f".{path.name}{UNFINISHED}")
    _delete(hidden)
    return hidden


def staging_folder(path: Path) -> Path:
    """Where to write what is to become `path`. What a killed job left there is removed."""
    return _hidden_name(path / "next" if _is_folder_to_keep(path) else path)


def _merge(staged: Path, folder: Path) -> None:
    """The files of two saves can stand side by side, and the manifest says which one counts."""
    names = set(os.listdir(staged)) - {MANIFEST}
    for step in (names, {MANIFEST}):
        for name in step:
            os.replace(staged / name, folder / name)
        _sync(folder)
    _delete(staged)
    for name in set(os.listdir(folder)) - names:
        if is_replaced(name):
            os.unlink(folder / name)


def _rename(staged: Path, path: Path) -> None:
    """A folder and a file cannot replace one another at once. In between, the old one has a name
    that ckpt_path="last" finds."""
    is_folder = [each.is_dir() and not each.is_symlink() for each in (staged, path)]
    aside = path.with_stem(f"{path.stem}-replaced")
    moves_aside = any(is_folder) and os.path.lexists(path)
    if moves_aside:
        os.replace(path, aside)
    os.replace(staged, path)
    _sync(path.parent)
    if moves_aside:
        remove(aside)


def _remove_abandoned(folder: Path) -> None:
    """Another job may be saving in the same folder, so only age tells."""
    for staged in folder.glob(f".*{UNFINISHED}"):
        with contextlib.suppress(OSError):
            changed = max(each.stat().st_mtime for each in (staged, *staged.iterdir()))
            if time.time() - changed > _ABANDONED_AFTER_SECONDS and commit_time(staged) is None:
                _delete(staged)


def publish(staged: Path, path: Path) -> None:
    """Makes the checkpoint `staged` that at `path`. A folder keeps its other files."""
    if _is_folder_to_keep(path):
        _merge(staged, path)
    else:
        _rename(staged, path)
    _remove_abandoned(path.parent)


def clone(source: Path, path: Path) -> None:
    """Makes `path` a checkpoint that outlives `source`, by hard links where there are any."""
    staged = staging_folder(path)
    staged.mkdir()
    for name in [*filter(FILE_OF_A_SAVE.fullmatch, os.listdir(source)), MANIFEST]:
        try:
            os.link(source / name, staged / name)
        except OSError:
            shutil.copyfile(source / name, staged / name)
            _sync(staged / name)
    _sync(staged)
    publish(staged, path)


def link(source: Path, path: Path) -> None:
    staged = _hidden_name(path)
    staged.symlink_to(os.path.relpath(source, path.parent))
    _rename(staged, path)


def remove(path: Path) -> None:
    if os.path.lexists(path):
        hidden = _hidden_name(path)
        os.replace(path, hidden)
        if not hidden.is_symlink() and hidden.is_dir():
            (hidden / MANIFEST).unlink(missing_ok=True)
        _delete(hidden)
