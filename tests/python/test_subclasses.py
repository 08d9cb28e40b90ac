"""Tensor subclasses that can flatten themselves."""

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, preload, refusal
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torchao import optim, quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import shardkeep

preload("torchao.optim", "torchao.quantization", "torchao.float8")


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def step(state):
    """The gradients are the same on any layout."""
    for weights in state["model"].parameters():
        whole = torch.linspace(-1, 2, weights.numel()).sin().view(weights.shape)
        if isinstance(weights, DTensor):
            whole = distribute_tensor(whole, weights.device_mesh, weights.placements)
        weights.grad = whole * weights.detach()
    with torch.compiler.set_stance("force_eager"):
        state["optimizer"].step()
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in state["model"].parameters()]
    return describe(whole)


def training(seed, kind=optim.AdamW8bit, rows=192, axis=None, **options):
    torch.manual_seed(seed)
    weights = torch.rand(rows, 64)
    if axis is not None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        weights = distribute_tensor(weights, mesh, [Shard(axis)])
    model = nn.ParameterList([weights, torch.rand(3)])
    return {"model": model, "optimizer": kind(model, **options)}


LOW_BIT = [optim.AdamW8bit, optim.AdamW4bit, optim.AdamWFp8]


def resume(path, **options):
    used, fresh = training(0, **options), training(1, **options)
    step(used)
    shardkeep.save_async(used, path, lazy=True).wait()
    expected = step(used)
    for state in (fresh, used):
        report = shardkeep.load(state, path)
        assert (report.missing, report.unused) == ([], [])
        assert step(state) == expected
    return expected


@pytest.mark.parametrize("kind", LOW_BIT)
def test_a_low_bit_optimizer_resumes_exactly(path, kind):
    resume(path, kind=kind)
    other = training(1, torch.optim.AdamW)
    assert "tensor subclass" in refusal("MISMATCH", shardkeep.load, other, path)


def quantized(seed, config, is_sharded=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 12))
    quantization.quantize_(model, config)
    if is_sharded:
        mesh, whole = init_device_mesh("cpu", (dist.get_world_size(),)), model[0].weight
        rows = 12 // mesh.size()
        local = whole[dist.get_rank() * rows :][:rows]
        spec = DTensor.from_local(torch.empty(local.shape), mesh, [Shard(0)])._spec
        sharded = DTensor(local, spec, requires_grad=False)  # from_local needs a view of it.
        return {"0.weight": sharded, "0.bias": model[0].bias}
    return model


def float8(seed):
    torch.manual_seed(seed)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(nn.Sequential(nn.Linear(16, 16)), config=config)


def save_sharded(folder):
    expected = {kind: resume(folder / kind.__name__, kind=kind, axis=0) for kind in LOW_BIT}
    resume(folder / "columns", axis=1)
    resume(folder / "mixed", rows=129, axis=0)  # Only the second shard is quantized.
    shardkeep.save(quantized(0, quantization.Int8WeightOnlyConfig(), True), folder / "int8")
    shardkeep.save(fully_shard(float8(0)), folder / "float8")
    return expected


def load_sharded(folder, expected):
    for kind in LOW_BIT:
        state = training(2, kind, axis=0)
        shardkeep.load(state, folder / kind.__name__)
        assert step(state) == expected[kind]
    for name, options in [("columns", {"axis": 0}), ("mixed", {"axis": 0, "rows": 129})]:
        message = refusal("MISMATCH", shardkeep.load, training(2, **options), folder / name)
        assert "the layout that saved it" in message
    weights = quantized(1, quantization.Int8WeightOnlyConfig(), True)
    shardkeep.load(weights, folder / "int8")
    shardkeep.save(weights, folder / "int8 again")
    shardkeep.load(model := fully_shard(float8(1)), folder / "float8")
    shardkeep.save(model, folder / "float8 again")


def test_subclasses_in_dtensors_are_resharded_where_their_blocks_allow(tmp_path):
    expected = on_ranks(2, save_sharded, tmp_path)[0]
    on_ranks(3, load_sharded, tmp_path, expected)
    shardkeep.load(state := training(3), tmp_path / "AdamW8bit")
    assert step(state) == expected[optim.AdamW8bit]
    saved, fresh = (quantized(seed, quantization.Int8WeightOnlyConfig()) for seed in (0, 2))
    shardkeep.load(fresh, tmp_path / "int8 again")
    assert torch.equal(fresh(torch.eye(32)), saved(torch.eye(32)))
    shardkeep.load(plain := nn.Sequential(nn.Linear(16, 16)), tmp_path / "float8 again")
    assert torch.equal(plain[0].weight, float8(0)[0].weight._tensor)


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(),
        quantization.Int8DynamicActivationInt8WeightConfig(),
        quantization.Float8WeightOnlyConfig(),
        quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(16)),
    ],
)
def test_quantized_weights_load_only_into_their_like(tmp_path, path, config):
    saved, fresh, plain = (
        quantized(0, config),
        quantized(1, config),
        nn.Sequential(nn.Linear(32, 12)),
    )
    shardkeep.save({"m": saved}, path)
    shardkeep.load({"m": fresh}, path)
    assert torch.equal(fresh(torch.eye(32)), saved(torch.eye(32)))
    for place in (plain, None):
        message = refusal("MISMATCH", shardkeep.load, {"m": place}, path)
        assert "'m.0.weight': it is stored as a tensor subclass" in message
    assert torch.equal(shardkeep.read(path)["m"]["0.weight"]["scale"], saved[0].weight.scale)
    shardkeep.save({"m": plain}, tmp_path / "plain")
    assert "quantize it" in refusal("MISMATCH", shardkeep.load, {"m": fresh}, tmp_path / "plain")


class Scaled(torch.Tensor):
    """Its scale is no tensor, and its `copy_` leaves that out."""

    def __new__(cls, inner, scale):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], {"scale": self.scale, "round": round}

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Scaled(tensors["inner"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        result = function(*(a.inner if isinstance(a, cls) else a for a in arguments))
        return arguments[0] if function._schema.is_mutable else cls(result, arguments[0].scale)


def test_the_numbers_of_a_subclass_come_back_with_it_at_any_depth(path):
    def make(mark):
        model = nn.Module()
        model.register_buffer("table", Scaled(torch.full([3], mark), mark))
        return {"model": model, "nested": Scaled(Scaled(torch.full([2], mark), 2 * mark), 3 * mark)}

    shardkeep.save(make(1.0), path)
    shardkeep.load(state := make(0.0), path)
    table, nested = state["model"].table, state["nested"]
    assert (table.inner.tolist(), table.scale) == ([1, 1, 1], 1)
    assert (nested.inner.inner.tolist(), nested.inner.scale, nested.scale) == ([1, 1], 2, 3)
    own = {"own": shardkeep.PerRank(nested)}
    assert "PerRank" in refusal("UNSUPPORTED", shardkeep.save, own, path, overwrite=True)


class Packed(torch.Tensor):
    """It claims two elements for each byte."""

    @property
    def shape(self):
        return torch.Size([2 * self.size(0)])


def test_a_subclass_that_claims_another_shape_is_stored_as_its_memory_is(tmp_path):
    memory = torch.arange(8, dtype=torch.uint8)
    shardkeep.save({"w": memory[:4].as_subclass(Packed)}, tmp_path / "a")
    assert shardkeep.read(tmp_path / "a")["w"].tolist() == [0, 1, 2, 3]
    shardkeep.load({"w": memory[2:6].as_subclass(Packed)}, tmp_path / "a")
    assert memory.tolist() == [0, 1, 0, 1, 2, 3, 6, 7]
