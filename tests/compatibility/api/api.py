"""Uses the whole package, as a program that was written against a release.

Every rank of two calls `use_all`. It is only ever added to.
"""

import datetime
import fractions
import signal

import pytest
import torch
import torch.distributed as dist

import shardkeep


def state_of(rank):
    rows = torch.arange(4.0 * rank, 4.0 * rank + 4).view(2, 2)
    shard = shardkeep.Shard(
        tensor=rows, global_shape=(4, 2), offset=(2 * rank, 0), padded=False, changes_early=True
    )
    return {"w": shard, "own": shardkeep.PerRank(value=rank), "step": 5}


def use_names():
    codes = (
        "INVALID_ARGUMENT MISMATCH NOT_FOUND ALREADY_EXISTS CORRUPT REPLACED UNSUPPORTED STORAGE"
    )
    codes += " DEVICE OUT_OF_MEMORY TIMEOUT COMMUNICATION INTERRUPTED INTERNAL"
    for name in codes.split():
        error = shardkeep.Error(shardkeep.ErrorCode[name], "why")
        assert isinstance(error, RuntimeError)
        assert (error.code.name, str(error)) == (name, "why")
        assert (error.rank, error.key, error.file) == (None, None, None)
    assert shardkeep.__version__[0].isdigit()
    memory = shardkeep.memory_info()
    assert isinstance(memory, shardkeep.MemoryInfo)
    free, total = shardkeep.memory_info(device="cpu")
    assert 0 < min(free, memory.free) <= total == memory.total
    assert shardkeep.PerRank().value is None


def check_report(report):
    assert isinstance(report, shardkeep.Report)
    assert min(report.bytes, report.blocked, report.pool_peak) > 0
    assert (report.warnings, report.slowest_rank in (0, 1)) == ([], True)
    assert report.phases["plan"] >= 0


def use_calls(caller, rank, path, **more):
    """`caller` is the package or a Checkpointer."""
    seen = []
    options = {"compress": True, "check_replicas": True, "progress": seen.append, **more}
    state = state_of(rank)
    check_report(caller.save(state, path))
    check_report(caller.save(state=state, path=path, overwrite=True, **options))
    assert isinstance(seen[0], shardkeep.Progress)
    assert any(now.phase == "write" and now.bytes == now.total_bytes > 0 for now in seen)
    with pytest.raises(shardkeep.Error) as raised:
        caller.save_async(state, path)
    assert raised.value.code is shardkeep.ErrorCode.ALREADY_EXISTS
    saving = caller.save_async(state=state, path=path, lazy=True, overwrite=True, **options)
    assert isinstance(saving, shardkeep.Saving)
    saving.wait_staged()
    check_report(saving.wait())
    assert saving.done()

    column = torch.zeros(4, 1, dtype=torch.float64)
    wanted = {"w": shardkeep.Shard(column, (4, 2), (0, rank)), "own": shardkeep.PerRank(None)}
    report = caller.load(wanted, path)
    assert isinstance(report, shardkeep.LoadReport)
    assert (report.missing, report.unused, report.cast, report.padded) == ([], ["step"], ["w"], [])
    assert column.flatten().tolist() == list(range(rank, 8, 2))
    for per_rank, replicas in [("own", "auto"), ("own_or_skip", "read_each"), ("all", "read_once")]:
        options = {"per_rank": per_rank, "replicas": replicas, "progress": None, **more}
        caller.load(state=wanted, path=path, strict=False, cast=True, **options)
        assert wanted["own"].value == ([0, 1] if per_rank == "all" else rank)

    whole = caller.gather(tensor=state["w"], dst=1, **more)
    assert whole.flatten().tolist() == list(range(8)) if rank == 1 else whole is None
    assert (caller.gather(torch.ones(2), 0) is None) == (rank == 1)


def use_manager(checkpointer, rank, root):
    state = state_of(rank)
    assert shardkeep.Manager(root, 3).restore(state) is None
    manager = shardkeep.Manager(
        root=root,
        keep=1,
        keep_every=10,
        save_on_signals=[signal.SIGUSR1],
        checkpointer=checkpointer,
    )
    options = {"overwrite": True, "compress": True, "check_replicas": True, "progress": None}
    manager.save(10, state)
    manager.save_async(11, state).wait()
    manager.save_async(step=11, state=state, lazy=True, **options).wait()
    assert manager.save(step=12, state=state, **options).removed_steps == [11]
    assert (manager.steps(), manager.latest(), manager.save_requested()) == ([10, 12], 12, False)
    assert manager.path_of(step=12) == root / "step-12"
    assert manager.restore(state, 10) == 10
    options = {
        "strict": True,
        "cast": True,
        "per_rank": "own",
        "replicas": "auto",
        "progress": None,
    }
    assert manager.restore(state=state, step=None, fall_back=True, **options) == 12
    assert isinstance(manager.last_restore, shardkeep.RestoreReport)
    assert (manager.last_restore.damaged_steps, manager.last_restore.missing) == ([], [])
    swept = manager.sweep()
    assert isinstance(swept, shardkeep.SweepReport)
    assert (swept.files, swept.bytes, swept.warnings) == (0, 0, [])


def use_reading(folder):
    folder.mkdir()
    shardkeep.save({"step": 1}, folder / "alone", group=shardkeep.SINGLE_PROCESS)
    assert shardkeep.read(path=folder / "alone", progress=None) == {"step": 1}
    torch.save({"half": fractions.Fraction(1, 2)}, folder / "pickle.pt")
    half = shardkeep.read(str(folder / "pickle.pt"))["half"]
    assert isinstance(half, shardkeep.Opaque)
    assert (half.name, bool(half.arguments), half.state) == ("fractions.Fraction", True, None)


def use_pieces_for_hooks(rank, path):
    checkpointer = shardkeep.default_checkpointer(group=None, staging_bytes=None, timeout=60)
    assert checkpointer.agree(action="count", work=lambda: rank) == rank
    assert checkpointer.sum(number=rank + 1) == 3
    assert checkpointer.compare(values={"same": 1, "own": rank}) == ["own"] * rank
    boxes = [shardkeep.Shard(torch.full([1], at), (4,), (at,)) for at in (rank, rank + 2)]
    half = shardkeep.to_opaque(item=fractions.Fraction(1, 2))
    state = shardkeep.FlatState({"a.w": shardkeep.Shards(parts=boxes), "half": half})
    saving = checkpointer.save_async(state, path)
    saving.wait()
    assert saving.done_on_all_ranks()
    assert shardkeep.commit_time(path=path) > 0

    listing = shardkeep.inspect(path=path)
    assert isinstance(listing, shardkeep.Listing)
    assert listing == checkpointer.inspect(path=path)
    assert (listing.values, listing.keys) == (["half"], {"a.w": ("a.w",), "half": ("half",)})
    tensor = listing.tensors["a.w"]
    assert isinstance(tensor, shardkeep.TensorInfo)
    assert (tensor.dtype, tensor.shape) == (torch.int64, (4,))

    state = shardkeep.FlatState({"a.w": torch.zeros(4, dtype=torch.int64), "half": None})
    checkpointer.load(state, path)
    assert state["a.w"].tolist() == [0, 1, 2, 3]

    ones = shardkeep.Computed(
        compute=lambda: torch.ones(1), shape=(1,), dtype=torch.float32, device="cpu"
    )
    checkpointer.save({"c": shardkeep.Shard(ones, (2,), (rank,))}, f"{path}-computed")
    assert shardkeep.read(f"{path}-computed")["c"].tolist() == [1, 1]
    half = shardkeep.from_opaque(item=state["half"], allowed=[fractions.Fraction], on_refused=None)
    assert half == 0.5


class Name:
    def __init__(self, text):
        self.text = text


def use_types_names_and_exports(folder):
    shardkeep.register_type(cls=Name, encode=lambda name: name.text, decode=Name)
    manager = shardkeep.Manager(folder / "run", keep=1, keep_best=1, best="min", incremental=True)
    manager.save(1, {"old": {"w": torch.ones(2)}, "name": Name("a")}, metric=0.5, keep_others=True)
    assert (manager.best(), manager.metrics()) == (1, {1: 0.5})

    state = {"new": {"w": torch.zeros(2)}, "name": Name("")}
    shardkeep.load(state, manager.path_of(1), rename={r"^old\.": "new."})
    assert (state["new"]["w"].tolist(), state["name"].text) == ([1, 1], "a")
    assert list(shardkeep.read(manager.path_of(1), include=["old.*"])) == ["old"]
    shardkeep.export(source=manager.path_of(1), folder=folder / "final", key="old", overwrite=True)
    assert list(shardkeep.inspect(folder / "final").tensors) == ["w"]


def use_tiers(rank, folder):
    options = {"local": folder / f"node-{rank}", "copies": 2, "upload_every": 10}
    manager = shardkeep.Manager(folder / "run", **options)
    manager.save(1, {"step": 1})
    assert (manager.restore(None), manager.last_restore.lost_steps) == (1, [])
    manager.abandon_after(step=1)
    manager.upload_latest()
    assert manager.wait_uploaded().warnings == []
    assert shardkeep.read(manager.path_of(1)) == {"step": 1}


def use_all(folder):
    rank = dist.get_rank()
    use_names()
    use_calls(shardkeep, rank, folder / "a", group=None, staging_bytes=4 << 20, timeout=60)
    checkpointer = shardkeep.Checkpointer(
        group=dist.group.WORLD, staging_bytes=None, timeout=datetime.timedelta(minutes=5), threads=1
    )
    use_calls(checkpointer, rank, str(folder / "b"))
    use_manager(checkpointer, rank, folder / "run")
    shardkeep.Checkpointer(shardkeep.SINGLE_PROCESS).release()
    use_reading(folder / f"rank-{rank}")
    use_pieces_for_hooks(rank, folder / "c")
    use_types_names_and_exports(folder / "d")
    use_tiers(rank, folder / "e")
    return "the whole API works"
