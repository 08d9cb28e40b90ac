import os
import signal
import sys

import pytest
from tools import BUILD, ROOT

sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = f"{BUILD}/python:{ROOT}/tests/support"

# A shell starts a job in the background with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"
