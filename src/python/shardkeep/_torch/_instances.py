"""The contents of dataclasses, namespaces, and the classes that the program has registered."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError, name_of

ENCODED = "__encoded__"  # The only key of the contents that a codec gives.
NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


codecs: dict[type, Codec] = {}


def is_record(kind: type) -> bool:
    """Whether its instances are nothing but their attributes."""
    return dataclasses.is_dataclass(kind) or issubclass(kind, NAMESPACES)


def is_frozen(item: object) -> bool:
    """Whether a load must replace it, and cannot change it."""
    options = getattr(type(item), "__dataclass_params__", None)
    return type(item) in codecs or bool(options and options.frozen)


def _field_names(kind: type) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields]


def contents_of(item: Any) -> dict[str, Any]:
    """A new dict. It has what `__post_init__` has added too, since a load does not run that."""
    kind = type(item)
    if kind in codecs:
        return {ENCODED: codecs[kind].encode(item)}
    contents = {name: getattr(item, name) for name in _field_names(kind) if hasattr(item, name)}
    for name, part in getattr(item, "__dict__", {}).items():
        if not isinstance(getattr(kind, name, None), functools.cached_property):
            contents.setdefault(name, part)
    return contents


def fill(record: Any, contents: Mapping[str, Any]) -> Any:
    """Gives `record` just those attributes. A field that `contents` lacks stays as it is."""
    fields = _field_names(type(record))
    for name in getattr(record, "__dict__", {}).keys() - contents.keys() - set(fields):
        del vars(record)[name]
    for name, part in contents.items():
        if name in fields:
            object.__setattr__(record, name, part)
        elif hasattr(record, "__dict__"):
            vars(record)[name] = part
        else:
            raise _mismatch(f"{name_of(type(record))} has no field {name!r}, which is stored")
    return record


def make(kind: type, contents: Mapping[str, Any]) -> Any:
    """An instance with those contents. Of the program's code, only a codec is run."""
    if ENCODED in contents:
        if kind not in codecs:
            raise _mismatch(f"{name_of(kind)} was saved through register_type; call that again")
        return codecs[kind].decode(contents[ENCODED])
    if not is_record(kind):
        raise _mismatch(f"{name_of(kind)} was a dataclass or a namespace when it was saved")
    base: Any = types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object
    return fill(base.__new__(kind), _defaults(kind, contents) | dict(contents))


def unpickled_contents(kind: type, state: Any) -> dict[str, Any] | None:
    """From the state that a pickle has for a record. Nothing if only its own code can read that."""
    if type(state) is list and len(state) == len(_field_names(kind)):  # It is frozen, with slots.
        return dict(zip(_field_names(kind), state, strict=True))
    parts = state if type(state) is tuple else (state,)  # The second is for slots.
    if hasattr(kind, "__setstate__") or not all(isinstance(p, dict | None) for p in parts):
        return None
    return {name: item for part in parts for name, item in (part or {}).items()}


def _defaults(kind: type, contents: Mapping[str, Any]) -> dict[str, Any]:
    """Of the fields that the class has gained since the save."""
    defaults = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in contents:
            continue
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.init:
            raise _mismatch(f"the field {field.name!r} of {name_of(kind)} is not stored")
    return defaults


def _mismatch(reason: str) -> UnfitError:
    return UnfitError(reason, ErrorCode.MISMATCH)
