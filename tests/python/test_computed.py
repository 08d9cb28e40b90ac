"""Tensors that a save makes only while it copies them."""

import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refusal

import shardkeep
from shardkeep import Computed, Shard


def whole(compute, shape, dtype=torch.float32):
    return Shard(Computed(compute, shape, dtype), shape, [0] * len(shape))


@pytest.mark.parametrize("lazy", [False, True])
def test_one_is_alive_at_a_time_and_none_is_made_after_the_call(path, lazy):
    shape, alive, made = (1500, 2048), weakref.WeakSet(), []

    def maker(number):
        def compute():
            tensor = torch.arange(1500.0 * 2048).view(shape) + number
            alive.add(tensor.untyped_storage())
            made.append(len(alive))
            return tensor

        return compute

    state = {f"w{number}": whole(maker(number), shape) for number in range(6)}
    saving = shardkeep.save_async(state | {"plain": torch.ones(2)}, path, lazy=lazy)
    count = len(made)
    saving.wait()
    assert made == [1] * count
    assert not alive
    stored = shardkeep.read(path)
    assert all(torch.equal(stored[f"w{number}"], maker(number)()) for number in range(6))


def save_columns(path):
    rank, values = dist.get_rank(), torch.arange(12.0).view(3, 4)
    own = Computed(lambda: values[:, 2 * rank : 2 * rank + 2], (3, 2), torch.float32)
    state = {"cut": Shard(own, (3, 4), (0, 2 * rank)), "copies": whole(lambda: values[1], (4,))}
    shardkeep.save(state | {"scalar": whole(lambda: values[2, 3], ())}, path, check_replicas=True)


def test_views_replicas_and_scalars_are_stored_as_tensors_are(path):
    on_ranks(2, save_columns, path)
    stored = shardkeep.read(path)
    assert stored["cut"].flatten().tolist() == list(range(12))
    assert (stored["copies"].tolist(), stored["scalar"].item()) == ([4, 5, 6, 7], 11)


@pytest.mark.parametrize(
    ("compute", "words"), [(lambda: torch.ones(3), "float32 [3]"), (lambda: 1 / 0, "by zero")]
)
def test_one_that_cannot_be_made_fails_the_save(path, compute, words):
    with pytest.raises(shardkeep.Error) as raised:
        shardkeep.save({"w": whole(compute, (2,))}, path)
    assert "'w'" in str(raised.value)
    assert words in str(raised.value)
    assert shardkeep.commit_time(path) is None


def test_a_load_refuses_it(path):
    state = {"w": whole(lambda: torch.ones(2), (2,))}
    shardkeep.save(state, path)
    assert "cannot be loaded" in refusal("INVALID_ARGUMENT", shardkeep.load, state, path)
