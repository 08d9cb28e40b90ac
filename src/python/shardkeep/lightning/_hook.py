"""What the hooks of a Trainer and of a Fabric have in common."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from shardkeep import Error, ErrorCode
from shardkeep.lightning import _writer
from shardkeep.lightning._contents import Stored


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
        strategy.shardkeep_hook = self
        for name in self.METHODS:
            setattr(strategy, name, getattr(self, name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Strategies that spawn their ranks send the Trainer to processes that start afresh."""
        vars(self).update(state)
        importlib.import_module(__package__).install(**self.options._asdict())

    def stock(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.strategy), name), self.strategy)

    def open(self, path: Path) -> Stored:
        checkpointer = _writer.checkpointer_of(self.strategy)
        return Stored(checkpointer, path, self.strategy.world_size, self.options.per_rank)

    @staticmethod
    def refuse_options(storage_options: object) -> None:
        if storage_options is not None:
            raise Error(ErrorCode.UNSUPPORTED, "shardkeep.lightning takes no storage_options")
