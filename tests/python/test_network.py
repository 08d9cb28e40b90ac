"""How ranks find each other, and what happens when one dies, is stuck or is late."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refusal
from tools import ROOT, run

import shardkeep
from shardkeep import _core
from shardkeep._runtime import _addresses
from shardkeep._runtime._gloo import GlooNetwork


def error_of(work, *arguments, **options):
    with pytest.raises(shardkeep.Error) as raised:
        work(*arguments, **options)
    assert raised.value.code.name == "COMMUNICATION"
    return raised.value.rank, str(raised.value)


def await_files(folder, count):
    while len(list(folder.glob("done*"))) < count:
        time.sleep(0.02)


def vanish(checkpointer):
    """Closes this rank's connections without a word, as its death would."""
    for link in checkpointer._calls._gloo._links.values():
        link.close()


def lose_each_rank_in_turn(folder):
    errors = []
    for lost in range(dist.get_world_size()):
        checkpointer = shardkeep.Checkpointer()
        if dist.get_rank() == lost:
            vanish(checkpointer)
        else:
            errors.append((lost, *error_of(checkpointer.save, {"n": 1}, folder / "c")))
        dist.barrier()
    return errors


def test_any_rank_that_is_lost_is_named_by_all_others(tmp_path):
    for errors in on_ranks(7, lose_each_rank_in_turn, tmp_path):
        assert len(errors) == 6
        for lost, rank, message in errors:
            assert rank == lost
            assert f"rank {lost} has died" in message


def keep_silent(folder, silent):
    checkpointer = shardkeep.Checkpointer(timeout=1)
    if dist.get_rank() == silent:
        await_files(folder, 7)
    elif dist.get_rank() in (4, 6, 7, 1):  # Its neighbours: the others' time is up before theirs.
        time.sleep(1)
    error = error_of(checkpointer.save, {"n": 1}, folder / "c")
    assert "out of use" in refusal("COMMUNICATION", checkpointer.save, {}, folder / "c")
    (folder / f"done{dist.get_rank()}").touch()
    return error


def test_a_silent_rank_is_named_by_all_and_not_the_ranks_that_wait_for_it(tmp_path):
    ((rank, message),) = set(on_ranks(8, keep_silent, tmp_path, 5))
    assert rank == 5
    assert "outcome is unknown and nothing was deleted: rank 5 has not answered" in message
    assert not (tmp_path / "c").exists()


def be_late_once(folder):
    state = {"w": shardkeep.Shard(torch.ones(1), [3], [dist.get_rank()])}
    checkpointer = shardkeep.default_checkpointer()
    manager = shardkeep.Manager(folder / "run", save_on_signals=[signal.SIGTERM])
    manager.save(1, state)
    if dist.get_rank() == 1:
        await_files(folder, 2)
    assert error_of(shardkeep.save, state, folder / "late", timeout=0.5)[0] == 1
    (folder / f"done{dist.get_rank()}").touch()
    assert not manager.save_requested()
    manager.save_async(2, state).wait()
    return manager.steps(), checkpointer.sum(1)


def test_saving_goes_on_after_a_rank_was_late_once(tmp_path):
    assert on_ranks(3, be_late_once, tmp_path) == [([1, 2], 3)] * 3


def be_late_for_a_tiered_save(folder):
    rank = dist.get_rank()
    state = {"w": shardkeep.Shard(torch.ones(1), [3], [rank])}
    shardkeep.save(state, folder / "first")
    hasty = shardkeep.default_checkpointer(timeout=2)
    options = {"local": folder / f"node-{rank}", "upload_every": 9, "checkpointer": hasty}
    manager = shardkeep.Manager(folder / "run", **options)
    manager.save(1, state)
    if rank == 1:
        await_files(folder, 2)
    assert error_of(manager.save, 2, state)[0] == 1
    (folder / f"done{rank}").touch()
    shardkeep.save(state, folder / "again")
    manager.save(2, state)
    return manager.steps()


def test_a_local_tier_goes_on_after_a_rank_was_late_once(tmp_path):
    assert on_ranks(3, be_late_for_a_tiered_save, tmp_path) == [[1, 2]] * 3
    assert shardkeep.Manager(tmp_path / "run").steps() == [2]


def never_come(folder):
    if dist.get_rank() == 2:
        await_files(folder, 3)
    else:
        rank, message = error_of(shardkeep.save, {}, folder / "c", timeout=3)
        (folder / f"done{dist.get_rank()}").touch()
        assert (rank, "rank 2 has not arrived" in message) == (2, True)
        assert "SINGLE_PROCESS" in message
    shardkeep.save({"n": 1}, folder / "c")


def test_a_rank_that_misses_the_first_call_is_named_and_the_next_call_works(tmp_path):
    on_ranks(4, never_come, tmp_path)
    assert shardkeep.read(tmp_path / "c") == {"n": 1}


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


def watch_signals_and_gather(folder):
    shardkeep.save({}, folder / "c")
    before = count_descriptors()
    manager = shardkeep.Manager(folder / "run", save_on_signals=[signal.SIGTERM])
    manager.save_requested()
    for_signals = count_descriptors() - before
    for root in (0, 5):
        joined = shardkeep.gather(torch.tensor([dist.get_rank()]), dst=root)
        assert joined is None or joined.tolist() == list(range(12))
    return for_signals, count_descriptors() - before


def test_signals_take_no_more_connections_and_a_gather_keeps_at_most_two(tmp_path):
    for for_signals, for_gathers in on_ranks(12, watch_signals_and_gather, tmp_path):
        assert for_signals == 0
        assert for_gathers <= 2


@contextlib.contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    for file in files[:count]:
        os.close(file)
    try:
        yield
    finally:
        for file in files[count:]:
            os.close(file)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def run_out_of_descriptors(folder):
    def save_with(spare):
        limit = spare_descriptors(spare) if dist.get_rank() == 1 else contextlib.nullcontext()
        with limit, pytest.raises(shardkeep.Error, match="Too many open files") as raised:
            shardkeep.save({"n": shardkeep.PerRank(1)}, folder / "c")
        return raised.value.rank

    while_connecting = save_with(4)
    shardkeep.save({}, folder / "first")
    return while_connecting, save_with(0)


def test_a_rank_that_runs_out_of_descriptors_is_an_error_on_all(tmp_path):
    assert on_ranks(3, run_out_of_descriptors, tmp_path) == [(1, 1)] * 3


def drop_checkpointers_at_once(path):
    for _ in range(20):
        shardkeep.Checkpointer()
    shardkeep.save({"step": 7}, path)


def test_a_rank_that_drops_a_new_checkpointer_does_not_cut_off_a_slower_one(path):
    on_ranks(4, drop_checkpointers_at_once, path)
    assert shardkeep.read(path) == {"step": 7}


@pytest.mark.parametrize("ghosts", [[], [0], [1, 2]])
@pytest.mark.parametrize("late", [0, 2])
def test_ranks_meet_on_a_store_in_which_an_earlier_try_of_the_job_was_cut_short(ghosts, late):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    stale = dist.PrefixStore("0", dist.PrefixStore("shardkeep", store))
    for rank in ghosts:
        stale.add(f"entered/{rank}", 1)
        stale.add("arrived/count", 1)
    results = {}

    def meet_twice(rank):
        own = store.clone()
        time.sleep(0.1 * (rank == late))
        for turn in range(2):
            network = GlooNetwork(own, rank, 3, 60)
            total = _core.Session(network, 0, 0, 60_000).sum(2**63 + rank)
            results[rank, turn] = (total, network.ranks_on_host, network)

    threads = [threading.Thread(target=meet_twice, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result[:2] for result in results.values()] == [(2**63 + 3, 3)] * 6


@pytest.mark.parametrize(
    ("variables", "host", "all_are_here", "expected"),
    [
        ({}, "10.0.0.1", True, "127.0.0.1"),
        ({}, "10.0.0.1", False, "10.0.0.1"),
        ({}, "127.0.1.1", False, "10.2.0.1"),
        ({"NCCL_SOCKET_IFNAME": "eth"}, "10.2.0.1", False, "10.1.0.1"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "10.2.0.1", False, "10.0.0.1"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, "10.2.0.1", False, "10.1.0.1"),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth1"}, "10.2.0.1", True, "10.0.0.1"),
    ],
)
def test_the_choice_of_an_address(variables, host, all_are_here, expected, monkeypatch):
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.1.0.1"}
    interfaces |= {"eth1": "10.0.0.1", "ib1": "fe80::1%ib1", "ib0": "10.2.0.1"}
    monkeypatch.setattr(_core, "network_interfaces", lambda: list(interfaces.items()))
    monkeypatch.setattr("socket.gethostname", lambda: host)
    monkeypatch.setattr("os.environ", variables)
    assert _addresses.choose_address(all_are_here) == expected


def test_two_hosts_whose_names_resolve_to_nothing(tmp_path):
    job = ROOT / "tests/python/on_two_hosts.py"
    run(
        ROOT / "tests/scale/two-hosts",
        2,
        "env",
        f"PYTHONPATH={':'.join(sys.path)}",
        sys.executable,
        job,
        tmp_path,
    )
    assert [shardkeep.read(tmp_path / name) for name in ("unset", "nccl")] == [{"n": 1}] * 2
