"""What DeepSpeed's own save_checkpoint writes, on real ranks."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from safetensors.torch import load_file
from tools import convert, inspect
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep

RANKS = 3
SETUPS = {
    "1": {"zero_optimization": {"stage": 1}},
    "1-bf16-optimizer": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "2-bf16": {
        "zero_optimization": {"stage": 2, "round_robin_gradients": True},
        "bf16": {"enabled": True},
    },
    "3": {"zero_optimization": {"stage": 3}},
    "3-bf16-subgroups": {
        "zero_optimization": {"stage": 3, "sub_group_size": 40},
        "bf16": {"enabled": True},
    },
}


class Net(nn.Module):
    """Its sizes do not divide by the ranks, and it has every sort of weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(37, 7)
        self.conv = nn.Conv1d(7, 11, 2)
        self.frozen = nn.Linear(11, 7).requires_grad_(False)
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 37, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("counts", torch.arange(5))

    def forward(self, words):
        mixed = self.conv(self.embed(words).transpose(1, 2)).transpose(1, 2)
        return self.head(self.norm(self.frozen(mixed))).square().mean()

    def optimizer(self):
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        matrices = {"params": [weight for weight in trained if weight.dim() > 1]}
        vectors = {"params": [weight for weight in trained if weight.dim() == 1], "lr": 0.2}
        return torch.optim.AdamW([matrices, vectors], lr=0.1)


def train(top):
    """Saves steps 1 and 2 of each setup. Returns what DeepSpeed says that it had at the second."""
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=rank, RANK=rank, WORLD_SIZE=str(RANKS))
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    states = {}
    for name, setup in SETUPS.items():
        model = Net()
        config = {"train_batch_size": RANKS, **setup}
        config["zero_optimization"] |= {"reduce_bucket_size": 1000}
        engine = deepspeed.initialize(model=model, optimizer=model.optimizer(), config=config)[0]
        for step in (1, 2):
            engine.backward(engine(torch.arange(12).view(1, 12) * (step + dist.get_rank()) % 37))
            engine.step()
            engine.save_checkpoint(top / name, client_state={"epoch": step})
        if not name.startswith("3"):  # It looked for the second group's state before there was any.
            engine.optimizer._relink_hp_params_optimizer_state()
        state = states[name] = {}
        for key, weight in model.named_parameters():
            if weight.requires_grad:
                state[key] = {"weight": safe_get_full_fp32_param(weight).tolist()}
                for moment in ["exp_avg", "exp_avg_sq"]:
                    state[key][moment] = safe_get_full_optimizer_state(weight, moment).tolist()
    return states


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("zero")
    return top, on_ranks(RANKS, train, top)[0]


@pytest.mark.parametrize("setup", SETUPS)
def test_the_weights_and_the_optimizer_are_those_that_deepspeed_had(saved, setup):
    run, states = saved[0] / setup, saved[1][setup]
    found = shardkeep.read(run)
    for key, state in states.items():
        assert found[key].dtype == torch.float32
        assert found[key].tolist() == state["weight"]
        own = found["optimizer"]["state"][key]
        assert own["exp_avg"].tolist() == state["exp_avg"]
        assert own["exp_avg_sq"].tolist() == state["exp_avg_sq"]
        assert own["step"] == 2
    frozen = Net().frozen.weight.to(torch.bfloat16 if "bf16" in setup else torch.float32)
    assert describe(found["frozen.weight"]) == describe(frozen)
    assert describe(found["head.weight"]) == describe(found["embed.weight"])
    assert found["counts"].tolist() == [0, 1, 2, 3, 4]
    assert found["deepspeed"]["epoch"] == found["deepspeed"]["global_steps"] == 2
    groups = {group["lr"]: sorted(group["params"]) for group in found["optimizer"]["param_groups"]}
    assert groups == {
        0.1: ["conv.weight", "embed.weight"],
        0.2: ["conv.bias", "norm.bias", "norm.weight"],
    }


def test_an_export_has_the_weights_alone_unless_more_is_asked_for(saved, tmp_path):
    run, out = saved[0] / "3", tmp_path / "model.safetensors"
    assert "--include" in convert(run, out).stderr
    Net().load_state_dict(load_file(out))
    convert(run, out, "--include", "*", "--overwrite")
    assert "optimizer.state.conv.weight.exp_avg" in load_file(out)


def resume_with_fsdp(run):
    model = fully_shard(Net())
    optimizer = model.optimizer()
    state = {"model": model, "optimizer": optimizer}
    shardkeep.load(state, run, rename={r"^(?!optimizer|deepspeed)": "model."})
    weight = model.conv.weight
    moment = optimizer.state[weight]["exp_avg"]
    return weight.full_tensor().tolist(), moment.full_tensor().tolist()


@pytest.mark.parametrize("setup", ["2-bf16", "3"])
def test_fsdp_resumes_from_it_on_another_number_of_ranks(saved, setup):
    expected = saved[1][setup]["conv.weight"]
    for found in on_ranks(2, resume_with_fsdp, saved[0] / setup):
        assert found == (expected["weight"], expected["exp_avg"])


@pytest.mark.parametrize("setup", ["1", "2-bf16", "3"])
def test_a_file_that_is_missing_or_from_another_step_is_named(saved, setup, tmp_path):
    run = shutil.copytree(saved[0] / setup, tmp_path / "run")
    step = run / "global_step2"
    for file in sorted(step.iterdir()):
        file.rename(tmp_path / "aside")
        assert f"lacks '{file.name}'" in refusal("CORRUPT", shardkeep.read, step)
        shutil.copy(run / "global_step1" / file.name, file)
        message = refusal("MISMATCH", shardkeep.read, step)
        assert "not from the same save" in message
        assert file.name in message
        (tmp_path / "aside").replace(file)
    assert "every checksum holds" in inspect("verify", run).stdout
    for file in step.glob(f"*zero_pp_rank_{RANKS - 1}_*"):
        file.unlink()
    assert f"zero_pp_rank_{RANKS - 1}_" in refusal("CORRUPT", shardkeep.read, step)


def edit_files(run, pattern, change):
    """DeepSpeed is not imported here, so its classes stay as descriptions."""
    for rank, file in enumerate(sorted(run.glob(f"global_step2/{pattern}"))):
        state = shardkeep.read(file)
        change(state, rank)
        torch.save(state, file)


@pytest.mark.parametrize("oddity", ["nested", "settings"])
def test_an_optimizer_that_cannot_be_joined_is_left_out_with_a_note(saved, tmp_path, oddity):
    def change(state, rank):
        optimizer = state["optimizer_state_dict"]["optimizer_state_dict"]
        if oddity == "nested":
            optimizer["state"][0]["quantized"] = {"codes": torch.ones(3)}
        else:
            optimizer["param_groups"][0]["distance"] = rank

    run = shutil.copytree(saved[0] / "3", tmp_path / "run")
    edit_files(run, "*optim_states.pt", change)
    assert "the optimizer is left out" in inspect("list", run).stderr
    found = shardkeep.read(run)
    assert "optimizer" not in found
    assert found["conv.weight"].tolist() == saved[1]["3"]["conv.weight"]["weight"]


def test_placeholders_are_never_taken_for_weights(saved, tmp_path):
    run = shutil.copytree(saved[0] / "3", tmp_path / "run")
    edit_files(run, "*model_states.pt", lambda state, _: state.pop("param_shapes"))
    assert "no param_shapes" in refusal("UNSUPPORTED", shardkeep.read, run)
