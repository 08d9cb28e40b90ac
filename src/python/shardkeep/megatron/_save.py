"""`dist_checkpointing.save`."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils
from megatron.core.dist_checkpointing.strategies import fully_parallel

from shardkeep import _core
from shardkeep._errors import UnfitError, naming
from shardkeep._runtime._calls import PathLike, describe
from shardkeep._runtime._options import SaveOptions
from shardkeep._state import _values
from shardkeep._torch._tensors import Views
from shardkeep._wrappers import Shard
from shardkeep.megatron import _job, _objects, _queue
from shardkeep.megatron._job import COMMON_KEY, CONTENT_KEY, Job, as_megatron_errors, check_local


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


def _digests(common: dict[Any, Any]) -> dict[str, str]:
    """Of each item of the common state."""
    encoded = {
        str(name): _values.encode(_objects.describe(item), (COMMON_KEY, str(name)))
        for name, item in common.items()
    }
    return {
        name: hashlib.blake2b(ascii(item).encode(), digest_size=8).hexdigest()
        for name, item in encoded.items()
    }


def _warn_if_not_common(job: Job, own: dict[str, str]) -> None:
    """Megatron defines the common state as rank 0's, and warns of a rank that has another."""
    first = json.loads(job.from_first_rank(json.dumps(own).encode()))
    if names := sorted({name for name, _ in own.items() ^ first.items()}):
        _job.logger.warning(
            "rank %d's common state differs from rank 0's, which is the one that is stored, in %s",
            job.rank,
            ", ".join(map(repr, names)),
        )


class _Contents:
    """What one rank has to save."""

    def __init__(self, state: Any, content_metadata: Any, has_common: bool) -> None:
        state = dict_utils.dict_list_map_outplace(lambda item: item, state)
        utils.force_all_tensors_to_non_fp8(state)
        sharded, common = state_dict_utils.save_preprocess(state, validate_access_integrity=False)
        self.common = dict(common)
        if content_metadata is not None:
            common[CONTENT_KEY] = utils._clean_metadata_for_serialization(content_metadata)
        self.objects = {COMMON_KEY: common} if has_common else {}
        self.main: list[Any] = []
        self.copies: list[Any] = []
        for item in dict_utils.nested_values(sharded):
            is_main = mapping.is_main_replica(item.replica_id)
            if isinstance(item, mapping.ShardedObject):
                if is_main:
                    self.objects[item.unique_key] = item.data
            elif is_main or _is_data_parallel_copy(item):
                (self.main if is_main else self.copies).append(item)

    def for_core(self, with_copies: bool) -> _core.State:
        views = Views(writable=False)

        def add_tensor(tensor: Any) -> None:
            if tensor.data is None:
                raise UnfitError("its ShardedTensor has no data", _core.ErrorCode.INVALID_ARGUMENT)
            views.add((tensor.key,), Shard(tensor.data, tensor.global_shape, tensor.global_offset))

        def add_object(key: str, item: Any) -> None:
            views.state.set((key,), _values.encode([_objects.describe(item)], (key,)), False)

        for tensor in self.main + self.copies * with_copies:
            naming((tensor.key,), functools.partial(add_tensor, tensor))
        for key, item in self.objects.items():
            naming((key,), functools.partial(add_object, key, item))
        return views.state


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

    def gather() -> _Contents:
        check_local(checkpoint_dir)
        if async_sharded_save:
            _queue.request_class()
        return _Contents(sharded_state_dict, content_metadata, job.rank == 0)

    with as_megatron_errors():
        job, action = Job(), describe("save", checkpoint_dir)
        calls = job.calls
        with calls.turn():
            contents = calls.agreed(action, gather)
            if validate_access_integrity:
                compared = preprocess_common_before_consistancy_check or dict
                digests = calls.agreed(action, lambda: _digests(compared(contents.common)))
                _warn_if_not_common(job, digests)
            # Copies would hide a gap among the main replicas. Without them the engine names it,
            # and compares what two ranks both claim.
            shares = isinstance(sharded_strategy, fully_parallel.FullyParallelSaveStrategyWrapper)
            shares = shares and job.sum(_imbalance(contents.main)) == 0
            options = SaveOptions(
                async_sharded_save,
                lazy=False,
                overwrite=True,
                compress=_job.compress,
                check_replicas=not shares,
            )
            state = calls.agreed(action, lambda: contents.for_core(shares))
            if not async_sharded_save:
                calls.session.save(state, checkpoint_dir, options.for_core())
                return None
            pending = calls.session.save_async(state, checkpoint_dir, options.for_core())
            return _queue.request_for(calls.follow(pending, options))
