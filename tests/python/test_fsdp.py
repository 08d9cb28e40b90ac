"""A real transformers model with AdamW under FSDP2."""

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaForCausalLM

import shardkeep

TOKENS = 101  # No number of ranks here divides it.


def build(seed, layout):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=32,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout != "plain":
        shape = (dist.get_world_size(),) if layout == "fsdp" else (2, 2)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
        if layout == "fsdp and tp":
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            for layer in model.model.layers:
                parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
            mesh = mesh["dp"]
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    torch.manual_seed(seed + 100 * dist.get_rank())
    rng = shardkeep.PerRank(torch.default_generator)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": rng, "step": 0}


def train(state, last_step):
    while state["step"] < last_step:
        tokens = torch.randint(TOKENS, (2, 8))
        state["model"](tokens, labels=tokens).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1


def gathered(state):
    """By PyTorch's own collectives."""

    def full(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    optimizer = state["optimizer"].state_dict()
    moments = {i: {k: full(t) for k, t in s.items()} for i, s in optimizer["state"].items()}
    weights = [full(tensor) for tensor in state["model"].state_dict().values()]
    rest = [optimizer["param_groups"], state["scheduler"].state_dict(), state["step"]]
    return describe([weights, moments, rest])


def run(folder, seed, last_step):
    state = build(seed, "fsdp")
    manager = shardkeep.Manager(folder, keep=1)
    manager.restore(state)
    train(state, last_step)
    result = gathered(state)
    with torch.no_grad(), torch.random.fork_rng():  # This leaves the root's parameters unsharded.
        state["model"](torch.ones(1, 2, dtype=torch.long))
    saving = manager.save_async(last_step, state, lazy=True)
    train(state, last_step + 1)
    saving.wait()
    return result


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder / "step-6", on_ranks(4, run, folder, 0, 6)[0]


def test_a_run_that_is_stopped_and_resumed_twice_ends_bit_identical(tmp_path, unbroken):
    ends = [on_ranks(4, run, tmp_path, seed, stop) for seed, stop in enumerate([2, 4, 6])]
    assert ends[1][0] != unbroken[1]
    assert ends[2] == [unbroken[1]] * 4


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


def load_indirectly(source, path):
    state = build(7, "fsdp")
    shardkeep.load(
        state | {"optimizer": Wrapper(state["optimizer"])}, source, per_rank="own_or_skip"
    )
    shardkeep.save({"model": state["model"], "o": state["optimizer"].state_dict()}, path)
    fresh = build(8, "fsdp")
    taken = {"model": fresh["model"], "o": fresh["optimizer"].state_dict()}
    assert "put the optimizer itself" in refusal("MISMATCH", shardkeep.load, taken, path)
    return gathered({**state, "step": 6})


def test_a_wrapped_optimizer_gets_shards_and_a_bare_state_dict_is_refused(path, unbroken):
    assert on_ranks(2, load_indirectly, unbroken[0], path) == [unbroken[1]] * 2


def load_and_save_again(source, target, layout):
    state = build(7, layout)
    report = shardkeep.load(state, source, per_rank="own_or_skip")
    assert (report.unused, report.cast, report.warnings) == ([], [], [])
    result = gathered(state)
    shardkeep.save(state, target)
    train(state, 7)
    assert gathered(state) != result
    return result


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(3, "fsdp"), (1, "fsdp"), (1, "plain"), (2, "ddp"), (4, "hybrid"), (4, "fsdp and tp")],
)
def test_four_ranks_load_exactly_into_another_layout_and_back(path, unbroken, ranks, layout):
    source, expected = unbroken
    assert on_ranks(ranks, load_and_save_again, source, path, layout) == [expected] * ranks
    before, after = shardkeep.read(source), shardkeep.read(path)
    del before["rng"], after["rng"]
    assert describe(after) == describe(before)
