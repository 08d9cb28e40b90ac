"""The `include` option of `read`: globs for the stored dotted names."""

from __future__ import annotations

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._paths import Key, quoted
from shardkeep._state._stored import Node


def _matches(glob: str, key: Key) -> bool:
    return _core.glob_matches(glob, key) or glob == repr(key)  # As `inspect` may list it.


def _refuse(glob: str, keys: list[Key]) -> Error:
    hint = ""
    for other in (f"{glob}.*", f"*.{glob}"):
        if not hint and any(_matches(other, key) for key in keys):
            hint = f"; a glob is for the whole name, as in {other!r}"
    if not hint and (nearest := _core.nearest_key((glob.removesuffix(".*"),), keys)):
        hint = f"; the nearest stored key is {quoted(nearest)}"
    return Error(ErrorCode.MISMATCH, f"include has {glob!r}, which matches no key{hint}")


def _prune(node: Node, kept: set[Key]) -> bool:
    """Returns whether anything is left."""
    node.children = {step: child for step, child in node.children.items() if _prune(child, kept)}
    if node.key not in kept:
        node.entry = None
    return node.exists


def keep_included(root: Node, globs: list[str]) -> None:
    """Takes all other keys out of the tree. A glob that matches nothing is probably mistyped."""
    keys = [node.key for node in root.walk() if node.entry is not None]
    kept: set[Key] = set()
    for glob in globs:
        matched = [key for key in keys if _matches(glob, key)]
        if not matched:
            raise _refuse(glob, keys)
        kept.update(matched)
    _prune(root, kept)
