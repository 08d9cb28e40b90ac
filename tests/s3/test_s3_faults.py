"""Throttling, broken connections, lost replies, rivals and damage."""

import concurrent.futures
import itertools
import json
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import stores
from proxy import CUT_REPLY, CUT_REQUEST, LOSE_REPLY, error_reply
from ranks import refusal

import shardkeep

on_both = pytest.mark.parametrize("server", stores.PORTS)
DENIED = error_reply(403, "AccessDenied")


def version(number, mib=0):
    return {"w": np.arange(64 + (mib << 17), dtype=np.int64) * number, "number": number}


def version_at(url, mib=0):
    state = version(0, mib)
    shardkeep.load(state, url)
    assert np.array_equal(state["w"], version(state["number"], mib)["w"])
    return state["number"]


def is_commit(request):
    return request.method == "PUT" and request.name == "manifest"


def once(matches, fault):
    """A rule that strikes the first request that `matches`."""
    count = itertools.count()
    return lambda request: fault if matches(request) and next(count) == 0 else None


def save_alone(state, url, **options):
    return shardkeep.Checkpointer().save(state, url, **options)


@on_both
def test_a_run_goes_on_when_a_third_of_all_requests_fail(folder, proxy):
    faults = [CUT_REQUEST, CUT_REPLY, LOSE_REPLY, error_reply(503, "SlowDown")]
    faults += [error_reply(500, "InternalError"), error_reply(429, "TooManyRequests")]
    turns, struck = itertools.cycle(faults), set()
    chance = random.Random(int(os.environ.get("SHARDKEEP_TEST_SEED", 1)))

    def rule(request):
        kind = (request.method, request.target, request.headers.get("range"))
        if "uploads" in request.query or chance.random() > 1 / 3 or kind in struck:
            return None
        struck.add(kind)
        return next(turns)

    proxy.rule = rule
    manager = shardkeep.Manager(folder / "run", keep=1)
    for step in (1, 2):
        assert manager.save(step, version(step, 40)).warnings == []
        assert version_at(folder / f"run/step-{step}", 40) == step
    assert len(struck) > 2 * len(faults)
    assert {name.split("/")[1] for name in folder.names()} == {"step-2"}
    assert folder.uploads() == []


@on_both
@pytest.mark.parametrize(
    "fault", [LOSE_REPLY, error_reply(200, "InternalError")], ids=["lost", "an error in a 200"]
)
def test_the_end_of_an_upload_is_tried_again(folder, proxy, fault):
    proxy.rule = once(
        lambda request: request.method == "POST" and "uploadId" in request.query, fault
    )
    shardkeep.save(version(1, 9), folder / "a")
    assert version_at(folder / "a", 9) == 1


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("fault", [LOSE_REPLY, error_reply(409, "ConditionalRequestConflict")])
def test_a_commit_whose_reply_is_lost_or_is_a_conflict_succeeds(folder, proxy, overwrite, fault):
    if overwrite:
        shardkeep.save(version(1), folder / "a")
    proxy.take_log()
    proxy.rule = once(is_commit, fault)
    shardkeep.save(version(2), folder / "a", overwrite=overwrite)
    commits = list(filter(is_commit, proxy.log))
    assert [request.status for request in commits] in ([200, 412], [409, 200])
    assert all(("if-match" if overwrite else "if-none-match") in c.headers for c in commits)
    assert version_at(folder / "a") == 2
    assert len(folder.names()) == 3


def test_a_commit_whose_outcome_cannot_be_learnt_removes_nothing(folder, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    shardkeep.save(version(1), folder / "a")
    proxy.take_log()
    proxy.rule = lambda request: LOSE_REPLY if any(map(is_commit, proxy.log)) else None
    shown = refusal("STORAGE", shardkeep.save, version(2), folder / "a", overwrite=True)
    assert "either what it held before or the whole new checkpoint" in shown
    assert "DELETE" not in [request.method for request in proxy.log]
    proxy.rule = lambda request: None
    assert version_at(folder / "a") == 2


@on_both
def test_whichever_request_is_refused_the_old_or_the_new_stands_and_uploads_are_aborted(
    folder, proxy
):
    shardkeep.save(version(1, 9), folder / "a")
    standing = 1
    for number in itertools.count():
        count, before = itertools.count(), folder.names()
        proxy.rule = lambda request: DENIED if next(count) == number else None  # noqa: B023
        try:
            shardkeep.save(version(number + 2, 9), folder / "a", overwrite=True)
            possible = {number + 2}
        except shardkeep.Error as error:
            is_unknown = "either what it held before" in str(error)
            possible = {standing, number + 2} if is_unknown else {standing}
            assert is_unknown or folder.names() == before
        proxy.rule = lambda request: None
        standing = version_at(folder / "a", 9)
        assert standing in possible
        assert folder.uploads() == []
        if next(count) <= number:
            break
    assert number > 15


@on_both
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_writers_that_commit_at_once_one_wins_and_the_other_leaves_nothing(
    folder, proxy, overwrite
):
    if overwrite:
        shardkeep.save(version(9), folder / "a")
    both = threading.Barrier(2, timeout=60)
    proxy.rule = lambda request: both.wait() and None if is_commit(request) else None
    with concurrent.futures.ThreadPoolExecutor() as pool:
        saves = [
            pool.submit(save_alone, version(n), folder / "a", overwrite=overwrite) for n in (0, 1)
        ]
    errors = [save.exception() for save in saves]
    assert errors[version_at(folder / "a")] is None
    assert [error.code.name for error in errors if error] == ["ALREADY_EXISTS"]
    assert len(folder.names()) == 3


def test_a_store_that_ignores_conditions_is_found_out_and_serves_one_writer(folder, proxy):
    folder.bucket = "careless"
    folder.client.create_bucket(Bucket="careless")
    everything = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    everything["Resource"] = ["arn:aws:s3:::careless", "arn:aws:s3:::careless/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everything]})
    folder.client.put_bucket_policy(Bucket="careless", Policy=policy)

    def ignore_conditions(request):
        for name in ["if-match", "if-none-match", "authorization"]:  # The last signs the others.
            request.headers.pop(name, None)
        if request.method == "PUT" and request.name.startswith("pending") and rivals:
            save_alone(rivals.pop(), folder / "b")

    rivals, proxy.rule = [], ignore_conditions
    for number in (1, 2):
        [warning] = shardkeep.save(version(number), folder / "a", overwrite=True).warnings
        assert "ignores conditional writes" in warning
        assert version_at(folder / "a") == number
    rivals.append(version(3))
    refusal("ALREADY_EXISTS", shardkeep.save, version(4), folder / "b")
    assert version_at(folder / "b") == 3


def test_a_save_that_another_host_sweeps_at_any_point_commits_whole_or_fails(folder, proxy):
    """The claim is made to name no process here, so the sweep takes the save for dead."""
    outcomes = set()
    for number in itertools.count():
        run, count, swept = f"run-{number}", itertools.count(), []
        proxy.rule = lambda request: None
        shardkeep.Manager(folder / run).save(1, version(1))

        def sweep_first(request, run=run, count=count, number=number, swept=swept):
            if next(count) != number:
                return
            for name in folder.names(f"{run}/step-1/claim"):
                folder.put(name, b"elsewhere")
            own = shardkeep.Checkpointer()
            swept.append(shardkeep.Manager(folder / run, checkpointer=own).sweep())

        proxy.rule = sweep_first
        try:
            shardkeep.save(version(2), folder / f"{run}/step-1", overwrite=True)
            expected = 2
        except shardkeep.Error:
            expected = 1
        proxy.rule = lambda request: None
        assert version_at(folder / f"{run}/step-1") == expected
        outcomes.add(expected)
        if not swept:
            break
    assert outcomes == {1, 2}


def test_a_sweep_spares_a_save_whose_commit_may_be_on_its_way(folder, proxy):
    shardkeep.Manager(folder / "run").save(1, version(1))
    committed = []

    def sweep_and_then_fail(request):
        if committed:
            return DENIED  # So the save can undo nothing.
        if is_commit(request):
            for name in folder.names("run/step-1/claim"):
                folder.put(name, b"elsewhere")
            shardkeep.Manager(folder / "run", checkpointer=shardkeep.Checkpointer()).sweep()
            committed.append(True)
        return None

    proxy.rule = sweep_and_then_fail
    refusal("STORAGE", shardkeep.save, version(2), folder / "run/step-1", overwrite=True)
    proxy.rule = lambda request: None
    assert version_at(folder / "run/step-1") == 2


def test_an_empty_page_that_is_not_the_last_does_not_hide_a_run(folder, proxy):
    shardkeep.Manager(folder / "run").save(1, version(1))
    page = "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    proxy.rule = lambda request: (200, {}, page) if "max-keys" in request.query else None
    assert shardkeep.Manager(folder / "run").steps() == [1]


def test_keys_in_a_url_are_refused_and_not_repeated():
    message = refusal("INVALID_ARGUMENT", shardkeep.save, {}, "s3://KEY:very/hidden@bucket/run")
    assert "takes no credentials" in message
    assert "hidden" not in message


@on_both
def test_the_next_save_clears_the_uploads_of_a_job_that_crashed(folder, proxy):
    program = "import numpy, shardkeep, sys\n"
    program += "shardkeep.Manager(sys.argv[1]).save(1, {'w': numpy.ones(40 << 20, 'u1')})"
    proxy.rule = lambda request: job.kill() if request.query.get("partNumber") == "2" else None
    with subprocess.Popen([sys.executable, "-c", program, folder / "run"]) as job:
        assert job.wait() == -9
    assert len(folder.uploads()) == 1
    shardkeep.Manager(folder / "run").save(2, version(2))
    assert folder.uploads() == []
    assert folder.names("run/step-1") == []


@pytest.mark.parametrize("kind", ["manifest", "index", "data"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "removed"])
def test_a_damaged_object_is_named_and_the_run_falls_back(folder, kind, harm):
    manager = shardkeep.Manager(folder / "run")
    for step in (1, 2):
        manager.save(step, version(step))
    [name] = folder.names(f"run/step-2/{kind}")
    contents = bytearray(folder.get(name))
    contents[20] ^= 1
    folder.remove(name)
    if harm != "removed":
        folder.put(name, contents[:-1] if harm == "cut" else contents)
    assert name in refusal("CORRUPT", shardkeep.load, version(0), folder / "run/step-2")
    state = version(0)
    assert manager.restore(state, fall_back=True) == state["number"] == 1


def test_a_checkpoint_that_is_replaced_before_its_data_flows_is_loaded_anew(folder, proxy):
    shardkeep.save(version(1), folder / "a")
    rivals = [version(2)]

    def replace(request):
        if request.method == "GET" and request.name.startswith("data-") and rivals:
            save_alone(rivals.pop(), folder / "a", overwrite=True)

    proxy.rule = replace
    assert version_at(folder / "a") == 2


@pytest.mark.parametrize(
    "reply", [(200, {}, "<html>Sign in</html>"), (404, {}, "Not Found"), DENIED], ids=str
)
def test_a_run_never_starts_afresh_because_the_store_does_not_answer_as_one(folder, proxy, reply):
    proxy.rule = lambda request: reply
    refusal("STORAGE", shardkeep.Manager(folder / "run").restore, version(0))
    proxy.rule = lambda request: None
    assert "bucket" in refusal("STORAGE", shardkeep.Manager("s3://typo/run").restore, version(0))
