import os
import sys

import pytest
from tools import BUILD, ROOT

sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = f"{BUILD}/python:{ROOT}/tests/support"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"
