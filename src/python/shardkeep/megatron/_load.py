"""`dist_checkpointing.load`."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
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
from shardkeep.megatron._shared import (
    COMMON_KEY,
    PathLike,
    as_megatron_errors,
    check_path,
    describe,
    flat_state,
    logger,
    rank_in,
    reworded,
    settings,
)
from shardkeep.megatron._stored import Rebuilder, Stored, base_key, is_ours, refuse_if_replaced

_EXTRA_STATE = "_extra_state"


def _are_all_of(whole: Any, parts: Any) -> bool:
    views = list(dict_utils.nested_values(parts)) if isinstance(parts, dict | list) else [parts]
    if not all(isinstance(tensor, torch.Tensor) for tensor in [whole, *views]):
        return False
    storage = whole.untyped_storage()._cdata
    return sum(view.numel() for view in views) == whole.numel() and all(
        view.untyped_storage()._cdata == storage for view in views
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

    Without `stored`, it takes all that is asked for to be there.
    """

    def __init__(self, state: Any, mode: str, stored: Stored | None) -> None:
        utils.force_all_tensors_to_non_fp8(state)
        state = dict_utils.dict_list_map_outplace(_merging_in_place, state)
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
                ErrorCode.NOT_FOUND, f"unexpected keys, not stored: {_listed(self.unexpected)}"
            )
        self._old_common = stored.old_common if stored else None
        self._objects: dict[str, None] = {COMMON_KEY: None} if self._old_common is None else {}
        self.boxes: dict[str, list[shardkeep.Shard]] = collections.defaultdict(list)
        self._items = dict_utils.dict_list_map_outplace(self._ask, sharded)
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
        return _merge_factories(state, self._factories)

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
            item = copy.copy(item)
            item.data = torch.empty(item.local_shape, dtype=item.dtype, device="cpu")
        is_padded = bool(item.allow_shape_mismatch)
        shard = shardkeep.Shard(item.data, item.global_shape, item.global_offset, padded=is_padded)
        self.boxes[item.key].append(shard)
        return item


class Load:
    """The collective steps of a load.

    Every rank gets the whole of a listing, so it takes one only if the checkpoint turns out to
    differ from what the ranks ask for.
    """

    def __init__(self, folder: PathLike, checkpointer: shardkeep.Checkpointer) -> None:
        self._folder, self._action = folder, describe("load", folder)
        self._checkpointer = checkpointer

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
            if error.code is not ErrorCode.MISMATCH:
                raise
        plan, report = attempt or self._attempt(state, mode, self._stored)
        try:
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
            refuse_if_replaced(self._folder)
            return _Plan(state, mode, stored)

        plan = self._checkpointer.agree(self._action, make_plan)
        return plan, self._checkpointer.load(plan.state, self._folder, per_rank="first")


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

    Every rank of `process_group` calls it. The strategy is not used, and checksums are always
    checked. With a `strict` of "return_unexpected" or "return_all", it returns the state, the keys
    that no rank asked for, and those that this rank asked for in vain.
    """
    mode = validation.parse_strict_flag(strict).value
    if verify_integrity and not is_ours(checkpoint_dir):
        validation.verify_integrity_manifest(checkpoint_dir)
    with as_megatron_errors():
        check_path(checkpoint_dir)
        checkpointer = shardkeep.default_checkpointer(process_group, timeout=settings.timeout)
        state, missing, unexpected = Load(checkpoint_dir, checkpointer).run(
            sharded_state_dict, mode
        )
        if missing and mode == "raise_all":
            raise Error(
                ErrorCode.MISMATCH, f"missing keys, that no rank loaded: {_listed(missing)}"
            )
    if missing and mode == "log_all" and rank_in(process_group) == 0:
        logger.warning("missing keys, that no rank loaded: %s", _listed(missing))
    if unexpected and mode.startswith("log"):
        logger.warning("unexpected keys, not stored: %s", _listed(unexpected))
    return (state, missing, unexpected) if mode.startswith("return") else state
