"""Hugging Face Accelerate's `save_state` and `load_state`, on Shardkeep's engine.

To switch a job over::

    import shardkeep.accelerate

    shardkeep.accelerate.install()

Programs need only `install`, `uninstall` and `wait`. The other names are for the hook of a trainer
that is built on Accelerate, such as `shardkeep.transformers`.
"""

from shardkeep.accelerate._hooks import install, refuse_unfit, refuse_url, uninstall, wait
from shardkeep.accelerate._patches import Patches
from shardkeep.accelerate._random import random_state, set_random_state
from shardkeep.accelerate._saver import Saver
from shardkeep.accelerate._steps import Steps

__all__ = [
    "Patches",
    "Saver",
    "Steps",
    "install",
    "random_state",
    "refuse_unfit",
    "refuse_url",
    "set_random_state",
    "uninstall",
    "wait",
]
