"""An optimizer's state by the names of its parameters, which outlast a change of layout."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep._errors import UnfitError
from shardkeep._paths import Key, Step, dotted
from shardkeep._torch import _dtensor, _dtypes, _subclasses
from shardkeep._torch._kinds import is_dtensor, is_sharded, is_torch_tensor
from shardkeep._wrappers import FlatShard, LocalShard, Shard

DEEPSPEED = (
    "DeepSpeed keeps master weights and optimizer state that cannot be stored; use the engine's "
    "save_checkpoint and load_checkpoint. For the weights alone, save engine.module, and load the "
    "model before deepspeed.initialize"
)


def is_plain_tensor(item: object) -> bool:
    return is_torch_tensor(item) and not is_sharded(item)


def _memory_of(tensor: Any) -> object:
    """Equal for a parameter and for what its `data` or `detach` gives."""
    if not is_plain_tensor(tensor) or tensor.numel() == 0 or _subclasses.is_subclass(tensor):
        return id(tensor)
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())


class ParameterNames:
    """Collects where in a state each parameter is."""

    def __init__(self) -> None:
        self._names: dict[int, list[str]] = {}
        self._shards: dict[object, tuple[Shard, list[str]]] = {}
        self._pieces: dict[int, dict[int, FlatShard]] = {}  # By the ids of their flat parameters.

    @property
    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def pieces_of(self, parameter: object) -> list[FlatShard]:
        """The parts of the originals, if it is one of FSDP1's flat parameters."""
        return list(self._pieces.get(id(parameter), {}).values())

    def add(self, parameter: object, key: Key) -> None:
        if isinstance(parameter, FlatShard):
            self._pieces.setdefault(id(parameter.flat_parameter), {})[id(parameter)] = parameter
            self.add_tensor(parameter, key)
        else:
            self._names.setdefault(id(parameter), []).append(dotted(key))

    def add_tensor(self, item: Any, key: Key) -> None:
        """For any tensor or Shard, which may or may not be a parameter."""
        if isinstance(item, Shard):
            self._shards.setdefault(_memory_of(item.tensor), (item, []))[1].append(dotted(key))
        elif getattr(item, "requires_grad", False):
            self.add(item, key)

    def find(self, parameter: object) -> tuple[Shard | None, list[str]]:
        """The Shard that it was given as, if any, and all its names in the order of the state."""
        shard, names = (self._shards and self._shards.get(_memory_of(parameter))) or (None, [])
        return shard, list(dict.fromkeys(names or self._names.get(id(parameter), [])))


class Slot(NamedTuple):
    """One parameter of an optimizer."""

    parameter: Any
    position: int  # What `state_dict` calls it.
    name: Step  # Its position, if nothing names it.
    group: int
    aliases: list[str]  # All its names in the state.
    shard: Shard | None
    first_name: str | None  # That which the model gives it, if it is tied and that is not `name`.
    is_here: bool = True  # Or only other ranks keep state for it.

    def is_like(self, shape: list[int]) -> bool:
        """Whether state that is stored in `shape` has an element for each of the parameter's."""
        if self.shard is None:
            return shape == list(self.parameter.shape)
        whole = list(self.shard.global_shape)
        return shape == whole or (self.shard.padded and len(shape) == len(whole))

    def placed(self, item: Any) -> Any:
        """`item`, as a Shard if it is state for just this rank's part of the parameter."""
        is_whole = self.shard is None and not is_dtensor(self.parameter)
        if is_whole or not is_plain_tensor(item) or not item.ndim:
            return item
        if self.shard is not None and item.shape == self.parameter.shape:
            return dataclasses.replace(self.shard, tensor=item, changes_early=False)
        if is_dtensor(self.parameter) and item.shape == _dtensor.local_of(self.parameter).shape:
            return LocalShard(item, self.parameter.shape, (), like=self.parameter)
        return item


class Partition:
    """Shows an optimizer, of whose state each rank has a part, as one over the model's parameters.

    Its `state_dict` has just this rank's part, which `stepper` holds.
    """

    def __init__(self, stepper: Any, param_groups: list[dict[str, Any]]) -> None:
        self.stepper, self.param_groups = stepper, param_groups

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, packed: Mapping[Step, Any]) -> None:
        raise NotImplementedError

    def holds(self, parameter: Any) -> bool:
        return True

    def make_room(self, parameter: Any, name: Step, dtype: Any) -> Any:
        """For state that has an element for each of the parameter's."""
        return parameter.new_empty(parameter.shape, dtype=dtype)


def stepper_of(optimizer: Any) -> Any:
    """The optimizer whose class decides what state there is."""
    return innermost(optimizer.stepper if isinstance(optimizer, Partition) else optimizer)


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
            shard, found = names.find(parameter)
            is_here = not isinstance(optimizer, Partition) or optimizer.holds(parameter)
            if hasattr(parameter, "_fsdp_flattened"):
                if shard is None:
                    raise UnfitError(
                        "its parameters are FSDP1's flat shards, which do not say where they "
                        "belong; put the outermost FSDP module in the same state, or store what "
                        "FSDP.optim_state_dict returns"
                    )
                is_here = parameter.numel() > 0
            aliases = sorted(found)
            name = aliases[0] if aliases else own
            first = found[0] if found and found[0] != name else None
            slots.append(Slot(parameter, position, name, index, aliases, shard, first, is_here))
    if not packed["state"].keys() <= {slot.position for slot in slots}:
        return None
    if len({slot.name for slot in slots}) < len({slot.position for slot in slots}):
        return [slot._replace(name=slot.position) for slot in slots]
    return slots


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its members, which differ between the stages of a pipeline."""
    return {name: item for name, item in group.items() if name not in ("params", "param_names")}


def make_room(optimizer: Any, slot: Slot, name: Step, code: str, shape: list[int]) -> Any:
    """A tensor for stored state that the optimizer has not made yet, as a step would make it."""
    import torch

    if torch.is_inference_mode_enabled():  # A later step could not change it.
        with torch.inference_mode(False):
            return make_room(optimizer, slot, name, code, shape)
    parameter = slot.parameter
    dtype, shape = _dtypes.torch_dtype(code), _dtypes.counted_shape(code, shape)
    if name != "step" and slot.is_like(shape):
        # PyTorch's own optimizers follow the parameter's dtype. Others may keep a wider one.
        is_stock = type(stepper_of(optimizer)).__module__.startswith("torch.optim.")
        if is_stock and shape and dtype.is_floating_point and parameter.is_floating_point():
            dtype = parameter.dtype
        if isinstance(optimizer, Partition):
            return optimizer.make_room(parameter, name, dtype)
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if not shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    whole = torch.empty(shape, dtype=dtype, device=parameter.device)
    if is_dtensor(parameter):
        return type(parameter).from_local(whole, parameter.device_mesh, run_check=False)
    return whole


def _move_to_parameters(optimizer: Any, group: dict[str, Any], live: Mapping[str, Any]) -> None:
    """An optimizer that a CUDA graph can capture keeps the counters of a group on its device."""
    if not (getattr(optimizer, "capturable", False) or group.get("capturable")):
        return
    for name, item in group.items():
        if is_torch_tensor(item) and not is_torch_tensor(live.get(name)) and live["params"]:
            group[name] = item.to(live["params"][0].device)


def install(optimizer: Any, packed: dict[Step, Any], slots: list[Slot]) -> None:
    """Calls `load_state_dict`, and undoes what PyTorch's own loses: it garbles text, and casts each
    tensor to its parameter's dtype. A cast that the optimizer's `state_dict` reverses is its own.
    """
    if isinstance(optimizer, Partition):
        optimizer.load_state_dict(packed)
        return
    inner = innermost(optimizer)
    for group, live in zip(packed["param_groups"], inner.param_groups, strict=True):
        _move_to_parameters(inner, group, live)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*casts non-step state tensors")
        optimizer.load_state_dict(packed)
    exported = functools.cache(lambda: optimizer.state_dict()["state"])
    for slot in slots:
        loaded = packed["state"].get(slot.position)
        live = inner.state.get(slot.parameter)
        if not isinstance(loaded, Mapping) or live is None:
            continue
        for name in loaded.keys() & live.keys() - {"step"}:
            exact, now = loaded[name], live[name]
            if isinstance(exact, str):
                live[name] = exact
            elif (
                is_torch_tensor(exact)
                and is_torch_tensor(now)
                and exact.dtype != now.dtype == slot.parameter.dtype
                and getattr(exported()[slot.position].get(name), "dtype", None) == now.dtype
            ):
                live[name] = exact.to(now.device)
