"""Collects all that a state has which cannot be stored, so that one error names it."""

from __future__ import annotations

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, reworded

_MOST_REASONS = 20
_MOST_KEYS = 8  # For each reason.


class Refusals:
    def __init__(self) -> None:
        self._errors: list[Error] = []

    def add(self, error: Error) -> None:
        """Other errors are raised at once, or the walk of a state that has itself would not end."""
        if error.code is not ErrorCode.UNSUPPORTED:
            raise error
        self._errors.append(error)

    def raise_if_any(self) -> None:
        if len(self._errors) > 1:
            raise reworded(self._errors[0], self._summary())
        if self._errors:
            raise self._errors[0]

    def _summary(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for error in self._errors:
            key = repr(error.key) if error.key else "the state"
            by_reason.setdefault(str(error).removeprefix(f"{key}: "), []).append(key)
        lines = [f"{len(self._errors)} items are refused:"]
        for reason, keys in list(by_reason.items())[:_MOST_REASONS]:
            more = f" and {len(keys) - _MOST_KEYS} more" * (len(keys) > _MOST_KEYS)
            lines.append(f"{', '.join(keys[:_MOST_KEYS])}{more}: {reason}")
        return "\n  ".join(lines + ["..."] * (len(by_reason) > _MOST_REASONS))
