"""The checkpoints of Lightning's Trainer and Fabric, on Shardkeep's engine.

To switch a job over, call this before it makes its Trainer or Fabric::

    import shardkeep.lightning

    shardkeep.lightning.install()
"""

from shardkeep.lightning._install import install, uninstall
from shardkeep.lightning._writer import wait

__all__ = ["install", "uninstall", "wait"]
