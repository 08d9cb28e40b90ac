"""The checkpoints in golden/v1 are as they were, and those that Python wrote load exactly."""

import collections
import hashlib
from pathlib import Path

import numpy as np
import torch
from ranks import describe
from tools import convert, inspect

import shardkeep

GOLDEN = Path(__file__).parent / "golden/v1"


def plain_state():
    return {
        "tags": [
            {1, 2},
            frozenset(["a"]),
            (b"\0python:set", 1),
            collections.deque([1, 2], maxlen=5),
            collections.OrderedDict(b=1, a=2),
            collections.Counter("abb"),
            1.5 - 2j,
            bytearray(b"xy"),
            Path("/data/train"),
            torch.device("cpu"),
            torch.bfloat16,
            np.float32(0.25),
            2**100,
        ],
        "order": {"z": 1, 25: 2, "25": 3, "a": None},
        "array": np.arange(6, dtype=np.int16).reshape(2, 3),
        "tensors": [torch.arange(3.0), (torch.tensor(True),)],
    }


def own_value():
    return {"tensor": torch.arange(2, dtype=torch.uint8), "array": np.ones(2)}


def model_and_optimizer():
    model = torch.nn.Linear(2, 3)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    return model, torch.optim.SGD(groups, lr=0.25, momentum=0.5)


def test_no_golden_file_has_changed():
    lines = (GOLDEN / "SHA256SUMS").read_text().splitlines()
    files = [path for path in GOLDEN.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
    assert sorted(lines) == sorted(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(GOLDEN)}"
        for path in files
    )


def test_the_tools_read_each_of_them(tmp_path):
    folders = [manifest.parent for manifest in GOLDEN.rglob("manifest")]
    assert len(folders) >= 5
    for folder in folders:
        inspect("verify", folder)
        convert(folder, tmp_path / folder.name, "--ranks", 2)
        inspect("diff", folder, tmp_path / folder.name)


def test_values_and_arrays_keep_their_types():
    state = shardkeep.read(GOLDEN / "python")
    assert describe({key: state[key] for key in plain_state()}) == describe(plain_state())
    assert list(state["order"]) == list(plain_state()["order"])
    assert describe(state["own"].value) == describe([own_value()])


def test_what_came_from_a_pickle_stays_opaque():
    kind, looped = shardkeep.read(GOLDEN / "python")["opaque"]
    assert (kind.name, looped.name) == ("fractions.Fraction", "argparse.Namespace")
    assert looped.state.keys() == {"rate", "itself"}
    assert looped.state["rate"] == 0.5


def test_a_fresh_optimizer_gets_its_state():
    model, optimizer = model_and_optimizer()
    optimizer.param_groups[1]["lr"] = 0
    shardkeep.load({"model": model, "optimizer": optimizer}, GOLDEN / "python")
    assert model.weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert model.bias.tolist() == [6, 7, 8]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2, 2]] * 3
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [3, 3, 3]
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.5]
