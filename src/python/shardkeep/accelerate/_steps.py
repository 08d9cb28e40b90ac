"""The numbered folders of a run, some of them Shardkeep's and some the framework's own."""

from __future__ import annotations

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from shardkeep import commit_time

_log = logging.getLogger("shardkeep")


def _is_complete(file: Path) -> bool:
    try:
        return bool(
            json.loads(file.read_bytes()) if file.suffix == ".json" else file.stat().st_size
        )
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _remove(paths: list[Path]) -> None:
    """One that cannot be removed stays, with a warning, and so do those after it."""
    try:
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    except OSError as error:
        _log.warning("cannot remove an old checkpoint: %s", error)


@dataclass(frozen=True)
class Steps:
    """How a framework names its steps, and what its own save leaves in one.

    Attributes:
        prefix: A step's folder is this and a number.
        last_file: The stock save writes it at the end.
        stock_mark: A file that the stock save writes, and the hook does not.
        stock_files: Globs for the files that hold the stock save's state.
        late_files: Globs for further ones, which may be written after `last_file`.
    """

    prefix: str
    last_file: str
    stock_mark: str
    stock_files: tuple[str, ...]
    late_files: tuple[str, ...]

    def _number_of(self, folder: Path) -> int | None:
        match = re.fullmatch(rf"{self.prefix}(0|[1-9][0-9]*)", folder.name)
        return int(match[1]) if match else None

    def folders(self, root: Path) -> dict[int, Path]:
        """The steps in `root`, whole or not, from the highest number down."""
        found = {self._number_of(path): path for path in root.glob(f"{self.prefix}*/")}
        numbers = [number for number in found if number is not None and found[number].is_dir()]
        return {number: found[number] for number in sorted(numbers, reverse=True)}

    def is_ours(self, folder: Path) -> bool:
        """Whether it has a Shardkeep checkpoint that no stock save has since written over."""
        committed, mark = commit_time(folder), folder / self.stock_mark
        return committed is not None and not (mark.exists() and mark.stat().st_mtime > committed)

    def has_last_file(self, folder: Path) -> bool:
        """Whether `last_file` is there, and not cut short."""
        return _is_complete(folder / self.last_file)

    def is_whole(self, folder: Path) -> bool:
        """Whether a save of Shardkeep or of the framework has finished in it."""
        return self.is_ours(folder) or self.has_last_file(folder)

    def was_cut_short(self, folder: Path) -> bool:
        """Whether a save of Shardkeep began in it, and left no checkpoint."""
        has_begun = folder.is_dir() and (any(folder.glob("claim-*")) or not any(folder.iterdir()))
        return has_begun and not self.is_whole(folder)

    def latest(self, root: Path) -> int | None:
        """The number of the highest whole step in `root`."""
        for number, folder in self.folders(root).items():
            if self.is_whole(folder):
                return number
            _log.warning("passing over %r, whose save never finished", str(folder))
        return None

    def remove_stock_state(self, folder: Path) -> None:
        """Removes the state of a stock save that was saved over, but no newer file of its name."""
        if self.has_last_file(folder):
            ended = (folder / self.last_file).stat().st_mtime
            files = [file for pattern in self.stock_files for file in folder.glob(pattern)]
            late = [file for pattern in self.late_files for file in folder.glob(pattern)]
            _remove([file for file in files if file.stat().st_mtime <= ended] + late)

    def remove(self, folder: Path) -> None:
        """Removes a step. Its marks go first, so that a crash leaves none that only looks whole."""
        marks = [] if folder.is_symlink() else [folder / self.last_file, folder / "manifest"]
        _remove([*marks, folder])

    def rotate(self, newest: Path, limit: int | None, best: Path | None = None) -> None:
        """Keeps `limit` whole steps, and always `newest`, which must be durable, and `best`.

        Steps with higher numbers are of an earlier history, so they count as the oldest.
        """
        if limit is None:
            return
        folders, own = self.folders(newest.parent), self._number_of(newest) or 0
        kept = {newest.resolve(), (best if best and best.exists() else newest).resolve()}
        for number in sorted(folders, key=lambda number: (number > own, -number)):
            folder = folders[number]
            if len(kept) >= limit and folder.resolve() not in kept:
                self.remove(folder)
            elif self.is_whole(folder):
                kept.add(folder.resolve())
