"""Hands the memory of tensors to the engine."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep import _core
from shardkeep._errors import UnfitError, name_of
from shardkeep._paths import Key
from shardkeep._torch import _dtensor, _dtypes, _flat_range, _subclasses
from shardkeep._torch._checks import check_array, check_dense
from shardkeep._torch._computed import LatestComputed
from shardkeep._torch._kinds import cached, derives, is_dtensor, is_sharded_tensor, is_torch_tensor
from shardkeep._torch._lazy import LateTensors
from shardkeep._wrappers import Computed, FlatShard, LocalShard, Shard, Shards


@functools.cache
def is_native(device: Any) -> bool:
    """Whether the engine can reach the memory itself. ROCm calls its devices "cuda" too."""
    import torch

    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def location_of(device: Any) -> _core.Location | None:
    """None unless the engine can reach its memory."""
    import torch

    if not is_native(device):
        return None
    if device.type == "cpu":
        return _core.Location()
    return _core.Location.cuda(device.index, torch.cuda.current_stream(device).cuda_stream)


def _copy_rows(
    memory: Any,
    to_host: bool,
    host: memoryview,
    host_step: int,
    offset: int,
    step: int,
    rows: int,
    length: int,
) -> None:
    import torch

    staged = torch.frombuffer(host, dtype=torch.uint8).as_strided((rows, length), (host_step, 1))
    own = memory.as_strided((rows, length), (step, 1), memory.storage_offset() + offset)
    with torch.inference_mode():  # The caller's thread may have made `memory` in that mode.
        if to_host:
            staged.copy_(own)
        else:
            own.copy_(staged)


def _watch(late_tensors: LateTensors, key: Key, item: Any) -> bool:
    """False if nothing counts the changes to `item`, so that it cannot be left for later."""
    tensor = item.tensor if isinstance(item, Shard) else item
    local = _dtensor.local_of(tensor) if is_dtensor(tensor) else tensor
    if not is_torch_tensor(local) or local.is_inference() or tensor.is_inference():
        return False
    if local.numel() * local.itemsize > _core.SMALL_TENSOR_BYTES:  # Or it is captured at once.
        check_dense(local)
        late_tensors.watch(key, local)
        if tensor is not local:
            late_tensors.watch(key, tensor)
        late_tensors.watch_memory(key, local.untyped_storage())
    return True


def _boxes_of(item: Any) -> Sequence[Shard] | None:
    """If it stands for any number of them."""
    if isinstance(item, FlatShard):
        return _flat_range.boxes_of(item)
    if is_sharded_tensor(item):
        shape = item.metadata().size
        return [Shard(s.tensor, shape, s.metadata.shard_offsets) for s in item.local_shards()]
    if not isinstance(item, Shards):
        return None
    parts = item.parts
    if not isinstance(parts, Sequence) or not all(isinstance(part, Shard) for part in parts):
        raise UnfitError(
            "Shards takes a list, of which each item is a Shard", _core.ErrorCode.INVALID_ARGUMENT
        )
    return parts


_ORDINARY, _DTENSOR, _OTHER = range(3)


@cached
def _class_of(kind: Any) -> int:
    """Most of a state's tensors are of the first two, so they are told apart first."""
    if name_of(kind) in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return _ORDINARY
    return _DTENSOR if derives(kind, "torch.distributed.tensor", "DTensor") else _OTHER


def _as_plain(tensor: Any) -> Any:
    """A subclass may say that it has another shape or dtype than its memory has."""
    import torch

    return torch.Tensor.as_subclass(tensor, torch.Tensor)


_WHOLE = {early: _core.Placement((), (), False, early) for early in (False, True)}


class _Cut(NamedTuple):
    """The boxes that DTensors of one shape and placement have here."""

    mesh: object  # It is kept alive, since the cut is known by its id.
    boxes: list[tuple[Callable[[Any], Any], _core.Placement]]


class Views:
    """Adds tensors to `state`, for the engine to read or, if `writable`, to fill.

    `late_tensors` is for a lazy save.
    """

    def __init__(self, writable: bool, late_tensors: LateTensors | None = None) -> None:
        self.state = _core.State()
        self._writable = writable
        self._late_tensors = late_tensors
        if late_tensors is not None:
            late_tensors.state = self.state
        self._to_change: list[Any] = []
        self._regions: dict[int, _core.Region] = {}
        self._waited_for: set[object] = set()
        self._computed = LatestComputed()
        # These are slow to find out, and many tensors have the same.
        self._location_of = functools.cache(location_of)
        self._cuts: dict[bool, dict[Hashable, _Cut]] = {False: {}, True: {}}  # By `changes_early`.

    def add_ordinary(self, key: Key, item: Any, changes_early: bool = False) -> bool:
        """A short cut for a Tensor, a Parameter or a DTensor of one. False for anything else."""
        if self._late_tensors is not None:
            return False
        found = _class_of(type(item))
        if found == _ORDINARY:
            self._add_tensor(key, item, _WHOLE[changes_early])
        elif found == _DTENSOR and _class_of(type(local := item._local_tensor)) == _ORDINARY:
            self._add_dtensor(key, item, local, changes_early)
        else:
            return False
        return True

    def add_to_save(self, key: Key, item: Any, changes_early: bool, is_buffer: bool) -> None:
        """As `add`, but it takes a tensor subclass too."""
        if not self.add_ordinary(key, item, changes_early):
            if _subclasses.is_subclass(item):
                changes_early = self._is_captured_early(key, item, changes_early)
                item = _subclasses.unwrapped(item)
                if _subclasses.is_subclass(item):
                    self._add_subclass(key, item, changes_early, is_buffer)
                    return
            self.add(key, item, changes_early)
        if is_buffer:
            self.state.mark_as_buffer(key)

    def _add_subclass(self, key: Key, item: Any, changes_early: bool, is_buffer: bool) -> None:
        for steps, part in _subclasses.parts_of(item).items():
            self.add_to_save((*key, *steps), part, changes_early, is_buffer)
        self.state.set((*key, _subclasses.DESCRIPTION), _subclasses.description_of(item), False)
        if is_buffer:
            self.state.mark_as_buffer((*key, _subclasses.DESCRIPTION))

    def _is_captured_early(self, key: Key, item: Any, changes_early: bool) -> bool:
        """An operation on a subclass is not counted on its inner tensors, so this watches it."""
        outer = item.tensor if isinstance(item, Shard) else item
        if changes_early or getattr(item, "changes_early", False) or outer.is_inference():
            return True
        if self._late_tensors is None:
            return False
        is_small = _subclasses.local_of(item).numel() * outer.itemsize <= _core.SMALL_TENSOR_BYTES
        if not is_small:
            self._late_tensors.watch(key, outer)
        return bool(is_small)

    def add(self, key: Key, item: Any, changes_early: bool = False) -> None:
        if self.add_ordinary(key, item, changes_early):
            return
        early = bool(changes_early or (isinstance(item, Shard) and item.changes_early))
        if (boxes := _boxes_of(item)) is not None:
            for box in boxes:
                self.add(key, box, early)
            return
        if self._late_tensors is not None and not early:
            early = not _watch(self._late_tensors, key, item)
        if isinstance(item, LocalShard):
            self._add_dtensor(key, item.like, item.tensor, early)
        elif isinstance(item, Shard):
            shape = [operator.index(length) for length in item.global_shape]
            offset = [operator.index(index) for index in item.offset]
            self._add_local(key, item.tensor, _core.Placement(shape, offset, item.padded, early))
        elif is_dtensor(item):
            self._add_dtensor(key, item, _dtensor.local_of(item), early)
        else:
            self._add_local(key, item, _WHOLE[early])

    def add_blank(self, key: Key, code: str, shape: Sequence[int]) -> Any:
        memory = _dtypes.blank(code, shape)
        self.state.add(key, memory, code, _WHOLE[False])
        return memory

    def add_nothing(self, key: Key, code: str, shape: Sequence[int]) -> None:
        """None of the elements of a tensor, unless it is a scalar."""
        at = _core.Placement(_dtypes.counted_shape(code, shape), (), False, False)
        self.state.add(key, _dtypes.blank(code, [0] * bool(shape)), code, at)

    def _add_dtensor(self, key: Key, tensor: Any, local: Any, early: bool) -> None:
        name, cuts = _dtensor.cut_of(tensor), self._cuts[early]
        if (cut := cuts.get(name)) is None:
            boxes = [
                (view, _core.Placement(tensor.shape, offset, False, early))
                for view, offset in _dtensor.boxes_of(tensor)
            ]
            cut = cuts[name] = _Cut(tensor.device_mesh, boxes)
        for view, placement in cut.boxes:
            self._add_tensor(key, view(local), placement)

    def _add_local(self, key: Key, item: Any, placement: _core.Placement) -> None:
        if isinstance(item, np.ndarray):
            self._add_array(key, item, placement)
        elif is_torch_tensor(item):
            self._add_tensor(key, item, placement)
        elif isinstance(item, Computed):
            self._add_computed(key, item, placement)
        else:
            raise UnfitError(f"a Shard holds a tensor or an array, not a {name_of(type(item))}")

    def _add_array(self, key: Key, array: Any, placement: _core.Placement) -> None:
        check_array(array)
        code = _dtypes.code_of(array.dtype)
        if self._writable and not array.flags.writeable:
            raise UnfitError("the array is read-only", _core.ErrorCode.INVALID_ARGUMENT)
        if any(stride % array.itemsize for stride in array.strides):
            if self._writable:
                raise UnfitError("the array's strides are not whole elements")
            array = array.copy()
        self.state.add(key, np.asarray(array).view(f"u{array.itemsize}"), code, placement)

    def _add_tensor(self, key: Key, tensor: Any, placement: _core.Placement) -> None:
        storage = check_dense(tensor)
        if _class_of(type(tensor)) != _ORDINARY:
            tensor = _as_plain(tensor)
            storage = check_dense(tensor)
        code = _dtypes.code_of(tensor.dtype)
        if tensor.is_conj() or tensor.is_neg():
            if self._writable:
                raise UnfitError("it is a conjugated or negated view of another tensor")
            tensor = tensor.detach().resolve_conj().resolve_neg()
            storage = tensor.untyped_storage()
        if self._writable:
            self._to_change.append(tensor)
        shape, strides = tensor.shape, tensor.stride()
        if location := self._location_of(tensor.device):
            address = tensor.data_ptr()
            self.state.add_at(key, storage, address, location, shape, strides, code, placement)
        else:
            offset = tensor.storage_offset() * tensor.element_size()
            region = self._region_of(tensor)
            self.state.add_lent(key, region, offset, shape, strides, code, placement)

    def count_changes(self) -> None:
        """Call it before the tensors are filled, so that autograd notices a stale graph."""
        if tensors := [tensor for tensor in self._to_change if not tensor.is_inference()]:
            import torch

            torch.autograd.graph.increment_version(tensors)
        self._to_change.clear()

    def _add_computed(self, key: Key, item: Computed, placement: _core.Placement) -> None:
        import torch

        if self._writable:
            raise UnfitError("a Computed cannot be loaded", _core.ErrorCode.INVALID_ARGUMENT)
        code, latest = _dtypes.code_of(item.dtype), self._computed
        like = torch.empty(tuple(item.shape), dtype=item.dtype, device="meta")
        self._wait_for(torch.device(item.device))

        def copy(to_host: bool, host: memoryview, *rows: int) -> None:
            _, offset, step, count, length = rows
            is_last = offset + (count - 1) * step + length == like.nbytes
            latest.use(key, item, lambda own: _copy_rows(own, to_host, host, *rows), is_last)

        region = _core.Region(like.nbytes, copy)
        self.state.add_lent(key, region, 0, like.shape, like.stride(), code, placement)

    def _wait_for(self, device: Any) -> None:
        """The engine's threads have other streams."""
        import torch

        if device not in self._waited_for:
            self._waited_for.add(device)
            backend = torch.get_device_module(device)
            backend.synchronize(*([] if device.index is None or device.type == "mps" else [device]))

    def _region_of(self, tensor: Any) -> _core.Region:
        import torch

        self._wait_for(tensor.device)
        storage = tensor.untyped_storage()
        if storage._cdata not in self._regions:
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            copy = functools.partial(_copy_rows, memory)
            self._regions[storage._cdata] = _core.Region(storage.nbytes(), copy)
        return self._regions[storage._cdata]
