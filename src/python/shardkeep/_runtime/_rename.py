"""The `rename` option of a load: regular expressions for the stored dotted names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._paths import Key, Step, dotted, quoted
from shardkeep._runtime._reports import logger

Renames = Mapping[str | re.Pattern[str], str]


def _step_like(old: Step, text: str) -> Step:
    """An index stays one if `text` is a number."""
    if isinstance(old, str) or not re.fullmatch("0|[1-9][0-9]{0,17}", text):
        return old if dotted((old,)) == text else text
    return (old[0], int(text)) if isinstance(old, tuple) else int(text)


def _nested_like(old: Key, name: str) -> Key:
    """The key for `name`, with as much of the nesting of `old` as is left."""
    parts, steps = name.split("."), [dotted((step,)).split(".") for step in old]
    if len(parts) == sum(map(len, steps)):
        rest = iter(parts)
        texts = [".".join([next(rest) for _ in step]) for step in steps]
        return tuple(map(_step_like, old, texts))
    head, tail = 0, len(old)
    while head < tail and parts[: len(steps[head])] == steps[head]:
        del parts[: len(steps[head])]
        head += 1
    while head < tail and parts[-len(steps[tail - 1]) :] == steps[tail - 1]:
        tail -= 1
        del parts[-len(steps[tail]) :]
    return (*old[:head], *([".".join(parts)] if parts else []), *old[tail:])


def _renamed(key: Key, pattern: re.Pattern[str], replacement: str) -> Key:
    old = dotted(key)
    name = pattern.sub(replacement, old)
    if not name and old:
        raise Error(ErrorCode.INVALID_ARGUMENT, f"rename leaves {quoted(key)} no name", key=old)
    return key if name == old else _nested_like(key, name)


def rename_keys(stored: Iterable[Key], renames: Renames) -> dict[Key, Key]:
    """The new key of each stored one. Each pattern works on the result of the one before."""
    if not isinstance(renames, Mapping):
        reason = "rename must be a dict from regular expressions to their replacements"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    keys = {key: key for key in stored}
    for text, replacement in renames.items():
        before = keys
        try:
            pattern = re.compile(text)
            keys = {old: _renamed(new, pattern, replacement) for old, new in before.items()}
        except re.error as cause:
            reason = f"cannot rename {text!r} to {replacement!r}: {cause}"
            raise Error(ErrorCode.INVALID_ARGUMENT, reason) from cause
        # No error, since a job that restarts will find its own checkpoints with the new names.
        if keys == before:
            logger.warning("rename: %r changes no stored name", pattern.pattern)
    taken: dict[str, Key] = {}
    for old, new in keys.items():
        other = taken.setdefault(dotted(new), old)
        if dotted(other) != dotted(old):
            reason = (
                f"rename gives both {quoted(other)} and {quoted(old)} the name {quoted(new)}; "
                "first rename the one that you do not want"
            )
            raise Error(ErrorCode.INVALID_ARGUMENT, reason, key=dotted(new))
    return keys
