"""Small types of Python and NumPy, as the calls by which pickle describes them.

They cross to and from PyTorch's formats that way. Only the functions in this file are called.
"""

from __future__ import annotations

import datetime
import functools
import io
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardkeep._errors import UnfitError, name_of

_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone)


class Call(NamedTuple):
    module: str
    name: str
    arguments: tuple[Any, ...]
    is_new: bool = False
    state: Any = None


def describe(item: Any) -> Call | None:
    kind = type(item)
    if kind is io.BytesIO:
        return Call("_io", "BytesIO", (), True, (item.getvalue(), item.tell(), None))
    if kind in _TIMES:
        return Call("datetime", kind.__name__, item.__reduce_ex__(4)[1])
    if kind is range:
        return Call("builtins", "range", (item.start, item.stop, item.step))
    if isinstance(item, np.dtype) and item.kind in "biufcmMOSU" and np.dtype(item.str) == item:
        return Call("numpy", "dtype", (item.str,))
    if name_of(kind) == "zoneinfo.ZoneInfo" and item.key in _time_zones():
        return Call("zoneinfo", "ZoneInfo", (item.key,))
    return None


def is_whole(item: Any) -> bool:
    """Whether it is of one of these types, and so is its time zone if it has one."""
    zone = item.tzinfo if type(item) in (datetime.time, datetime.datetime) else None
    return describe(item) is not None and (zone is None or describe(zone) is not None)


@functools.cache
def _time_zones() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _time_zone(arguments: Any, state: Any) -> Any:
    if arguments[0] not in _time_zones():  # Or the checkpoint would choose a file to open.
        raise UnfitError(f"this machine has no time zone {arguments[0]!r}")
    return sys.modules["zoneinfo"].ZoneInfo(arguments[0])


def _time(kind: type, arguments: Any, state: Any) -> Any:
    made = kind(*arguments)  # It refuses the description of another library's time zone.
    return made.replace() if hasattr(made, "replace") else made  # That checks the packed fields.


def _bytes_io(arguments: Any, state: Any) -> io.BytesIO:
    stream = io.BytesIO(state[0])
    stream.seek(state[1])
    return stream


def _dtype(arguments: Any, state: Any) -> Any:
    if state is None:
        return np.dtype(str(arguments[0]))
    is_simple = len(state) == 8 and state[2:5] == (None, None, None)
    return np.dtype(f"{state[1]}{arguments[0]}") if is_simple else NotImplemented


def _range(arguments: Any, state: Any) -> range:
    return range(*arguments)


_MAKERS: dict[str, Callable[[Any, Any], Any]] = {
    "_io.BytesIO": _bytes_io,
    "__builtin__.xrange": _range,
    "builtins.range": _range,
    "numpy.dtype": _dtype,
    "zoneinfo.ZoneInfo": _time_zone,
    **{name_of(kind): functools.partial(_time, kind) for kind in _TIMES},
}


def make(name: str, arguments: Any, state: Any) -> Any:
    """NotImplemented if the call is for none of these types, or if the type refuses it."""
    try:
        return _MAKERS[name](arguments, state) if name in _MAKERS else NotImplemented
    except (TypeError, ValueError):
        return NotImplemented
