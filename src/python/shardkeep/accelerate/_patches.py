"""Puts our methods in the place of a framework's, and takes them out again."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from shardkeep import Error, ErrorCode


def _version_of(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _method(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return ours(stock, *arguments, **keywords)

    return method


class Patches:
    """Replaces methods of `framework`, in its versions from `oldest` until the next major one."""

    def __init__(self, framework: ModuleType, oldest: str) -> None:
        self._framework, self._oldest = framework, oldest
        self._stock: list[tuple[type, str, Callable[..., Any]]] = []

    def apply(self, patches: Mapping[tuple[type, str], Callable[..., Any]]) -> None:
        """Replaces all of them, or raises an Error and replaces none. A second call does nothing.

        Args:
            patches: A function for each class and name of a method. It takes the stock method,
                and then the parameters of that, which must have the same names.
        """
        if self._stock:
            return
        found, oldest = _version_of(self._framework.__version__), _version_of(self._oldest)
        if found < oldest or found[0] != oldest[0]:
            raise self._misfit(f"it needs {self._oldest} or a later {oldest[0]}.x")
        for (owner, name), ours in patches.items():
            if name not in vars(owner):
                raise self._misfit(f"there is no {owner.__name__}.{name}")
            if _parameters_of(vars(owner)[name]) != _parameters_of(ours)[1:]:
                raise self._misfit(f"{owner.__name__}.{name} has other parameters")
        for (owner, name), ours in patches.items():
            self._stock.append((owner, name, vars(owner)[name]))
            setattr(owner, name, _method(vars(owner)[name], ours))

    def revert(self) -> None:
        """Puts the stock methods back."""
        while self._stock:
            setattr(*self._stock.pop())

    def _misfit(self, reason: str) -> Error:
        release = f"{self._framework.__name__} {self._framework.__version__}"
        return Error(
            ErrorCode.UNSUPPORTED,
            f"Shardkeep's hook does not fit {release}: {reason}; nothing was changed",
        )
