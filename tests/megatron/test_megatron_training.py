"""A real GPTModel and distributed optimizer, through save_checkpoint and load_checkpoint."""

import sys

import pytest
import torch
import torch.distributed as dist
from megatron_on_cpu import (
    MODEL,
    check,
    fill,
    forbid_object_collectives,
    make_trainer,
    resume,
    set_checkpoint_flags,
)
from ranks import on_ranks, refusal
from tools import convert, entries

DENSE = f"{MODEL} --bf16"
MOE = f"{DENSE} --num-experts 4 --moe-token-dispatcher-type alltoall"
TRACKER = "latest_checkpointed_iteration.txt"


def layout(tp=1, pp=1, ep=1):
    return (
        f" --tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}"
        f" --expert-model-parallel-size {ep}"
    )


def start(flags, hooked):
    """Without Apex or Transformer Engine, only an optimizer that has stepped can be loaded."""
    import shardkeep.megatron

    if hooked:
        shardkeep.megatron.install()
    model, optimizer, scheduler = make_trainer(flags)
    optimizer.step()
    if hooked:
        forbid_object_collectives()
    return model, optimizer, scheduler


def save(flags, run, hooked=True):
    from megatron.training import async_utils, checkpointing

    model, optimizer, scheduler = start(f"{flags} --save {run} --save-interval 1", hooked)
    optimizer.step()
    scheduler.step(4)
    fill(model, optimizer)
    checkpointing.save_checkpoint(7, model, optimizer, scheduler, 99)
    if "--async-save" in flags:
        for parameter in model[0].parameters():
            parameter.data.zero_()
        assert not (run / "latest_checkpointed_iteration.txt").exists()
        dist.barrier()
        while not async_utils.is_empty_async_queue():
            async_utils.maybe_finalize_async_save()


def load(flags, run, hooked=True):
    model, optimizer, scheduler = trainer = start(flags, hooked)
    set_checkpoint_flags(load=str(run))
    assert resume(trainer) == (7, 99)
    check(model, optimizer)
    assert scheduler.num_steps == 4
    for part in optimizer.chained_optimizers:
        assert {state["step"].item() for state in part.optimizer.state.values()} == {2}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    on_ranks(4, save, DENSE + layout(tp=2, pp=2), run)
    return run


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(4, layout(tp=2, pp=2)), (4, layout(tp=4)), (4, layout(pp=4)), (4, ""), (1, "")],
    ids=["same", "tp4", "pp4", "dp4", "alone"],
)
def test_a_dense_model_loads_exactly_in_any_layout(dense, ranks, flags):
    assert (dense / "iter_0000007/manifest").exists()
    on_ranks(ranks, load, DENSE + flags, dense)


@pytest.mark.parametrize(
    ("saved", "loads"),
    [
        (
            (4, layout(tp=2, pp=2)),
            [(4, layout(tp=4)), (4, layout(pp=4)), (4, ""), (1, ""), (4, layout(ep=2))],
        ),
        ((4, layout(ep=2)), [(1, ""), (2, layout(ep=2))]),
    ],
)
def test_experts_load_exactly_with_and_without_expert_parallelism(path, saved, loads):
    on_ranks(saved[0], save, MOE + saved[1], path)
    for ranks, flags in loads:
        on_ranks(ranks, load, MOE + flags, path)


def test_an_async_save_of_ranges_that_cut_rows_is_tracked_once_it_has_ended(path):
    flags = f"{MODEL} --add-qkv-bias --qk-layernorm"
    on_ranks(3, save, f"{flags} --async-save --use-persistent-ckpt-worker", path)
    moments = entries(path / "iter_0000007")[
        "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc1.weight"
    ]
    assert moments["shape"] == [4, 96, 32]
    on_ranks(2, load, flags + layout(tp=2), path)


@pytest.mark.parametrize(
    ("form", "flags"), [("", ""), (" --dist-ckpt-optim-fully-reshardable", layout(tp=2))]
)
def test_what_stock_megatron_saved_still_loads(path, form, flags):
    on_ranks(2, save, DENSE + form, path, False)
    assert (path / "iter_0000007/.metadata").exists()
    on_ranks(2, load, DENSE + flags, path)


def test_stock_megatron_loads_ours_once_it_is_converted(dense, path):
    convert(dense, path / "iter_0000007", "--to", "dcp", "--tp", 2)
    (path / "latest_checkpointed_iteration.txt").write_text("7")
    on_ranks(2, load, DENSE + layout(tp=2), path, False)


def refuse_without_msc(url):
    assert "--enable-msc" in refusal("UNSUPPORTED", save, DENSE, url)


def load_and_delete(url):
    from megatron.training import checkpointing

    load(f"{DENSE} --enable-msc", url)
    checkpointing._async_delete_checkpoint_impl(url, 7, False)  # For --save-retain-interval.


def test_a_run_in_a_bucket_loads_in_another_layout(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_ranks(1, refuse_without_msc, folder / "run")
    on_ranks(2, save, f"{DENSE} --enable-msc {layout(tp=2)}", folder / "run")
    assert {"run/iter_0000007/manifest", "run/latest_train_state.pt"} <= set(folder.names())
    on_ranks(1, load_and_delete, folder / "run")
    assert folder.names("run/iter_") == []
    assert list(tmp_path.iterdir()) == []


def start_with_tier(flags, base, nodes, changes=()):
    from nvidia_resiliency_ext.checkpointing.local.ckpt_managers import local_manager

    import shardkeep.megatron

    shardkeep.megatron.install(local=True, upload_every=8)
    local = base / f"node-{nodes[dist.get_rank()]}"
    flags += f" --save {base}/run --save-interval 100 --non-persistent-ckpt-type local"
    trainer = start(f"{flags} --non-persistent-local-ckpt-dir {local}", True)
    set_checkpoint_flags(**{"load": str(base / "run")} | dict(changes))
    manager = local_manager.LocalCheckpointManager(
        str(local), repl_strategy=None
    )  # As pretrain does.
    sys.last_value = RuntimeError("so that the job ends as by a crash")
    return trainer, {"checkpointing_context": {"local_checkpoint_manager": manager}}


def save_locally(flags, base, nodes):
    from megatron.training import async_utils, checkpointing

    (model, optimizer, scheduler), context = start_with_tier(flags, base, nodes)
    optimizer.step()
    fill(model, optimizer)
    for iteration in 5, 6, 7:
        checkpointing.save_checkpoint(
            iteration, model, optimizer, scheduler, 99, non_persistent_ckpt=iteration > 5, **context
        )
        async_utils.maybe_finalize_async_save(blocking=True)


def load_locally(flags, base, nodes, changes=()):
    trainer, context = start_with_tier(flags, base, nodes, changes)
    loaded = resume(trainer, **context)
    check(*trainer[:2])
    return loaded


def test_local_checkpoints_survive_a_node_and_load_in_another_layout(tmp_path):
    in_background = " --async-save --use-persistent-ckpt-worker"
    on_ranks(4, save_locally, DENSE + layout(tp=2, pp=2) + in_background, tmp_path, [0, 1, 2, 3])
    assert not list(tmp_path.glob("run/tiered/step-*"))
    assert on_ranks(3, load_locally, DENSE, tmp_path, [3, 0, 2]) == [(7, 99)] * 3
    assert on_ranks(2, load_locally, DENSE + layout(tp=2), tmp_path, [0, 2]) == [(5, 99)] * 2
    assert on_ranks(2, load_locally, DENSE, tmp_path, [0, 1], {"ckpt_step": 6}) == [(6, 99)] * 2
    assert (
        "install(local=True)"
        in on_ranks(1, refusal, "INVALID_ARGUMENT", load, DENSE, tmp_path / "run")[0]
    )
    (tmp_path / "run/iter_0000005").rename(tmp_path / "iter_0000005")
    (tmp_path / f"run/{TRACKER}").rename(tmp_path / TRACKER)
    changes = {"save": str(tmp_path / "new"), "pretrained_checkpoint": str(tmp_path)}
    assert on_ranks(2, load_locally, DENSE, tmp_path, [0, 1], changes) == [(7, 99)] * 2


def finetune(base):
    """The weights that it asks for are in another run, and its own run has later steps."""
    from megatron.training import checkpointing

    changes = {"load": str(base / "base"), "finetune": True}
    trainer, context = start_with_tier(DENSE, base, [0], changes)
    assert resume(trainer, **context)[0] == 0
    check(trainer[0])
    checkpointing.save_checkpoint(1, *trainer, 5, non_persistent_ckpt=True, **context)
    set_checkpoint_flags(load=str(base / "run"), finetune=False)
    assert resume(trainer, **context) == (1, 5)


def save_other_weights_locally(base):
    from megatron.training import checkpointing

    trainer, context = start_with_tier(DENSE, base, [0])
    checkpointing.save_checkpoint(9, *trainer, 99, non_persistent_ckpt=True, **context)


def test_finetuning_takes_the_run_that_it_names_and_not_a_local_step(dense, tmp_path):
    (tmp_path / "base").symlink_to(dense)
    on_ranks(1, save_other_weights_locally, tmp_path)
    on_ranks(1, finetune, tmp_path)


def with_parts_for_a_weight(are_views, work, *arguments):
    """As fused layers do, each attention gives two parts in place of one weight."""
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.utils import make_tp_sharded_tensor_for_checkpoint

    stock = ColumnParallelLinear.sharded_state_dict

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = stock(self, prefix, sharded_offsets, metadata)
        if prefix.endswith("linear_qkv."):
            del state[f"{prefix}weight"]
            for name, part in zip(
                "ab", self.weight.tensor_split([len(self.weight) // 4]), strict=True
            ):
                if not are_views and dist.get_rank() == 0:
                    part = part.view_as(part).as_subclass(OtherKind)
                state[prefix + name] = make_tp_sharded_tensor_for_checkpoint(
                    part, prefix + name, prepend_offsets=sharded_offsets
                )
        return state

    def fuse(self, state, prefix, *more):
        if f"{prefix}a" in state:
            state[f"{prefix}weight"] = torch.cat([state.pop(prefix + name) for name in "ab"])
        torch.nn.Module._load_from_state_dict(self, state, prefix, *more)

    ColumnParallelLinear.sharded_state_dict = sharded_state_dict
    ColumnParallelLinear._load_from_state_dict = fuse
    work(*arguments)


class OtherKind(torch.Tensor):
    """Where its elements are is not for the hook to know."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_views_in_place_of_a_fused_weight_load_in_another_layout(path):
    on_ranks(3, with_parts_for_a_weight, True, save, DENSE, path)
    key = "optimizer.state.exp_avg.decoder.layers.self_attention.linear_qkv"
    assert [entries(path / "iter_0000007")[f"{key}.{part}"]["shape"][1] for part in "ab"] == [
        16,
        48,
    ]
    on_ranks(2, with_parts_for_a_weight, True, load, DENSE + layout(tp=2), path)


def test_a_weight_that_one_rank_cannot_place_keeps_megatrons_own_form_on_all(path):
    on_ranks(2, with_parts_for_a_weight, False, save, DENSE + layout(pp=2), path)
    names = entries(path / "iter_0000007")
    assert not [name for name in names if name.startswith("optimizer.state.")]
    on_ranks(2, with_parts_for_a_weight, False, load, DENSE + layout(pp=2), path)
