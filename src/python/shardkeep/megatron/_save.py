"""`dist_checkpointing.save`."""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils
from megatron.core.dist_checkpointing.strategies import fully_parallel

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron import _common, _flattened, _quantized, _queue, _release
from shardkeep.megatron._shared import (
    COMMON_KEY,
    CONTENT_KEY,
    PathLike,
    as_megatron_errors,
    check_path,
    describe,
    flat_state,
    own_rank,
    settings,
)


def _is_data_parallel_copy(tensor: Any) -> bool:
    """A replica's id ends in its data-parallel rank. Only those copies are sure to be alike."""
    return not isinstance(tensor.replica_id, int) and not any(tensor.replica_id[:-1])


def _imbalance(main_tensors: list[Any]) -> int:
    """Its sum over the ranks is 0, modulo 2**64, if the main replicas add up to whole tensors."""
    total = 0
    for tensor in main_tensors:
        weight = int.from_bytes(hashlib.blake2b(tensor.key.encode(), digest_size=8).digest(), "big")
        size = math.prod(tensor.local_shape)
        is_first = size > 0 and not any(tensor.global_offset)
        total += weight * int(size - is_first * math.prod(tensor.global_shape))
    return total


def _as_value(key: str, item: Any) -> Any:
    try:
        return shardkeep.to_opaque(item)
    except Error as error:
        raise Error(error.code, f"{key!r}: {error}", key=key) from error.__cause__


class _Contents:
    """What one rank has to save."""

    def __init__(self, state: Any, content_metadata: Any, has_common: bool) -> None:
        state = dict_utils.dict_list_map_outplace(_quantized.for_save, state)
        utils.force_all_tensors_to_non_fp8(state)  # Those that are in objects.
        sharded, common = state_dict_utils.save_preprocess(state, validate_access_integrity=False)
        self.common = dict(common)
        if content_metadata is not None:
            common[CONTENT_KEY] = {
                name: item for name, item in content_metadata.items() if name != "dp_cp_group"
            }
        self.objects = {COMMON_KEY: common} if has_common else {}
        self.main: list[Any] = []
        self.copies: list[Any] = []
        for item in dict_utils.nested_values(sharded):
            is_main = mapping.is_main_replica(item.replica_id)
            if isinstance(item, mapping.ShardedObject):
                if is_main:
                    self.objects[item.unique_key] = item.data
            elif is_main or _is_data_parallel_copy(item):
                (self.main if is_main else self.copies).extend(_flattened.as_boxes(item))

    def as_state(self, with_copies: bool) -> shardkeep.FlatState:
        boxes = collections.defaultdict(list)
        for tensor in self.main + self.copies * with_copies:
            if tensor.data is None:
                reason = f"{tensor.key!r}: its ShardedTensor has no data"
                raise Error(ErrorCode.INVALID_ARGUMENT, reason, key=tensor.key)
            box = shardkeep.Shard(tensor.data, tensor.global_shape, tensor.global_offset)
            boxes[tensor.key].append(box)
        # torch_dist has each object in a list of one.
        return flat_state(
            boxes, {key: [_as_value(key, item)] for key, item in self.objects.items()}
        )


@_release.called_as_in_megatron
def save(
    sharded_state_dict: Any,
    checkpoint_dir: PathLike,
    sharded_strategy: Any = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    preprocess_common_before_consistancy_check: Callable[[Any], Any] | None = None,
    content_metadata: dict[str, Any] | None = None,
    verify_integrity: bool = False,
) -> Any:
    """Writes a Shardkeep checkpoint, in place of any that is there. Every rank calls it.

    Coverage is always checked and checksums are always written. Of the strategy, all that counts
    is whether it is the fully parallel one: then data-parallel replicas share the writing.

    With `async_sharded_save` it returns an AsyncRequest once the state is captured. The save is
    under way by then, and an AsyncQueue runs the request's finalizers when it has ended.
    """

    def start(state: shardkeep.FlatState, **options: Any) -> Any:
        checkpointer = shardkeep.default_checkpointer(timeout=settings.timeout)
        call = checkpointer.save_async if async_sharded_save else checkpointer.save
        return call(state, checkpoint_dir, **options)

    compared = preprocess_common_before_consistancy_check or dict
    return save_with(
        start,
        sharded_state_dict,
        checkpoint_dir,
        may_share=isinstance(sharded_strategy, fully_parallel.FullyParallelSaveStrategyWrapper),
        is_async=async_sharded_save,
        content_metadata=content_metadata,
        compared=compared if validate_access_integrity else None,
    )


def save_with(
    start: Callable[..., Any],
    sharded_state_dict: Any,
    folder: PathLike,
    *,
    may_share: bool,
    is_async: bool,
    content_metadata: dict[str, Any] | None = None,
    compared: Callable[[Any], Any] | None = None,
) -> Any:
    """`start` saves a state with options. `compared` gives what must be alike of a common state."""

    def collect() -> _Contents:
        check_path(folder)
        if is_async:
            _release.request_class()
        return _Contents(sharded_state_dict, content_metadata, own_rank() == 0)

    def common_values() -> dict[str, Any]:
        return _common.to_compare((compared or dict)(contents.common), _as_value)

    with as_megatron_errors():
        checkpointer = shardkeep.default_checkpointer(timeout=settings.timeout)
        action = describe("save", folder)
        contents = checkpointer.agree(action, collect)
        if compared is not None:
            _common.warn_of_differences(checkpointer, checkpointer.agree(action, common_values))
        # Copies would hide a gap among the main replicas. Without them the engine names it, and
        # compares what two ranks both claim.
        shares = may_share and checkpointer.sum(_imbalance(contents.main)) == 0
        state = checkpointer.agree(action, lambda: contents.as_state(shares))
        outcome = start(
            state, overwrite=True, compress=settings.compress, check_replicas=not shares
        )
        return _queue.request_for(outcome) if isinstance(outcome, shardkeep.Saving) else None
