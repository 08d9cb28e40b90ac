import atexit
import gc
import os
import signal
import sys

import pytest
from tools import BUILD, ROOT

sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = f"{BUILD}/python:{ROOT}/tests/support"

# A shell starts a job in the background with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million lasting objects, which the garbage collector need not go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or nanobind would report what is frozen as leaked.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"
