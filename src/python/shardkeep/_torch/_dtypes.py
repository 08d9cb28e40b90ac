"""The engine's dtypes in PyTorch and in NumPy, and tensors over raw bytes."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardkeep._errors import UnfitError

RawBytes = npt.NDArray[np.uint8]


class _Row(NamedTuple):
    bits: int
    name: str  # In PyTorch, and in NumPy if that has it.


_TABLE = {
    "BOOL": _Row(8, "bool"),
    **{f"U{bits}": _Row(bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": _Row(bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": _Row(bits, f"float{bits}") for bits in (16, 32, 64)},
    "C64": _Row(64, "complex64"),
    "BF16": _Row(16, "bfloat16"),
    "F8_E4M3": _Row(8, "float8_e4m3fn"),
    "F8_E5M2": _Row(8, "float8_e5m2"),
    "F8_E8M0": _Row(8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": _Row(8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": _Row(8, "float8_e5m2fnuz"),
    "F4": _Row(4, "float4_e2m1fn_x2"),
}
_BY_NAME = {prefix + row.name: code for code, row in _TABLE.items() for prefix in ("", "torch.")}


CAST = ("F16", "BF16", "F32", "F64")  # These can be loaded as one another.


@functools.lru_cache(maxsize=64)
def code_of(dtype: object) -> str:
    """The engine's name for a dtype of PyTorch or NumPy."""
    code = _BY_NAME.get(str(dtype))
    if code is None:
        hint = "; convert it to this machine's byte order" if str(dtype).startswith(">") else ""
        raise UnfitError(f"the dtype {dtype} cannot be stored{hint}")
    return code


def torch_dtype(code: str) -> Any:
    import torch

    if code not in _TABLE or not hasattr(torch, _TABLE[code].name):
        raise UnfitError(f"PyTorch {torch.__version__} has no dtype for {code}")
    return getattr(torch, _TABLE[code].name)


def counted_shape(code: str, shape: Sequence[int]) -> list[int]:
    """A stored shape as PyTorch counts it, which is F4 in pairs."""
    if code != "F4":
        return list(shape)
    if not shape or shape[-1] % 2:
        raise UnfitError(f"PyTorch cannot hold F4 of shape {list(shape)}")
    return [*shape[:-1], shape[-1] // 2]


def dtype_and_shape(code: str, shape: Sequence[int]) -> tuple[Any, tuple[int, ...]]:
    """Of the tensor that `over` would make. If it could make none, they are as they are stored."""
    if _has_torch():
        with contextlib.suppress(UnfitError):
            return torch_dtype(code), tuple(counted_shape(code, shape))
    elif code in _TABLE and hasattr(np, _TABLE[code].name):
        return np.dtype(_TABLE[code].name), tuple(shape)
    return code, tuple(shape)


def blank(code: str, shape: Sequence[int]) -> npt.NDArray[Any]:
    """Room for a tensor, whose kind need not be known yet."""
    if code not in _TABLE or not hasattr(np, _TABLE[code].name):
        _check_torch(code)
        torch_dtype(code)
    return np.empty(counted_shape(code, shape), f"u{math.ceil(_TABLE[code].bits / 8)}")


def _check_torch(code: str) -> None:
    if not _has_torch():
        raise UnfitError(f"NumPy has no dtype for {code}, and PyTorch is not installed")


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def over(memory: npt.NDArray[Any], code: str, shape: Sequence[int], as_numpy: bool) -> Any:
    """A tensor that shares dense `memory`. Where there is no PyTorch it is a NumPy array."""
    raw, shape = memory.reshape(-1).view(np.uint8), counted_shape(code, shape)
    if (as_numpy or not _has_torch()) and hasattr(np, _TABLE[code].name):
        return raw.view(_TABLE[code].name).reshape(shape)
    _check_torch(code)
    import torch

    if raw.size == 0:
        return torch.empty(shape, dtype=torch_dtype(code), device="cpu")
    return torch.from_numpy(raw).view(torch_dtype(code)).view(shape)
