"""The checkpoints of Lightning's Trainer and Fabric, on Shardkeep's engine.

To switch a job over, call this before it makes its Trainer or Fabric::

    import shardkeep.lightning

    shardkeep.lightning.install()
"""

from typing import TYPE_CHECKING, Any

from shardkeep.lightning._install import install, uninstall
from shardkeep.lightning._writer import wait

if TYPE_CHECKING:
    from shardkeep.lightning._tiered import TieredCheckpoint

__all__ = ["TieredCheckpoint", "install", "uninstall", "wait"]


def __getattr__(name: str) -> Any:
    """The callback's base class is from whichever of Lightning's packages the program imports."""
    if name != "TieredCheckpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardkeep.lightning._tiered import TieredCheckpoint

    return TieredCheckpoint
