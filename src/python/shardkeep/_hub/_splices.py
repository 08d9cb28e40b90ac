"""Follows the elements of tensors through cuts, joins and transposes, without any data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from shardkeep._paths import Key

Dims = tuple[int, ...]
_NO_AXIS = -1
_Item = TypeVar("_Item")


class Part(NamedTuple):
    """A box of the tensor `key`."""

    key: Key
    shape: Dims
    offset: Dims
    extent: Dims


class Splice(NamedTuple):
    """Two boxes that have the same elements."""

    source: Part
    target: Part
    axes: Dims  # For each axis of the target, that of the source, or _NO_AXIS.


def _spliced(items: tuple[_Item, ...], start: int, count: int, *new: _Item) -> tuple[_Item, ...]:
    return (*items[:start], *new, *items[start + count :])


class _Piece(NamedTuple):
    source: Part
    offset: Dims
    extent: Dims
    axes: Dims

    def narrow(self, dim: int, start: int, stop: int) -> _Piece:
        first = max(start, self.offset[dim])
        length = max(min(stop, self.offset[dim] + self.extent[dim]) - first, 0)
        source, axis = self.source, self.axes[dim]
        if axis != _NO_AXIS:
            begin = source.offset[axis] + first - self.offset[dim]
            source = source._replace(
                offset=_spliced(source.offset, axis, 1, begin),
                extent=_spliced(source.extent, axis, 1, length),
            )
        offset = _spliced(self.offset, dim, 1, first - start)
        return _Piece(source, offset, _spliced(self.extent, dim, 1, length), self.axes)


class Traced:
    """Stands in for a tensor in code that only rearranges it. Any other use raises."""

    def __init__(self, shape: Dims, pieces: list[_Piece]) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self._pieces = pieces

    @classmethod
    def whole(cls, key: Key, shape: Sequence[int]) -> Traced:
        dims, origin = tuple(shape), (0,) * len(shape)
        piece = _Piece(Part(key, dims, origin, dims), origin, dims, tuple(range(len(dims))))
        return cls(dims, [piece])

    def splices(self, key: Key) -> Iterator[Splice]:
        """That make it the tensor `key`."""
        for source, offset, extent, axes in self._pieces:
            yield Splice(source, Part(key, self.shape, offset, extent), axes)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> Traced:
        return self

    def split(self, lengths: int | Sequence[int], dim: int = 0) -> list[Traced]:
        dim %= self.ndim
        size = self.shape[dim]
        if isinstance(lengths, int):
            edges = [*range(0, size, lengths), size]
        else:
            edges = [0, *itertools.accumulate(lengths)]
        parts = []
        for start, stop in itertools.pairwise(edges):
            pieces = (piece.narrow(dim, start, stop) for piece in self._pieces)
            shape = _spliced(self.shape, dim, 1, stop - start)
            parts.append(Traced(shape, [piece for piece in pieces if piece.extent[dim]]))
        return parts

    def chunk(self, chunks: int, dim: int = 0) -> list[Traced]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def _with_axes(self, change: Callable[[Dims, int], Dims]) -> Traced:
        """`change` is also given what stands for an axis that is new."""
        pieces = [
            _Piece(source, change(offset, 0), change(extent, 1), change(axes, _NO_AXIS))
            for source, offset, extent, axes in self._pieces
        ]
        return Traced(change(self.shape, 1), pieces)

    def squeeze(self, dim: int) -> Traced:
        if self.shape[dim] != 1:
            return self
        return self._with_axes(lambda dims, _: _spliced(dims, dim % self.ndim, 1))

    def unsqueeze(self, dim: int) -> Traced:
        return self._with_axes(lambda dims, new: _spliced(dims, dim % (self.ndim + 1), 0, new))

    def transpose(self, dim0: int, dim1: int) -> Traced:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._with_axes(lambda dims, _: tuple(dims[axis] for axis in order))

    @staticmethod
    def cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
        dim %= tensors[0].ndim
        pieces, start = [], 0
        for tensor in tensors:
            for piece in tensor._pieces:
                offset = _spliced(piece.offset, dim, 1, start + piece.offset[dim])
                pieces.append(piece._replace(offset=offset))
            start += tensor.shape[dim]
        return Traced(_spliced(tensors[0].shape, dim, 1, start), pieces)

    @staticmethod
    def stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
        return Traced.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
