"""The methods that take the place of an Accelerator's."""

from __future__ import annotations

import datetime
import functools
import os
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import accelerate
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard

from shardkeep import Error, ErrorCode, Manager
from shardkeep.accelerate import _loaders, _state
from shardkeep.accelerate._patches import Patches
from shardkeep.accelerate._saver import Saver
from shardkeep.accelerate._steps import Steps

Stock = Callable[..., Any]

_STEPS = Steps(
    prefix="checkpoint_",
    last_file="random_states_0.pkl",
    stock_mark="random_states_0.pkl",
    stock_files=(
        "model*.safetensors",
        "pytorch_model*",
        "optimizer*",
        "scheduler*.bin",
        "scaler.pt",
    ),
    late_files=("random_states_*.pkl", "custom_checkpoint_*.pkl"),
)
_OWN_CHECKPOINTS = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}

_patches = Patches(accelerate, oldest="1.16")
_saver = Saver()
_exact_samples = True
_numbered: weakref.WeakSet[Any] = weakref.WeakSet()  # Those that have saved a tiered step.


def refuse_unfit(accelerator: Any, save_on_each_node: bool) -> None:
    """Raises an Error with the code UNSUPPORTED if Shardkeep cannot save for such a set-up."""
    if name := _OWN_CHECKPOINTS.get(accelerator.distributed_type):
        raise Error(
            ErrorCode.UNSUPPORTED,
            f"Shardkeep's hook cannot save what {name} trains; leave out install()",
        )
    if save_on_each_node:
        raise Error(
            ErrorCode.UNSUPPORTED,
            "Shardkeep needs one folder that all ranks share; turn off save_on_each_node",
        )


def _is_url(path: Any) -> bool:
    return bool(re.match(r"\w+:/", str(path)))  # pathlib keeps one of the two slashes.


def refuse_url(name: str, path: Any) -> None:
    """Raises an Error with the code UNSUPPORTED if `path`, which is given as `name`, is a URL."""
    if _is_url(path):
        raise Error(
            ErrorCode.UNSUPPORTED,
            f"{name} is the URL {str(path)!r}, but Hugging Face's libraries write their own files "
            "only to a file system",
        )


def _prepare(stock: Stock, self: Any, *args: Any, device_placement: Any = None) -> Any:
    refuse_unfit(self, self.project_configuration.save_on_each_node)
    if self.project_configuration.automatic_checkpoint_naming:
        _root_of(self)
    elif _saver.has_tier:
        raise Error(ErrorCode.UNSUPPORTED, "a local tier needs automatic_checkpoint_naming")
    return stock(self, *args, device_placement=device_placement)


def _prepared(self: Any) -> _state.Prepared:
    return _state.Prepared(
        self._models, self._optimizers, self._schedulers, self._custom_objects, self._dataloaders
    )


def _run_save_hooks(self: Any, folder: Path) -> bool:
    """Returns whether the models are still to be saved. A hook that saves them takes `weights`."""
    refuse_url("the folder for the hooks of save_state", folder)
    _saver.wait_on_all_ranks(self)
    folder.mkdir(parents=True, exist_ok=True)
    is_offered = self.distributed_type != DistributedType.FSDP
    weights = [self.get_state_dict(model, unwrap=False) for model in self._models if is_offered]
    for hook in self._save_model_state_pre_hook.values():
        hook(self._models, weights, str(folder))
    # Many do their work on the first rank alone.
    return not is_offered or bool(_saver.ask_first_rank(self, "run hooks", lambda: len(weights)))


def _run_load_hooks(self: Any, folder: Path) -> bool:
    """Returns whether a model is still to be loaded. A hook that loads one takes it."""
    is_offered = self.distributed_type != DistributedType.FSDP
    models = list(self._models) if is_offered else []
    for hook in self._load_model_state_pre_hook.values():
        hook(models, str(folder))
    return bool(models) or not is_offered


def _root_of(accelerator: Any) -> Path:
    refuse_url("project_dir", accelerator.project_dir)
    return Path(accelerator.project_dir, "checkpoints")


def _run_of(accelerator: Any) -> Manager | None:
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        return None
    if _saver.has_tier and accelerator._save_model_state_pre_hook:
        reason = "a step of a local tier has no folder for the hooks of save_state to write into"
        raise Error(ErrorCode.UNSUPPORTED, reason)
    return _saver.tiered_run(accelerator, _root_of(accelerator), project.total_limit)


def _save_state(
    stock: Stock,
    self: Any,
    output_dir: Any = None,
    safe_serialization: bool = True,
    **save_model_func_kwargs: Any,
) -> Path:
    project = self.project_configuration
    refuse_unfit(self, project.save_on_each_node)
    is_numbered, limit = project.automatic_checkpoint_naming, project.total_limit
    if not is_numbered and output_dir is None:
        raise ValueError("save_state needs an output_dir, or automatic_checkpoint_naming")
    named = _root_of(self) / f"{_STEPS.prefix}{project.iteration}" if is_numbered else output_dir
    folder = Path(named) if _is_url(named) else Path(named).expanduser().absolute()
    action = f"save {str(named)!r}"

    def finish() -> None:
        _STEPS.remove_stock_state(folder)
        if is_numbered:
            _STEPS.rotate(folder, limit)

    if is_numbered and _saver.ask_first_rank(self, action, lambda: _STEPS.is_whole(folder)):
        raise ValueError(
            f"{str(named)!r} already holds a checkpoint; resume with load_state(), or set "
            "project_configuration.iteration to the number to go on with"
        )
    if run := _run_of(self):
        if self not in _numbered and (run.latest() or 0) > project.iteration:
            raise ValueError(
                f"{str(run.path_of(0).parent)!r} has later steps; resume with load_state(), or "
                "remove what that folder holds"
            )
        _numbered.add(self)
        collect = functools.partial(_state.state_to_save, self, _prepared(self), True)
        _saver.start_step(self, collect, run, project.iteration, overwrite=False)
        project.iteration += 1
        return run.path_of(project.iteration - 1)
    with_models = not self._save_model_state_pre_hook or _run_save_hooks(self, folder)
    collect = functools.partial(_state.state_to_save, self, _prepared(self), with_models)
    _saver.start(self, collect, folder, finish)
    project.iteration += 1
    return Path(named)


def _is_ours_or_stock(folder: Path) -> bool:
    if _STEPS.was_cut_short(folder):
        reason = f"the save to {str(folder)!r} never finished; remove it, and load an earlier one"
        raise Error(ErrorCode.NOT_FOUND, reason, file=str(folder))
    return _is_url(folder) or _STEPS.is_ours(folder)


def _load_state(
    stock: Stock,
    self: Any,
    input_dir: Any = None,
    load_kwargs: Any = None,
    **load_model_func_kwargs: Any,
) -> None:
    project = self.project_configuration
    refuse_unfit(self, project.save_on_each_node)
    latest, run, tiered = None, _run_of(self), []
    if project.automatic_checkpoint_naming:
        root = _root_of(self)
        latest = _saver.ask_first_rank(self, "find the latest step", lambda: _STEPS.latest(root))
        if input_dir is None:
            _saver.refuse_to_miss_tier(self, root)
        newest = root / f"{_STEPS.prefix}{latest}"
        if run and (step := run.restore(None) if input_dir is None else run.latest()) is not None:
            tiered = [run.path_of(step).parent]
            if latest is None or step > latest:
                latest, newest = step, run.path_of(step)
        if input_dir is None and latest is None:
            reason = f"{str(root)!r} has no checkpoint whose save has finished"
            raise Error(ErrorCode.NOT_FOUND, reason, file=str(root))
        input_dir = newest if input_dir is None else input_dir
    if input_dir is None:
        raise ValueError("load_state needs an input_dir, or automatic_checkpoint_naming")
    folder = Path(input_dir).expanduser()
    if folder.absolute().parent in tiered or _saver.ask_first_rank(
        self, f"load {str(folder)!r}", lambda: _is_ours_or_stock(folder)
    ):
        _state.load(
            _saver,
            self,
            _prepared(self),
            folder,
            needs_models=_run_load_hooks(self, folder),
            strict=load_model_func_kwargs.get("strict", True),
            exact_samples=_exact_samples,
        )
    else:
        stock(self, str(folder), load_kwargs, **load_model_func_kwargs)
    if latest is not None:
        project.iteration = max(project.iteration, latest + 1)


def _end_training(stock: Stock, self: Any) -> None:
    _saver.wait()
    _saver.finish_uploads(self)
    stock(self)


def install(
    *,
    per_rank: Literal["own", "first"] = "own",
    exact_samples: bool = True,
    lazy: bool = False,
    compress: bool = False,
    staging_bytes: int | None = None,
    timeout: float | datetime.timedelta | None = None,
    local: str | os.PathLike[str] | None = None,
    copies: int = 2,
    upload_every: int = 1,
) -> None:
    """Makes `save_state` and `load_state` of every Accelerator use Shardkeep.

    Call it before the data loaders are prepared. To call it again only changes the options.

    **Every rank must call** `save_state`. It returns once the state is captured. The next
    `save_state` or `load_state`, `end_training`, `wait` and the end of the process all wait for the
    save, and fail if it has. With `total_limit`, old steps go only once the new one is durable.

    With automatic naming, `load_state()` takes the latest step whose save has finished, and the
    next save gets the next number. A folder that Accelerate wrote is loaded by Accelerate.

    A load also restores each prepared data loader's epoch and shuffling, so that the rest of an
    epoch follows exactly after `skip_first_batches`, or with a stateful loader. Random
    transformations of samples are not replayed for batches that were fetched ahead. On another
    number of ranks, the process's random generators stay as the program has seeded them.

    Both calls take an s3:// URL, but `automatic_checkpoint_naming` needs a file system.

    Hooks of `register_save_state_pre_hook` still run. If they empty `weights`, the models are left
    to them, and otherwise all are saved whole.

    Args:
        per_rank: With "first", a load on another number of ranks gives all of them the first
            rank's copy of what differed. With "own", that is an error, except for buffers.
        exact_samples: Whether it is an error if the rest of an epoch would repeat or skip samples,
            as it may with another batch size over all ranks.
        lazy: As for `shardkeep.save_async`, like `compress`, `staging_bytes` and `timeout`.
        local: As for `shardkeep.Manager`, like `copies` and `upload_every`. It needs automatic
            naming, and no hook of `save_state`. The steps are then `checkpoints/tiered/step-N`,
            where N counts the saves, and `end_training` waits until the last is there.

    Raises:
        Error: With the code UNSUPPORTED, if the hook does not fit this version of Accelerate.
            `prepare` raises the same under DeepSpeed, Megatron-LM, XLA and `save_on_each_node`.
    """
    global _exact_samples
    _saver.per_rank = per_rank
    _saver.use_tier(local, copies, upload_every)
    _patches.apply(
        {
            (Accelerator, "prepare"): _prepare,
            (Accelerator, "save_state"): _save_state,
            (Accelerator, "load_state"): _load_state,
            (Accelerator, "end_training"): _end_training,
            (DataLoaderAdapter, "__init__"): _loaders.make,
            (DataLoaderShard, "__iter__"): _loaders.iterate,
            (DataLoaderDispatcher, "__iter__"): _loaders.iterate,
        }
    )
    _saver.lazy, _saver.compress = lazy, compress
    _saver.staging_bytes, _saver.timeout = staging_bytes, timeout
    _exact_samples = exact_samples


def uninstall() -> None:
    """Gives Accelerate its own methods back, and waits for the last save."""
    _patches.revert()
    _saver.wait()


def wait() -> None:
    """Returns once the last `save_state` is durable, or raises its failure. It is not collective.

    Call it before you copy, upload or rename that folder, or remove the one before it.
    """
    _saver.wait()
