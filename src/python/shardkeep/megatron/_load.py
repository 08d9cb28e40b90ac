"""`dist_checkpointing.load`."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from typing import Any

import torch
from megatron.core.dist_checkpointing import (
    dict_utils,
    mapping,
    state_dict_utils,
    utils,
    validation,
)

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron import _flattened, _quantized, _release, _scratch
from shardkeep.megatron._shared import (
    COMMON_KEY,
    PathLike,
    as_megatron_errors,
    check_path,
    describe,
    flat_state,
    is_in_bucket,
    logger,
    reworded,
    settings,
    with_data,
)
from shardkeep.megatron._stored import Rebuilder, Stored, base_key, is_ours, refuse_if_replaced

_EXTRA_STATE = "_extra_state"


def _memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _are_all_of(whole: Any, parts: Any) -> bool:
    views = list(dict_utils.nested_values(parts)) if isinstance(parts, dict | list) else [parts]
    if not all(isinstance(tensor, torch.Tensor) for tensor in [whole, *views]):
        return False
    return sum(view.numel() for view in views) == whole.numel() and all(
        _memory_of(view) == _memory_of(whole) for view in views
    )


def _merging_in_place(item: Any) -> Any:
    """A factory that builds views has been merged once those are loaded."""
    if not isinstance(item, mapping.ShardedTensorFactory):
        return item

    def merge(parts: Any) -> Any:
        return item.data.detach() if _are_all_of(item.data, parts) else item.merge_fn(parts)

    return dataclasses.replace(item, merge_fn=merge)


def _merge_factories(loaded: Any, factories: Any) -> Any:
    """Unlike Megatron's own, it passes over those whose keys were not stored."""
    if isinstance(factories, mapping.ShardedTensorFactory):
        return factories.merge_fn(loaded)
    for step, inner in factories.items():
        if step in (range(len(loaded)) if isinstance(loaded, list) else loaded):
            loaded[step] = _merge_factories(loaded[step], inner)
    return loaded


class _Plan:
    """One rank's load. `unexpected` is Megatron's word for what is asked for but not stored.

    Without `stored`, it takes all that is asked for to be there, as it is asked for. Quantized
    weights come back on the host, unless it `streams`: then they are quantized in place.
    """

    def __init__(self, state: Any, mode: str, stored: Stored | None, streams: bool) -> None:
        self._tensors = stored.tensors if stored else {}
        self.waiting: collections.deque[_scratch.Scratch] = collections.deque()
        # Both are by the memory that stands in for a weight.
        self._scratches: dict[int, _scratch.Scratch] = {}
        self._weights: dict[int, Any] = {}
        state = dict_utils.dict_list_map_outplace(
            _merging_in_place, self._off_device(state, streams)
        )
        sharded, self._local, self._factories = state_dict_utils.load_preprocess(state)
        sharded = utils.extract_sharded_base(sharded)[0]
        self._is_imported = stored is not None and not any(
            key.endswith(_EXTRA_STATE) for key in stored.keys
        )
        self.unexpected: set[str] = set()
        if stored is not None and mode != "assume_ok_unexpected":
            asked = dict_utils.nested_values(sharded)
            self.unexpected = {item.key for item in asked if not self._is_kept(item)} - stored.keys
            sharded = validation.adjust_non_strict_load(sharded, self.unexpected)
        if self.unexpected and mode.startswith("raise"):
            raise Error(
                ErrorCode.NOT_FOUND, f"Unexpected keys, not stored: {_listed(self.unexpected)}"
            )
        self._old_common = stored.old_common if stored else None
        self._objects: dict[str, None] = {COMMON_KEY: None} if self._old_common is None else {}
        self.boxes: dict[str, list[shardkeep.Shard]] = collections.defaultdict(list)
        self._items = dict_utils.dict_list_map_outplace(self._ask, sharded)
        self._put_off_scratches()
        self.state = flat_state(self.boxes, self._objects)

    def finish(self) -> Any:
        """What Megatron's load would return, once `state` is loaded."""
        rebuild = Rebuilder()
        common = self.state[COMMON_KEY][0] if self._old_common is None else self._old_common
        state = dict_utils.merge(rebuild(common), self._local)

        def loaded(item: Any) -> Any:
            if self._is_kept(item):
                return item.data
            if isinstance(item, mapping.ShardedObject):
                return rebuild(self.state[item.unique_key][0])  # It is stored in a list of one.
            return item.data.detach()

        dict_utils.merge(state, dict_utils.dict_list_map_outplace(loaded, self._items))
        state = _merge_factories(state, self._factories)
        return dict_utils.dict_list_map_outplace(self._in_place, state) if self._weights else state

    def _off_device(self, state: Any, streams: bool) -> Any:
        items = filter(_quantized.is_quantized, dict_utils.nested_values(state))
        streamed = _quantized.fit_for_streaming(item.data for item in items if streams)

        def replaced(item: Any) -> Any:
            if not _quantized.is_quantized(item):
                return item
            weight, host = item.data, _scratch.on_host(item.data)
            if id(weight) in streamed:
                deliver = functools.partial(_quantized.assign, weight)
                self._scratches[_memory_of(host)] = _scratch.Scratch(host, deliver)
                self._weights[_memory_of(host)] = weight
            return with_data(item, host)

        return dict_utils.dict_list_map_outplace(replaced, state)

    def _put_off_scratches(self) -> None:
        """They are loaded in later rounds, so the first asks for one element of each tensor."""
        for memory, scratch in self._scratches.items():
            if scratch.is_covered():
                self.waiting.append(scratch)
                continue
            del self._weights[memory]  # Its factory makes copies, which are merged on the host.
            for key, boxes in scratch.boxes.items():
                self.boxes[key] += boxes
        for key, boxes in _scratch.boxes_of(self.waiting).items():
            if not self.boxes[key] and (boxes := [box for box in boxes if box.tensor.numel()]):
                self.boxes[key].append(_scratch.probe_of(min(boxes, key=lambda b: tuple(b.offset))))

    def _in_place(self, item: Any) -> Any:
        """Transformer Engine cannot copy a weight onto itself, so this gives a view of it."""
        weight = self._weights.get(_memory_of(item)) if type(item) is torch.Tensor else None
        return item if weight is None else weight.view(weight.shape)

    def _is_kept(self, item: Any) -> bool:
        """Weights that came from another framework have no extra state of any layer."""
        return self._is_imported and bool(item.key.endswith(_EXTRA_STATE))

    def _ask(self, item: Any) -> Any:
        """Returns `item`, or a copy with room for its data if it has none."""
        if self._is_kept(item):
            return item
        if isinstance(item, mapping.ShardedObject):
            self._objects[item.unique_key] = None
            return item
        if item.data is None:
            part = item.flattened_range
            shape = item.local_shape if part is None else [part.stop - part.start]
            item = with_data(item, torch.empty(shape, dtype=item.dtype, device="cpu"))
        for box in _flattened.as_boxes(item):
            self._ask_for_box(box)
        return item

    def _ask_for_box(self, box: Any) -> None:
        stored = self._tensors.get(box.key)
        scratch = self._scratches.get(_memory_of(box.data)) if self._scratches else None
        if stored and _scratch.needs_cast(box.key, stored.dtype, box.data.dtype):
            deliver = functools.partial(_scratch.cast, box.key, destination=box.data)
            scratch = _scratch.Scratch(_scratch.on_host(box.data, stored.dtype), deliver)
            self.waiting.append(scratch)
            box = with_data(box, scratch.tensor)
        boxes = (scratch.boxes if scratch else self.boxes)[box.key]
        if stored and (cell := _flattened.cell_of_grid(box, stored.shape)):
            boxes += _flattened.in_grid(box, stored.shape, cell)
            return
        is_padded = bool(box.allow_shape_mismatch)
        boxes.append(
            shardkeep.Shard(box.data, box.global_shape, box.global_offset, padded=is_padded)
        )


class Load:
    """The collective steps of a load.

    Every rank gets the whole of a listing, so it takes one only if the checkpoint turns out to
    differ from what the ranks ask for.
    """

    def __init__(
        self, folder: PathLike, checkpointer: shardkeep.Checkpointer, streams: bool = False
    ) -> None:
        self._folder, self._action = folder, describe("load", folder)
        self._checkpointer, self._streams = checkpointer, streams
        self._committed: float | None = None

    @functools.cached_property
    def _stored(self) -> Stored:
        listing = self._checkpointer.inspect(self._folder)
        return self._checkpointer.agree(self._action, lambda: Stored(self._folder, listing))

    def run(self, state: Any, mode: str) -> tuple[Any, set[str], set[str]]:
        """Returns the loaded state, and the keys that Megatron calls missing and unexpected."""
        attempt = None
        try:
            attempt = self._attempt(state, mode, None)
        except Error as error:  # A key that is not stored fails a load before it changes anything.
            if error.code is ErrorCode.NOT_FOUND:
                raise _in_megatrons_words(error, self._folder) from None
            if error.code is not ErrorCode.MISMATCH:
                raise
        plan, report = attempt or self._attempt(state, mode, self._stored)
        try:
            self._fill_scratches(plan.waiting)
            loaded = self._checkpointer.agree(self._action, plan.finish)
        except Error as error:
            raise reworded(error, f"{error}; destinations were modified") from error.__cause__
        if report.padded:
            _warn_of_padding(plan, report.padded, self._stored)
        missing: set[str] = set()
        if report.unused and mode in ("log_all", "raise_all", "return_all"):
            used = set(self._stored.names) - set(report.unused)
            missing = self._stored.keys - {base_key(name) for name in used}
        return loaded, missing, plan.unexpected

    def _attempt(
        self, state: Any, mode: str, stored: Stored | None
    ) -> tuple[_Plan, shardkeep.LoadReport]:
        def make_plan() -> _Plan:
            self._committed = shardkeep.commit_time(self._folder)
            refuse_if_replaced(self._folder, self._committed)
            return _Plan(state, mode, stored, self._streams)

        plan = self._checkpointer.agree(self._action, make_plan)
        return plan, self._checkpointer.load(plan.state, self._folder, per_rank="first")

    def _fill_scratches(self, waiting: collections.deque[_scratch.Scratch]) -> None:
        """In rounds, so that only a few take up memory at a time."""
        while self._checkpointer.sum(len(waiting)):
            scratches = _scratch.take_round(waiting)
            self._checkpointer.load(flat_state(_scratch.boxes_of(scratches), {}), self._folder)
            self._checkpointer.agree(self._action, functools.partial(self._deliver, scratches))

    def _deliver(self, scratches: list[_scratch.Scratch]) -> None:
        if shardkeep.commit_time(self._folder) != self._committed:
            raise Error(ErrorCode.MISMATCH, "it was replaced during the load")
        for scratch in scratches:
            scratch.deliver()


def _in_megatrons_words(error: Error, folder: PathLike) -> Error:
    """Scripts tell by them that there is nothing to resume from."""
    if is_in_bucket(folder) or is_ours(folder) or os.path.exists(os.path.join(folder, ".metadata")):
        return error
    if not os.path.exists(folder):
        return reworded(error, f"cannot load: the checkpoint directory {folder} does not exist")
    return reworded(error, f"{error}, so it is not a distributed checkpoint")


def _warn_of_padding(plan: _Plan, keys: list[str], stored: Stored) -> None:
    """The rank that has the first box of a tensor does."""
    for key in keys:
        first = next((box for box in plan.boxes.get(key, ()) if not any(box.offset)), None)
        if first is None:
            continue
        old, new = list(stored.tensors[key].shape), [int(length) for length in first.global_shape]
        is_cut = any(now < before for now, before in zip(new, old, strict=False))
        verb = "cut" if is_cut else "padded with zeros"
        logger.warning("%r is stored as %s, and is %s to %s", key, old, verb, new)


def _listed(keys: set[str]) -> str:
    return ", ".join(map(repr, sorted(keys)[:20])) + f" and {len(keys) - 20} more" * (
        len(keys) > 20
    )


@_release.called_as_in_megatron
def load(
    sharded_state_dict: Any,
    checkpoint_dir: PathLike,
    sharded_strategy: Any = None,
    validate_access_integrity: bool = True,
    strict: Any = "assume_ok_unexpected",
    verify_integrity: bool = False,
    process_group: Any = None,
) -> Any:
    """Loads a Shardkeep or torch_dist checkpoint in place, and returns the state.

    Every rank of `process_group` calls it. Checksums are always checked. Quantized weights are
    returned in their nominal dtype on the host, for `load_state_dict`, unless the strategy has
    `stream_ckpt_dequant`: then they are quantized in place, one at a time. Nothing else of the
    strategy counts.

    With a `strict` of "return_unexpected" or "return_all", it returns the state, the keys that no
    rank asked for, and those that this rank asked for in vain.
    """
    mode = validation.parse_strict_flag(strict).value
    if verify_integrity and not is_ours(checkpoint_dir):
        _release.find(f"{_release.CORE}.validation:verify_integrity_manifest")(checkpoint_dir)
    with as_megatron_errors():
        check_path(checkpoint_dir)
        checkpointer = shardkeep.default_checkpointer(process_group, timeout=settings.timeout)
        streams = bool(getattr(sharded_strategy, "stream_ckpt_dequant", False))
        state, missing, unexpected = Load(checkpoint_dir, checkpointer, streams).run(
            sharded_state_dict, mode
        )
        if missing and mode == "raise_all":
            raise Error(
                ErrorCode.MISMATCH, f"Missing keys, that no rank loaded: {_listed(missing)}"
            )
    if missing and mode == "log_all":
        logger.warning("Missing keys, that no rank loaded: %s", _listed(missing))
    if unexpected and mode.startswith("log"):
        logger.warning("Unexpected keys, not stored: %s", _listed(unexpected))
    return (state, missing, unexpected) if mode.startswith("return") else state
