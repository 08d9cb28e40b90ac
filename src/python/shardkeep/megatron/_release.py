"""All that differs between the releases of Megatron-Core, and the check that one fits.

What a release has is told from its code where that can be done, since many jobs run a commit from
between two releases.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import megatron.core
from megatron.core.dist_checkpointing import serialization

from shardkeep import Error, ErrorCode

OLDEST, NEWEST = (0, 15), (0, 21)

CORE = "megatron.core.dist_checkpointing"
CALLS = "megatron.training.checkpointing"
BACKGROUND = "megatron.training.async_utils"
SMALL_FILES = "megatron.training.utils.checkpoint_utils"

# The release that brought each of these. All else that the hook names is in every release.
_ADDED_IN = {
    f"{CALLS}:_async_delete_checkpoint_impl": (0, 17),
    f"{BACKGROUND}:_get_async_calls_queue": (0, 17),
    f"{SMALL_FILES}:read_train_state": (0, 20),
    f"{SMALL_FILES}:read_run_config": (0, 20),
    f"{SMALL_FILES}:_prepare_run_config": (0, 21),
}

# Parameters of the save and the load that only choose among Megatron's own back ends.
_UNUSED = {"common_strategy", "async_strategy"}

_STOCK_LOAD = serialization.load  # Before any patch.

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", megatron.core.__version__)[:2]))


def _tested() -> str:
    return "Shardkeep is tested with {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def misfit(reason: str) -> Error:
    release = megatron.core.__version__
    return Error(ErrorCode.UNSUPPORTED, f"Megatron-Core {release} {reason}; {_tested()}")


def check_version() -> None:
    if _version() < OLDEST:
        raise misfit("is too old")
    if _version() > NEWEST:
        release = megatron.core.__version__
        warnings.warn(f"{_tested()} of Megatron-Core, and this is {release}", stacklevel=3)


def locate(path: str) -> tuple[Any, str]:
    """The owner and the name of "MODULE:NAME" or "MODULE:CLASS.NAME"."""
    module, _, dotted = path.partition(":")
    *classes, name = dotted.split(".")
    try:
        owner = functools.reduce(getattr, classes, importlib.import_module(module))
        getattr(owner, name)
    except (ImportError, AttributeError) as cause:
        raise misfit(f"has no {module}.{dotted}") from cause
    return owner, name


def find(path: str) -> Any:
    return getattr(*locate(path))


def has(path: str) -> bool:
    """Whether it is there. It is an error if it should be."""
    try:
        locate(path)
    except Error:
        if _version() > _ADDED_IN.get(path, (0, 0)):
            raise
        return False
    return True


def parameters_of(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def require(path: str, first: Iterable[str] = (), named: Iterable[str] = ()) -> None:
    """Its parameters must start with `first`, and have `named` among them."""
    function, first = find(path), list(first)
    if not first and not named:
        return
    names = parameters_of(function)
    lacking = [name for at, name in enumerate(first) if names[at : at + 1] != [name]]
    if lacking := [*lacking, *(name for name in named if name not in names)]:
        raise misfit(f"does not take {lacking[0]!r} as expected in {path.replace(':', '.')}")


def require_stand_in(path: str, ours: Any) -> None:
    """`ours` must understand every call that Megatron's own does."""
    theirs = parameters_of(find(path))
    if unknown := [name for name in theirs if name not in {*parameters_of(ours), *_UNUSED}]:
        raise misfit(f"has a parameter {unknown[0]!r} in {path.replace(':', '.')} that is unknown")


def called_as_in_megatron(ours: _Function) -> _Function:
    """Takes the arguments in the order that this release's function of the same name does."""
    stock = getattr(serialization, ours.__name__, ours)

    @functools.wraps(ours)
    def call(*arguments: Any, **options: Any) -> Any:
        names = parameters_of(stock)
        placed = dict(zip(names, arguments, strict=False))
        if len(arguments) > len(names) or placed.keys() & options.keys():
            raise TypeError(f"{ours.__name__}() takes each of {', '.join(names)} at most once")
        return ours(**{name: x for name, x in (placed | options).items() if name not in _UNUSED})

    return cast(_Function, call)


def lists_common_state() -> bool:
    """Before 0.19 that has a file of its own, and is no ShardedObject."""
    return "common_strategy" not in parameters_of(_STOCK_LOAD)


def reads_back_end_from_checkpoint() -> bool:
    """Before 0.17, `get_default_load_sharded_strategy` does."""
    return hasattr(serialization, "get_default_strategy")


def keeping_step(stock: Any) -> Any:
    """With PyTorch's own Adam, older releases want each parameter's "step", which is not stored.

    They fail, or put back the one from before the load. The right one is in place by then.
    """

    def set_states(self: Any, model_param: Any, tensors: Any) -> Any:
        group, order = self.model_param_group_index_map[model_param]
        own = self.optimizer.state[self.optimizer.param_groups[group]["params"][order]]
        return stock(self, model_param, tensors | ({"step": own["step"]} if "step" in own else {}))

    return set_states


def request_class() -> Any:
    """From 0.20, Megatron itself needs nvidia-resiliency-ext for any asynchronous save."""
    try:
        return find(f"{CORE}.strategies.async_utils:AsyncRequest")
    except Error:
        package = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
        return importlib.import_module(package).AsyncRequest


def idle_queue() -> Any:
    """What `megatron.training` has before its first save. From 0.17 it makes one on demand."""
    is_on_demand = has(f"{BACKGROUND}:_get_async_calls_queue")
    return None if is_on_demand else find(f"{BACKGROUND}:AsyncCallsQueue")()


def run_config_steps() -> list[Callable[[Any], Any]]:
    """What Megatron does to a run_config.yaml that it has parsed."""
    if has(whole := f"{SMALL_FILES}:_prepare_run_config"):
        return [find(whole)]
    names = ["_sanitize_run_config_object", "apply_run_config_backward_compat"]
    return [find(f"{SMALL_FILES}:{name}") for name in names]


def how_to_enable_msc() -> str:
    return "pass --enable-msc" if _version() >= (0, 18) else "do not pass --disable-msc"


def _has_flags_in_config() -> bool:
    """Up to 0.20 Megatron's checkpoints go by its `args`, and then by its run configuration."""
    return "args" not in parameters_of(sys.modules[CALLS]._build_sharded_state_dict_metadata)


def require_flags() -> None:
    require(f"{CALLS}:get_run_config" if _has_flags_in_config() else f"{CALLS}:get_args")


def checkpoint_flags() -> Any:
    calls = sys.modules[CALLS]
    return calls.get_run_config().checkpoint if _has_flags_in_config() else calls.get_args()


def flags_of_metadata(*arguments: Any, **options: Any) -> tuple[Any, Any]:
    """The checkpoint's and the model's, for a call of `_build_sharded_state_dict_metadata`."""
    if _has_flags_in_config():
        config = sys.modules[CALLS].get_run_config()
        return config.checkpoint, getattr(getattr(config, "model", None), "transformer", None)
    args = arguments[0] if arguments else options["args"]
    return args, args


def folder_of_load(arguments: dict[str, Any]) -> Any:
    """The run that a call of `load_checkpoint` asks for, from its arguments by name."""
    if "load_dir" in arguments:
        return arguments["load_dir"]
    return getattr(checkpoint_flags(), arguments.get("load_arg", "load"))
