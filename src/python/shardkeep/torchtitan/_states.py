"""torchtitan's states, under the flat names that DCP gives them.

Each name belongs to the whole job. So a layer can move to another stage of a pipeline, and a data
loader's "dp_rank_3" to whichever ranks then have that place.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import FlatState

RANKS = "shardkeep_ranks"


def _parts(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item)) if isinstance(item, list) else {}


def _has_tensors(item: Any) -> bool:
    return isinstance(item, torch.Tensor) or any(map(_has_tensors, _parts(item).values()))


class Flattened:
    """`states` has tensors, and objects with `state_dict` and `load_state_dict`."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self.state = FlatState()
        self._objects = {}
        for name, item in states.items():
            if hasattr(item, "state_dict"):
                self._objects[name] = (item, own := item.state_dict())
                self._add_parts(name, own, is_loader=name == "dataloader")
            else:
                self.state[name] = item

    def hand_over(self) -> None:
        """Gives each object what has been loaded into `state`."""
        for name, (item, own) in self._objects.items():
            item.load_state_dict(self._loaded_parts(name, own))

    def _add_parts(self, name: str, item: Any, is_loader: bool) -> None:
        """A position in the data changes its form with use, so each rank's is one value."""
        for step, part in _parts(item).items():
            key = f"{name}.{step}"
            is_leaf = is_loader or isinstance(part, torch.Tensor)
            if not is_leaf and _has_tensors(part):
                self._add_parts(key, part, is_loader)
            elif key in self.state:
                raise ValueError(f"two items have the name {key!r}")
            else:
                self.state[key] = part

    def _loaded_parts(self, name: str, item: Any) -> Any:
        parts = {}
        for step, part in _parts(item).items():
            key = f"{name}.{step}"
            parts[step] = self.state[key] if key in self.state else self._loaded_parts(key, part)
        return list(parts.values()) if isinstance(item, list) else parts


def take_buffers(state: FlatState, model_parts: list[Any]) -> FlatState:
    """Takes them out of `state`. On another number of ranks, the first one's will do for all."""
    names: list[str] = []
    for part in model_parts:
        buffers = set(map(id, part.buffers()))
        names += (name for name, x in part.state_dict(keep_vars=True).items() if id(x) in buffers)
    return FlatState({name: state.pop(name) for name in names if name in state})


def _accelerators() -> dict[str, Any]:
    device = torch.accelerator.current_accelerator(check_available=True)
    return {} if device is None else {device.type: torch.get_device_module(device)}


def random_key() -> str:
    """Under one key for all ranks, the engine would find that they differ and plan once more."""
    return f"shardkeep_random.{dist.get_rank()}"


def random_states() -> dict[str, Any]:
    """Of this rank. torchtitan does not save them, and dropout and noise need them."""
    states = {name: module.get_rng_state() for name, module in _accelerators().items()}
    return states | {"cpu": torch.get_rng_state()}


def restore_random_states(saved: Mapping[str, Any]) -> None:
    for name, module in {"cpu": torch, **_accelerators()}.items():
        if name in saved:
            module.set_rng_state(saved[name])
