"""Says which stored keys a load may need, so that a rank hears nothing of other ranks' layers.

A claim covers a key and all below it. Besides those, a rank hears of the keys that no rank claims.
So a rank may leave a key unclaimed if it claims others in the same container, and all ranks do so.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardkeep._paths import Key, index_step
from shardkeep._state._stored import Node
from shardkeep._torch import _instances
from shardkeep._torch._kinds import Kind, is_plain, kind_of, may_grow
from shardkeep._torch._names import Unwrapper
from shardkeep._torch._optimizers import ParameterNames, innermost


class Claims(NamedTuple):
    keys: list[Key]
    optimizers: list[Key]  # Those that are claimed parameter by parameter.

    def suffice(self, stored: Node) -> bool:
        """An optimizer must see one of its members to know that it is stored by their names."""
        return all(stored.find(key)["members"].exists for key in self.optimizers)


ALL = Claims([()], [])


class _Claimer:
    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.optimizers: list[tuple[Key, Any]] = []
        self._names = ParameterNames()

    def add(self, key: Key, item: Any) -> None:
        kind = kind_of(item)
        if kind is Kind.TENSOR:
            self._names.add_tensor(item, key)
            self.keys.append(key)
        elif kind is Kind.OPTIMIZER:
            self.optimizers.append((key, item))
        elif kind is Kind.MODULE:
            self.keys += list(self._of_module(key, item)) or [key]
        elif (
            kind is Kind.DICT
            and all(type(name) is str for name in item)
            and not (key and is_plain(item))
        ):
            for name, part in item.items():
                self.add((*key, name), part)
        elif kind is Kind.INSTANCE and not may_grow(item):
            self.add(key, _instances.contents_of(item))
        elif kind is Kind.SEQUENCE and not may_grow(item):
            for index, part in enumerate(item):
                self.add((*key, index_step(item, index)), part)
        else:
            self.keys.append(key)

    def of_optimizer(self, key: Key, optimizer: Any) -> list[Key]:
        """Empty unless all its parameters have names."""
        keys: list[Key] = []
        for index, group in enumerate(innermost(optimizer).param_groups):
            for parameter in group["params"]:
                if not (names := self._names.find(parameter)[1]):
                    return []
                keys += [(*key, "state", name) for name in names]
                keys += [(*key, "members", index, name) for name in names]
        return keys

    # To ask for its `state_dict` might be collective, or slow.
    def _of_module(self, key: Key, module: Any) -> Iterator[Key]:
        unwrapped = Unwrapper(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self._names.add(parameter, (*key, unwrapped(name)))
            yield (*key, unwrapped(name))
        for name, _ in module.named_buffers(remove_duplicate=False):
            yield (*key, unwrapped(name))


def claims_of(state: object) -> Claims:
    claimer = _Claimer()
    claimer.add((), state)
    claims = Claims(claimer.keys, [])
    for key, optimizer in claimer.optimizers:  # When all parameters have their names.
        keys = claimer.of_optimizer(key, optimizer)
        claims.keys.extend(keys or [key])
        claims.optimizers.extend([key] if keys else [])
    return claims
