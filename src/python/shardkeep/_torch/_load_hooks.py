"""The code by which a module translates what an earlier version of it has saved."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from shardkeep._torch import _dtensor, _subclasses
from shardkeep._torch._kinds import cached, is_dtensor, is_sharded_tensor, is_torch_tensor
from shardkeep._torch._names import Unwrapper, tensors_of
from shardkeep._torch._optimizers import is_plain_tensor

# Theirs only deal with wrappers, or pass the call on.
_PLUMBING = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.", "lightning.fabric.")


def _is_programs(function: Any) -> bool:
    function = getattr(function, "hook", function)
    function = function.func if isinstance(function, functools.partial) else function
    return not (getattr(function, "__module__", None) or "").startswith(_PLUMBING)


@cached
def _overrides(kind: Any, *methods: str) -> bool:
    return any(_is_programs(getattr(kind, method)) for method in methods)


def overrides_loading(module: Any) -> bool:
    return _overrides(type(module), "load_state_dict")


def may_be_lenient(module: Any) -> bool:
    """Whether its `load_state_dict` takes `strict`."""
    options = inspect.signature(module.load_state_dict).parameters.values()
    return any(option.name == "strict" or option.kind is option.VAR_KEYWORD for option in options)


def hooked_modules(modules: list[tuple[str, Any]]) -> dict[str, Any]:
    """Those that have such code, by their paths."""
    hooked = dict(modules[:1]) if overrides_loading(modules[0][1]) else {}
    for path, part in modules:
        before, after = part._load_state_dict_pre_hooks, part._load_state_dict_post_hooks
        if _overrides(type(part), "_load_from_state_dict") or (
            (before or after) and any(map(_is_programs, [*before.values(), *after.values()]))
        ):
            hooked[path] = part
    return hooked


def has_save_hooks(module: Any) -> bool:
    return any(
        _overrides(type(part), "state_dict", "_save_to_state_dict")
        or any(map(_is_programs, [*part._state_dict_hooks.values()]))
        or any(map(_is_programs, [*part._state_dict_pre_hooks.values()]))
        for part in module.modules()
    )


def _place_of(tensor: Any) -> tuple[Any, ...]:
    """The address of its storage, and then where in that it is."""
    local = _subclasses.local_of(_subclasses.unwrapped(tensor))
    if _subclasses.is_subclass(local) or is_sharded_tensor(local) or not local.numel():
        return (None,)
    return local.untyped_storage().data_ptr(), local.storage_offset(), local.shape, local.stride()


def _shard_like(own: Any, whole: Any) -> Any:
    """`own`, filled with its part of `whole`."""
    local = _dtensor.local_of(own).detach()
    for view, offset in _dtensor.boxes_of(own):
        if (box := view(local)).numel():
            ends = zip(offset, box.shape, strict=True)
            box.copy_(whole[tuple(slice(start, start + length) for start, length in ends)])
    return own.detach()


@contextlib.contextmanager
def guarding(module: Any, hooked: dict[str, Any], unwrapped: Unwrapper) -> Iterator[None]:
    """Makes what the hooks give fit to be copied into the module's tensors.

    The hooks are handed those very tensors, already filled. One that they move or transpose is
    copied before anything overwrites it, and a whole one for a DTensor is cut.
    """
    own = tensors_of(module)
    storages = {_place_of(tensor)[0] for tensor in own.values()} - {None}

    def copy_moved(state: dict[str, Any], *_: object) -> None:
        for name, item in state.items():
            if is_torch_tensor(item) and (place := _place_of(item))[0] in storages:
                target = own.get(unwrapped(name))
                if target is not None and place != _place_of(target):
                    state[name] = item.clone() if is_dtensor(item) else item.to("cpu", copy=True)

    def cut(part: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, target in [*part._parameters.items(), *part._buffers.items()]:
            item: Any = state.get(prefix + name)
            if is_dtensor(target) and is_plain_tensor(item) and item.shape == target.shape:
                state[prefix + name] = _shard_like(target, item)

    with contextlib.ExitStack() as added:
        for part in {id(part): part for part in hooked.values()}.values():
            added.enter_context(part._register_load_state_dict_pre_hook(copy_moved))
        for part in module.modules() if any(map(is_dtensor, own.values())) else ():
            added.enter_context(part._register_load_state_dict_pre_hook(cut, with_module=True))
        yield
