import shutil

import pytest
from tools import DATA


@pytest.fixture
def llama(tmp_path):
    return shutil.copytree(DATA / "hf-llama-tiny", tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
