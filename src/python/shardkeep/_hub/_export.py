"""Writes a Hugging Face folder, by a conversion in which the ranks share the files.

A live model is first saved as it is sharded, in a draft within the folder.
"""

from __future__ import annotations

import contextlib
import operator
import os
import pathlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError
from shardkeep._hub import _adapters, _sources
from shardkeep._hub._weights import Weights
from shardkeep._paths import quoted
from shardkeep._runtime._calls import Calls, PathLike, describe
from shardkeep._runtime._options import SaveOptions
from shardkeep._runtime._reports import logger

# Always the same, so that the next export replaces one that a crash has left.
_DRAFT_NAME = f"{_core.DRAFT_PREFIX}checkpoint"
_DTYPES = ("bfloat16", "float16", "float32", "float64")


class ExportKeywords(TypedDict, total=False):
    """What an export takes. `Checkpointer.export` explains them."""

    key: str | None
    config: Any
    dtype: Any
    max_file_bytes: int
    overwrite: bool


@dataclass(frozen=True)
class Export:
    calls: Calls
    folder: PathLike
    key: str | None = None
    config: Any = None
    dtype: Any = None
    max_file_bytes: int = 5_000_000_000
    overwrite: bool = False

    @property
    def _action(self) -> str:
        return describe("export to", self.folder)

    @property
    def _dtype_name(self) -> str | None:
        return None if self.dtype is None else str(self.dtype).removeprefix("torch.")

    def run(self, given: object) -> None:
        session = self.calls.session
        path = _core.find_source(session, given) if isinstance(given, str | os.PathLike) else None
        source = self.calls.agreed(self._action, lambda: self._interpret(given, path))
        is_adapter = _adapters.CONFIG_NAME in source.contents.files
        existed = _core.check_export_folder(session, self.folder, is_adapter, bool(self.overwrite))
        if path is not None:
            self._convert(path, source)
            return
        with self._draft_of(source.state, keeps_folder=existed) as draft:
            self._convert(draft, source)

    def _interpret(self, given: object, path: pathlib.Path | None) -> _sources.Source:
        if self._dtype_name not in (None, *_DTYPES):
            reason = f"dtype is {self.dtype!r}, not one of {', '.join(_DTYPES)}"
            raise UnfitError(reason, ErrorCode.INVALID_ARGUMENT)
        if operator.index(self.max_file_bytes) <= 0:
            raise UnfitError("max_file_bytes must be positive", ErrorCode.INVALID_ARGUMENT)
        if path is None:
            return _sources.of_live(given, self.key, self.config)
        return _sources.of_checkpoint(path, self.key, self.config)

    @contextlib.contextmanager
    def _draft_of(self, state: object, keeps_folder: bool) -> Iterator[pathlib.Path]:
        draft = pathlib.Path(self.folder, _DRAFT_NAME)
        options = SaveOptions(is_async=False, lazy=False, overwrite=True)
        flat, core_options = self.calls.flatten(state, draft, options)
        self.calls.session.save(flat, draft, core_options)
        try:
            yield draft
        finally:
            self._remove(draft, with_folder=not keeps_folder)

    def _remove(self, draft: pathlib.Path, with_folder: bool) -> None:
        try:
            _core.remove_draft(self.calls.session, draft, with_folder)
        except Error as error:
            if error.code is ErrorCode.INTERRUPTED:  # Each Ctrl-C fails one call.
                self._remove(draft, with_folder)
            else:
                logger.warning("export: %s", error)

    def _convert(self, path: pathlib.Path, source: _sources.Source) -> None:
        options = self.calls.agreed(self._action, lambda: self._plan(Weights(path), source))
        for note in _core.export(self.calls.session, path, self.folder, options):
            logger.debug("export: %s", note)

    def _plan(self, weights: Weights, source: _sources.Source) -> _core.ExportOptions:
        tensors = source.contents.tensors(weights, source.key)
        if source.key is not None and (values := weights.values_under(source.key)):
            logger.warning("export: %s is no tensor, and is left out", quoted(values[0]))
        return _core.ExportOptions(
            splices=[splice for name, each in tensors.items() for splice in each.splices((name,))],
            companions=source.contents.files,
            dtype=self._dtype_name,
            max_file_bytes=operator.index(self.max_file_bytes),
            memory=self.calls.wanted_limits.staging_bytes,
            overwrite=bool(self.overwrite),
            action=self._action,
        )
