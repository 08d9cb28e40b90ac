"""`dist_checkpointing.load`."""

from __future__ import annotations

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

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, naming
from shardkeep._runtime._calls import PathLike, Planner
from shardkeep._runtime._options import LoadOptions
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node
from shardkeep._wrappers import Shard
from shardkeep.megatron._job import Job, as_megatron_errors, check_local, logger
from shardkeep.megatron._stored import Stored, base_key, is_ours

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
    """One rank's load. `unexpected` is Megatron's word for what is asked for but not stored."""

    def __init__(self, state: Any, stored: Stored, requests: Requests, mode: str) -> None:
        self.stored, self._requests = stored, requests
        utils.force_all_tensors_to_non_fp8(state)
        state = dict_utils.dict_list_map_outplace(_merging_in_place, state)
        sharded, self._local, self._factories = state_dict_utils.load_preprocess(state)
        sharded = utils.extract_sharded_base(sharded)[0]
        self.keys = {base_key(name) for name in stored.leaves}
        self._is_imported = not any(key.endswith(_EXTRA_STATE) for key in self.keys)
        self.unexpected: set[str] = set()
        if mode != "assume_ok_unexpected":
            asked = dict_utils.nested_values(sharded)
            self.unexpected = {item.key for item in asked if not self._is_kept(item)} - self.keys
            sharded = validation.adjust_non_strict_load(sharded, self.unexpected)
        if self.unexpected and mode.startswith("raise"):
            raise Error(
                ErrorCode.NOT_FOUND, f"unexpected keys, not stored: {_listed(self.unexpected)}"
            )
        self._common = stored.ask_for_common()
        self._noted: set[str] = set()
        self._parts = dict_utils.dict_list_map_outplace(self._ask, sharded)

    def finish(self) -> Any:
        state = dict_utils.merge(self._common(), self._local)
        dict_utils.merge(state, dict_utils.dict_list_map_outplace(lambda part: part(), self._parts))
        return _merge_factories(state, self._factories)

    def _is_kept(self, item: Any) -> bool:
        """Weights that came from another framework have no extra state of any layer."""
        return self._is_imported and bool(item.key.endswith(_EXTRA_STATE))

    def _ask(self, item: Any) -> Finish:
        if self._is_kept(item):
            return lambda: item.data
        if isinstance(item, mapping.ShardedObject):
            return self.stored.ask_for_object(item.unique_key)
        finish: Finish = naming((item.key,), functools.partial(self._ask_for_tensor, item))
        return finish

    def _ask_for_tensor(self, item: Any) -> Finish:
        node = self.stored.leaves.get(item.key) or Node((item.key,))
        data = item.data
        if data is None:
            data = torch.empty(item.local_shape, dtype=item.dtype, device="cpu")
        is_padded = bool(item.allow_shape_mismatch)
        if is_padded and node.exists and not any(item.global_offset):
            self._note_padding(item, node)
        shard = Shard(data, item.global_shape, item.global_offset, padded=is_padded)
        self._requests.tensor(node, shard)
        return data.detach  # type: ignore[no-any-return]

    def _note_padding(self, item: Any, node: Node) -> None:
        shape = [int(length) for length in item.global_shape]
        if shape == node.shape or item.key in self._noted:
            return
        self._noted.add(item.key)
        is_cut = any(new < old for new, old in zip(shape, node.shape, strict=False))
        verb = "cut" if is_cut else "padded with zeros"
        logger.warning("%r is stored as %s, and is %s to %s", item.key, node.shape, verb, shape)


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

    def planner(root: Node, requests: Requests) -> Finish:
        plan = _Plan(sharded_state_dict, Stored(checkpoint_dir, root, requests), requests, mode)
        return lambda: (plan, plan.finish())

    with as_megatron_errors():
        check_local(checkpoint_dir)
        job = Job(process_group)
        with job.calls.turn():
            options = LoadOptions(per_rank="first")
            report, (plan, state) = job.calls.load(Planner(planner), checkpoint_dir, options)
        missing: set[str] = set()
        if mode in ("log_all", "raise_all", "return_all"):
            unused = {key[0] for key in report.fields()["unused"]}
            missing = plan.keys - {base_key(name) for name in plan.stored.leaves.keys() - unused}
        if missing and mode == "raise_all":
            raise Error(
                ErrorCode.MISMATCH, f"missing keys, that no rank loaded: {_listed(missing)}"
            )
    if missing and mode == "log_all" and job.rank == 0:
        logger.warning("missing keys, that no rank loaded: %s", _listed(missing))
    if plan.unexpected and mode.startswith("log"):
        logger.warning("unexpected keys, not stored: %s", _listed(plan.unexpected))
    return (state, missing, plan.unexpected) if mode.startswith("return") else state
