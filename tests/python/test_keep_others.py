"""A save beside files that are not its own."""

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from ranks import refusal

import shardkeep


def test_only_a_checkpoint_is_replaced(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    torch.save({"epoch": 1}, tmp_path / "meta.pt")
    others = set(tmp_path.iterdir())
    dcp.save({"x": 0}, checkpoint_id=tmp_path, no_dist=True)
    for number in (1, 2):
        refusal("ALREADY_EXISTS", shardkeep.save, {"x": number}, tmp_path, keep_others=True)
        shardkeep.save({"x": number}, tmp_path, keep_others=True, overwrite=True)
        assert shardkeep.read(tmp_path) == {"x": number}
    assert others < set(tmp_path.iterdir())
    assert not [*tmp_path.glob("*.distcp"), *tmp_path.glob(".metadata")]


def test_other_files_need_no_overwrite(tmp_path):
    torch.save({"lr": 1}, tmp_path / "scheduler.pt")
    refusal("ALREADY_EXISTS", shardkeep.save, {"x": 1}, tmp_path)
    shardkeep.save({"x": 1}, tmp_path, keep_others=True)
    assert shardkeep.read(tmp_path) == {"x": 1}
    assert (tmp_path / "scheduler.pt").exists()
