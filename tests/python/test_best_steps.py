"""A Manager keeps the steps with the best metrics."""

import shutil

import torch
import torch.distributed as dist
from ranks import on_ranks, refusal

import shardkeep


def test_the_best_steps_stay_across_restarts_and_background_saves(tmp_path):
    for step, accuracy in enumerate([0.25, 0.75, 0.5, 0.125, 0.625, 0.0], 1):
        manager = shardkeep.Manager(tmp_path / "run", keep=1, keep_best=2, best="max")
        metric = torch.tensor(accuracy, requires_grad=True)
        manager.save_async(step, {"step": step}, metric=metric)
    assert manager.metrics() == {2: 0.75, 5: 0.625, 6: 0.0}
    assert shardkeep.read(manager.path_of(manager.best())) == {"step": 2}

    shutil.copytree(manager.path_of(5), tmp_path / "other/step-5")
    assert shardkeep.Manager(tmp_path / "other").metrics() == {5: 0.625}
    shutil.rmtree(manager.path_of(2))
    assert manager.best() == 5


def test_a_step_that_proved_damaged_is_not_the_best(tmp_path):
    manager = shardkeep.Manager(tmp_path, keep=2, keep_best=1)
    for step in (1, 2):
        manager.save(step, {"step": step}, metric=-step)
    next(manager.path_of(2).glob("data-*")).write_bytes(b"")
    assert manager.restore({"step": None}, fall_back=True) == 1
    assert manager.best() == 1


def test_bad_options_are_refused(tmp_path):
    assert "'min', 'max'" in refusal("INVALID_ARGUMENT", shardkeep.Manager, tmp_path, best="low")
    assert "keeps all" in refusal(
        "INVALID_ARGUMENT", shardkeep.Manager, tmp_path, None, keep_best=1
    )


def save_with_metrics(root):
    rank, manager = dist.get_rank(), shardkeep.Manager(root, keep=5, keep_best=1)
    by_step = {1: [1, 2, 6], 2: [None, None, 4], 3: [0.1] * 3, 4: [0, float("nan"), 0]}
    reports = [manager.save(step, {"x": 1}, metric=each[rank]) for step, each in by_step.items()]
    assert [len(report.warnings) for report in reports] == [0, 0, 0, 1]
    for bad in ("0.5", torch.ones(2)):
        metric = bad if rank == 1 else 0
        assert "rank 1" in refusal("INVALID_ARGUMENT", manager.save, 5, {"x": 1}, metric=metric)
    other = shardkeep.Manager(root, keep=5, keep_best=1, best="max" if rank else "min")
    assert "different calls" in refusal("INVALID_ARGUMENT", other.save, 5, {"x": 1})
    return manager.steps(), manager.metrics(), manager.best()


def test_the_metric_is_the_mean_over_the_ranks_that_give_one(tmp_path):
    expected = ([1, 2, 3, 4], {1: 3.0, 2: 4.0, 3: 0.1}, 3)
    assert on_ranks(3, save_with_metrics, tmp_path) == [expected] * 3
