"""Background saves, Ctrl-C, threads and the end of the process."""

import gc
import os
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refusal
from tools import run

import shardkeep


def test_what_changes_after_the_call_is_not_saved_and_the_tensors_are_let_go(path):
    state = {"w": torch.ones(1 << 22), "losses": [1.0]}
    saving = shardkeep.save_async(state, path)
    state["w"] += 1
    state["losses"].append(2.0)
    storage = torch.multiprocessing.reductions.StorageWeakRef(state.pop("w").untyped_storage())
    gc.collect()
    assert storage.expired()
    assert saving.wait().bytes > 4 << 22
    assert saving.done()
    stored = shardkeep.read(path)
    assert (stored["w"].max(), stored["losses"]) == (1, [1.0])


@pytest.mark.parametrize("optimizer_is_in_the_state", [True, False])
def test_a_lazy_save_is_captured_before_the_next_step(path, optimizer_is_in_the_state):
    model = torch.nn.Module()
    model.weights = torch.nn.Parameter(torch.ones(1 << 24))
    model.register_buffer("running", torch.ones(1 << 20))
    model.weights.grad = torch.ones(1 << 24)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = {"model": model} | ({"optimizer": optimizer} if optimizer_is_in_the_state else {})
    saving = shardkeep.save_async(state, path, lazy=True, staging_bytes=4 << 20)
    model.running += 1
    optimizer.step()
    saving.wait()
    stored = shardkeep.read(path)["model"]
    assert (stored["weights"].min(), stored["running"].max(), model.weights.max()) == (1, 1, 0)
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks


def test_a_lazy_save_keeps_its_tensors_alive_and_later_calls_wait_for_it(path):
    shardkeep.save_async({"w": torch.ones(1 << 24)}, path, lazy=True, staging_bytes=4 << 20)
    state = {"w": torch.zeros(1 << 24)}
    shardkeep.load(state, path)
    assert state["w"].min() == 1


def test_a_background_failure_is_raised_by_wait_and_logged_and_the_next_save_works(path, caplog):
    def sabotage(progress):
        if progress.phase == "commit" and path.exists():
            path.rename(path.with_name("moved"))

    saving = shardkeep.save_async({"w": torch.ones(9)}, path, progress=sabotage)
    assert "were removed" in refusal("STORAGE", saving.wait)
    assert "were removed" in caplog.text
    shardkeep.save({"w": 1}, path)
    assert shardkeep.read(path) == {"w": 1}


def save_behind_much_else(state, path):
    """Lazily, so that `state` is captured only once 256 MiB have been written."""
    first = {"a": torch.ones(1 << 20).expand(64, 1 << 20)}
    return shardkeep.save_async(first | state, path, lazy=True, staging_bytes=4 << 20)


@pytest.mark.parametrize(
    "change", [lambda w: w[5].add_(1), lambda w: w.data.mul_(2)], ids=["counted", "uncounted"]
)
def test_a_lazy_save_fails_if_a_tensor_changes_before_it_is_captured(path, change):
    weights = torch.ones(1 << 20)
    saving = save_behind_much_else({"z": weights}, path)
    change(weights)
    assert "'z' was changed" in refusal("INVALID_ARGUMENT", saving.wait)
    assert not path.exists()


def test_a_lazy_save_captures_an_array_at_once_and_a_storage_before_it_is_freed(path):
    weights, array = torch.ones(1 << 20), torch.ones(1 << 20).numpy()
    saving = save_behind_much_else({"y": array, "z": weights}, path)
    array[5] = 2
    weights.untyped_storage().resize_(0)
    saving.wait()
    stored = {"y": None, "z": None}
    shardkeep.load(stored, path)
    assert (stored["y"] == 1).all()
    assert (stored["z"] == 1).all()
    assert not vars(weights.untyped_storage())


def test_a_lazy_save_lets_go_of_its_tensors_once_they_are_captured(path):
    state = {"w": torch.ones(1 << 20)}
    storage = torch.multiprocessing.reductions.StorageWeakRef(state["w"].untyped_storage())
    saving = shardkeep.save_async(state, path, lazy=True)
    state.clear()
    saving.wait_staged()
    assert storage.expired()
    saving.wait()


FAILING = """
import multiprocessing, resource, sys, numpy, shardkeep
Process = multiprocessing.get_context("fork").Process
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))
def start(): return shardkeep.save_async(dict(w=numpy.ones(1 << 18)), sys.argv[1])
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("start()", 1),
        ("start(); sys.exit(7)", 7),
        ("p = Process(target=start); p.start(); p.join(); sys.exit(3 * p.exitcode)", 3),
    ],
)
def test_a_failure_that_nobody_waits_for_fails_the_process(path, ending, status):
    shown = run(sys.executable, "-c", FAILING + ending, path, status=status).stderr
    assert "nobody waited for failed" in shown


def test_a_failure_that_nobody_waits_for_fails_the_next_save_and_no_other(path):
    ending = """
start()
try: shardkeep.save(dict(n=1), sys.argv[1])
except shardkeep.Error as error: print(error.code.name, error)
shardkeep.save(dict(n=2), sys.argv[1])
"""
    shown = run(sys.executable, "-c", FAILING + ending, path).stdout
    assert shown.startswith("STORAGE")
    assert "an earlier save that nobody waited for failed" in shown
    assert shardkeep.read(path) == {"n": 2}


def test_progress_is_told_and_a_callback_that_raises_leaves_a_warning(tmp_path):
    seen = []
    report = shardkeep.save({"w": torch.ones(1000)}, tmp_path / "a", progress=seen.append)
    assert shardkeep.Progress("write", 4000, 4000) in seen
    assert list(report.phases) == ["plan", "write", "commit"]
    report = shardkeep.save({}, tmp_path / "b", progress=lambda _: 1 / 0)
    assert "division by zero" in report.warnings[0]


def test_many_saves_leave_no_threads_descriptors_or_handles(path):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    state = {"w": torch.ones(1000)}
    shardkeep.save(state, path)
    before = count()
    handles = [weakref.ref(shardkeep.save_async(state, path, overwrite=True)) for _ in range(30)]
    shardkeep.load(state, path)
    assert count() <= before
    assert not any(handle() for handle in handles)


def test_other_threads_run_during_a_call_and_take_their_turn(tmp_path):
    entered, answered = threading.Event(), threading.Event()

    def other():
        entered.wait()
        answered.set()
        shardkeep.save({"n": 2}, tmp_path / "b")

    thread = threading.Thread(target=other)
    thread.start()
    shardkeep.save({"n": 1}, tmp_path / "a", progress=lambda _: (entered.set(), answered.wait(60)))
    assert answered.is_set()
    thread.join()
    assert [shardkeep.read(tmp_path / name)["n"] for name in "ab"] == [1, 2]


def endless():
    """16 GiB, which takes seconds to write."""
    return {"w": torch.ones(1 << 20).expand(1 << 12, 1 << 20)}


def press_ctrl_c_once_writing():
    pressed = []

    def press(progress):
        if progress.phase == "write" and not pressed:
            pressed.append(os.kill(os.getpid(), signal.SIGINT))

    return press


@pytest.mark.parametrize("save", [shardkeep.save, shardkeep.save_async])
def test_ctrl_c_stops_a_save_and_leaves_the_old_checkpoint(path, save):
    options = {"staging_bytes": 4 << 20, "overwrite": True}
    shardkeep.save({"w": 1}, path)
    files = sorted(path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        save(endless(), path, progress=press_ctrl_c_once_writing(), **options)
    shardkeep.save({"w": 2}, path.with_name("next"), **options)
    assert (shardkeep.read(path), sorted(path.iterdir())) == ({"w": 1}, files)


def interrupt_one_rank(path):
    if dist.get_rank() == 0:
        return refusal("INTERRUPTED", shardkeep.save, endless(), path), shardkeep.save({}, path)
    with pytest.raises(KeyboardInterrupt):
        shardkeep.save(endless(), path, progress=press_ctrl_c_once_writing())
    return shardkeep.save({}, path)


def test_ctrl_c_on_one_rank_stops_all_and_they_can_save_again(path):
    assert "rank 1: interrupted" in on_ranks(2, interrupt_one_rank, path)[0][0]


def interrupt_a_wait_for_a_straggler(path):
    shardkeep.save({"n": 1}, path)
    for call in [lambda: shardkeep.save({}, f"{path}2"), lambda: shardkeep.load({"n": 0}, path)]:
        dist.barrier()
        if dist.get_rank() == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                call()
        else:
            time.sleep(1)
            assert "rank 0: interrupted" in refusal("INTERRUPTED", call)
    shardkeep.save({}, f"{path}2")


def test_ctrl_c_while_waiting_for_a_slower_rank_stops_that_one_too(path):
    on_ranks(2, interrupt_a_wait_for_a_straggler, path)


def interrupt_a_wait_for_nobody(path):
    checkpointer = shardkeep.Checkpointer()
    manager = shardkeep.Manager(path.parent, save_on_signals=[signal.SIGTERM])
    if dist.get_rank() == 0:
        for call in [
            lambda: checkpointer.save({}, path),
            manager.save_requested,
            shardkeep.Checkpointer,
        ]:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                call()
        path.touch()
    while not path.exists():
        time.sleep(0.05)


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_comes(path):
    on_ranks(2, interrupt_a_wait_for_nobody, path)


def test_ctrl_c_in_wait_leaves_the_save_running(path):
    go_on = threading.Event()

    def hold(progress):
        if progress.phase == "commit":
            go_on.wait(60)
            saving.done()

    saving = shardkeep.save_async({"n": 1}, path, progress=hold)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        saving.wait()
    go_on.set()
    saving.wait()
    assert shardkeep.read(path) == {"n": 1}


def test_a_signal_handler_that_saves_during_a_save_is_refused(path):
    before = signal.signal(signal.SIGINT, lambda *_: shardkeep.save({}, path.with_name("inner")))
    try:
        press = press_ctrl_c_once_writing()
        message = refusal("INVALID_ARGUMENT", shardkeep.save, endless(), path, progress=press)
    finally:
        signal.signal(signal.SIGINT, before)
    assert "set a flag" in message


def test_the_interpreter_waits_for_a_save_and_a_forked_child_does_not(path):
    script = f"""
import multiprocessing, os, sys, time, numpy, shardkeep
slow = lambda progress: time.sleep(0.1)
saving = shardkeep.save_async({{"w": numpy.ones(1 << 20)}}, "{path}", lazy=True, progress=slow)
if os.fork() == 0:
    shardkeep.save({{"child": 1}}, "{path}-child")
    sys.exit()
assert os.wait()[1] == 0
start = lambda: shardkeep.save_async({{"worker": 1}}, "{path}-worker", progress=slow)
worker = multiprocessing.get_context("fork").Process(target=start)
worker.start()
assert "torch" not in sys.modules
"""
    assert run(sys.executable, "-Wignore", "-c", script).stderr == ""
    assert shardkeep.read(path)["w"].sum() == 1 << 20
    assert shardkeep.read(f"{path}-child") == {"child": 1}
    assert shardkeep.read(f"{path}-worker") == {"worker": 1}
