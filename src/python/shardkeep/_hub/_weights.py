"""The tensors of the checkpoint that an export reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._hub._splices import Traced
from shardkeep._paths import Key, dotted, quoted
from shardkeep._runtime._calls import PathLike
from shardkeep._state._stored import Entry

_COPIES = {_core.rank_copies_step(is_buffer) for is_buffer in (False, True)}


class Weight(NamedTuple):
    key: Key
    shape: tuple[int, ...]
    origin: Key  # Tensors that were the same memory have the same.

    def traced(self) -> Traced:
        return Traced.whole(self.key, self.shape)


class Weights:
    """Those of the checkpoint at `path`."""

    def __init__(self, path: PathLike) -> None:
        self._tensors: list[Weight] = []
        self._keys: list[Key] = []
        for key, kind, shape, origin in _core.list_entries(path):
            if _core.is_note(key) or key[-1] in _COPIES:
                continue
            self._keys.append(key)
            if kind == Entry.TENSOR:
                self._tensors.append(Weight(key, tuple(shape), origin))

    def keys_before(self, end: str) -> list[str]:
        """Those under which a tensor's name begins as `end`, optimizers apart. The root is ""."""
        cuts = (f".{dotted(weight.key)}.".partition(f".{end}.") for weight in self._tensors)
        found = {before[1:] for before, middle, _ in cuts if middle}
        states = tuple(f"{key}.state.".lstrip(".") for key in self.optimizers())
        return sorted(key for key in found if not f"{key}.".startswith(states))

    def optimizers(self) -> set[str]:
        """Their keys."""
        return {
            dotted(key[: key.index("param_groups")]) for key in self._keys if "param_groups" in key
        }

    def values_under(self, key: str) -> list[Key]:
        tensors = {weight.key for weight in self._tensors}
        below = (each for each in self._keys if not key or dotted(each).startswith(f"{key}."))
        return [each for each in below if each not in tensors]

    def under(self, key: str) -> dict[str, Weight]:
        """By the rest of their dotted names."""
        prefix = f"{key}." if key else ""
        found: dict[str, Weight] = {}
        for weight in self._tensors:
            name = dotted(weight.key)
            if name.startswith(prefix) and found.setdefault(name[len(prefix) :], weight) != weight:
                raise Error(ErrorCode.MISMATCH, f"two tensors have the name {name!r}", key=name)
        if not found:
            reason = f"there is no tensor below {key!r}" if key else "there is no tensor"
            raise Error(ErrorCode.MISMATCH, reason + self.suggestion(key), key=key or None)
        return found

    def suggestion(self, name: str) -> str:
        """The end of a message that says that `name` is not stored."""
        nearest = _core.nearest_key((name,), self._keys)
        return f"; the nearest stored key is {quoted(nearest)}" if nearest else ""


class Contents(NamedTuple):
    """What an export puts in its folder."""

    files: dict[str, str]  # The text of those beside the weights.
    # Given the checkpoint and the key of the model in it, if that is known: the tensors, by name.
    tensors: Callable[[Weights, str | None], dict[str, Traced]]


def sole_key(candidates: list[str]) -> str:
    """Of the keys at which a model was found. With none, the caller will say what is lacking."""
    if len(candidates) > 1:
        keys = " and ".join(map(repr, candidates))
        reason = f"it has several such models, at {keys}; say which with key="
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    return candidates[0] if candidates else ""


def as_they_are(weights: Weights, key: str | None) -> dict[str, Traced]:
    """For a model of which nothing is known."""
    if key is None and weights.optimizers():
        reason = "it has an optimizer too; say where the model is with key="
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    return {name: weight.traced() for name, weight in weights.under(key or "").items()}
