"""Puts the hooks into Lightning's classes, and takes them out again."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from shardkeep import Error, ErrorCode
from shardkeep.lightning import _places, _rotation, _writer
from shardkeep.lightning._fabric import FabricHook
from shardkeep.lightning._hook import Hook, Options
from shardkeep.lightning._trainer import TrainerHook, read_whole

_TESTED = "2.6"
# Lightning is published under two sets of names, as separate copies of the same code.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_STRATEGIES = (
    "SingleDeviceStrategy",
    "DataParallelStrategy",
    "DDPStrategy",
    "ModelParallelStrategy",
)


class _Patch(NamedTuple):
    owner: Any
    name: str
    stock: Any
    ours: Any


_installed: list[_Patch] = []


def _patch(path: str, make: Callable[[Any], Any]) -> _Patch:
    """`path` is "MODULE:NAME" or "MODULE:CLASS.NAME", and `make` is given what is there now."""
    module, _, dotted = path.partition(":")
    *classes, name = dotted.split(".")
    owner: Any = importlib.import_module(module)
    owner = getattr(owner, classes[0]) if classes else owner
    return _Patch(owner, name, vars(owner)[name], make(vars(owner)[name]))


def _check(strategy: Any, package: str) -> bool:
    """Refuses a strategy that saves in a way of its own. Returns whether it shards the model."""
    strategies, kind = importlib.import_module(f"{package}.strategies"), type(strategy)
    known = [getattr(strategies, name, None) for name in _STRATEGIES]
    base = next((each for each in kind.__mro__ if each in known), None)
    methods = ("save_checkpoint", "load_checkpoint", "remove_checkpoint")
    if base is None or any(getattr(kind, x, None) is not getattr(base, x, None) for x in methods):
        raise Error(
            ErrorCode.UNSUPPORTED,
            f"shardkeep.lightning does not fit {kind.__name__}, which saves in its own way; it "
            "fits one device, DDPStrategy and ModelParallelStrategy",
        )
    is_sharded = base is strategies.ModelParallelStrategy
    plugin = type(strategy._checkpoint_io if is_sharded else strategy.checkpoint_io)
    if plugin.__name__ not in ("NoneType", "TorchCheckpointIO"):
        reason = f"shardkeep.lightning would bypass the plugin {plugin.__name__}; remove that"
        raise Error(ErrorCode.UNSUPPORTED, reason)
    return is_sharded


def _hooking(hook: type[Hook], package: str, options: Options) -> Callable[[Any], Any]:
    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def __init__(self: Any, *arguments: Any, **named: Any) -> None:
            stock(self, *arguments, **named)
            hook(self, _check(self.strategy, package), options)

        return __init__

    return wrap


def _preceded_by(first: Callable[[TrainerHook], None]) -> Callable[[Any], Any]:
    """For a method of the Trainer's loop."""

    def wrap(stock: Any) -> Any:
        def method(loop: Any) -> None:
            if hook := getattr(loop.trainer.strategy, "shardkeep_hook", None):
                first(hook)
            stock(loop)

        return method

    return wrap


def _saving(stock: Any) -> Any:
    @functools.wraps(stock)
    def method(owner: Any, *arguments: Any, **named: Any) -> None:
        hook = getattr(owner.strategy, "shardkeep_hook", None)
        with hook.in_lightnings_save() if hook else contextlib.nullcontext():
            stock(owner, *arguments, **named)

    return method


def _resuming(stock: Any) -> Any:
    @functools.wraps(stock)
    def resume_start(connector: Any, checkpoint_path: Any = None, *more: Any, **named: Any) -> None:
        if checkpoint_path and (
            hook := getattr(connector.trainer.strategy, "shardkeep_hook", None)
        ):
            checkpoint_path = hook.find_step(checkpoint_path)
        stock(connector, checkpoint_path, *more, **named)

    return resume_start


def _patches(trainer: str, fabric: str, options: Options) -> list[_Patch]:
    loop = f"{trainer}.loops:_FitLoop"
    return [
        _patch(f"{fabric}:Fabric.__init__", _hooking(FabricHook, fabric, options)),
        _patch(f"{trainer}:Trainer.__init__", _hooking(TrainerHook, trainer, options)),
        _patch(f"{fabric}:Fabric.save", _saving),
        _patch(f"{trainer}:Trainer.save_checkpoint", _saving),
        _patch(
            f"{trainer}.trainer.connectors.checkpoint_connector:_CheckpointConnector.resume_start",
            _resuming,
        ),
        _patch(f"{loop}.on_advance_end", _preceded_by(TrainerHook.restore_random)),
        # The program's `on_train_end` may use the checkpoints.
        _patch(f"{loop}.on_run_end", _preceded_by(TrainerHook.finish_saving)),
        _patch(
            f"{trainer}.core.saving:pl_load",
            lambda load: functools.partial(read_whole, load, options),
        ),
        _patch(
            f"{trainer}.trainer.connectors.checkpoint_connector:get_filesystem",
            lambda stock: functools.partial(_places.file_system_for_last, stock),
        ),
        *(
            _patch(f"{trainer}.callbacks:ModelCheckpoint.{x}", functools.partial(_rotation.wrap, x))
            for x in _rotation.WRAPPERS
        ),
    ]


def packages() -> list[str]:
    """Those that the program has imported or, if it has not yet, all that it could."""
    imported = [name for name, fabric in _PACKAGES.items() if fabric in sys.modules]
    found = imported or [x for x in _PACKAGES if importlib.util.find_spec(x.partition(".")[0])]
    if not found:
        raise Error(ErrorCode.UNSUPPORTED, "Lightning is not installed")
    for name in found:
        if not (version := importlib.import_module(name).__version__).startswith(f"{_TESTED}."):
            reason = f"shardkeep.lightning fits Lightning {_TESTED}, and {name} is {version}"
            raise Error(ErrorCode.UNSUPPORTED, reason)
    return found


def install(*, background: bool = True, per_rank: Literal["own", "first"] = "own") -> None:
    """Has every Trainer and Fabric that is made from now on save and load with Shardkeep.

    It fits Lightning 2.6, as `lightning` or `pytorch_lightning`, on one device or with DDPStrategy
    or ModelParallelStrategy. Another strategy, or a CheckpointIO plugin, is refused when the
    Trainer or Fabric is made. A logger with `log_model`, or a URL other than s3:// as `dirpath`, is
    refused when `fit` starts.

    Each checkpoint becomes a folder, which all ranks must share. It is written under a hidden name
    that ends in ".unfinished", and gets its own once it is durable. If a killed job leaves such a
    folder, a save beside it removes it a day later. What Lightning wrote is loaded by Lightning.
    In a bucket, a checkpoint has its own name from the start, and "last" is copied by the store.

    A Trainer's checkpoint also has each rank's random generators, and each rank gets back its own
    buffers, callback states and position in the data. With `save_last`, "last" is made of hard
    links to the step that was just saved.

    On another number of ranks, the generators are left alone, and all get the first rank's buffers,
    hyper-parameters and states of Lightning's own callbacks. Anything else that differed between
    the ranks is an error. So is the position of a torchdata loader, unless the Trainer saved it at
    the end of an epoch. `load_from_checkpoint` counts as one rank, and does not mind what only a
    Trainer uses.

    A resumed run is exact as far as Lightning's loop repeats the unbroken one. It does not within
    an epoch without a stateful data loader, or if a validation came right after the save. Nor does
    it from the end of an epoch with `max_steps` and no validation, where it adds an epoch of one
    batch.

    Nothing is unpickled, whatever `weights_only` says. An object in a checkpoint is made again if
    `torch.serialization.add_safe_globals` allows its class. A hyper-parameter that is a module
    with parameters is not saved. `load_from_checkpoint` loads onto the CPU, unless `map_location`
    names a device. It refuses weights of a tensor subclass, such as quantized ones: make the module
    yourself, and call `shardkeep.load({"state_dict": module}, path)`.

    Args:
        background: Whether the saves of `ModelCheckpoint` and `Fabric.save` return before they are
            durable. `Trainer.save_checkpoint` never does when you call it. See `wait`.
        per_rank: With "first", every rank gets the first one's state in place of those errors. A
            data loader may then repeat or skip samples.

    Raises:
        Error: If Lightning has another version. Nothing is changed then.
    """
    if per_rank not in ("own", "first"):
        raise Error(ErrorCode.INVALID_ARGUMENT, f"per_rank is {per_rank!r}, not 'own' or 'first'")
    names, options = packages(), Options(background, per_rank)
    _restore()
    patches = [x for name in names for x in _patches(name, _PACKAGES[name], options)]
    for patch in patches:
        setattr(patch.owner, patch.name, patch.ours)
    _installed.extend(patches)


def _restore() -> None:
    while _installed:
        patch = _installed.pop()
        setattr(patch.owner, patch.name, patch.stock)


def uninstall() -> None:
    """Waits for the save in the background, and undoes `install` for later Trainers and Fabrics."""
    _restore()
    _writer.wait()
