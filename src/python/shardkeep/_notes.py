"""What keys and values alone do not say: which tensors were NumPy arrays, and the order of dicts.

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


@dataclass
class Notes:
    arrays: set[Key] = field(default_factory=set)
    orders: dict[Key, list[Step]] = field(default_factory=dict)

    def store(self, state: _core.State) -> None:
        if self.arrays or self.orders:
            value = {"arrays": sorted(self.arrays, key=repr), "orders": self.orders}
            name = hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
            state.set((ROOT, name), value, False)

    def add_stored(self, value: dict[str, Any]) -> None:
        self.arrays.update(value["arrays"])
        for key, order in value["orders"].items():
            self.orders.setdefault(key, []).extend(order)
