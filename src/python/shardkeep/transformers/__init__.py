"""The checkpoints of Hugging Face's Trainer, on Shardkeep's engine.

To switch a job over::

    import shardkeep.transformers

    shardkeep.transformers.install()
"""

from shardkeep.transformers._hooks import install, uninstall, wait

__all__ = ["install", "uninstall", "wait"]
