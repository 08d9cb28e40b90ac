"""torchtitan's checkpoint manager, on Shardkeep's engine.

To switch a job over, take `CheckpointManager` from here in the file that makes its configuration::

    from shardkeep.torchtitan import CheckpointManager

    config.checkpointer = CheckpointManager.Config(interval=500)

The import fails unless torchtitan has the version that the manager fits.
"""

import torchtitan

from shardkeep import Error, ErrorCode

_TESTED = "0.4"

if not torchtitan.__version__.startswith(f"{_TESTED}."):
    raise Error(
        ErrorCode.UNSUPPORTED,
        f"shardkeep.torchtitan fits torchtitan {_TESTED}, and this is {torchtitan.__version__}",
    )

from shardkeep.torchtitan._manager import CheckpointManager  # noqa: E402

__all__ = ["CheckpointManager"]
