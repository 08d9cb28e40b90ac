"""What the hooks of a Trainer and of a Fabric have in common."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from shardkeep import Error, ErrorCode
from shardkeep.lightning import _writer
from shardkeep.lightning._contents import Packed, Stored
from shardkeep.lightning._places import PathLike


class Options(NamedTuple):
    """Those of `install`."""

    background: bool
    per_rank: Literal["own", "first"]


class Hook:
    """Its `METHODS` replace those of `owner.strategy`, which has it as `shardkeep_hook`."""

    METHODS: ClassVar[tuple[str, ...]]

    def __init__(self, owner: Any, is_sharded: bool, options: Options) -> None:
        strategy = owner.strategy
        self.strategy, self.is_sharded, self.options = strategy, is_sharded, options
        self._is_in_lightnings_save = self._skips_barrier = False
        strategy.shardkeep_hook = self
        for name in self.METHODS:
            setattr(strategy, name, getattr(self, name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Strategies that spawn their ranks send the Trainer to processes that start afresh."""
        vars(self).update(state)
        importlib.import_module(__package__).install(**self.options._asdict())

    def stock(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.strategy), name), self.strategy)

    @contextlib.contextmanager
    def in_lightnings_save(self) -> Iterator[None]:
        """Around `Trainer.save_checkpoint` and `Fabric.save`, which end with a barrier."""
        self._is_in_lightnings_save = True
        try:
            yield
        finally:
            self._is_in_lightnings_save = self._skips_barrier = False

    def save(self, collect: Callable[[], Packed], path: PathLike, background: bool) -> None:
        _writer.save(self.strategy, collect, path, background)
        self._skips_barrier = self._is_in_lightnings_save

    def barrier(self, *arguments: Any, **named: Any) -> None:
        """After a save the ranks have just met, and to meet again waits for the cores it uses."""
        skips, self._skips_barrier = self._skips_barrier, False
        if not skips:
            self.stock("barrier")(*arguments, **named)

    def open(self, path: Path) -> Stored:
        checkpointer = _writer.checkpointer_of(self.strategy)
        return Stored(checkpointer, path, self.strategy.world_size, self.options.per_rank)

    @staticmethod
    def refuse_options(storage_options: object) -> None:
        if storage_options is not None:
            raise Error(ErrorCode.UNSUPPORTED, "shardkeep.lightning takes no storage_options")
