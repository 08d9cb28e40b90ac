"""Modules, optimizers and other objects with a state_dict, in one process."""

import collections
import copy

import pytest
import torch
import transformers
from ranks import describe, refusal
from tools import DATA, entries
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardkeep


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.late = nn.Linear(8, 8)  # It has no gradient, and so no state, until step 4.
        self.never = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.calls = []

    def forward(self, inputs):
        self.calls.append(len(self.calls))
        hidden = self.frozen(nn.functional.dropout(self.norm(self.first(inputs))))
        return (self.late(hidden) if len(self.calls) > 3 else hidden) * self.scale

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class WideMomentum(optim.Optimizer):
    """Its state is wider than its parameters, and has text in it."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        closure()
        for group in self.param_groups:
            for weights in (p for p in group["params"] if p.grad is not None):
                state = self.state[weights]
                state.setdefault("kind", "wide")
                state.setdefault("mean", torch.zeros_like(weights, dtype=torch.float64))
                weights -= group["lr"] * state["mean"].lerp_(weights.grad.double(), 0.1)


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused Adam": lambda groups: optim.Adam(groups, fused=True, amsgrad=True),
    "Adam with a tensor rate": lambda groups: optim.Adam(groups, lr=torch.tensor(0.01)),
    "SGD": optim.SGD,
    "SGD with momentum": lambda groups: optim.SGD(groups, momentum=0.9),
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
    "Adafactor": optim.Adafactor,
    "LBFGS": lambda groups: optim.LBFGS([p for g in groups for p in g["params"]], max_iter=2),
    "wide": WideMomentum,
}


def start(seed, make_optimizer=optim.AdamW):
    torch.manual_seed(seed)
    model = Network()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2]},
        {"params": [p for p in model.parameters() if p.ndim != 2]},
    ]
    optimizer = make_optimizer(groups)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 3, 5], 0.5)
    rng = shardkeep.PerRank(torch.default_generator)
    return {"optimizer": optimizer, "model": model, "scheduler": scheduler, "rng": rng, "step": 0}


def train(state, last_step):
    def closure():
        state["optimizer"].zero_grad()
        with torch.enable_grad():
            loss = state["model"](torch.randn(5, 4)).square().mean()
        loss.backward()
        return loss

    while state["step"] < last_step:
        state["optimizer"].step(closure)
        state["scheduler"].step()
        state["step"] += 1
    return snapshot(state)


def snapshot(state):
    return describe([state[name].state_dict() for name in ("model", "optimizer", "scheduler")])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_into_a_fresh_optimizer_is_bit_identical_to_an_unbroken_run(tmp_path, name):
    expected = train(start(0, OPTIMIZERS[name]), 7)
    state = start(0, OPTIMIZERS[name])
    for seed, stop in enumerate([0, 2, 5], start=1):
        saved = train(state, stop)
        shardkeep.save(state, tmp_path / str(stop))
        state = start(seed, OPTIMIZERS[name])
        report = shardkeep.load(state, tmp_path / str(stop))
        assert (report.missing, report.unused, report.cast) == ([], [], [])
        assert snapshot(state) == saved
    assert train(state, 7) == expected


def test_going_back_keeps_the_objects_and_drops_the_state_that_came_later(tmp_path):
    state = start(0)
    objects = dict(state)
    early = train(state, 2)
    shardkeep.save(state, tmp_path / "early")
    late = train(state, 6)
    weights = state["model"].first.weight
    moment = state["optimizer"].state[weights]["exp_avg"]
    shardkeep.load(state, tmp_path / "early")
    assert snapshot(state) == early
    assert all(state[key] is objects[key] for key in objects.keys() - {"step"})
    assert state["model"].first.weight is weights
    assert state["optimizer"].state[weights]["exp_avg"] is moment
    assert train(state, 6) == late
    shardkeep.save(state, tmp_path / "late")
    fresh = start(1)
    shardkeep.load(fresh, tmp_path / "late")
    assert snapshot(fresh) == late


def test_optimizer_state_follows_its_parameter_and_not_its_position(path):
    state = start(0)
    train(state, 5)
    shardkeep.save(state, path)
    assert "optimizer.state.model.first.weight.exp_avg" in entries(path)
    other = start(1, lambda groups: optim.AdamW([{"params": g["params"][::-1]} for g in groups]))
    shardkeep.load(other, path)
    for pair in zip(state["model"].parameters(), other["model"].parameters(), strict=True):
        moments = [s["optimizer"].state[p] for s, p in zip([state, other], pair, strict=True)]
        assert describe(moments[0]) == describe(moments[1])


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_state_dicts_that_the_caller_took_load_into_the_objects(path, name):
    state = start(0, OPTIMIZERS[name])
    saved = train(state, 2)
    shardkeep.save(
        {key: state[key].state_dict() for key in ["model", "optimizer", "scheduler"]}, path
    )
    fresh = start(1, OPTIMIZERS[name])
    assert shardkeep.load(fresh, path, strict=False).missing == ["rng", "step"]
    assert snapshot(fresh) == saved


def test_an_optimizer_that_does_not_fit_is_refused_before_the_model_changes(path):
    state = start(0)
    train(state, 2)
    shardkeep.save(state, path)
    fresh = start(1)
    before = snapshot(fresh)
    alone = {"optimizer": fresh["optimizer"]}
    assert "put the model" in refusal("MISMATCH", shardkeep.load, alone, path)
    merged = fresh | {"optimizer": optim.AdamW(fresh["model"].parameters())}
    assert "in group 0, but was in 1" in refusal("MISMATCH", shardkeep.load, merged, path)
    assert snapshot(fresh) == before
    fresh["optimizer"].param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
    assert "is not stored" in refusal("MISMATCH", shardkeep.load, fresh, path)


@pytest.mark.parametrize("take", [lambda optimizer: optimizer, optim.Optimizer.state_dict])
def test_by_position_an_optimizer_with_other_parameters_is_refused(path, take):
    layer = nn.Linear(4, 4)
    shardkeep.save({"o": take(optim.AdamW([layer.bias]))}, path)
    message = refusal("MISMATCH", shardkeep.load, {"o": optim.AdamW(layer.parameters())}, path)
    assert "2" in message.replace(str(path), "")


def test_inference_mode_spoils_neither_a_load_nor_the_steps_after_it(path):
    state = start(0)
    train(state, 2)
    shardkeep.save(state, path)
    expected, fresh = train(state, 3), start(1)
    with torch.inference_mode():
        served = Network()
    shardkeep.load({"model": served}, path)
    with torch.inference_mode():
        shardkeep.load(fresh, path)
    assert torch.equal(served.first.weight, fresh["model"].first.weight)
    assert train(fresh, 3) == expected


def test_buffers_that_get_their_shape_with_use_are_loaded(path):
    used, fresh = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    used(torch.randn(3, 5))
    shardkeep.save({"m": used}, path)
    shardkeep.load({"m": fresh}, path)
    assert describe(fresh.state_dict()) == describe(used.state_dict())


def test_a_model_of_a_narrower_dtype_gets_optimizer_state_that_it_can_step_with(path):
    state = start(0)
    train(state, 2)
    shardkeep.save(state, path)
    model = Network().bfloat16()
    groups = [{"params": [p for p in model.parameters() if (p.ndim == 2) == d]} for d in (1, 0)]
    optimizer = optim.AdamW(groups)
    shardkeep.load({"model": model, "optimizer": optimizer}, path)
    expected = state["optimizer"].state[state["model"].first.weight]["exp_avg"].bfloat16()
    assert torch.equal(optimizer.state[model.first.weight]["exp_avg"], expected)


def test_weights_alone_read_none_of_the_optimizer(path):
    model = nn.Linear(512, 512, bias=False)
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    shardkeep.save({"model": model, "optimizer": optimizer}, path)
    assert shardkeep.load({"model": model}, path).bytes == 4 * 512 * 512


def wrapped(model):
    model.first = torch.compile(checkpoint_wrapper(model.first))
    return torch.compile(nn.DataParallel(model))


def test_wrappers_leave_no_trace_in_keys(tmp_path):
    plain = Network()
    outer = wrapped(copy.deepcopy(plain))
    shardkeep.save({"m": outer}, tmp_path / "module")
    shardkeep.save({"m": plain}, tmp_path / "plain")
    assert entries(tmp_path / "module").keys() == entries(tmp_path / "plain").keys()

    shardkeep.save({"m": outer.state_dict()}, tmp_path / "dict")
    assert "m._orig_mod.module.first._orig_mod.weight" in entries(tmp_path / "dict")
    for source in ["module", "dict"]:
        for dress in [lambda model: model, wrapped, lambda model: wrapped(model).state_dict()]:
            target = Network()
            weights = target.first.weight
            assert shardkeep.load({"m": dress(target)}, tmp_path / source).unused == []
            assert torch.equal(weights, plain.first.weight)


def test_a_real_submodule_called_module_keeps_its_name(path):
    shardkeep.save(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}), path)
    assert list(shardkeep.read(path)) == ["module.weight"]


def test_names_that_collide_without_their_wrappers_are_an_error(path):
    twice = nn.ModuleDict(
        {"a": nn.Linear(1, 1), "_orig_mod": nn.ModuleDict({"a": nn.Linear(1, 1)})}
    )
    assert "'_orig_mod.a.weight'" in refusal("MISMATCH", shardkeep.save, {"m": twice}, path)
    shardkeep.save({"module.weight": torch.ones(1, 1), "_orig_mod.weight": torch.ones(1, 1)}, path)
    message = refusal("MISMATCH", shardkeep.load, nn.Linear(1, 1, bias=False), path)
    assert "'_orig_mod.weight' and 'module.weight'" in message


@pytest.mark.parametrize("tied", [False, True])
def test_a_transformers_model_loads_from_its_own_folder(tmp_path, path, tied):
    config = transformers.AutoConfig.from_pretrained(
        DATA / "hf-llama-tiny", tie_word_embeddings=tied
    )
    source, target = (transformers.LlamaForCausalLM(config) for _ in range(2))
    source.save_pretrained(tmp_path / "hf")
    report = shardkeep.load(target, tmp_path / "hf")
    assert (report.missing, report.unused) == ([], [])
    assert describe(target.state_dict()) == describe(source.state_dict())
    size = sum(4 * weights.numel() for weights in source.parameters())
    assert shardkeep.save(target, path).bytes == size


class Average:
    """Its tensors and its keys come only with use."""

    def __init__(self):
        self.kept = {"count": torch.zeros(()), "means": {}, "warming up": True}

    def state_dict(self):
        return dict(self.kept)

    def load_state_dict(self, state):
        self.kept = state


def test_any_object_is_handed_just_what_it_saved(path):
    used, fresh = Average(), Average()
    used.kept = {"count": torch.ones(()), "means": {"w": torch.rand(3)}, "last": torch.rand(2)}
    count = fresh.kept["count"]
    shardkeep.save({"average": used}, path)
    shardkeep.load({"average": fresh}, path)
    assert describe(fresh.kept) == describe(used.kept)
    assert fresh.kept["count"] is count


def test_the_tensors_of_an_object_may_change_in_size_kind_and_number(path):
    used, fresh = Average(), Average()
    ones = torch.ones(2)
    used.kept = {
        "seen": torch.rand(5),
        "sum": torch.tensor(0.5),
        "last": [ones],
        "all": [],
        "x": None,
    }
    fresh.kept = {"seen": torch.zeros(0), "sum": torch.tensor(0), "x": torch.zeros(())}
    fresh.kept |= {"last": [torch.zeros(2), torch.zeros(2)], "all": [torch.zeros(2)]}
    shardkeep.save({"average": used}, path)
    shardkeep.load({"average": fresh}, path)
    assert describe(fresh.kept) == describe(used.kept)


class Tally:
    def __init__(self, **counts):
        self.counts, self.shape = collections.defaultdict(int, counts), torch.Size([len(counts)])

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        assert type(state["counts"]) is collections.defaultdict
        self.counts.clear()
        self.counts.update(state["counts"])
        self.shape = state["shape"]


@pytest.mark.parametrize("wrap", [lambda item: item, shardkeep.PerRank])
def test_an_object_gets_containers_like_its_own_but_not_its_own(path, wrap):
    shardkeep.save({"tally": wrap(Tally(a=1, b=2))}, path)
    tally = Tally()
    shardkeep.load({"tally": wrap(tally)}, path)
    assert (tally.counts, tally.shape.numel()) == ({"a": 1, "b": 2}, 2)


def test_an_object_that_refuses_its_state_is_named_and_is_the_cause(path):
    shardkeep.save({"average": Average()}, path)
    picky = Average()
    picky.load_state_dict = lambda state: state["version"]
    with pytest.raises(shardkeep.Error, match=r"'average': KeyError.*were modified") as raised:
        shardkeep.load({"average": picky}, path)
    assert isinstance(raised.value.__cause__, KeyError)
