"""A real GPTModel and distributed optimizer with megatron.core alone, in and between releases."""

import functools
import os
import subprocess
import sys
from importlib import import_module
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing as stock
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel, transformer
from megatron.core.dist_checkpointing import ShardedTensor, serialization, state_dict_utils
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron_on_cpu import (
    WORDS,
    check,
    fill,
    make_gpt,
    metadata,
    pretend_the_host_is_a_gpu,
    release,
)
from ranks import on_ranks, refusal
from tools import CACHE, ROOT, entries

import shardkeep.megatron as ours

FORM = "distrib_optim_sharding_type"
OLDEST = str(CACHE / "megatron-0.15.0")  # scripts/test installs it.


def gated_gpt(**options):
    config = transformer.TransformerConfig(gated_linear_unit=True, **options)
    return make_gpt(config, WORDS + 8 * config.tensor_model_parallel_size)  # With other padding.


def latent_gpt(is_fused, **options):
    ranks = {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_pos_emb_head_dim": 4}
    config = transformer.MLATransformerConfig(
        qk_head_dim=8, v_head_dim=8, rope_type="rope", qk_layernorm=True, **ranks, **options
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        multi_latent_attention=True, qk_layernorm=True, normalization="RMSNorm"
    )
    attention = spec.submodules.self_attention
    attention.submodules.core_attention = IdentityOp  # Megatron's own needs Transformer Engine.
    if is_fused:  # As --mla-down-proj-fusion does with Transformer Engine's layers.
        attention.module = multi_latent_attention.FusedMLASelfAttention
        attention.submodules.linear_qkv_down_proj = tensor_parallel.ColumnParallelLinear
    gpt = GPTModel(config, spec, WORDS, 64, position_embedding_type="rope")
    assert any("qkv_down" in name for name, _ in gpt.named_parameters()) == is_fused
    return gpt


def start(tp, make):
    pretend_the_host_is_a_gpu()
    parallel_state.initialize_model_parallel(tp)
    gpt = make(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=8,
        normalization="RMSNorm",
        tensor_model_parallel_size=tp,
        use_cpu_initialization=True,
    )
    buffers = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = [distributed.DistributedDataParallel(gpt.config, buffers, gpt)]
    adam = optimizer.get_megatron_optimizer(
        optimizer.OptimizerConfig(lr=0.01, use_distributed_optimizer=True), model
    )
    adam.step()
    return model, adam


def state_of(model, adam, form, is_loading):
    facts = {FORM: form, "chained_optim_avoid_prefix": True, "checkpoint_version": 3.0}
    options = {"metadata": metadata(**facts)}
    weights = model[0].module.sharded_state_dict(**options)
    moments = adam.sharded_state_dict(weights, is_loading=is_loading, **options)
    return {"model": weights, "optimizer": moments}


def save(path, tp, forms, hooked=True, is_async=False, make=gated_gpt):
    if hooked:
        ours.install()
    else:  # Or each rank would start a server for it, which outlives a rank that fails.
        import_module(
            f"{stock.__name__}.strategies.filesystem_async"
        )._results_queue = SimpleQueue()
    model, adam = start(tp, make)
    fill(model, adam)
    for form in forms:
        (path / form).mkdir(parents=True, exist_ok=True)
        state = state_of(model, adam, form, False) | {"iteration": 7}
        options = {"async_sharded_save": is_async, "content_metadata": {FORM: form}}
        request = stock.save(state, str(path / form), **options)
        if is_async:
            queue = ours.AsyncQueue()
            queue.schedule_async_request(request)
            queue.close()


def load(paths, tp, make=gated_gpt):
    ours.install()
    model, adam = start(tp, make)
    for path in map(str, paths):
        state = state_of(model, adam, stock.load_content_metadata(path)[FORM], True)
        for parameter in model[0].parameters():
            parameter.data.fill_(1)
        for moments in adam.chained_optimizers[0].optimizer.state.values():
            moments["exp_avg"].fill_(1)
        loaded = stock.load(state, path, serialization.get_default_load_sharded_strategy(path))
        model[0].load_state_dict(loaded["model"], strict=False)  # Fused layers add extra state.
        adam.load_state_dict(loaded["optimizer"])
        assert loaded["iteration"] == 7
        check(model, adam)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_model_and_its_optimizer_load_in_another_layout(path, is_async):
    on_ranks(2, save, path, 2, ["fully_reshardable"], True, is_async)
    assert (path / "fully_reshardable/manifest").exists()
    on_ranks(3, load, [path / "fully_reshardable"], 1)


def test_fused_latent_attention_loads_fused_or_not_in_another_layout(path):
    fused, plain = (functools.partial(latent_gpt, is_fused) for is_fused in (True, False))
    on_ranks(3, save, path, 1, ["fully_reshardable"], True, False, fused)
    for make in fused, plain:
        on_ranks(2, load, [path / "fully_reshardable"], 2, make)


def save_in_oldest(path):
    assert release() == (0, 15)
    on_ranks(2, load, [path / "newest/fully_reshardable"], 1)
    on_ranks(2, save, path / "hooked", 1, ["fully_reshardable"])
    forms = ["dp_reshardable", "fully_reshardable", "fully_sharded_model_space"]
    on_ranks(4, save, path / "stock", 2, forms, False)


def test_checkpoints_pass_between_this_release_and_the_oldest(path):
    on_ranks(2, save, path / "newest", 2, ["fully_reshardable"])
    program = (
        "import older_megatron, os, pathlib, sys, test_megatron_releases as tests;"
        "os.environ['SHARDKEEP_TEST_PRELOAD'] = f'older_megatron {tests.__name__}';"
        "tests.save_in_oldest(pathlib.Path(sys.argv[1]))"
    )
    imports = f"{os.environ['PYTHONPATH']}:{ROOT}/tests/megatron"
    variables = os.environ | {"SHARDKEEP_TEST_MEGATRON": OLDEST, "PYTHONPATH": imports}
    subprocess.run([sys.executable, "-c", program, path], env=variables, check=True)

    flattened = path / "stock/fully_sharded_model_space"
    assert (flattened / "common.pt").exists()
    key = "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight"
    assert ours.load_tensors_metadata(flattened)[key].global_shape == (2, 1, 2, 32 * 24)
    others = [flattened, *path.glob("[hs]*/fully_reshardable")]
    assert len(others) == 3
    on_ranks(4, load, [path / "stock/dp_reshardable", *others], 2)
    on_ranks(3, load, others, 1)
    on_ranks(4, load, [flattened], 4)


def range_of(data, first):
    """Megatron itself makes these only up to 0.15."""
    tensor = ShardedTensor.from_rank_offsets("w", torch.empty(3, 4), (0, 0, 1), prepend_axis_num=1)
    tensor.data, tensor.flattened_range = data, slice(first, first + len(data))
    return tensor


def save_ranges(path):
    first, last = [(0, 5), (5, 12)][dist.get_rank()]
    ours.save({"w": range_of(torch.arange(12.0)[first:last], first)}, path)
    return ours.load({"w": range_of(torch.zeros(8), 2)}, path)["w"].tolist()


def test_a_flattened_range_is_stored_in_the_true_shape(path):
    assert on_ranks(2, save_ranges, path) == [list(range(2, 10))] * 2
    assert entries(path)["w"]["shape"] == [1, 3, 4]


def test_arguments_are_taken_in_this_releases_order(path):
    common_strategy = [None] * (release() < (0, 19))
    state = {"w": ShardedTensor.from_rank_offsets("w", torch.ones(2))}
    request = ours.save(state, path, None, *common_strategy, True, True, async_strategy="mcore")
    queue = ours.AsyncQueue()
    queue.schedule_async_request(request)
    assert queue.maybe_finalize_async_calls(blocking=True) == [0]
    assert ours.load({}, path, None, *common_strategy, True, "return_all") == ({}, {"w"}, set())
    with pytest.raises(TypeError, match="at most once"):
        ours.load({}, path, checkpoint_dir=path)


@pytest.mark.parametrize(
    ("owner", "name", "other", "words"),
    [
        (sys.modules["megatron.core"], "__version__", "0.14.0", "0.14.0 is too old"),
        (serialization, "save", lambda sharded_state_dict, encrypt: None, "'encrypt'"),
        (state_dict_utils, "save_preprocess", lambda sharded_state_dict: None, "save_preprocess"),
        (state_dict_utils, "load_preprocess", None, "has no megatron.core.dist_checkpointing.st"),
    ],
)
def test_a_release_that_does_not_fit_is_refused_with_nothing_changed(
    monkeypatch, owner, name, other, words
):
    if other is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, other)
    before = dict(vars(serialization))
    message = refusal("UNSUPPORTED", ours.install)
    assert words in message
    assert f"Megatron-Core {sys.modules['megatron.core'].__version__} " in message
    assert vars(serialization) == before
