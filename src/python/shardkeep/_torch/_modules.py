"""A module's state, by the names that it has without its wrappers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, cast

from shardkeep._errors import UnfitError
from shardkeep._paths import Key
from shardkeep._torch import _fsdp1, _load_hooks, _optimizers, _subclasses
from shardkeep._torch._kinds import cached, derives, is_sharded_tensor, is_torch_tensor
from shardkeep._torch._names import Unwrapper, is_extra_state


def _mode_to_change(tensors: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    import torch

    if any(is_torch_tensor(t) and not is_sharded_tensor(t) and t.is_inference() for t in tensors):
        return cast("contextlib.AbstractContextManager[Any]", torch.inference_mode())
    return contextlib.nullcontext()


def _check_engine(module: Any) -> None:
    """The `state_dict` of DeepSpeed's engine is silent about its optimizer."""
    if derives(type(module), "deepspeed", "DeepSpeedEngine"):
        stepper = getattr(module.optimizer, "optimizer", module.optimizer)
        if stepper is not None and type(stepper).__name__ != "DummyOptim":
            raise UnfitError(_optimizers.DEEPSPEED)


class ModuleState:
    """`items` is its `state_dict`, and `names` gives the name in that for each unwrapped one."""

    def __init__(self, module: Any) -> None:
        _check_engine(module)
        self.module, self.unwrapped = module, Unwrapper(module)
        self.modules = list(module.named_modules(remove_duplicate=False))
        self.pieces = _fsdp1.pieces_of(self.modules, self.unwrapped)
        # The program's own hooks expect whole tensors, which only FSDP's `state_dict` gives.
        self.is_flat = bool(self.pieces) and not (self.hooked or _load_hooks.has_save_hooks(module))
        # Before its parameters are looked at, since FSDP2 then puts its shards back.
        self.items = (
            _fsdp1.other_state(self.modules) | self.pieces if self.is_flat else module.state_dict()
        )
        self.names = self.unwrapped.rename(self.items)
        self.parameters = [
            (self.unwrapped(name), parameter)
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if not (self.pieces and hasattr(parameter, "_fsdp_flattened"))
        ] + list(self.pieces.items())

    @functools.cached_property
    def hooked(self) -> dict[str, Any]:
        return _load_hooks.hooked_modules(self.modules)

    def prefix_of(self, path: str) -> str:
        """What the unwrapped names of the submodule at `path` begin with."""
        return self.unwrapped(f"{path}.".lstrip("."))

    def key_of(self, key: Key, path: str) -> Key:
        """For the submodule at `path`, if the module is at `key`."""
        name = self.prefix_of(path).rstrip(".")
        return (*key, name) if name else key

    def versions(self, key: Key) -> dict[Key, int]:
        """Those that the program's classes set, for their load hooks to compare."""
        return {
            self.key_of(key, path): part._version
            for path, part in self.modules
            if _has_own_version(type(part)) and type(part._version) is int
        }

    def install(self, **options: bool) -> Any:
        """Once `items` is loaded. This is for hooks, extra state, and tensors that are copies."""
        if self.is_flat:
            for name in filter(is_extra_state, self.items):
                owner = self.module.get_submodule(name.rpartition(".")[0])
                owner.set_extra_state(self.items[name])
            return None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_mode_to_change(self.items.values()))
            if self.hooked:
                stack.enter_context(_load_hooks.guarding(self.module, self.hooked, self.unwrapped))
            result = self.module.load_state_dict(self.items, **options)
        self._install_numbers()
        return result

    def _install_numbers(self) -> None:
        """A subclass's `copy_` need not bring them along."""
        loaded = {
            self.unwrapped(name): item
            for name, item in self.items.items()
            if is_torch_tensor(item) and _subclasses.is_subclass(item)
        }
        buffers = self.module.named_buffers() if loaded else ()
        for name, own in [*self.parameters, *((self.unwrapped(n), b) for n, b in buffers)]:
            if name in loaded and _subclasses.is_subclass(own):
                _subclasses.set_numbers(own, _subclasses.numbers_of(loaded[name]))


@cached
def _has_own_version(kind: Any) -> bool:
    owner = next(base for base in kind.__mro__ if "_version" in vars(base))
    return not owner.__module__.startswith("torch.nn.modules.")
