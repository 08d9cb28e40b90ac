"""What the strategy of a Fabric does in place of its own saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from shardkeep import Error, ErrorCode
from shardkeep.lightning import _writer
from shardkeep.lightning._contents import Bulk, Packed, Stored, Weights, is_stored_live, pack
from shardkeep.lightning._hook import Hook
from shardkeep.lightning._places import PathLike

_Filter = Callable[[str, Any], bool]
_REPLICATORS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_IN_PLACE = (torch.nn.Module, torch.optim.Optimizer)


def _is_stateful(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _filtered(item: Any, keeps: _Filter | None) -> Any:
    if keeps is None or not isinstance(item, dict):
        return item
    return {name: part for name, part in item.items() if keeps(name, part)}


class FabricHook(Hook):
    METHODS = ("barrier", "load_checkpoint", "save_checkpoint")

    def save_checkpoint(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        storage_options: object = None,
        filter: Mapping[str, _Filter] | None = None,
    ) -> None:
        self.refuse_options(storage_options)

        def collect() -> Packed:
            items = {key: self._convert(x, (filter or {}).get(key)) for key, x in state.items()}
            loaders = [
                key for key, x in state.items() if _is_stateful(x) and isinstance(x, Iterable)
            ]
            return pack(items, self.is_sharded, own=loaders)

        self.save(collect, path, self.options.background)

    def load_checkpoint(
        self,
        path: PathLike,
        state: Any = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> Any:
        folder = _writer.find(self.strategy, path)
        if folder is None:
            return self.stock("load_checkpoint")(path, state, strict, weights_only)
        checkpointer = _writer.checkpointer_of(self.strategy)
        if isinstance(state, _IN_PLACE):  # From `load_raw`, for a checkpoint of nothing else.
            checkpointer.load(state, folder, strict=strict)
            return {}
        stored, state = self.open(folder), state or {}
        stored.check_ranks()
        action = f"load {str(folder)!r}"
        wanted = checkpointer.agree(action, lambda: self._wanted(state, stored, strict))
        in_place = {
            key: state[key]
            for key in wanted
            if isinstance(state[key], _IN_PLACE) and stored.kinds[key] != "value"
        }
        # As with Lightning, what is sharded is not read unless it is asked for.
        whole = {"value"} if self.is_sharded and state else {"value", "weights", "bulk"}
        keys = [key for key, kind in stored.kinds.items() if kind in whole or key in wanted]
        items = stored.read(
            [key for key in keys if key not in in_place],
            lambda: {key: x.state_dict() if _is_stateful(x) else x for key, x in state.items()},
        )
        if in_place:
            stored.fill(in_place, strict)

        def hand_over() -> None:
            for key in (key for key in wanted if key not in in_place):
                if isinstance(state[key], torch.nn.Module):
                    self.strategy.load_module_state_dict(state[key], items.pop(key), strict)
                elif _is_stateful(state[key]):
                    state[key].load_state_dict(items.pop(key))
                else:
                    state[key] = items.pop(key)

        checkpointer.agree(action, hand_over)
        return items

    def _convert(self, item: Any, keeps: _Filter | None) -> Any:
        if isinstance(item, torch.nn.Module):
            model = item.module if isinstance(item, _REPLICATORS) else item
            return Weights(model, _filtered(model.state_dict(), keeps))
        if isinstance(item, torch.optim.Optimizer):
            if not is_stored_live(item, self.is_sharded):
                return Bulk(_filtered(item.state_dict(), keeps))
            if keeps is not None:
                raise Error(ErrorCode.UNSUPPORTED, "a sharded optimizer cannot be filtered")
            return item
        return _filtered(item.state_dict() if _is_stateful(item) else item, keeps)

    @staticmethod
    def _wanted(state: Mapping[str, Any], stored: Stored, strict: bool) -> list[str]:
        for key in state:
            if strict and key not in stored.kinds:
                reason = f"{key!r} is not stored; to leave it as it is, pass strict=False"
                raise Error(ErrorCode.MISMATCH, reason, key=key)
        return [key for key in state if key in stored.kinds]
