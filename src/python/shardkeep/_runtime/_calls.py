"""The steps of collective calls, which a Checkpointer and a Manager share."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error, as_error, reworded
from shardkeep._paths import Key, Step, quoted
from shardkeep._runtime import _saving
from shardkeep._runtime._moves import Entries, Moves
from shardkeep._runtime._options import LoadOptions, SaveOptions
from shardkeep._runtime._saving import Saving
from shardkeep._state import _flat_state
from shardkeep._state._claims import ALL, Claims
from shardkeep._state._flatten import Flattened
from shardkeep._state._preview import Preview
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node, Tree, tree_of
from shardkeep._wrappers import FlatState

if TYPE_CHECKING:
    from shardkeep._runtime._gloo import GlooNetwork

PathLike = str | os.PathLike[str]
_Result = TypeVar("_Result")


class Planner(NamedTuple):
    """Says what a load needs of the stored keys."""

    plan: Callable[[Node, Requests], Finish]
    # The top-level keys that may go to an optimizer, or to a tensor that follows its stored shape.
    wants: Callable[[Step], bool] = lambda step: False
    may_ask_for_nothing: bool = True
    claims: Callable[[], Claims] = lambda: ALL
    state: object = None  # Stored keys are found in it by their dotted names.
    # Changes the tree to have tensors that are stored in parts, and returns the Splices for those.
    join_parts: Callable[[Node], list[Any]] = lambda stored: []


class Limits(NamedTuple):
    staging_bytes: int
    timeout_ms: int


_has_paused_collections = False


def _resume_collections() -> None:
    global _has_paused_collections
    if _has_paused_collections:
        _has_paused_collections = False
        gc.enable()


# A data loader may start its workers while its state is loaded, and they never leave that load.
os.register_at_fork(after_in_child=_resume_collections)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A load keeps several objects for each tensor until it ends. The collections that those would
    set off find no garbage, and with small tensors they take as long as all the rest."""
    global _has_paused_collections
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            gc.disable()
            _has_paused_collections = True
        yield
    finally:
        if was_enabled:
            _has_paused_collections = False
            gc.enable()


def _is_all_of(stored: Node, keys: list[Key]) -> bool:
    if not keys:
        return False
    listed = set(keys)
    return all(node.entry is None or node.key in listed for node in stored.walk())


class Calls:
    """One engine, used by one call at a time."""

    def __init__(self, session: _core.Session, gloo: GlooNetwork | None, limits: Limits) -> None:
        self.session = session
        self.wanted_limits = limits  # For the next call.
        self.reconnects = False  # Whether a call that follows a loss of contact connects afresh.
        self._has_raised_loss = False
        self._limits = limits
        self._gloo = gloo
        self._ranks = gloo.size if gloo else 1
        self._lock = threading.RLock()
        self._is_busy = False
        self._saving: Saving | None = None
        # For the last load's report: the keys that only its objects found missing or unused.
        self.late_findings: dict[str, list[Key]] = {}

    @contextlib.contextmanager
    def turn(self, waits: bool = True, is_collective: bool = True) -> Iterator[None]:
        """Holds the engine. Unless told otherwise, an earlier save is first allowed to finish."""
        with self._lock:
            if self._is_busy:
                raise Error(
                    ErrorCode.INVALID_ARGUMENT,
                    "a call was made during another; a signal handler should only set a flag",
                )
            self._is_busy = True
            try:
                if waits:
                    self.finish_saving()
                if waits and (limits := self.wanted_limits) != self._limits:
                    self.session.set_limits(*limits)
                    self._limits = limits
                # Ranks notice at different times that a background save has lost contact.
                if is_collective and self.reconnects and (waits or self._has_raised_loss):
                    self._reconnect()
                yield
            except Error as error:
                self._has_raised_loss |= error.code is ErrorCode.COMMUNICATION
                raise
            finally:
                self._is_busy = False
                self.session.end_call()

    def _reconnect(self) -> None:
        if self._gloo is not None and self._gloo.has_failed:
            self.finish_saving()
            self.session.resume()
            self._gloo.join(self.wanted_limits.timeout_ms / 1000)
        self._has_raised_loss = False

    def finish_saving(self) -> None:
        if self._saving is not None:
            _saving.finish(self._saving)
            self._saving = None

    def agreed(self, action: str, work: Callable[[], _Result], aftermath: str = "") -> _Result:
        """Does `work` here. If it fails on any rank, all raise the same Error."""
        try:
            result = work()
        except BaseException as cause:
            error = as_error(cause)
            is_interrupt = not isinstance(cause, Exception)
            if is_interrupt:
                self.session.hurry()
            try:
                self.session.agree(action, reworded(error, f"{error}{aftermath}"))
            except Error as shared:
                if not is_interrupt:
                    raise shared from cause.__cause__ if cause is error else cause
            raise
        self.session.agree(action, None)
        return result

    def flatten(
        self, state: object, path: PathLike, options: SaveOptions
    ) -> tuple[_core.State, _core.SaveOptions]:
        action = describe("save", path)
        late_tensors = options.late_tensors if options.lazy else None

        def flatten() -> _core.State:
            if isinstance(state, FlatState):
                return _flat_state.for_save(state, late_tensors)
            return Flattened(state, self._ranks, late_tensors).state

        return self.agreed(action, lambda: (flatten(), options.for_core()))

    def follow(self, pending: _core.PendingSave, options: SaveOptions) -> Saving:
        self._saving = Saving(pending, options, self._lock, self.session)
        return self._saving

    def _take_inventory(self, planner: Planner, path: PathLike) -> tuple[str, Entries, Tree, bool]:
        """The version, the stored keys that concern this rank, and whether all ranks have all."""
        claims = ALL
        if self._ranks > 1:
            with contextlib.suppress(Exception):  # Planning will say what is wrong with the state.
                claims = planner.claims()
        version, entries, is_whole = self.session.take_inventory(path, claims.keys)
        stored = tree_of(entries)
        if not is_whole and self.session.sum(lacks := not claims.suffice(stored)):
            keys = [*claims.keys, *claims.optimizers] if lacks else claims.keys
            version, entries, is_whole = self.session.take_inventory(path, keys)
            stored = tree_of(entries)
        return version, entries, stored, is_whole

    @_without_collections()
    def load_once(
        self, planner: Planner, path: PathLike, options: LoadOptions
    ) -> tuple[_core.LoadReport, Any]:
        action = describe("load", path)
        if options.rename:  # Any stored key may become any other.
            planner = planner._replace(wants=lambda step: True, claims=lambda: ALL)
        version, entries, stored, is_whole = self._take_inventory(planner, path)
        preview = Preview(stored, planner.wants, options.per_rank, self._ranks)
        if preview.is_needed if is_whole else self.session.sum(preview.is_needed):
            quiet = LoadOptions(strict=False, per_rank="first").for_core()
            self.session.load(preview.state, path, quiet, version)

        def plan() -> tuple[Moves, Requests, Finish, _core.LoadOptions]:
            preview.apply()
            moves = Moves(planner.state, stored, entries, options.rename)
            splices = planner.join_parts(moves.tree)
            requests = Requests(moves.tree, options.per_rank, self._ranks, options.strict)
            finish = planner.plan(moves.tree, requests)
            requests.settle()
            if splices:
                requests.state.splice(splices)
            core_options = options.for_core(requests.complete)
            core_options.rename(moves.leaves)
            return moves, requests, finish, core_options

        moves, requests, finish, core_options = self.agreed(action, plan)
        report = self.session.load(requests.state, path, core_options, version)

        findings = report.fields()
        requests.missing = set(findings["missing"])
        self.late_findings = requests.late_findings
        unused = [moves.leaves.get(key, key) for key in findings["unused"]]
        if is_whole and not planner.may_ask_for_nothing and _is_all_of(moves.tree, unused):
            reason = (
                f"the state asks for nothing; the checkpoint has {quoted(findings['unused'][0])}"
            )
            raise Error(ErrorCode.MISMATCH, f"cannot {action}: {reason}")

        def conclude() -> Any:
            moves.move_notes(requests.state)
            return finish()

        return report, self.agreed(action, conclude, "; destinations were modified")

    def load(
        self, planner: Planner, path: PathLike, options: LoadOptions
    ) -> tuple[_core.LoadReport, Any]:
        return self.retrying(lambda: self.load_once(planner, path, options))

    def retrying(self, read: Callable[[], _Result]) -> _Result:
        retry = _core.LoadRetry()
        while True:
            try:
                return read()
            except Error as error:
                if not retry.allows(error.code, self.session):
                    raise


def describe(verb: str, path: PathLike) -> str:
    return f"{verb} {_core.normal_path(path)!r}"
