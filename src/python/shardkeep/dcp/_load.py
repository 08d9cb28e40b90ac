"""Loads by DCP's rules: items match by their dotted names, and stored ones may be left out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, MutableMapping
from typing import Any

from shardkeep import Checkpointer, Error, ErrorCode, FlatState, Listing
from shardkeep.dcp import _arguments
from shardkeep.dcp._arguments import CheckpointId
from shardkeep.dcp._errors import as_dcp_errors, describe
from shardkeep.dcp._leaves import is_stateful, leaves_of, with_states
from shardkeep.dcp._metadata import metadata_of
from shardkeep.dcp._targets import Target

Targets = dict[str, Target]

# Each replica of a norm layer keeps its own, and any will do. A state_dict does not mark them.
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _parents_of(names: Iterable[str]) -> set[str]:
    parents: set[str] = set()
    for name in names:
        while (name := name.rpartition(".")[0]) and name not in parents:
            parents.add(name)
    return parents


def _and_others(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _missing_keys(names: list[str], listing: Listing) -> Error:
    """It begins as DCP's message does, since programs look for that."""
    reason = f"Missing key in checkpoint state_dict: {_and_others(names)}."
    for nearest in difflib.get_close_matches(names[0], listing.keys, n=1):
        reason += f" The nearest stored key is {nearest!r}."
    return Error(ErrorCode.MISMATCH, reason, key=names[0])


class _Load:
    """One load, into a `state` that has the states of its objects in their places."""

    def __init__(self, checkpointer: Checkpointer, path: str, planner: Any) -> None:
        self._checkpointer, self._path, self._planner = checkpointer, path, planner
        self._action = describe("load", path)
        self._flattens = _arguments.flattens(planner)
        self._is_partial = planner is not None and planner.allow_partial_load
        self._state: dict[Any, Any] = {}
        self._loaded = FlatState()

    def run(self, state_dict: MutableMapping[Any, Any]) -> None:
        if _arguments.is_stock(self._planner, "_EmptyStateDictLoadPlanner"):
            stored = metadata_of(self._checkpointer.inspect(self._path), self._path)
            self._agree(lambda: self._planner.set_up_planner(state_dict, stored))
        # The objects may use collectives, so all ranks go through them in one order.
        keys = sorted(state_dict, key=str)
        self._state = self._agree(lambda: with_states((key, state_dict[key]) for key in keys))
        targets = self._load_exactly()
        if targets is None:
            targets = self._load_by_names(self._checkpointer.inspect(self._path))
        self._agree(lambda: self._deliver(targets, state_dict))

    def _agree(self, work: Any) -> Any:
        return self._checkpointer.agree(self._action, work)

    def _fill(self, targets: Iterable[Target], **options: Any) -> list[str]:
        """Returns the names that any rank asked for in vain."""
        wanted = FlatState({target.path: target.wanted for target in targets})
        report = self._checkpointer.load(wanted, self._path, **options)
        self._loaded.update(wanted)
        return report.missing

    def _load_exactly(self) -> Targets | None:
        """For a state that is as it was saved. No rank then has to hear of other ranks' keys."""

        def find_targets() -> Targets:
            leaves = leaves_of(self._state, is_whole=lambda _: not self._flattens)
            return {name: Target(name, leaf) for name, leaf in leaves.items()}

        targets: Targets = self._agree(find_targets)
        try:
            self._fill(targets.values())
        except Error as error:
            if error.code is ErrorCode.MISMATCH:  # It is found before anything changes.
                return None
            raise
        return targets

    def _load_by_names(self, listing: Listing) -> Targets:
        targets: Targets = self._agree(lambda: self._match(listing))
        skipped = self._fill(targets.values(), strict=False, per_rank="own_or_skip")
        absent = [name for name in skipped if name not in listing.keys]
        if absent and not self._is_partial:  # They are parts of tensors, such as their scales.
            raise _missing_keys(absent, listing)
        if differing := [name for name in skipped if name in listing.keys]:
            self._load_what_differed(differing, targets)
        return targets

    def _load_what_differed(self, differing: list[str], targets: Targets) -> None:
        """For a job with another number of ranks than the one that saved it."""
        unsure = [name for name in differing if not name.endswith(_RUNNING_STATISTICS)]
        if unsure and _arguments.settings.per_rank == "own":
            raise Error(
                ErrorCode.MISMATCH,
                f"cannot {self._action}: {_and_others(unsure)} differed between the ranks that "
                "saved it, and this job has another number of ranks. Give shardkeep.dcp.install "
                "per_rank='first' to take the first rank's; destinations were modified",
                key=unsure[0],
            )
        names = _parents_of(differing).union(differing) & targets.keys()
        self._fill((targets[name] for name in sorted(names)), strict=False, per_rank="first")

    def _match(self, listing: Listing) -> Targets:
        # Before PyTorch 2.4, DCP kept a dict without tensors whole, as `shardkeep.save` may.
        parents = _parents_of(listing.keys)
        whole = set(listing.values) - parents
        leaves = leaves_of(self._state, lambda name: name in whole or not self._flattens)
        found = {
            name: leaf
            for name, leaf in leaves.items()
            if name in listing.keys
            or (name in parents and hasattr(leaf.item, "__tensor_flatten__"))
        }
        if len(found) < len(leaves) and not self._is_partial:
            raise _missing_keys([name for name in leaves if name not in found], listing)
        return {name: Target(name, leaf, listing) for name, leaf in found.items()}

    def _deliver(self, targets: Targets, state_dict: MutableMapping[Any, Any]) -> None:
        for target in targets.values():
            target.put(self._loaded[target.path])
        for key, item in self._state.items():
            if is_stateful(state_dict[key]):
                state_dict[key].load_state_dict(item)
            else:
                state_dict[key] = item


def load(
    state_dict: MutableMapping[Any, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Fills `state_dict` in place, from a checkpoint of Shardkeep or of DCP.

    As in DCP, only the keys that `state_dict` has are loaded, and a tensor on the meta device is
    replaced by one with memory. Only floats are cast. What differed between the saving ranks goes
    back to each. On another number of ranks that is an error, unless it is a norm layer's running
    statistics or `install` was given `per_rank="first"`.

    An object that DCP pickled is made only if `shardkeep.load` would make it, or if its class was
    given to `torch.serialization.add_safe_globals`.

    Args:
        state_dict: As for `save`. Each `Stateful` object is given its filled `state_dict`.
        checkpoint_id: The folder.
        storage_reader: A `FileSystemReader`, or an `FsspecReader` for a local path.
        planner: A `DefaultLoadPlanner`. With `allow_partial_load`, keys that are not stored are
            left as they are.
        process_group: The ranks that make the call. Nothing is sent on it.
        no_dist: Whether this process loads by itself.

    Raises:
        CheckpointException: On all ranks. It is also a `shardkeep.Error`, whose code is
            UNSUPPORTED for any other reader or planner.
    """
    with as_dcp_errors():
        _arguments.check_load_planner(planner)
        path = _arguments.source_of(storage_reader, checkpoint_id)
        _Load(_arguments.checkpointer_for(process_group, no_dist), path, planner).run(state_dict)
