"""Puts our functions in the place of Megatron's, and takes them out again."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import megatron.core
import torch
from megatron.core.msc_utils import MultiStorageClientFeature, maybe_msc

from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode
from shardkeep.megatron import _local, _optimizer, _queries
from shardkeep.megatron._load import load
from shardkeep.megatron._mapped import checking_arguments
from shardkeep.megatron._queue import AsyncQueue
from shardkeep.megatron._save import save
from shardkeep.megatron._shared import MegatronError, Timeout, is_in_bucket, settings
from shardkeep.megatron._stored import is_ours

_TESTED = "0.21"
_SERIALIZATION = "megatron.core.dist_checkpointing.serialization"
_OPTIMIZERS = "megatron.core.optimizer"
_TRAINING = "megatron.training"

# Keys of the metadata that an optimizer's `sharded_state_dict` is given. The second is our own.
_FORM = "distrib_optim_sharding_type"
_MAIN_NAME = "shardkeep_main_name"


class _Patch(NamedTuple):
    owner: Any  # A class, or a module. Other modules may have imported the name from that.
    name: str
    original: Any
    ours: Any


_installed: list[_Patch] = []


def _patch(path: str, make: Callable[[Any], Any]) -> _Patch:
    """`path` is "MODULE:NAME" or "MODULE:CLASS.NAME", and `make` is given what is there now."""
    module, _, dotted = path.partition(":")
    *classes, name = dotted.split(".")
    try:
        owner = importlib.import_module(module)
        owner = getattr(owner, classes[0]) if classes else owner
        original = getattr(owner, name)
    except (ImportError, AttributeError) as cause:
        raise Error(
            ErrorCode.UNSUPPORTED,
            f"Megatron-Core {megatron.core.__version__} has no {module}.{dotted} to hook into, so "
            f"nothing was changed; Shardkeep is tested with {_TESTED}",
        ) from cause
    return _Patch(owner, name, original, make(original))


def _instead(path: str, ours: Any) -> _Patch:
    return _patch(path, lambda _: ours)


def _find(path: str) -> Any:
    return _patch(path, lambda original: original).original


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


def _in_model_space(
    optimizer: Any, model_state: Any, is_loading: bool = False, metadata: Any = None
) -> Any:
    main_name = (metadata or {}).get(_MAIN_NAME, "fp32_param")
    return _optimizer.sharded_state(optimizer, model_state, main_name)


def _without_gather(stock: Any) -> Any:
    """Megatron's way to the reshardable form gathers, and then collects garbage for a long time."""

    def sharded_state_dict(
        self: Any,
        model_sharded_state_dict: Any = None,
        is_loading: bool = False,
        sharding_type: str | None = None,
        metadata: Any = None,
    ) -> Any:
        model_state = model_sharded_state_dict or {}
        if (sharding_type or (metadata or {}).get(_FORM)) != "fully_reshardable":
            return stock(self, model_state, is_loading, sharding_type, metadata)
        metadata = (metadata or {}) | {_FORM: "fully_sharded_model_space", _MAIN_NAME: "param"}
        state = stock(self, model_state, is_loading, None, metadata)
        return state | {"param_state_sharding_type": "fully_reshardable"}

    return sharded_state_dict


def _regrouping(load_state_dict: Any) -> Any:
    return lambda self, state_dict: load_state_dict(
        self, _optimizer.regroup(state_dict, self.chained_optimizers)
    )


def _core_patches() -> list[_Patch]:
    queries = ["load_common_state_dict", "load_plain_tensors"]
    queries += ["load_sharded_metadata", "load_tensors_metadata"]
    optimizer = f"{_OPTIMIZERS}:DistributedOptimizer"
    load_ranges = _find(f"{optimizer}.load_parameter_state_from_fs_model_space")
    return [
        _instead(f"{_SERIALIZATION}:save", save),
        _instead(f"{_SERIALIZATION}:load", load),
        *(_instead(f"{_SERIALIZATION}:{name}", getattr(_queries, name)) for name in queries),
        _patch(f"{_SERIALIZATION}:remove_sharded_tensors", _refusing_ours),
        _instead(
            "megatron.core.dist_checkpointing.core:check_is_distributed_checkpoint",
            _queries.check_is_distributed_checkpoint,
        ),
        _patch(f"{optimizer}.sharded_state_dict", _without_gather),
        _instead(f"{optimizer}.sharded_param_state_fs_model_space", _in_model_space),
        _instead(f"{optimizer}.load_parameter_state_from_fully_reshardable", load_ranges),
        _patch(f"{_OPTIMIZERS}:ChainedOptimizer.load_state_dict", _regrouping),
    ]


def _may_reshard(config: Any, has_tier: bool) -> bool:
    """Megatron's own local checkpoints refuse it, and these models hide their parameters."""
    model = getattr(config.model, "transformer", None)
    sizes = [getattr(model, f"{kind}gtp_weight_remat_size", 1) for kind in ("", "expert_")]
    return not (
        (config.checkpoint.non_persistent_ckpt_type == "local" and not has_tier)
        or getattr(model, "moe_single_grouped_weight", False)
        or any(size not in (None, 1) for size in sizes)
    )


def _reshardable(build: Any, is_wanted: bool, has_tier: bool) -> Any:
    def build_metadata(*arguments: Any, **options: Any) -> Any:
        metadata = build(*arguments, **options)
        config = sys.modules[f"{_TRAINING}.global_vars"].get_run_config()
        if is_wanted and metadata.get(_FORM) == "dp_reshardable" and _may_reshard(config, has_tier):
            metadata[_FORM] = "fully_reshardable"
        # Here this is the same but for a name, and Megatron allows it in a local checkpoint.
        if _local.is_local.get() and metadata.get(_FORM) == "fully_reshardable":
            metadata[_FORM] = "fully_sharded_model_space"
        return metadata

    return build_metadata


def _needing_msc(name_of: Any) -> Any:
    """Without it, Megatron would keep the number of the last step in a local folder named "s3:"."""

    def checked(folder: Any, *more: Any, **options: Any) -> Any:
        if is_in_bucket(folder) and not MultiStorageClientFeature.is_enabled():
            raise MegatronError(
                ErrorCode.UNSUPPORTED,
                f"Megatron cannot keep its own small files in {folder!r}; install "
                "multi-storage-client and boto3, and pass --enable-msc",
            )
        return name_of(folder, *more, **options)

    return checked


def _deleting_in_buckets(stock: Any) -> Any:
    """Megatron's own deletes only from a file system. The manifest goes first."""

    def delete(save_path: str, iteration: int, log_progress: bool = False) -> None:
        if not is_in_bucket(save_path):
            stock(save_path, iteration, log_progress)
            return
        name_of = sys.modules[f"{_TRAINING}.checkpointing"].get_checkpoint_name
        folder = name_of(save_path, iteration=iteration, return_base_dir=True)
        if is_ours(folder):
            maybe_msc.delete(f"{folder}/manifest")
        maybe_msc.delete(f"{folder}/", recursive=True)

    return delete


# Megatron reads these two small files on rank 0, and broadcasts them as objects.
def _read_train_state(train_state_filename: str) -> Any:
    state = importlib.import_module(f"{_TRAINING}.state").TrainState()
    with maybe_msc.open(train_state_filename, "rb") as file:
        state.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    return state


def _run_config_reader(prepare: Any) -> Any:
    def read_run_config(run_config_filename: str) -> Any:
        yaml = importlib.import_module("yaml")
        with maybe_msc.open(run_config_filename, "rb") as file:
            return prepare(yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))

    return read_run_config


def _training_patches(reshardable_optimizer: bool, has_tier: bool) -> list[_Patch]:
    try:
        importlib.import_module(f"{_TRAINING}.checkpointing")
    except ImportError as cause:
        warnings.warn(f"only megatron.core is hooked, since {_TRAINING}: {cause}", stacklevel=3)
        return []
    files, background = f"{_TRAINING}.utils.checkpoint_utils", f"{_TRAINING}.async_utils"
    prepare = _find(f"{files}:_prepare_run_config")

    def get_queue() -> AsyncQueue:
        module: Any = sys.modules[background]
        if not isinstance(module._async_calls_queue, AsyncQueue):
            _close_queue()
            module._async_calls_queue = AsyncQueue()
        return module._async_calls_queue

    metadata = f"{_TRAINING}.checkpointing:_build_sharded_state_dict_metadata"
    return [
        _patch(metadata, lambda build: _reshardable(build, reshardable_optimizer, has_tier)),
        _patch(f"{_TRAINING}.checkpointing:_load_global_dist_base_checkpoint", checking_arguments),
        _patch(f"{_TRAINING}.checkpointing:get_checkpoint_name", _needing_msc),
        _patch(f"{_TRAINING}.checkpointing:get_checkpoint_tracker_filename", _needing_msc),
        _patch(f"{_TRAINING}.checkpointing:_async_delete_checkpoint_impl", _deleting_in_buckets),
        _instead(f"{files}:read_train_state", _read_train_state),
        _instead(f"{files}:read_run_config", _run_config_reader(prepare)),
        _instead(f"{background}:_get_async_calls_queue", get_queue),
        _instead(f"{background}:init_persistent_async_worker", lambda *_, **__: None),
    ]


def _tier_patches(copies: int, upload_every: int) -> list[_Patch]:
    manager = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"
    state = "megatron.core.dist_checkpointing.tensor_aware_state_dict:MCoreTensorAwareStateDict"
    ours = functools.partial(_local.LocalCheckpoints, copies=copies, upload_every=upload_every)
    calls = f"{_TRAINING}.checkpointing"
    return [
        _instead(f"{manager}:LocalCheckpointManager", ours),
        _instead(f"{state}.from_state_dict", _local.as_it_is),
        _patch(f"{calls}:resolve_checkpoint_load_dir", _local.resuming_first),
        _patch(f"{calls}:save_checkpoint", lambda call: _local.marking_local(call, False)),
        _patch(f"{calls}:load_checkpoint", lambda call: _local.marking_local(call, True)),
    ]


def _close_queue() -> None:
    module: Any = sys.modules.get(f"{_TRAINING}.async_utils")
    if module is not None and module._async_calls_queue is not None:
        module._async_calls_queue.close()
        module._async_calls_queue = None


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
    """
    if _installed:
        return
    Checkpointer(SINGLE_PROCESS, timeout=timeout)  # It refuses a bad timeout now, not at a save.
    version = megatron.core.__version__
    if version.split(".")[:2] != _TESTED.split("."):
        message = f"Shardkeep is tested with Megatron-Core {_TESTED}, and this is {version}"
        warnings.warn(message, stacklevel=2)
    if not isinstance(local, bool):
        reason = "local is True or False; give the folder with --non-persistent-local-ckpt-dir"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    if not local and (copies, upload_every) != (2, 1):
        raise Error(
            ErrorCode.INVALID_ARGUMENT, "copies and upload_every mean nothing without local"
        )
    patches = [*_core_patches(), *_training_patches(reshardable_optimizer, local)]
    _installed.extend([*patches, *(_tier_patches(copies, upload_every) if local else [])])
    settings.timeout, settings.compress = timeout, compress
    for patch in _installed:
        _swap(patch, patch.original, patch.ours)


def uninstall() -> None:
    """Undoes `install`, once the saves that `megatron.training` has under way are finalized."""
    if _installed:
        _close_queue()
    settings.timeout, settings.compress = None, False
    while _installed:
        patch = _installed.pop()
        _swap(patch, patch.ours, patch.original)
