"""Optimizers whose state is spread over the ranks, as ordinary ones over all the parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._paths import Step
from shardkeep._torch import _optimizers, _subclasses
from shardkeep._torch._kinds import derives, is_torch_tensor
from shardkeep._torch._optimizers import ParameterNames, Partition, Slot, settings_of
from shardkeep._wrappers import FlatShard


def _numbered(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As `state_dict` gives them."""
    packed, count = [], 0
    for group in groups:
        packed.append(group | {"params": list(range(count, count + len(group["params"])))})
        count += len(group["params"])
    return packed


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _install(optimizer: Any, states: Mapping[int, Any], groups: list[dict[str, Any]]) -> None:
    """`states` go by the ids of the optimizer's own parameters."""
    own = list(enumerate(_parameters(optimizer)))
    packed: dict[Step, Any] = {
        "state": {position: states[id(each)] for position, each in own if id(each) in states},
        "param_groups": [
            settings_of(group) | {"params": live["params"]}
            for group, live in zip(groups, _numbered(optimizer.param_groups), strict=True)
        ],
    }
    slots = [Slot(each, position, position, 0, [], None, None) for position, each in own]
    _optimizers.install(optimizer, packed, slots)


class _ZeroRedundancy(Partition):
    """Each rank has all the state of some of the parameters."""

    def __init__(self, zero: Any) -> None:
        if zero._overlap_with_ddp:
            raise UnfitError("with overlap_with_ddp, its optimizer does not give its state out")
        super().__init__(zero.optim, zero.param_groups)
        self._own = {id(parameter) for parameter in _parameters(zero.optim)}

    def holds(self, parameter: Any) -> bool:
        return id(parameter) in self._own

    def state_dict(self) -> dict[str, Any]:
        positions = {id(parameter): at for at, parameter in enumerate(_parameters(self))}
        own, states = _parameters(self.stepper), self.stepper.state_dict()["state"]
        return {
            "state": {positions[id(own[at])]: state for at, state in states.items()},
            "param_groups": _numbered(self.param_groups),
        }

    def load_state_dict(self, packed: Mapping[Step, Any]) -> None:
        parameters = _parameters(self)
        states = {id(parameters[at]): state for at, state in packed["state"].items()}
        _install(self.stepper, states, packed["param_groups"])
        for group, own in zip(self.param_groups, self.stepper.param_groups, strict=True):
            group.update(settings_of(own))


class _FlatParameters(Partition):
    """Each rank has a range of each of FSDP1's flat parameters, which covers several originals."""

    def __init__(self, optimizer: Any, names: ParameterNames) -> None:
        self._pieces: dict[int, FlatShard] = {}  # By the ids of their tensors.
        groups = []
        for group in optimizer.param_groups:
            members = []
            for parameter in group["params"]:
                pieces = names.pieces_of(parameter)
                self._pieces.update({id(piece.tensor): piece for piece in pieces})
                members += [piece.tensor for piece in pieces] or [parameter]
            groups.append(settings_of(group) | {"params": members})
        super().__init__(optimizer, groups)
        self._rooms: dict[tuple[int, Step], Any] = {}
        self._wholes: dict[int, tuple[Any, Any]] = {}  # With the parts, by the ids of those.

    def _owner(self, parameter: Any) -> Any:
        piece = self._pieces.get(id(parameter))
        return parameter if piece is None else piece.flat_parameter

    def _part(self, parameter: Any, item: Any) -> Any:
        piece = self._pieces.get(id(parameter))
        if piece is None or not is_torch_tensor(item):
            return item
        if not item.ndim:
            return item.clone()  # A load fills one for each original.
        if item.shape != piece.flat_parameter.shape or _subclasses.is_subclass(item):
            raise UnfitError("its state for FSDP1's flat parameters cannot be cut into theirs")
        part = item[piece.flat_offset : piece.flat_offset + parameter.numel()]
        self._wholes[id(part)] = item, part
        return part

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for position, parameter in enumerate(_parameters(self)):
            if state := self.stepper.state.get(self._owner(parameter)):
                states[position] = {n: self._part(parameter, item) for n, item in state.items()}
        return {"state": states, "param_groups": _numbered(self.param_groups)}

    def make_room(self, parameter: Any, name: Step, dtype: Any) -> Any:
        owner = self._owner(parameter)
        if (id(owner), name) not in self._rooms:
            self._rooms[id(owner), name] = owner.new_zeros(owner.shape, dtype=dtype)
        return self._part(parameter, self._rooms[id(owner), name])

    def load_state_dict(self, packed: Mapping[Step, Any]) -> None:
        states: dict[int, dict[Step, Any]] = {}
        for position, parameter in enumerate(_parameters(self)):
            owner, state = self._owner(parameter), packed["state"].get(position, {})
            state = {name: self._wholes.get(id(x), [x])[0] for name, x in state.items()}
            first = states.setdefault(id(owner), state)
            if first.keys() != state.keys() or any(
                first[name] is not item and bool(first[name] != item)
                for name, item in state.items()
            ):
                raise UnfitError(
                    "parameters that FSDP1 has flattened together were saved at different steps; "
                    "pass use_orig_params=True",
                    ErrorCode.MISMATCH,
                )
        _install(self.stepper, {at: x for at, x in states.items() if x}, packed["param_groups"])


def _is_deepspeeds(item: object) -> bool:
    return derives(type(item), "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def as_ordinary(optimizer: Any, names: ParameterNames) -> Any:
    """A Partition in place of such an optimizer. Any other, or a scheduler, is left as it is."""
    layers = (optimizer, getattr(optimizer, "optimizer", None))
    if any(map(_is_deepspeeds, layers)) and hasattr(optimizer, "zero_grad"):  # Not a scheduler.
        raise UnfitError(_optimizers.DEEPSPEED)
    if not derives(type(optimizer), "torch.optim", "Optimizer"):
        return optimizer
    inner = _optimizers.innermost(optimizer)
    if derives(type(inner), "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return _ZeroRedundancy(inner)
    if names.has_pieces and any(map(names.pieces_of, _parameters(inner))):
        return _FlatParameters(inner, names)
    return optimizer
