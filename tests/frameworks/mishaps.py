"""What can happen to a hook's save in the background, at a moment that a test chooses."""

import contextlib
import os
import shutil
import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import on_ranks

import shardkeep


@contextlib.contextmanager
def before_the_commit(act):
    """Saves that start in this context call `act(path)` when their data is written."""
    save_async = shardkeep.Checkpointer.save_async

    def watched(self, state, path, **options):
        def progress(now):
            if now.phase == "commit":
                act(path)

        return save_async(self, state, path, progress=progress, **options)

    with mock.patch.object(shardkeep.Checkpointer, "save_async", watched):
        yield


@contextlib.contextmanager
def held_saves():
    """They are not committed until the event is set, or the context ends."""
    go = threading.Event()
    try:
        with before_the_commit(lambda _: go.wait(200)):
            yield go
    finally:
        go.set()


def failing_saves():
    return before_the_commit(lambda path: shutil.rmtree(path, ignore_errors=True))


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def until_killed(size, work, *arguments):
    with pytest.raises(AssertionError, match="ended with -9"):
        on_ranks(size, work, *arguments)
