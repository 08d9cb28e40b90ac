"""How the dict that Lightning calls a checkpoint is stored.

Models, optimizers, tensors and top-level numbers get keys of their own. All else is one record for
each rank, since callbacks and data loaders may hold anything, and other things on each rank. A rank
whose record is not as the first one's adds a key that says so, for a load on another number.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from shardkeep import (
    Checkpointer,
    Error,
    ErrorCode,
    PerRank,
    Shard,
    Shards,
    from_opaque,
    to_opaque,
)

_RECORD = "__lightning__"
_NAMES = "__lightning_names__"
_RANKS = "__lightning_ranks__"
_DIFFERS = "__lightning_differs__"  # The name of what differs follows it.
# Each replica of a norm layer keeps its own, and any will do. A state_dict does not mark them.
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_HARMLESS = (argparse.Namespace, datetime.timedelta)
# These are loaded into what the program has in their place, if it has anything.
_FILLED = (DTensor, Shard, Shards, PerRank, torch.nn.Module, torch.optim.Optimizer)
_Steps = tuple[Any, ...]


class Weights(torch.nn.Module):  # type: ignore[misc]
    """`model`, with `tensors` as its `state_dict`, which the program may have changed.

    A mere dict would not tell Shardkeep its buffers, or an optimizer the names of its parameters.
    """

    def __init__(self, model: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__()
        self.named_parameters, self.named_buffers = model.named_parameters, model.named_buffers
        if tensors:  # They have versions for their load hooks. A DDP would lose its prefix.
            self.named_modules = lambda **options: (
                pair for pair in model.named_modules(**options) if not isinstance(pair[1], DDP)
            )
        self.tensors = tensors

    def state_dict(self) -> Mapping[str, Any]:
        return self.tensors


class Bulk:
    """Marks what is stored under its own key just as it is, such as an optimizer's `state_dict`."""

    def __init__(self, item: Any) -> None:
        self.item = item


def _is_subclass(item: Any) -> bool:
    """Such as a quantized tensor. It can only be loaded into another of its kind."""
    return hasattr(getattr(item, "_local_tensor", item), "__tensor_flatten__")


def _is_filled(item: Any) -> bool:
    return isinstance(item, _FILLED) or _is_subclass(item)


def is_stored_live(optimizer: Any, is_sharded: bool) -> bool:
    """Whether it is stored by the names of its parameters, which only a load into it can use.

    Otherwise its `state_dict` is stored, for the program to get back as Lightning would give it.
    """
    if is_sharded or hasattr(optimizer, "consolidate_state_dict"):
        return True
    states = (state for state in optimizer.state.values() if isinstance(state, Mapping))
    return any(_is_subclass(item) for state in states for item in state.values())


def _map_leaves(item: Any, steps: _Steps, change: Callable[[_Steps, Any], Any]) -> Any:
    kind = type(item)
    if kind in (dict, collections.OrderedDict) and all(type(key) in (str, int) for key in item):
        return kind({key: _map_leaves(part, (*steps, key), change) for key, part in item.items()})
    if kind in (list, tuple):
        return kind(_map_leaves(part, (*steps, i), change) for i, part in enumerate(item))
    return change(steps, item)


def _gets_a_key(steps: _Steps, item: Any) -> bool:
    if _is_filled(item):
        return True
    if isinstance(item, torch.Tensor):
        return len(steps) == 1 or item.numel() > 1
    return len(steps) == 1 and type(item) in (bool, int, float, str)


class Packed(NamedTuple):
    state: dict[str, Any]
    # What in the record must be alike on all ranks for another number of them to load it. Each name
    # is one of Lightning's keys, or that with a dot and more.
    compared: dict[str, Any]

    def to_save(self, checkpointer: Checkpointer, ranks: int) -> dict[str, Any]:
        """Collective."""
        marks = {_DIFFERS + name: True for name in checkpointer.compare(self.compared)}
        return self.state | marks | {_RANKS: ranks}


def pack(checkpoint: Mapping[str, Any], is_sharded: bool, own: Collection[str]) -> Packed:
    """The items named in `own` stay in the record with all their tensors."""
    state: dict[str, Any] = {}
    record: dict[str, Any] = {"kinds": {}, "values": {}, "taken_out": {}, "subclasses": []}
    names = {}

    def take_out(steps: _Steps, item: Any) -> Any:
        if not _gets_a_key(steps, item):
            return item
        key = steps[0] if len(steps) == 1 else ".".join(map(str, steps))
        while len(steps) > 1 and (key in state or key in checkpoint):
            key += "+"
        state[key], record["taken_out"][key] = item, (steps, _is_filled(item))
        return None

    for key, item in checkpoint.items():
        if isinstance(item, Weights) and not item.tensors:
            item = {}
        if isinstance(item, Weights):
            state[key], record["kinds"][key] = item, "weights"
            if any(map(_is_subclass, item.tensors.values())):
                record["subclasses"].append(key)
            if not is_sharded:
                names[key] = (list(item.tensors), getattr(item.tensors, "_metadata", None))
        elif isinstance(item, torch.optim.Optimizer):
            state[key], record["kinds"][key] = item, "optimizer"
        elif isinstance(item, Bulk):
            state[key], record["kinds"][key] = item.item, "bulk"
        else:
            value = item if key in own else _map_leaves(item, (key,), take_out)
            record["values"][key], record["kinds"][key] = to_opaque(value), "value"
    state |= {_NAMES: list(names.items()), _RECORD: PerRank(record)}
    return Packed(state, dict(record["values"]))


def dicts_in(item: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(item, dict):
        yield item
        item = list(item.values())
    for part in item if isinstance(item, list | tuple) else ():
        yield from dicts_in(part)


def is_position(item: Any) -> bool:
    """Whether it is the state of a torchdata loader, which counts the batches of one rank."""
    return isinstance(item, dict) and "_iterator_finished" in item


def _bare(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _WRAPPERS)


def _as_saved(stored: dict[str, Any], names: list[str], metadata: Any) -> Any:
    """Shardkeep drops the wrappers from names, and `load_state_dict` needs them."""
    tensors: Any = collections.OrderedDict()
    tensors.update((name, stored[_bare(name)]) for name in names)
    if metadata is not None:
        vars(tensors)["_metadata"] = metadata
    return tensors


def _find(item: Any, steps: _Steps) -> Any:
    try:
        for step in steps:
            item = item[step]
    except (LookupError, TypeError):
        return None
    return item if _is_filled(item) else None


class Stored:
    """A checkpoint that `pack` made, as a job of `ranks` loads it.

    Attributes:
        kinds: For each of Lightning's keys, "weights", "optimizer", "bulk" or "value".
        subclasses: The keys of the weights that have tensor subclasses.
        values: What the record has for each "value". It is the first rank's if `has_other_ranks`.
    """

    def __init__(
        self, checkpointer: Checkpointer, path: Path, ranks: int, per_rank: Literal["own", "first"]
    ) -> None:
        self._checkpointer, self.path, self._per_rank = checkpointer, path, per_rank
        state: dict[str, Any] = {_RECORD: PerRank(), _NAMES: None, _RANKS: None}
        try:
            checkpointer.load(state, path, per_rank="first")
        except Error as cause:
            if cause.code is not ErrorCode.MISMATCH:
                raise
            reason = f"shardkeep.lightning did not save {str(path)!r}; use shardkeep.load"
            raise Error(ErrorCode.MISMATCH, reason, file=str(path)) from cause
        self._record, self._names = state[_RECORD].value, dict(state[_NAMES])
        self.kinds: dict[str, str] = self._record["kinds"]
        self.subclasses: list[str] = self._record["subclasses"]
        self.values: dict[str, Any] = self._record["values"]
        self.has_other_ranks: bool = state[_RANKS] != ranks
        self._both_ranks = f"{state[_RANKS]} ranks, but this job has {ranks}"

    def check_ranks(self, from_any_rank: Collection[str] = ()) -> None:
        """Collective. Raises unless the record that this rank has will do for it. For the keys in
        `from_any_rank`, any does."""
        if not self.has_other_ranks or self._per_rank == "first":
            return
        cannot = f"cannot load {str(self.path)!r}"
        for key, value in self.values.items():
            if key not in from_any_rank and any(map(is_position, dicts_in(value))):
                self._refuse(
                    f"{cannot}: {key!r} has the position of a data loader on one of "
                    f"{self._both_ranks}, so it would repeat or skip samples; ",
                    key,
                )
        stored = self._checkpointer.inspect(self.path).values
        marked = [name.removeprefix(_DIFFERS) for name in stored if name.startswith(_DIFFERS)]
        if names := [name for name in marked if name.partition(".")[0] not in from_any_rank]:
            listed = ", ".join(map(repr, names))
            self._refuse(f"{cannot}: {listed} differed between {self._both_ranks}; ", names[0])

    def fill(self, state: dict[str, Any], strict: bool) -> list[str]:
        """Loads in place, and returns the keys that are not stored."""
        try:
            report = self._checkpointer.load(
                state, self.path, strict=strict, per_rank=self._per_rank
            )
        except Error as error:
            cause, *advice = re.split("(?:use )?the per_rank option", str(error))
            if advice:
                self._refuse(cause, error.key)
            raise
        return report.missing

    def read(
        self,
        keys: Collection[str],
        present: Callable[[], object] = dict,
        may_stay_opaque: Collection[str] = (),
        from_any_rank: Collection[str] = (),
    ) -> dict[str, Any]:
        """The items at `keys`, with their tensors whole and on the CPU.

        `present` returns the program's present items. Sharded tensors that were saved are loaded
        into those that it has in the same places. `from_any_rank` is as for `check_ranks`.
        """
        state: dict[str, Any] = {key: None for key in keys if self.kinds[key] != "value"}
        places = {}
        for key, steps, target in self._taken_out(keys, present):
            state[key], places[steps] = target, key
        lenient = [key for key in from_any_rank if key in state] + [
            key
            for steps, key in places.items()
            if steps[0] in from_any_rank or key.endswith(_RUNNING_STATISTICS)
        ]
        firsts = {key: state.pop(key) for key in dict.fromkeys(lenient) if self.has_other_ranks}
        state[_NAMES] = None  # A load must ask for something.
        self.fill(state, strict=True)
        if firsts:
            self._checkpointer.load(firsts, self.path, per_rank="first")
            state |= firsts

        def put_back(steps: _Steps, item: Any) -> Any:
            return state[places[steps]] if steps in places else item

        def rebuild(key: str) -> Any:
            if key in self._names:
                return _as_saved(state[key], *self._names[key])
            if self.kinds[key] != "value":
                return state[key]
            value = self._from_opaque(key, key in may_stay_opaque)
            return _map_leaves(value, (key,), put_back)

        action = f"load {str(self.path)!r}"
        return self._checkpointer.agree(action, lambda: {key: rebuild(key) for key in keys})

    def _refuse(self, cause: str, key: str | None) -> NoReturn:
        reason = (
            f"{cause}give shardkeep.lightning.install per_rank='first' to take the first rank's"
        )
        raise Error(ErrorCode.MISMATCH, reason, key=key, file=str(self.path)) from None

    def _taken_out(
        self, keys: Collection[str], present: Callable[[], object]
    ) -> Iterator[tuple[str, _Steps, Any]]:
        wanted = {key: at for key, at in self._record["taken_out"].items() if at[0][0] in keys}
        items = present() if any(is_filled for _, is_filled in wanted.values()) else {}
        for key, (steps, _) in wanted.items():
            yield key, steps, _find(items, steps)

    def _from_opaque(self, key: str, may_stay_opaque: bool) -> Any:
        refused: list[str] = []
        allowed = [*_HARMLESS, *torch.serialization.get_safe_globals()]
        value = from_opaque(self.values[key], allowed, refused.append)
        if refused and not may_stay_opaque:
            raise Error(
                ErrorCode.UNSUPPORTED,
                f"{key!r} needs {', '.join(refused)}, and nothing is unpickled; allow what you "
                "trust with torch.serialization.add_safe_globals",
                key=key,
            )
        return value
