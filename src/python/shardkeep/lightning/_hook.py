"""What the hooks of a Trainer and of a Fabric have in common."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar

from shardkeep import Error, ErrorCode


class Hook:
    """Its `METHODS` replace those of `owner.strategy`, which has it as `shardkeep_hook`."""

    METHODS: ClassVar[tuple[str, ...]]

    def __init__(self, owner: Any, is_sharded: bool, background: bool) -> None:
        strategy = owner.strategy
        self.strategy, self.is_sharded, self.background = strategy, is_sharded, background
        strategy.shardkeep_hook = self
        for name in self.METHODS:
            setattr(strategy, name, getattr(self, name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Strategies that spawn their ranks send the Trainer to processes that start afresh."""
        vars(self).update(state)
        importlib.import_module(__package__).install(background=self.background)

    def stock(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.strategy), name), self.strategy)

    @staticmethod
    def refuse_options(storage_options: object) -> None:
        if storage_options is not None:
            raise Error(ErrorCode.UNSUPPORTED, "shardkeep.lightning takes no storage_options")
