"""Python jobs on a bucket, and what their calls cost in requests."""

import concurrent.futures
import os
import pathlib
import time

import numpy as np
import pytest
import stores
import torch
import torch.distributed as dist
from proxy import error_reply, round_trips
from ranks import describe, on_ranks
from tools import DATA
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from transformers import LlamaForCausalLM

import shardkeep

MIB = 1 << 20


def whole():
    return torch.randn(4096, 4096, generator=torch.Generator().manual_seed(1))


def placed(tensor, placement):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)


def train(root, staging_bytes=0):
    own = shardkeep.Checkpointer(staging_bytes=staging_bytes)
    manager = shardkeep.Manager(root, keep=1, checkpointer=own)
    manager.save(1, {"w": placed(-whole(), Shard(0))}, compress=True)
    return manager.save_async(2, {"w": placed(whole(), Shard(0))}).wait().pool_peak


def resume(root, placement):
    state = {"w": placed(torch.zeros(4096, 4096), placement)}
    assert shardkeep.Manager(root).restore(state) == 2
    assert torch.equal(state["w"].to_local(), placed(whole(), placement).to_local())


def data_in(requests):
    return [r for r in requests if r.method == "GET" and r.name.startswith("data-")]


@pytest.mark.parametrize("server", stores.PORTS)
def test_a_run_resumes_in_any_layout_and_fetches_each_byte_about_once(folder, proxy):
    on_ranks(2, train, folder / "run")
    assert {name.split("/")[1] for name in folder.names()} == {"step-2"}
    for ranks, placement in [(3, Shard(1)), (2, Replicate())]:
        proxy.take_log()
        on_ranks(ranks, resume, folder / "run", placement)
        assert sum(request.reply_bytes for request in proxy.log) < 1.05 * 64 * MIB


def test_the_smallest_pool_will_do(folder):
    assert max(on_ranks(2, train, folder / "run", 4 * MIB)) <= 4 * MIB
    on_ranks(1, resume, folder / "run", Shard(0))


def test_a_checkpoint_that_is_copied_either_way_loads_unchanged(folder, tmp_path):
    state = {"w": torch.arange(10.0), "rest": [1, "two"]}
    shardkeep.save(state, tmp_path / "a")
    assert describe(shardkeep.read(folder.upload(tmp_path / "a", "a"))) == describe(state)
    shardkeep.save(state, pathlib.Path(folder / "b"))
    assert describe(shardkeep.read(folder.download("b", tmp_path / "b"))) == describe(state)
    assert abs(shardkeep.commit_time(folder / "b") - time.time()) < 600
    assert shardkeep.commit_time(folder / "c") is None


def test_a_live_model_and_a_checkpoint_are_exported_from_and_to_a_bucket(folder, tmp_path):
    model = LlamaForCausalLM.from_pretrained(DATA / "hf-llama-tiny")
    shardkeep.export(model, folder / "live")
    shardkeep.save({"model": model}, folder / "step")
    shardkeep.export(folder / "step", folder / "stored", config=folder / "live")
    for name in ["live", "stored"]:
        assert len(folder.names(f"{name}/")) == 3
        copied = LlamaForCausalLM.from_pretrained(folder.download(name, tmp_path / name))
        assert describe(copied.state_dict()) == describe(model.state_dict())


def test_small_tensors_share_requests_and_one_key_costs_only_its_own_bytes(folder, proxy):
    state = {f"e{number}": np.full(1024, number, np.float32) for number in range(20_000)}
    shardkeep.save(state, folder / "a")
    assert len(proxy.take_log()) <= 100
    blank = {name: np.zeros(1024, np.float32) for name in state}
    shardkeep.load(blank, folder / "a")
    assert describe(blank) == describe(state)
    assert len(proxy.take_log()) <= 50  # So two ranks that each have half of every tensor need 100.

    assert list(shardkeep.inspect(folder / "a").tensors) != []
    assert data_in(proxy.take_log()) == []
    assert shardkeep.read(folder / "a", include=["e77"])["e77"][0] == 77
    assert 4096 in [request.reply_bytes for request in data_in(proxy.log)]
    assert len(data_in(proxy.log)) <= 6  # With the footer and the pages, and the notes on types.


def test_a_load_waits_for_six_round_trips_before_its_data_flows(folder, proxy):
    shardkeep.save({"w": whole(), "step": 1}, folder / "a")
    proxy.take_log()
    proxy.latency = 0.05
    shardkeep.load({"w": torch.empty(4096, 4096), "step": 0}, folder / "a")
    first = min(request.start for request in proxy.log if request.reply_bytes > MIB)
    assert round_trips([request for request in proxy.log if request.end <= first]) <= 6


@pytest.mark.parametrize("server", ["seaweedfs"])  # It takes small objects faster.
def test_a_listing_goes_past_a_thousand_names(folder):
    shardkeep.Manager(folder / "run").save(5, {"step": 5})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: folder.put(f"run/log {number}", b""), range(1005)))
    assert shardkeep.Manager(folder / "run").steps() == [5]


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_child_gets_a_client_of_its_own(folder):
    shardkeep.save({"step": 1}, folder / "a")
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if shardkeep.commit_time(folder / "a") else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("server", stores.PORTS)
def test_an_incremental_save_sends_only_what_changed(folder, proxy):
    state = {"frozen": torch.randn(5 * MIB), "trained": torch.randn(6 * MIB)}
    manager, sent = shardkeep.Manager(folder / "run", keep=1, incremental=True), []
    for step in range(4):
        state["trained"] += 1
        manager.save_async(step, state).wait()
        sent.append(sum(request.body_bytes for request in proxy.take_log()) // MIB)
        assert describe(shardkeep.read(manager.path_of(step))) == describe(state)
    assert sent == [44, 44, 24, 24]
    denied = error_reply(403, "AccessDenied")
    proxy.rule = lambda request: denied if "x-amz-copy-source" in request.headers else None
    assert "fetched and sent again" in manager.save(4, state).warnings[0]
    assert describe(shardkeep.read(manager.path_of(4))) == describe(state)
    assert {name.split("/")[1] for name in folder.names()} == {"step-4"}
    assert folder.uploads() == []


def save_through_nodes(root, base):
    rank = dist.get_rank()
    own = {"frozen": whole()[rank::2].clone(), "trained": torch.zeros(5000)}
    state = {
        name: shardkeep.Shard(x[None], (2, *x.shape), (rank, *[0] * x.dim()))
        for name, x in own.items()
    }
    local = base / f"node-{rank}"
    manager = shardkeep.Manager(root, keep=2, incremental=True, local=local, upload_every=2)
    for step in range(1, 6):
        own["trained"].fill_(step)
        manager.save_async(step, state)
    assert manager.wait_uploaded().warnings == []


def restore_through_nodes(root, local):
    state = {"frozen": torch.empty(2, 2048, 4096), "trained": torch.empty(2, 5000)}
    assert shardkeep.Manager(root, local=local, copies=1).restore(state) == 5
    assert torch.equal(state["frozen"][1], whole()[1::2])
    assert state["trained"].eq(5).all()


def test_a_local_tier_uploads_to_a_bucket_and_reads_from_it_only_what_it_lacks(
    folder, proxy, tmp_path
):
    on_ranks(2, save_through_nodes, folder / "run", tmp_path)
    assert {name.split("/")[1] for name in folder.names()} == {"run-id", "step-4", "step-5"}
    assert sum(request.body_bytes for request in proxy.take_log()) // MIB == 64
    on_ranks(1, restore_through_nodes, folder / "run", tmp_path / "node-1")
    assert data_in(proxy.take_log()) == []
    max(tmp_path.glob("node-1/*/step-5*/data-*"), key=lambda file: file.stat().st_size).unlink()
    on_ranks(1, restore_through_nodes, folder / "run", tmp_path / "node-1")
    assert sum(request.reply_bytes for request in data_in(proxy.log)) // MIB == 32
    assert folder.uploads() == []
