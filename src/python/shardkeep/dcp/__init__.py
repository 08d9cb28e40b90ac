"""The functions of `torch.distributed.checkpoint` (DCP), on Shardkeep's engine.

To switch a program over::

    import shardkeep.dcp

    shardkeep.dcp.install()

`save`, `async_save` and `load` have DCP's signatures, and also work with nothing patched. They
raise an exception that is both a `CheckpointException` and a `shardkeep.Error`.
"""

from shardkeep.dcp._hooks import install, uninstall
from shardkeep.dcp._load import load
from shardkeep.dcp._save import async_save, save

__all__ = ["async_save", "install", "load", "save", "uninstall"]
