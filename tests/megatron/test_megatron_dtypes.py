"""Weights that are quantized in memory, and tensors that are stored in another dtype."""

import types
import weakref
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from megatron.core import fp8_utils
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from ranks import on_ranks, refusal

import shardkeep.megatron as ours
from shardkeep.megatron import _scratch

STREAMING = types.SimpleNamespace(stream_ckpt_dequant=True)
SHAPE = (512, 256)


class Float8Quantizer:
    """Transformer Engine's name for that of delayed scaling."""


class Quantized(torch.Tensor):
    """Stands in for Transformer Engine's, which needs a GPU. It counts its wide copies."""

    copies: ClassVar = weakref.WeakSet()  # Their storages.
    most_copies = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, quantizer="current"):
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=torch.bfloat16)
        self._quantizer, self._scale_inv = quantizer, torch.ones(())
        self._data = torch.empty(values.shape, dtype=torch.float8_e4m3fn)
        self.quantize(values)
        return self

    @classmethod
    def count(cls, wide):
        cls.copies.add(wide.untyped_storage())
        live = sum(storage.nbytes() > 0 for storage in cls.copies)
        cls.most_copies = max(cls.most_copies, live)
        return wide

    def quantize(self, values):
        self._scale_inv.copy_(values.abs().max().clamp(min=1) / 8)
        self._data.copy_(values / self._scale_inv)

    def dequantize(self):
        return self.count(self._data.bfloat16() * self._scale_inv)

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, options=None):
        self = arguments[0]
        if operation is torch.ops.aten.copy_.default:
            self.quantize(cls.count(arguments[1]))
            return self
        if operation in (torch.ops.aten.view.default, torch.ops.aten.detach.default):
            view = cls._make_wrapper_subclass(cls, self.shape, dtype=self.dtype)
            vars(view).update(vars(self))
            return view
        return operation(self.dequantize(), *arguments[1:], **options or {})


def use_stand_in(patch):
    patch.setattr(fp8_utils, "HAVE_TE_FP8_TENSOR_CLASS", True)
    patch.setattr(fp8_utils, "FP8_TENSOR_CLASS", Quantized, raising=False)
    patch.setattr(fp8_utils, "is_te_min_version", lambda *_: True)
    patch.setattr(_scratch, "ROUND_BYTES", 1 << 19)
    Quantized.most_copies = 0


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    use_stand_in(monkeypatch)


def values_of(number):
    """FP8 holds these exactly. The scale differs between the weights, and between their halves."""
    generator = torch.Generator().manual_seed(number)
    values = torch.randint(-8, 9, SHAPE, generator=generator) * 2.0**number
    return torch.cat([values[:256], values[256:] / 2]).bfloat16()


def state_of(weights, *offsets):
    tensors = [ShardedTensor.from_rank_offsets(f"w{n}", w, *offsets) for n, w in enumerate(weights)]
    return {n: apply_swiglu_sharded_factory(t, ()) if n % 2 else t for n, t in enumerate(tensors)}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_save_converts_one_weight_at_a_time(path, is_async):
    weights = [Quantized(values_of(n)) for n in range(8)]
    state = state_of(weights)
    request = ours.save(state, path, async_sharded_save=is_async)
    assert (Quantized.most_copies, len(Quantized.copies)) == (1, 0)
    assert all(state[n].data is weight for n, weight in enumerate(weights))
    for weight in weights:
        weight.quantize(torch.zeros(SHAPE))
    for finalize in request.finalize_fns if is_async else ():
        finalize()
    stored = ours.load_plain_tensors(path)
    assert all(torch.equal(stored[f"w{n}"], values_of(n)) for n in range(8))


@pytest.mark.parametrize(("strategy", "quantizer"), [(None, "any"), (STREAMING, Float8Quantizer())])
def test_a_load_converts_nothing_and_returns_the_stored_values(path, strategy, quantizer):
    ours.save(state_of(map(values_of, range(4))), path)
    weights = [Quantized(torch.zeros(SHAPE), quantizer) for _ in range(4)]
    loaded = ours.load(state_of(weights), path, strategy)
    assert Quantized.most_copies == 0
    for number in range(4):
        assert type(loaded[number]) is torch.Tensor
        assert torch.equal(loaded[number], values_of(number))


def stream(path):
    """The ranks have unequal numbers of weights."""
    use_stand_in(pytest.MonkeyPatch())
    weights = [Quantized(torch.zeros(SHAPE)) for _ in range(8 - 5 * dist.get_rank())]
    loaded, missing, _ = ours.load(state_of(weights), path, STREAMING, strict="return_all")
    assert (Quantized.most_copies, missing) == (1, set())
    for number, weight in enumerate(weights):
        assert loaded[number]._data is weight._data
        assert torch.equal(weight.dequantize(), values_of(number))


def test_a_streaming_load_quantizes_one_whole_weight_at_a_time(path):
    ours.save(state_of(map(values_of, range(8))), path)
    on_ranks(2, stream, path)


def test_a_streaming_load_that_does_not_fit_changes_nothing(path):
    ours.save(state_of(map(values_of, range(7))), path)
    weights = [Quantized(torch.zeros(SHAPE)) for _ in range(8)]
    assert "'w7'" in refusal("MISMATCH", ours.load, state_of(weights), path, STREAMING)
    assert not any(weight.dequantize().any() for weight in weights)


def test_weights_that_share_a_scale_are_left_for_load_state_dict(path):
    ours.save(state_of(map(values_of, range(2))), path)
    weights = [Quantized(torch.zeros(SHAPE)) for _ in range(2)]
    weights[1]._scale_inv = weights[0]._scale_inv
    loaded = ours.load(state_of(weights), path, STREAMING)
    assert all(torch.equal(loaded[number], values_of(number)) for number in range(2))


def load_as(path, stored, dtype, key="w"):
    ours.save({"w": ShardedTensor.from_rank_offsets(key, stored)}, path)
    asked = torch.zeros(stored.shape, dtype=dtype)
    loaded = ours.load({"w": ShardedTensor.from_rank_offsets(key, asked)}, path)["w"]
    assert loaded.data_ptr() == asked.data_ptr()
    return loaded


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (torch.int64, torch.float32),
        (torch.int32, torch.int64),
        (torch.int64, torch.uint8),
        (torch.float32, torch.int32),
        (torch.bool, torch.bfloat16),
        (torch.float8_e4m3fn, torch.bfloat16),
    ],
)
def test_any_dtype_loads_as_another(path, stored, wanted):
    for values in [torch.arange(6).view(2, 3).to(stored), torch.tensor(1).to(stored)]:
        assert torch.equal(load_as(path, values, wanted), values.to(wanted))


@pytest.mark.parametrize(
    ("values", "wanted"),
    [([0.5], torch.int32), ([300], torch.uint8), ([-1], torch.uint64), ([2], torch.bool)],
)
def test_a_cast_that_would_change_a_number_is_refused(path, values, wanted):
    assert "'w' is stored as" in refusal("MISMATCH", load_as, path, torch.tensor(values), wanted)


def test_the_remainders_of_weights_are_not_taken_for_weights(path):
    key, remainders = "optimizer.state.param.w", torch.ones(2, dtype=torch.int16)
    assert key in refusal("MISMATCH", load_as, path, remainders, torch.float32, key)


def load_gated_integers(path):
    weight = torch.zeros(4, 2)
    state = state_of([torch.zeros(4, 2), weight], (0, dist.get_rank(), 2))
    return ours.load(state, path)[1][:, 0].tolist()


def test_a_cast_goes_with_factories_and_another_layout(path):
    ours.save(state_of([torch.ones(8, 2), torch.arange(16).view(8, 2)]), path)
    assert on_ranks(2, load_gated_integers, path) == [[0, 2, 8, 10], [4, 6, 12, 14]]
