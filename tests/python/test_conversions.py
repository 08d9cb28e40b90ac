"""Conversions and casts, judged by PyTorch and transformers."""

import argparse
import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from ranks import describe, on_ranks
from safetensors.torch import load_file, save_file
from tools import DATA, convert, inspect, peak_mebibytes

import shardkeep

SMALL = {"vocab_size": 32, "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize("strided", [False, True])
def test_a_load_never_casts_a_finite_number_to_infinity(path, strided):
    numbers = torch.full([40, 30], 65504.0, dtype=torch.float64)
    numbers[0, 0] = -torch.inf
    shardkeep.save({"fits": numbers, "large": numbers + 16}, path)
    target = torch.zeros(30, 40).half().T if strided else torch.zeros(40, 30).half()
    shardkeep.load({"fits": target}, path)
    with pytest.raises(shardkeep.Error, match="'large': a number in it is too large for F16"):
        shardkeep.load({"large": target}, path)
    assert torch.equal(target, numbers.half())


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        ("t5", {"d_ff": 8, "d_kv": 4}, torch.float16),
        ("t5", {"d_ff": 8, "d_kv": 4}, torch.bfloat16),
        ("glm4_moe", {"first_k_dense_replace": 0, "n_routed_experts": 2}, torch.bfloat16),
    ],
)
def test_a_cast_gives_what_transformers_own_does(tmp_path, kind, sizes, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **sizes)
    model = transformers.AutoModel.from_config(config)
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained(tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "b", "--to", "safetensors", "--dtype", dtype)
    wanted = transformers.AutoModel.from_pretrained(tmp_path / "a", dtype=dtype).state_dict()
    found = transformers.AutoModel.from_pretrained(tmp_path / "b").state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    stored = load_file(tmp_path / "b/model.safetensors")
    assert all(stored[name].dtype == wanted[name].dtype for name in stored.keys() & wanted.keys())


def test_what_a_16_bit_model_stores_in_float32_stays_so(tmp_path):
    weights = {"w": torch.ones(9).bfloat16(), "decay": torch.tensor([1.0001])}
    (tmp_path / "a").mkdir()
    save_file(weights, tmp_path / "a/model.safetensors")
    (tmp_path / "a/config.json").write_text('{"model_type": "mine", "dtype": "bfloat16"}')
    convert(tmp_path / "a", tmp_path / "b.safetensors", "--dtype", "f16")
    wanted = weights | {"w": weights["w"].half()}
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), wanted, rtol=0, atol=0)


def test_a_trained_model_with_a_tie_is_opened_as_it_was_saved(tmp_path):
    torch.manual_seed(0)
    settings = json.loads((DATA / "hf-llama-tiny/config.json").read_text())
    settings |= {"tie_word_embeddings": True, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    shardkeep.save(state, tmp_path / "a")
    flags = ["--config", tmp_path / "config.json", "--include", "model.*", "--rename", r"^model\.="]
    convert(tmp_path / "a", tmp_path / "b", "--to", "safetensors", *flags)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    assert found.lm_head.weight is found.model.embed_tokens.weight
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_arrays_of_floats_inside_values_are_not_left_out_unasked(tmp_path):
    state = {"w": torch.ones(2), "ema": {"w": np.ones(2)}, "rng": np.arange(3)}
    torch.save(state, tmp_path / "a.pt")
    shardkeep.save(state | {"ema": shardkeep.PerRank(torch.ones(2))}, tmp_path / "b")
    for source in [tmp_path / "a.pt", tmp_path / "b"]:
        assert "'ema' is a" in convert(source, tmp_path / "c.safetensors", status=1).stderr
        convert(source, source.with_suffix(".safetensors"), "--exclude", "ema")


def save_all(folder, names, state):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save({"w": torch.ones(2)} | state, folder / name)
    return folder / names[0]


PIPELINED = {"args": argparse.Namespace(pipeline_model_parallel_size=4), "checkpoint_version": 3.0}


@pytest.mark.parametrize(
    ("names", "state"),
    [
        (["mp_rank_00_001/model_optim_rng.pt", "mp_rank_00_000/model_optim_rng.pt"], {}),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], {}),
        (["layer_01-model_00-model_states.pt", "layer_02-model_00-model_states.pt"], {}),
        (["consolidated.07.pth", "consolidated.00.pth"], {}),
        (["step5-rank0.pt", "step5-rank1.pt"], {}),
        (["a/copied.pt"], PIPELINED | {"model": {}}),
        (["a/copied.pt"], {"ds_version": "0.18", "module": {"w": torch.empty(0)}}),
    ],
)
def test_one_ranks_file_can_be_looked_at_but_is_never_taken_for_the_whole(tmp_path, names, state):
    file = save_all(tmp_path, names, state)
    assert "only one rank's part" in convert(file, tmp_path / "out", status=1).stderr
    assert "only one rank's part" in inspect("list", file).stderr
    assert shardkeep.read(file)["w"].tolist() == [1, 1]
    if file.parent != tmp_path:
        with pytest.raises(shardkeep.Error, match="only one rank's part"):
            shardkeep.read(file.parent)


@pytest.mark.parametrize(
    "names",
    [
        ["mp_rank_00/model_optim_rng.pt"],
        ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"],
        ["consolidated.00.pth"],
        ["lora-rank8.pt", "lora-rank16.pt"],
        ["rank0_100.pt", "rank0_200.pt"],
    ],
)
def test_a_whole_model_with_a_rank_in_its_name_is_converted(tmp_path, names):
    convert(save_all(tmp_path, names, {}), tmp_path / "out")
    assert shardkeep.read(tmp_path / "out")["w"].tolist() == [1, 1]


def load_one_file(file):
    with pytest.raises(shardkeep.Error) as refused:
        shardkeep.load({"w": torch.zeros(2)}, file)
    return str(refused.value)


def test_several_ranks_do_not_all_load_one_ranks_file(tmp_path):
    file = save_all(tmp_path, ["consolidated.00.pth", "consolidated.01.pth"], {})
    assert all("only one rank's part" in said for said in on_ranks(2, load_one_file, file))


def save_without_collectives(path):
    own = torch.ones(500, 400)
    own[-1, -1] = dist.get_rank() // 2
    state = {"same": torch.ones(3), "step": 5, "own": own, "seen": dist.get_rank()}
    dcp.save(state, checkpoint_id=path, use_collectives=False)


def test_the_copies_that_ranks_saved_without_collectives_must_be_alike(tmp_path, path):
    on_ranks(3, save_without_collectives, path)
    for name, other in [("own", "seen"), ("seen", "own")]:
        said = convert(path, tmp_path / "out", "--exclude", other, status=1).stderr
        assert f"different '{name}'" in said
    state = {"same": torch.zeros(3), "step": 0}
    shardkeep.load(state, path)
    assert (state["same"].tolist(), state["step"]) == ([1, 1, 1], 5)


def save_what_differs(path):
    norm = torch.nn.BatchNorm1d(3)
    norm.running_mean += 1 + dist.get_rank()
    shardkeep.save({"norm": norm, "head": torch.full([4], float(dist.get_rank()))}, path)


def load_renamed(path):
    state = {"top": torch.zeros(4)}
    shardkeep.load(state, path)
    return state["top"][0].item()


def test_what_differed_between_ranks_is_kept_or_refused_but_for_buffers(tmp_path, path):
    on_ranks(2, save_what_differs, path)
    convert(path, tmp_path / "renamed", "--include", "head", "--rename", "^head$=top")
    assert on_ranks(2, load_renamed, tmp_path / "renamed") == [0, 1]
    for to in ["safetensors", "dcp"]:
        assert "'head' differed" in convert(path, tmp_path / to, "--to", to, status=1).stderr
        convert(path, tmp_path / to, "--to", to, "--exclude", "head")
        assert "per_rank" not in inspect("list", tmp_path / to).stdout
    assert shardkeep.read(tmp_path / "safetensors")["norm.running_mean"].tolist() == [1, 1, 1]


def load_running_mean(path):
    norm = torch.nn.BatchNorm1d(3)
    shardkeep.load({"norm": norm}, path)
    return norm.running_mean[0].item()


def test_an_average_gives_all_ranks_the_mean_of_a_buffer_that_differed(tmp_path, path):
    on_ranks(2, save_what_differs, path)
    other, mean = tmp_path / "other", tmp_path / "mean"
    shardkeep.save({"norm": torch.nn.BatchNorm1d(3), "head": torch.zeros(4)}, other)
    for first, second in [(path, other), (other, path)]:
        said = convert(first, mean, "--average", second, status=1).stderr
        assert f"'head' differed between the ranks that saved '{path}'" in said
    convert(path, mean, "--average", other, "--exclude", "head")
    assert on_ranks(2, load_running_mean, mean) == [0.5, 0.5]


def test_an_average_loads_with_the_counters_and_values_of_the_source(tmp_path):
    def make_state():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        return {"model": model, "optimizer": optimizer, "rng": torch.get_rng_state(), "epoch": 0}

    state, weights = make_state(), []
    for step in [1, 2, 3]:
        state["model"](torch.randn(8, 4)).sin().sum().backward()
        state["optimizer"].step()
        state |= {"rng": torch.get_rng_state(), "epoch": step}
        shardkeep.save(state, tmp_path / f"run/step-{step}")
        weights.insert(0, {name: w.clone() for name, w in state["model"].state_dict().items()})
    run, out = tmp_path / "run", tmp_path / "out"
    done = convert(run, out, "--average", run / "step-2", run / "step-1")
    assert "are not averaged" in done.stderr
    loaded = make_state()
    shardkeep.load(loaded, out)
    wanted = {
        name: (sum(each[name].double() for each in weights) / 3).float() for name in weights[0]
    }
    wanted["1.num_batches_tracked"] = torch.tensor(3)
    assert describe(dict(loaded["model"].state_dict())) == describe(wanted)
    assert {float(each["step"]) for each in loaded["optimizer"].state.values()} == {3}
    assert loaded["epoch"] == 3
    assert torch.equal(loaded["rng"], state["rng"])


def test_an_averages_memory_does_not_grow_with_the_size_or_number_of_checkpoints(tmp_path):
    source, out = tmp_path / "source.safetensors", tmp_path / "out"
    save_file({"w": torch.ones(4096, 4096, dtype=torch.bfloat16)}, source)
    convert(source, tmp_path / "ours", "--ranks", 2, "--shard", "*=1")
    others = [tmp_path / f"other-{number}" for number in range(12)]
    for other in others[:6]:
        other.hardlink_to(source)
    for other in others[6:]:
        convert(tmp_path / "ours", other)
    for mebibytes in [8, 64]:
        options = ["--overwrite", "--memory", f"{mebibytes}MiB"]
        assert peak_mebibytes(source, out, "--average", *others, *options) <= mebibytes + 32
    assert inspect("diff", source, out).stdout == "identical\n"
