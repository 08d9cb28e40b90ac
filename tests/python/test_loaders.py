"""The position of a data loader, on another number of ranks."""

import itertools

import torch.distributed as dist
from ranks import on_ranks, refusal
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep

SAMPLES = range(36)


def counting_loader():
    return StatefulDataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES))


def go_on(state, steps):
    """As the manual has it. The order is the same on any number of ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    order = list(DistributedSampler(SAMPLES, num_replicas=1, rank=0))
    loader = DataLoader(SAMPLES, 2, sampler=order[state["seen"] + rank :: ranks])
    seen = []
    for batch in itertools.islice(loader, steps):
        state["seen"] += len(batch) * ranks
        seen += batch.tolist()
    return seen


def save_positions(path):
    state, fresh = {"seen": 0, "data": counting_loader()}, counting_loader()
    running = iter(state["data"])
    next(running)
    seen = go_on(state, 3)
    shardkeep.save(state, path)
    shardkeep.load({"data": fresh}, path)
    assert next(iter(fresh)).equal(next(running))
    return seen


def load_positions(path):
    state = {"seen": 0, "data": counting_loader()}
    assert "'data'" in refusal("MISMATCH", shardkeep.load, state, path)
    assert shardkeep.load(state, path, per_rank="own_or_skip").missing == ["data"]
    assert len(list(state["data"])) == 6
    shardkeep.load({"data": (first := counting_loader())}, path, per_rank="first")
    assert len(list(first)) == 5
    return go_on(state, None)


def test_a_count_of_one_ranks_batches_is_refused_and_one_of_all_samples_goes_on(path):
    seen = on_ranks(2, save_positions, path) + on_ranks(3, load_positions, path)
    assert sorted(itertools.chain(*seen)) == list(SAMPLES)
