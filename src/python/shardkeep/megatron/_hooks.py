"""Puts our functions in the place of Megatron's, and takes them out again."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode
from shardkeep.megatron import _files, _forms, _local, _queries, _release
from shardkeep.megatron._load import load
from shardkeep.megatron._mapped import checking_arguments
from shardkeep.megatron._queue import AsyncQueue
from shardkeep.megatron._release import BACKGROUND, CALLS, CORE, SMALL_FILES
from shardkeep.megatron._save import save
from shardkeep.megatron._shared import MegatronError, Timeout, settings
from shardkeep.megatron._stored import SAFE_CLASSES, is_ours

_SERIALIZATION = f"{CORE}.serialization"
_OPTIMIZER = "megatron.core.optimizer:DistributedOptimizer"

# What a save or a load calls, with the parameters that it counts on.
_CALLED = {
    f"{CORE}.dict_utils:dict_list_map_outplace": ["f", "x"],
    f"{CORE}.dict_utils:merge": ["x1", "x2"],
    f"{CORE}.dict_utils:nested_values": ["x"],
    f"{CORE}.core:maybe_load_config": ["checkpoint_dir"],
    f"{CORE}.mapping:ShardedObject.empty_from_unique_key": ["unique_key"],
    f"{CORE}.mapping:ShardedTensorFactory": ["key", "data", "build_fn", "merge_fn", "replica_id"],
    f"{CORE}.mapping:is_main_replica": ["replica_id"],
    f"{CORE}.state_dict_utils:load_preprocess": ["sharded_state_dict"],
    f"{CORE}.state_dict_utils:save_preprocess": ["sharded_state_dict", "validate_access_integrity"],
    f"{CORE}.strategies.fully_parallel:FullyParallelSaveStrategyWrapper": [],
    f"{CORE}.strategies.torch:TorchDistLoadShardedStrategy": [],
    f"{CORE}.utils:extract_sharded_base": ["sharded_state_dict"],
    f"{CORE}.utils:extract_sharded_tensors_and_factories": ["sharded_state_dict"],
    f"{CORE}.utils:force_all_tensors_to_non_fp8": ["sharded_state_dict"],
    f"{CORE}.validation:adjust_non_strict_load": ["sharded_state_dict", "sharded_keys_to_remove"],
    f"{CORE}.validation:parse_strict_flag": ["strict"],
    "megatron.core.fp8_utils:dequantize_fp8_tensor": ["fp8_tensor"],
    "megatron.core.fp8_utils:is_float8tensor": ["tensor"],
    f"{_OPTIMIZER}._get_main_param_and_optimizer_states": ["self", "model_param"],
    _files.FEATURE: [],
    SAFE_CLASSES: [],
}
_TENSOR_FIELDS = ["key", "data", "dtype", "local_shape", "global_shape", "global_offset"]
_TENSOR_FIELDS += ["axis_fragmentations", "replica_id", "prepend_axis_num", "allow_shape_mismatch"]
_TENSOR_FIELDS += ["flattened_range"]


class _Patch(NamedTuple):
    owner: Any  # A class, or a module. Other modules may have imported the name from that.
    name: str
    original: Any
    ours: Any


_installed: list[_Patch] = []


def _around(path: str, wrap: Callable[[Any], Any], *first: str) -> _Patch:
    """`wrap` is given what is there now, whose parameters must start with `first`."""
    _release.require(path, first)
    original = _release.find(path)
    return _Patch(*_release.locate(path), original, wrap(original))


def _instead(path: str, ours: Any) -> _Patch:
    _release.require_stand_in(path, ours)
    return _around(path, lambda _: ours)


def _refusing_ours(remove: Any) -> Any:
    def remove_sharded_tensors(checkpoint_dir: str, key_prefix: str) -> None:
        if is_ours(checkpoint_dir):
            raise MegatronError(
                ErrorCode.UNSUPPORTED,
                "a Shardkeep checkpoint is never changed; make one without those tensors, with "
                f"ckpt-convert --exclude '{key_prefix}*'",
            )
        remove(checkpoint_dir, key_prefix)

    return remove_sharded_tensors


def _without_config(default_strategy: Any) -> Any:
    """Older releases look for the back end in a file that our checkpoints do not have."""

    def get_default_load_sharded_strategy(checkpoint_dir: Any = None) -> Any:
        if checkpoint_dir is None or not is_ours(checkpoint_dir):
            return default_strategy(checkpoint_dir)
        return _release.find(f"{CORE}.strategies.torch:TorchDistLoadShardedStrategy")()

    return get_default_load_sharded_strategy


def _core_patches() -> list[_Patch]:
    for path, first in (_CALLED | {f"{CORE}.mapping:ShardedTensor": _TENSOR_FIELDS}).items():
        _release.require(path, first)
    queries = ["load_common_state_dict", "load_plain_tensors"]
    queries += ["load_sharded_metadata", "load_tensors_metadata"]
    load_ranges = _release.find(f"{_OPTIMIZER}.load_parameter_state_from_fs_model_space")
    state_of = f"{_OPTIMIZER}.sharded_state_dict"
    ours = _forms.without_gather(_release.find(state_of))
    _release.require(state_of, _release.parameters_of(ours))
    patches = [
        _instead(f"{_SERIALIZATION}:save", save),
        _instead(f"{_SERIALIZATION}:load", load),
        *(_instead(f"{_SERIALIZATION}:{name}", getattr(_queries, name)) for name in queries),
        _around(f"{_SERIALIZATION}:remove_sharded_tensors", _refusing_ours, "checkpoint_dir"),
        _instead(
            f"{CORE}.core:check_is_distributed_checkpoint", _queries.check_is_distributed_checkpoint
        ),
        _instead(state_of, ours),
        _instead(f"{_OPTIMIZER}.sharded_param_state_fs_model_space", _forms.in_model_space),
        _instead(f"{_OPTIMIZER}.load_parameter_state_from_fully_reshardable", load_ranges),
        _around(
            "megatron.core.optimizer:ChainedOptimizer.load_state_dict",
            _forms.regrouping,
            "self",
            "state_dict",
        ),
        _around(
            f"{_OPTIMIZER}._set_main_param_and_optimizer_states",
            _release.keeping_step,
            "self",
            "model_param",
            "tensors",
        ),
    ]
    if _release.reads_back_end_from_checkpoint():
        patches += [_around(f"{_SERIALIZATION}:get_default_load_sharded_strategy", _without_config)]
    return patches


def _use_our_queue(*_: Any, **__: Any) -> None:
    module: Any = sys.modules[BACKGROUND]
    if not isinstance(module._async_calls_queue, AsyncQueue):
        _replace_queue(module, AsyncQueue())


def _replace_queue(module: Any, queue: Any) -> None:
    if module._async_calls_queue is not None:
        module._async_calls_queue.close()
    module._async_calls_queue = queue


def _in_our_queue(schedule: Any) -> Any:
    def schedule_async_save(*arguments: Any, **options: Any) -> Any:
        _use_our_queue()
        return schedule(*arguments, **options)

    return schedule_async_save


def _has_training() -> bool:
    try:
        importlib.import_module(CALLS)
    except ImportError as cause:
        if cause.name != "megatron.training":  # The wheels before 0.17 come without it.
            message = f"only megatron.core is hooked, since megatron.training: {cause}"
            warnings.warn(message, stacklevel=3)
        return False
    return True


def _training_patches(reshardable_optimizer: bool, has_tier: bool) -> list[_Patch]:
    choose = functools.partial(
        _forms.reshardable, is_wanted=reshardable_optimizer, has_tier=has_tier
    )
    _release.require(f"{BACKGROUND}:_async_calls_queue")
    _release.require(f"{CALLS}:generate_state_dict", named=["optim_sd_kwargs"])
    patches = [
        _around(f"{CALLS}:_build_sharded_state_dict_metadata", choose),
        _around(f"{CALLS}:generate_state_dict", _forms.falling_back),
        _around(f"{CALLS}:load_checkpoint", lambda call: _local.marking_loads(call, has_tier)),
        _around(
            f"{CALLS}:_load_global_dist_base_checkpoint", checking_arguments, "load_dir", "args"
        ),
        _around(f"{CALLS}:get_checkpoint_name", _files.needing_msc, "checkpoints_path"),
        _around(f"{CALLS}:get_checkpoint_tracker_filename", _files.needing_msc, "checkpoints_path"),
        _around(f"{BACKGROUND}:schedule_async_save", _in_our_queue),
        _around(f"{BACKGROUND}:init_persistent_async_worker", lambda _: _use_our_queue),
    ]
    _release.require_flags()
    if _release.has(path := f"{CALLS}:_async_delete_checkpoint_impl"):
        patches += [_around(path, _files.deleting_in_buckets, "save_path", "iteration_to_delete")]
    if _release.has(path := f"{SMALL_FILES}:read_train_state"):
        _release.require(f"{SMALL_FILES}:TrainState")
        patches += [_instead(path, _files.read_train_state)]
    if _release.has(path := f"{SMALL_FILES}:read_run_config"):
        patches += [_instead(path, _files.run_config_reader(_release.run_config_steps()))]
    return patches


def _tier_patches(copies: int, upload_every: int) -> list[_Patch]:
    manager = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"
    state = f"{CORE}.tensor_aware_state_dict:MCoreTensorAwareStateDict"
    ours = functools.partial(_local.LocalCheckpoints, copies=copies, upload_every=upload_every)
    _release.require(f"{CALLS}:save_checkpoint", named=["non_persistent_ckpt"])
    return [
        _around(f"{manager}:LocalCheckpointManager", lambda _: ours),
        _around(f"{state}.from_state_dict", lambda _: _local.as_it_is),
        _around(f"{CALLS}:checkpoint_exists", _local.counting_local_steps, "checkpoints_path"),
        _around(f"{CALLS}:save_checkpoint", _local.marking_saves),
    ]


def _swap(patch: _Patch, old: Any, new: Any) -> None:
    setattr(patch.owner, patch.name, new)
    for name, module in [] if isinstance(patch.owner, type) else list(sys.modules.items()):
        is_own = name.partition(".")[0] == "shardkeep"
        if not is_own and getattr(module, "__dict__", {}).get(patch.name) is old:
            setattr(module, patch.name, new)


def install(
    *,
    reshardable_optimizer: bool = True,
    compress: bool = False,
    timeout: Timeout = None,
    local: bool = False,
    copies: int = 2,
    upload_every: int = 1,
) -> None:
    """Makes `dist_checkpointing` and `megatron.training` save and load through Shardkeep.

    Call it on every rank, before training starts. A second call does nothing.

    Args:
        reshardable_optimizer: If false, the optimizer keeps the form that Megatron's flags choose.
        compress: Compress tensors without loss.
        timeout: How many seconds to wait for a rank that makes no progress. The default is 600.
        local: Whether a `shardkeep.Manager` keeps the checkpoints of
            `--non-persistent-ckpt-type local`. Its `local` is `--non-persistent-local-ckpt-dir`,
            and its root is the folder "tiered" in `--save`, which keeps two steps.
        copies: As for that Manager. It takes the place of `--replication`.
        upload_every: As for that Manager, in iterations.

    Raises:
        Error: If the hook does not fit this release of Megatron. Nothing is changed then.
    """
    if _installed:
        return
    Checkpointer(SINGLE_PROCESS, timeout=timeout)  # It refuses a bad timeout now, not at a save.
    _release.check_version()
    if not isinstance(local, bool):
        reason = "local is True or False; give the folder with --non-persistent-local-ckpt-dir"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    if not local and (copies, upload_every) != (2, 1):
        raise Error(
            ErrorCode.INVALID_ARGUMENT, "copies and upload_every mean nothing without local"
        )
    patches = _core_patches()
    patches += _training_patches(reshardable_optimizer, local) if _has_training() else []
    _installed.extend([*patches, *(_tier_patches(copies, upload_every) if local else [])])
    settings.timeout, settings.compress = timeout, compress
    for patch in _installed:
        _swap(patch, patch.original, patch.ours)


def uninstall() -> None:
    """Undoes `install`, once the saves that `megatron.training` has under way are finalized."""
    module = sys.modules.get(BACKGROUND)
    if isinstance(getattr(module, "_async_calls_queue", None), AsyncQueue):
        _replace_queue(module, _release.idle_queue())
    settings.timeout, settings.compress = None, False
    while _installed:
        patch = _installed.pop()
        _swap(patch, patch.ours, patch.original)
