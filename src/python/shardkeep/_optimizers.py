"""An optimizer's state by the names of its parameters, which outlast a change of layout."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep import _dtypes
from shardkeep._errors import UnfitError
from shardkeep._kinds import is_dtensor, is_torch_tensor
from shardkeep._paths import Key, Step, dotted


class ParameterNames:
    """Collects where in a state each parameter is."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def add(self, parameter: object, key: Key) -> None:
        name = dotted(key)
        self._names[id(parameter)] = min(name, self._names.get(id(parameter), name))

    def get(self, parameter: object) -> str | None:
        return self._names.get(id(parameter))


class Slot(NamedTuple):
    """One parameter of an optimizer."""

    parameter: Any
    position: int  # What `state_dict` calls it.
    name: Step  # Its position, if nothing names it.
    group: int


def innermost(optimizer: Any) -> Any:
    """Accelerate and others wrap an optimizer, some in a subclass that is not set up as one."""
    while not hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def find_slots(optimizer: Any, packed: Any, names: ParameterNames) -> list[Slot] | None:
    """Nothing if `packed`, its `state_dict`, is not laid out as PyTorch's own are."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= packed.keys():
        return None
    groups = packed["param_groups"]
    live_groups = innermost(optimizer).param_groups
    lengths = [len(group["params"]) for group in live_groups]
    if [len(group.get("params", ())) for group in groups] != lengths:
        return None
    slots = []
    for index, (live, group) in enumerate(zip(live_groups, groups, strict=True)):
        own_names = group.get("param_names") or group["params"]
        for parameter, position, own in zip(
            live["params"], group["params"], own_names, strict=True
        ):
            if hasattr(parameter, "_fsdp_flattened"):
                raise UnfitError(
                    "its parameters are FSDP1's flat shards, which do not say where they belong; "
                    "use fully_shard, or store what FSDP.optim_state_dict returns"
                )
            slots.append(Slot(parameter, position, names.get(parameter) or own, index))
    if not packed["state"].keys() <= {slot.position for slot in slots}:
        return None
    if len({slot.name for slot in slots}) < len({slot.position for slot in slots}):
        return [slot._replace(name=slot.position) for slot in slots]
    return slots


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its members, which differ between the stages of a pipeline."""
    return {name: item for name, item in group.items() if name not in ("params", "param_names")}


def make_room(optimizer: Any, parameter: Any, name: Step, code: str, shape: list[int]) -> Any:
    """A tensor for stored state that the optimizer has not made yet, as a step would make it."""
    import torch

    if torch.is_inference_mode_enabled():  # A later step could not change it.
        with torch.inference_mode(False):
            return make_room(optimizer, parameter, name, code, shape)
    dtype, shape = _dtypes.torch_dtype(code), _dtypes.counted_shape(code, shape)
    if name != "step" and shape == list(parameter.shape):
        # PyTorch's own optimizers follow the parameter's dtype. Others may keep a wider one.
        is_stock = type(innermost(optimizer)).__module__.startswith("torch.optim.")
        if is_stock and shape and dtype.is_floating_point and parameter.is_floating_point():
            dtype = parameter.dtype
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if not shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    whole = torch.empty(shape, dtype=dtype, device=parameter.device)
    if is_dtensor(parameter):
        return type(parameter).from_local(whole, parameter.device_mesh, run_check=False)
    return whole


def install(optimizer: Any, packed: dict[Step, Any], slots: list[Slot]) -> None:
    """Calls `load_state_dict`, and undoes its casts of tensors and its garbling of text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*casts non-step state tensors")
        optimizer.load_state_dict(packed)
    for slot in slots:
        loaded = packed["state"].get(slot.position)
        live = innermost(optimizer).state.get(slot.parameter)
        if not isinstance(loaded, Mapping) or live is None:
            continue
        for name in loaded.keys() & live.keys() - {"step"}:
            exact, now = loaded[name], live[name]
            if isinstance(exact, str):
                live[name] = exact
            elif is_torch_tensor(exact) and is_torch_tensor(now) and exact.dtype != now.dtype:
                live[name] = exact.to(now.device)
