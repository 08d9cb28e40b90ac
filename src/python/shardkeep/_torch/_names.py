"""The names of a model's tensors, without what compile, DDP, FSDP and checkpointing add to them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._paths import Step

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_extra_state(step: Step) -> bool:
    return isinstance(step, str) and step.rpartition(".")[2] == "_extra_state"


def _replicators(module: Any) -> list[str]:
    """The prefixes that end in the "module" of a DDP, the longest first. Others may be real."""
    import torch

    kinds = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    names = [name for name, part in module.named_modules() if isinstance(part, kinds)]
    prefixes = [_without_wrappers(f"{name}.module.".lstrip(".")) for name in names]
    return sorted(prefixes, key=len, reverse=True)


def _without_wrappers(name: str) -> str:
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class Unwrapper:
    """Gives the name that a tensor of `module` has in the model without its wrappers."""

    def __init__(self, module: Any) -> None:
        self._replicators = _replicators(module)

    def __call__(self, name: str) -> str:
        name = _without_wrappers(name)
        for prefix in self._replicators:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name.removeprefix(prefix)
        return name

    def rename(self, names: Iterable[str]) -> dict[str, str]:
        """New names to old ones."""
        renamed: dict[str, str] = {}
        for name in names:
            if (other := renamed.setdefault(self(name), name)) != name:
                raise _collision(other, name, self(name))
        return renamed


def tensors_of(module: Any) -> dict[str, Any]:
    """Its parameters and buffers. To ask for its `state_dict` might be collective, or slow."""
    unwrapped = Unwrapper(module)
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {unwrapped(name): tensor for name, tensor in named}


def _collision(first: str, second: str, name: str) -> UnfitError:
    return UnfitError(
        f"{first!r} and {second!r} are both {name!r} without their wrappers", ErrorCode.MISMATCH
    )


def bare(name: str) -> str:
    name = _without_wrappers(name)
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _by_bare_name(names: Iterable[Step]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            groups.setdefault(bare(name), []).append(name)
    return groups


def find_renamed(wanted: Collection[Step], stored: Collection[Step]) -> dict[Step, Step]:
    """For the wanted names that are not stored, the stored ones that differ only by wrappers."""
    lacking = _by_bare_name(name for name in wanted if name not in stored)
    if not lacking:
        return {}
    spare = _by_bare_name(name for name in stored if name not in wanted)
    found: dict[Step, Step] = {}
    for name in sorted(lacking.keys() & spare.keys()):
        for names in (lacking[name], spare[name]):
            if len(names) > 1:
                first, second = sorted(names)[:2]
                raise _collision(first, second, name)
        found[lacking[name][0]] = spare[name][0]
    return found
