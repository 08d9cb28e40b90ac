"""What keys and values alone do not say of a state.

A rank's notes are one value, under a key made from their contents. Ranks with the same notes share
it, and a state with nothing to note has none.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from shardkeep import _core
from shardkeep._paths import Key, Step

ROOT = "__python__"

# A job of several ranks stores the keys of all its containers together. This value says which were
# a rank's own: it has the steps below each container that a load may add to, and none for a value
# that stands where another rank may have had a container.
OWN_STEPS = (ROOT, "steps")


# The names of the notes that have `groups` begin so. They are long, and no load reads them.
GROUPS = "groups-"


def _store(state: _core.State, prefix: str, value: dict[str, Any]) -> None:
    if any(value.values()):
        name = hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
        state.set((ROOT, prefix + name), value, False)


@dataclass
class Notes:
    arrays: set[Key] = field(default_factory=set)  # The tensors that were NumPy arrays.
    orders: dict[Key, list[Step]] = field(default_factory=dict)  # Of dicts that were not sorted.
    # For objects that are stored as one value: whether it is decoded just as they gave it.
    is_exact: dict[Key, bool] = field(default_factory=dict)
    # The state that an optimizer kept as plain tensors, though its parameter was a DTensor.
    local: set[Key] = field(default_factory=set)
    # For `ckpt-convert --to dcp`, by the key of a group's members: those that have names, in order.
    # Each has its stored name, the model's if it is tied, and its entry in `param_names`.
    groups: dict[Key, list[tuple[Step, str | None, str | None]]] = field(default_factory=dict)
    classes: dict[Key, str] = field(default_factory=dict)  # Of instances stored as their keys.
    versions: dict[Key, int] = field(default_factory=dict)  # Of modules whose classes set one.
    # For each data loader that counts this rank's batches, the number of ranks.
    loaders: dict[Key, int] = field(default_factory=dict)

    def store(self, state: _core.State) -> None:
        value = {
            "arrays": sorted(self.arrays, key=repr),
            "orders": self.orders,
            "is_exact": self.is_exact,
            "local": sorted(self.local, key=repr),
        }
        rare = {name: getattr(self, name) for name in ("classes", "versions", "loaders")}
        _store(state, "", value | {name: items for name, items in rare.items() if items})
        _store(state, GROUPS, {"arrays": [], "orders": {}, "groups": self.groups})

    def add_stored(self, value: dict[str, Any]) -> None:
        self.arrays.update(value["arrays"])
        for key, order in value["orders"].items():
            self.orders.setdefault(key, []).extend(order)
        for key, is_exact in value.get("is_exact", {}).items():
            self.is_exact[key] = is_exact and self.is_exact.get(key, True)
        self.local.update(value.get("local", ()))
        self.classes.update(value.get("classes", {}))
        self.versions.update(value.get("versions", {}))
        self.loaders.update(value.get("loaders", {}))
