"""The inner tensors of a tensor subclass that has `__tensor_flatten__`, and where they belong.

A subclass does not say how its inner tensors are sharded, so that is told from their shapes. If an
axis is wrongly taken to follow the shard, its global length depends on the layout, so a load into
another layout fails. What follows the shard in no plain way is stored apart for each shard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep._errors import UnfitError, name_of
from shardkeep._paths import Key, Step
from shardkeep._torch import _dtensor
from shardkeep._torch._kinds import cached, is_dtensor, is_torch_tensor
from shardkeep._wrappers import LocalShard, Shard

DESCRIPTION = "__subclass__"  # The step of the value that has its class and its numbers.
# Both are torchao's.
_TABLES = ("qmap",)  # Each shard has all of it, though its length may look like a share.
_CACHES = ("_precomputed_scale",)  # It is there only at times, and is computed from the weights.


class _Cut(NamedTuple):
    shape: Sequence[int]  # Of the whole.
    offset: Sequence[int] | None  # None if the shard is several boxes.
    label: str


@cached
def _can_flatten(kind: Any) -> bool:
    is_wrapper = any("__torch_dispatch__" in vars(base) for base in kind.__mro__[:-3])
    is_foreign = kind.__name__ not in ("DTensor", "AsyncCollectiveTensor", "NestedTensor")
    return is_wrapper and is_foreign and hasattr(kind, "__tensor_flatten__")


def local_of(item: Any) -> Any:
    tensor = item.tensor if isinstance(item, Shard) else item
    return _dtensor.local_of(tensor) if is_dtensor(tensor) else tensor


def is_subclass(item: Any) -> bool:
    """Whether it is such a subclass, or a DTensor or a Shard of one."""
    tensor = item.tensor if isinstance(item, Shard) else item
    return _can_flatten(type(tensor._local_tensor if is_dtensor(tensor) else tensor))


def _label(offset: Sequence[int], lengths: Sequence[int]) -> str:
    return "@" + ",".join(f"{at}+{length}" for at, length in zip(offset, lengths, strict=True))


def is_label(step: Step) -> bool:
    return isinstance(step, str) and step.startswith("@")


def _cut_of(item: Any) -> _Cut | None:
    """Nothing if this rank has all of it."""
    local, like = local_of(item), item.like if isinstance(item, LocalShard) else item
    if is_dtensor(like):
        shape, offsets = like.shape, [box.offset for box in _dtensor.boxes_of(like)]
    elif isinstance(item, Shard) and not item.padded:
        shape, offsets = item.global_shape, [list(item.offset)]
    elif isinstance(item, Shard):
        raise UnfitError(f"a Shard of a {name_of(type(local))} cannot be padded")
    else:
        return None
    if list(shape) == list(local.shape):
        return None
    first = offsets[0] or [0] * local.ndim
    return _Cut(shape, first if len(offsets) == 1 else None, _label(first, local.shape))


def label_of(item: Any) -> str:
    """It tells this rank's shard from those of other ranks, and of other layouts."""
    cut, lengths = _cut_of(item), local_of(item).shape
    return cut.label if cut else _label([0] * len(lengths), lengths)


def _scaled(inner: Any, lengths: Sequence[int], shape: Sequence[int], offset: Sequence[int]) -> Any:
    """`inner` as a Shard, if its elements stand for equal blocks of the shard's. Otherwise None."""
    whole, start = [], []
    for own, length, total, at in zip(inner.shape, lengths, shape, offset, strict=True):
        if length == total or own == 1 < length:
            whole.append(own)
            start.append(0)
        elif own and total * own % length == at * own % length == 0:
            whole.append(total * own // length)
            start.append(at * own // length)
        else:
            return None
    return Shard(inner, whole, start)


def _placed(name: str, inner: Any, outer: Any, cut: _Cut) -> Any:
    if name in _TABLES or not inner.ndim:
        return inner
    if cut.offset is None:
        return None
    if inner.ndim == outer.ndim:
        return _scaled(inner, outer.shape, cut.shape, cut.offset)
    if inner.ndim == 1 and list(outer.shape[1:]) == list(cut.shape[1:]):  # Blocks of whole rows.
        row = math.prod(outer.shape[1:])
        return _scaled(inner, [outer.numel()], [math.prod(cut.shape)], [cut.offset[0] * row])
    return None


def _map_numbers(context: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    if type(context) in (int, float):
        return change(path, context)
    if type(context) is dict:
        return {name: _map_numbers(x, change, f"{path}/{name}") for name, x in context.items()}
    if type(context) in (list, tuple):
        return type(context)(_map_numbers(x, change, f"{path}/{i}") for i, x in enumerate(context))
    return context


def numbers_of(item: Any) -> dict[str, int | float]:
    """Those in its context, by their paths. A shard's integers may be its lengths, so not those."""
    numbers: dict[str, int | float] = {}
    _map_numbers(local_of(item).__tensor_flatten__()[1], numbers.setdefault)
    return {at: x for at, x in numbers.items() if type(x) is float or local_of(item) is item}


def set_numbers(item: Any, stored: Mapping[str, Any]) -> None:
    """The rest of the context, which is about its format, stays the program's."""
    changed = {at: stored[at] for at, x in numbers_of(item).items() if stored.get(at, x) != x}
    if changed:
        local = local_of(item)
        names, context = local.__tensor_flatten__()
        inner = {name: getattr(local, name) for name in names}
        context = _map_numbers(context, changed.get)
        made = type(local).__tensor_unflatten__(inner, context, local.shape, local.stride())
        vars(local).update(vars(made))


def description_of(item: Any) -> tuple[str, dict[str, int | float]]:
    return name_of(type(local_of(item))), numbers_of(item)


def _inner_tensors(outer: Any) -> dict[str, Any]:
    names = outer.__tensor_flatten__()[0]
    inner = {name: getattr(outer, name) for name in names if name not in _CACHES}
    return {name: tensor for name, tensor in inner.items() if is_torch_tensor(tensor)}


def unwrapped(item: Any) -> Any:
    """If it only wraps a tensor like itself, that, so that it loads into an ordinary model too."""
    while is_subclass(item):
        outer = local_of(item)
        inner, *others = [*_inner_tensors(outer).values()] or [outer, outer]
        has_floats = any(type(number) is float for number in numbers_of(item).values())
        if others or has_floats or (inner.shape, inner.dtype) != (outer.shape, outer.dtype):
            break
        if is_dtensor(item):
            item = LocalShard(inner, item.shape, (), like=item)
        elif isinstance(item, Shard):
            item = type(item)(**vars(item) | {"tensor": inner})
        else:
            item = inner
    return item


def parts_of(item: Any) -> dict[Key, Any]:
    """Its inner tensors, as tensors and Shards, by the steps below its key."""
    outer = local_of(item)
    if outer is not item and not outer.numel():
        return {}
    cut, parts = _cut_of(item), {}
    for name, inner in _inner_tensors(outer).items():
        placed = inner if cut is None else _placed(name, inner, outer, cut)
        key: Key = (name, cut.label) if cut and placed is None else (name,)
        parts[key] = inner if placed is None else placed
    return parts
