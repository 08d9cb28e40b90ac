"""A load that cannot give back what was saved says so, before it changes anything."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import describe, refusal
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchdata import nodes

import shardkeep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def refused_unchanged(state, path, model, **options):
    before = describe(model.state_dict())
    message = refusal("MISMATCH", shardkeep.load, state, path, **options)
    assert describe(model.state_dict()) == before
    assert "modified" not in message.replace(str(path), "")
    return message


def blocks(count):
    return nn.ModuleList(nn.Conv1d(2, 2, 1, bias=False) for _ in range(count))


@pytest.mark.parametrize("nest", [lambda model: model, lambda model: {"a": [model]}])
def test_a_model_with_fewer_layers_is_refused_unless_the_load_is_not_strict(path, nest):
    saved, model = blocks(3), blocks(2)
    shardkeep.save(nest(saved), path)
    assert "2.weight' is stored, but no rank asks" in refused_unchanged(nest(model), path, model)
    assert len(shardkeep.load(nest(model), path, strict=False).unused) == 1
    assert torch.equal(model[1].weight, saved[1].weight)


@pytest.mark.parametrize("state", [{}, {"network": None}, {"model": {"other": torch.ones(1)}}])
def test_a_load_that_matches_nothing_is_an_error_even_if_not_strict(path, state):
    shardkeep.save({"model": blocks(1), "array": torch.ones(1).numpy()}, path)
    assert "nothing" in refusal("MISMATCH", shardkeep.load, state, path, strict=False)


def tied(is_tied=True):
    model = nn.ModuleDict({"words": nn.Embedding(3000, 200), "head": nn.Linear(200, 3000, False)})
    if is_tied:
        model["head"].weight = model["words"].weight
    return model


def test_tied_weights_load_from_two_tensors_only_if_those_are_equal(tmp_path):
    apart, model = tied(False), tied()
    apart["head"].weight.data.copy_(apart["words"].weight)
    shardkeep.save(apart, tmp_path / "equal")
    apart["head"].weight.data[-1, -1] += 1
    shardkeep.save(apart, tmp_path / "unequal")
    message = refused_unchanged(model, tmp_path / "unequal", model, staging_bytes=4 << 20)
    assert "'head.weight' and 'words.weight'" in message
    shardkeep.load(model, tmp_path / "equal", staging_bytes=4 << 20)
    assert torch.equal(model["head"].weight, apart["words"].weight)


def test_dcps_name_for_the_state_of_tied_weights_is_found(path):
    model, fresh = tied(), tied()
    optimizer, fresh_optimizer = (optim.RMSprop(each.parameters()) for each in (model, fresh))
    model["words"].weight.square().sum().backward()
    optimizer.step()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    shardkeep.load({"m": fresh, "o": fresh_optimizer}, path)
    assert describe(fresh_optimizer.state_dict()) == describe(optimizer.state_dict())


@pytest.mark.parametrize("writer", ["dcp", "state_dict"])
def test_other_groups_are_refused_before_the_weights_change(path, writer):
    def make(cut):
        model = blocks(3)
        groups = [{"params": part.parameters()} for part in (model[:cut], model[cut:])]
        return model, optim.Adam(groups)

    model, optimizer = make(1)
    if writer == "dcp":
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    else:
        shardkeep.save({"m": model, "o": optimizer.state_dict()}, path)
    model, optimizer = make(2)
    assert "[2, 1]" in refused_unchanged({"m": model, "o": optimizer}, path, model)


@pytest.mark.parametrize("buffer", [torch.zeros(0), torch.zeros(3, 2, dtype=torch.int32)])
def test_a_buffer_of_another_shape_is_refused_before_the_weights_change(path, buffer):
    saved, model = blocks(1), blocks(1)
    saved.register_buffer("table", torch.ones(2, 3, dtype=buffer.dtype))
    model.register_buffer("table", buffer)
    shardkeep.save(saved, path)
    assert "'table'" in refused_unchanged(model, path, model)


class Calibrated(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "writer", [shardkeep.save, lambda s, path: dcp.save(s, checkpoint_id=path)]
)
def test_extra_state_may_change_its_shape_or_be_a_stream(path, writer):
    saved = nn.Sequential(Calibrated(torch.rand(5, 2)), Calibrated(io.BytesIO(b"history")))
    fresh = nn.Sequential(Calibrated(torch.zeros(2, 2)), Calibrated(io.BytesIO()))
    writer({"m": saved.state_dict()}, path)
    shardkeep.load({"m": fresh}, path)
    assert torch.equal(fresh[0].extra, saved[0].extra)
    assert fresh[1].extra.getvalue() == b"history"


class Trainer:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"loader": self.loader.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["loader"])


@pytest.mark.parametrize("wrap", [lambda loader: loader, Trainer, lambda x: shardkeep.PerRank([x])])
def test_a_loader_that_starts_when_asked_for_its_state_is_not_asked(path, wrap):
    def make():
        return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(range(30)), 3))

    used, fresh = make(), make()
    running = iter(used)
    next(running)
    shardkeep.save({"data": wrap(used)}, path)
    shardkeep.load({"data": wrap(fresh)}, path)
    assert list(fresh) == [[n, n + 1, n + 2] for n in range(3, 30, 3)]


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict() if isinstance(self.inner, nn.Module) else self.inner

    def load_state_dict(self, state):
        if isinstance(self.inner, nn.Module):
            self.inner.load_state_dict(state)
        else:
            self.inner = state


def test_a_wrapper_of_a_smaller_model_is_refused_before_it_changes(path):
    shardkeep.save({"m": Wrapper(blocks(3))}, path)
    model = blocks(2)
    assert "'m.2.weight' is stored" in refused_unchanged({"m": Wrapper(model)}, path, model)


@pytest.mark.parametrize("keys", ["", "amz"])
def test_an_objects_tensors_come_back_in_their_order(path, keys):
    shardkeep.save({"cache": Wrapper({key: torch.ones(1) for key in "zam"})}, path)
    fresh = Wrapper({key: torch.zeros(1) for key in keys})
    shardkeep.load({"cache": fresh}, path)
    assert list(fresh.inner) == list("zam")


def test_a_module_in_a_per_rank_is_not_cast_to_infinity(path):
    shardkeep.save({"m": shardkeep.PerRank({"0.weight": torch.full((2, 2, 1), 1e6)})}, path)
    model = blocks(1).half()
    assert "too large" in refusal("MISMATCH", shardkeep.load, {"m": shardkeep.PerRank(model)}, path)
    assert model[0].weight.isfinite().all()


def test_a_scheduler_whose_fresh_state_shares_tensors_resumes(path):
    def make():
        optimizer = optim.SGD(blocks(1).parameters(), lr=torch.tensor(1.0))
        parts = [
            optim.lr_scheduler.LinearLR(optimizer),
            optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        ]
        return {"o": optimizer, "s": optim.lr_scheduler.SequentialLR(optimizer, parts, [2])}

    def rates(state):
        for _ in range(4):
            state["o"].step()
            state["s"].step()
            yield float(state["o"].param_groups[0]["lr"])

    used, fresh = make(), make()
    list(rates(used))
    shardkeep.save(used, path)
    shardkeep.load(fresh, path)
    assert describe(fresh["s"].state_dict()) == describe(used["s"].state_dict())
    assert list(rates(fresh)) == list(rates(used))


class PrecisionAware(optim.Optimizer):
    """As Transformer Engine's FusedAdam, it keeps narrow moments and exports them in float32."""

    def __init__(self, parameters, capturable=False):
        super().__init__(parameters, {})
        self.capturable = capturable

    def state_dict(self):
        packed = super().state_dict()
        packed["state"] = {n: {"mean": s["mean"].float()} for n, s in packed["state"].items()}
        return packed

    def load_state_dict(self, packed):
        super().load_state_dict(packed)
        for state in self.state.values():
            state["mean"] = state["mean"].bfloat16()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_keeps_the_dtype_that_its_own_loading_gives(path, dtype):
    weight = nn.Parameter(torch.ones(4, dtype=dtype))
    used, fresh = PrecisionAware([weight]), PrecisionAware([weight])
    used.state[weight]["mean"] = torch.rand(4).bfloat16()
    shardkeep.save({"o": used}, path)
    shardkeep.load({"o": fresh}, path)
    assert describe(fresh.state[weight]) == describe(used.state[weight])


@pytest.mark.parametrize(("capturable", "device"), [(True, "meta"), (False, "cpu")])
def test_a_capturable_optimizer_gets_its_counter_on_its_parameters_device(path, capturable, device):
    weight = nn.Parameter(torch.ones(4, device="meta"))  # It stands for a GPU.
    used, fresh = (PrecisionAware([weight], capturable) for _ in range(2))
    used.param_groups[0]["step"] = torch.tensor([3], dtype=torch.int32)
    shardkeep.save({"o": used}, path)
    shardkeep.load({"o": fresh}, path)
    assert fresh.param_groups[0]["step"].device.type == device


def test_the_placeholders_of_zero_3_are_not_taken_for_weights(tmp_path):
    model = blocks(2)
    shardkeep.save({"m": model}, tmp_path / "whole")
    model[1].weight.ds_numel, model[1].weight.data = 4, torch.empty(0)
    for state in [model, dict(model.named_parameters())]:
        for call, name in [(shardkeep.save, "new"), (shardkeep.load, "whole")]:
            message = refusal("UNSUPPORTED", call, {"m": state}, tmp_path / name)
            assert "'m.1.weight'" in message
            assert "ZeRO-3" in message


@pytest.mark.parametrize("kept", [0, 100])
def test_a_tensor_whose_storage_was_freed_is_an_error(path, kept):
    tensor = torch.ones(50, 4).T
    shardkeep.save({"w": tensor}, path)
    tensor.untyped_storage().resize_(kept)
    for call, where in [(shardkeep.save, f"{path}2"), (shardkeep.load, path)]:
        assert "freed" in refusal("INVALID_ARGUMENT", call, {"w": tensor}, where)


def nested(depth, leaf):
    return leaf if depth == 0 else [{"k": nested(depth - 2, leaf)}]


def test_whatever_depth_is_saved_can_be_loaded(path):
    shardkeep.save(nested(100, torch.ones(1)), path)
    leaf = torch.zeros(1)
    shardkeep.load(nested(100, leaf), path)
    assert (leaf.item(), len(shardkeep.read(path))) == (1, 1)
    assert "100 deep" in refusal("INVALID_ARGUMENT", shardkeep.save, nested(102, leaf), f"{path}2")


def test_a_value_that_is_huge_by_repetition_is_refused_without_being_made(path):
    message = refusal("INVALID_ARGUMENT", shardkeep.save, {"x": [bytes(1 << 25)] * 10_000}, path)
    assert "'x': it is over 1 GiB" in message
