"""Matches a module against what is stored, for a load.

Where the keys or shapes differ below a submodule that has load hooks, those get what is stored, as
whole tensors on the host. Only `load_state_dict` can then say what is missing or unused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError
from shardkeep._paths import Key, dotted, quoted
from shardkeep._state._absorb import copy_containers
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Entry, Node
from shardkeep._torch._kinds import is_torch_tensor
from shardkeep._torch._load_hooks import may_be_lenient, overrides_loading
from shardkeep._torch._modules import ModuleState
from shardkeep._torch._names import bare, find_renamed, is_extra_state


def _may_resize(module: Any, name: str) -> bool:
    """Whether `load_state_dict` may resize the buffer `name`. PyTorch's own does not."""
    import torch

    path = name.split(".")[:-1]
    for owner in itertools.accumulate(
        path, lambda outer, step: getattr(outer, step, None), initial=module
    ):
        if not isinstance(owner, torch.nn.Module) or owner._load_state_dict_pre_hooks:
            return True
        for method in ("load_state_dict", "_load_from_state_dict"):
            loads = getattr(type(owner), method)
            if not loads.__module__.startswith(("torch.nn.modules.", "torch._dynamo.")):
                return True
    return False


def _prefixes(name: str) -> list[str]:
    """Those of the modules that it is in, the innermost first."""
    return [name[: at + 1] for at in reversed(range(len(name))) if name[at] == "."] + [""]


class ModulePlan:
    """`plan` plans any part of a state, and is told whether that part may be replaced."""

    def __init__(
        self,
        node: Node,
        state: ModuleState,
        requests: Requests,
        plan: Callable[[Node, Any, bool], Finish],
    ) -> None:
        self._node, self._state, self._requests = node, state, requests
        self._renamed = find_renamed(state.names, node.children)
        nodes = {name: node[self._renamed.get(name, name)] for name in state.names}
        self._drop_implied(nodes)
        self._old: dict[str, Node] = {}  # What goes to the hooks as it is stored.
        self._absent: list[str] = []  # What they may supply.
        self._changed: set[str] = set()  # The prefixes of the modules that have either.
        self._parts: dict[str, Finish] = {}
        if node.children and state.hooked and (requests.is_strict or may_be_lenient(state.module)):
            self._leave_to_hooks(nodes)
        parameters = {name for name, _ in state.parameters}
        for name, child in nodes.items():
            item = copy_containers(state.items[state.names[name]])
            may_be_replaced = name not in parameters and self._may_replace(name, item, child)
            self._parts[state.names[name]] = plan(child, item, may_be_replaced)

    def _may_replace(self, name: str, item: Any, node: Node) -> bool:
        state = self._state
        if is_extra_state(name) or not is_torch_tensor(item):
            return True
        return not state.is_flat and (
            node.has_shape_of(item) or _may_resize(state.module, state.names[name])
        )

    def _drop_implied(self, nodes: dict[str, Node]) -> None:
        aliases: dict[int, list[str]] = {}
        for name, parameter in self._state.parameters:
            aliases.setdefault(id(parameter), []).append(name)
        for twins in aliases.values():  # Hugging Face stores tied weights under one name.
            absent = [name for name in twins if name in nodes and not nodes[name].exists]
            if len(absent) < len(twins):
                for name in absent:
                    del nodes[name]
        for name in [name for name in nodes if name.endswith("num_batches_tracked")]:
            mean = nodes.get(name.removesuffix("num_batches_tracked") + "running_mean")
            if not nodes[name].exists and mean is not None and mean.exists:
                del nodes[name]  # BatchNorm's own hook takes weights from before it had this.

    def _leave_to_hooks(self, nodes: dict[str, Node]) -> None:
        state = self._state
        self._requests.ask_for_notes()
        # The prefix that each module has in the `state_dict`, by that without wrappers.
        wrapped = {
            state.prefix_of(path): f"{path}.".lstrip(".").replace("_checkpoint_wrapped_module.", "")
            for path, _ in state.modules
        }
        hooked = set(map(state.prefix_of, state.hooked))
        taken = {*state.names, *self._renamed.values()}
        others = {
            bare(step) if self._renamed else state.unwrapped(step): child
            for step, child in self._node.children.items()
            if isinstance(step, str) and step not in taken
        }
        for name, child in [*others.items(), *nodes.items()]:
            prefixes = _prefixes(name)
            if hooked.isdisjoint(prefixes) or (name in nodes and self._fits(name, child)):
                continue
            if name not in nodes and is_extra_state(name) and prefixes[0] not in wrapped:
                continue  # It is another stage's.
            self._changed.update(prefixes)
            nodes.pop(name, None)
            if not child.exists:
                self._absent.append(state.names[name])
                continue
            prefix = next(prefix for prefix in prefixes if prefix in wrapped)
            given = state.names.get(name) or wrapped[prefix] + name.removeprefix(prefix)
            self._old[state.unwrapped(given)] = child
            self._parts[given] = self._requests.whole(child)

    def _fits(self, name: str, node: Node) -> bool:
        item = self._state.items[self._state.names[name]]
        if node.entry is not Entry.TENSOR or not is_torch_tensor(item) or is_extra_state(name):
            return node.exists
        return node.has_shape_of(item)

    def finish(self) -> Any:
        state = self._state
        state.items.update({name: part() for name, part in self._parts.items()})
        for name in self._absent:
            del state.items[name]
        if state.hooked and hasattr(state.items, "_metadata"):
            self._give_versions(state.items._metadata)
        if self._changed:
            self._upgrade()
        else:
            state.install()
        return state.module

    def _upgrade(self) -> None:
        """A `load_state_dict` of the program's need not say what was left over, so it must fail."""
        try:
            if self._requests.is_strict and overrides_loading(self._state.module):
                self._state.install()
                return
            result = self._state.install(strict=False)
        except RuntimeError as cause:
            raise UnfitError(" ".join(str(cause).split()), ErrorCode.MISMATCH) from cause
        self._account_for(result)

    def _give_versions(self, metadata: dict[str, dict[str, Any]]) -> None:
        """A module that has other keys and no noted version is given none, as for safetensors."""
        for path in self._state.hooked:
            key = self._state.key_of(self._node.key, path)
            if key in self._requests.notes.versions:
                metadata.setdefault(path, {})["version"] = self._requests.notes.versions[key]
            elif self._state.prefix_of(path) in self._changed:
                metadata.get(path, {}).pop("version", None)

    def _account_for(self, result: Any) -> None:
        unwrapped, requests = self._state.unwrapped, self._requests
        missing: list[Key] = [
            (*self._node.key, unwrapped(name)) for name in getattr(result, "missing_keys", ())
        ]
        unused = [
            self._old.get(name, self._node[name]).key
            for name in map(unwrapped, getattr(result, "unexpected_keys", ()))
        ]
        if requests.is_strict and (missing or unused):
            reasons = [f"{quoted(key)} is not stored" for key in missing[:5]]
            reasons += [f"{quoted(key)} is stored, but is not used" for key in unused[:5]]
            message = f"after the module's load hooks, {'; '.join(reasons)}"
            raise Error(ErrorCode.MISMATCH, message, key=dotted([*missing, *unused][0]))
        requests.late_findings["missing"] += missing
        requests.late_findings["unused"] += unused
