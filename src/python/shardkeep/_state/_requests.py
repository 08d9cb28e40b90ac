"""What one load asks the engine for, and how its answers become Python objects."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error, naming
from shardkeep._paths import LIST, TUPLE, Key, Step, dotted, in_order, quoted
from shardkeep._state import _decode, _notes
from shardkeep._state._absorb import Absorber
from shardkeep._state._stored import Entry, Node, Tree
from shardkeep._state._subclass_plan import plan_subclass, refuse_without_template
from shardkeep._state._types import Classes
from shardkeep._torch import _dtypes, _subclasses
from shardkeep._torch._kinds import Kind, is_dtensor, is_plain, is_sharded_tensor, kind_of
from shardkeep._torch._names import is_extra_state
from shardkeep._torch._tensors import Views
from shardkeep._wrappers import PerRank, PerRankMode

# Called once the engine has loaded. It returns the object that belongs at its key.
Finish = Callable[[], Any]


class Filled:
    """The Finish of a tensor that the engine fills in place."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __call__(self) -> Any:
        return self.item


def _of_rank(item: Any, rank: int) -> Any:
    """`item`, with that rank's value in place of each PerRank in it."""
    kind = kind_of(item)
    if kind is Kind.DICT:
        return {name: _of_rank(part, rank) for name, part in item.items()}
    if kind is Kind.SEQUENCE:
        return type(item)(_of_rank(part, rank) for part in item)
    return item.value[rank] if kind is Kind.PER_RANK else item


def _merged(node: Node, value: Any, items: Any) -> Any:
    """The `items` that some ranks had at `node`, with the `value` that others had there."""
    for one in value.value if isinstance(value, PerRank) else [value]:
        if isinstance(one, dict) and isinstance(items, dict):
            items = one | items
        elif one not in (None, [], (), {}):
            reason = "it was a value on some ranks, and had keys on others; load it on as many"
            raise as_error(UnfitError(reason, ErrorCode.MISMATCH), node.key)
    return items


class Requests:
    """Asks for the leaves of a state, and for whole subtrees that it has no objects for."""

    def __init__(self, root: Tree, per_rank: PerRankMode, ranks: int, is_strict: bool) -> None:
        self._views = Views(writable=True)
        self.state = self._views.state
        self.missing: set[Key] = set()  # To be set before anything is finished.
        self.complete = False  # Whether a strict load must leave no top-level key out.
        self.is_strict = is_strict
        # For the report: what shows only when the objects are given their state.
        self.late_findings: dict[str, list[Key]] = {"missing": [], "unused": []}
        self.absorber = Absorber()
        self.needs_classes = False  # Whether a description will not do in place of an object.
        self.templates: dict[Key, Any] = {}  # They show the classes of what is below their keys.
        self.per_rank_mode, self.ranks = per_rank, ranks
        self._all_ranks = per_rank == "all"
        self._saved_ranks = root.saved_ranks or ranks
        # What becomes of the keys that differed. "same" is for as many ranks as saved them.
        self._policy: str = "same" if self._saved_ranks == ranks else per_rank
        self._root = root
        self._has_dtensors = False
        self._made: list[Node] = []  # The tensors that had no place to go.
        self._stored_notes = root.children.pop(_notes.ROOT, Node(()))
        self._stored_notes.children.pop(_notes.OWN_STEPS[-1], None)
        self._asked_notes: list[Key] = []
        self._passed_over: list[Node] = []

    @property
    def skips(self) -> bool:
        """Whether the keys that differed between the ranks are left as they are."""
        return self._policy == "own_or_skip"

    def check_object(self, node: Node) -> None:
        """For one that is to be given the state at `node`."""
        if node.has_differences and self._policy == "all":
            raise UnfitError(
                "its state differed between the ranks, and it can take only one; put it in a "
                'PerRank to get them all, or pass per_rank="first"',
                ErrorCode.MISMATCH,
            )

    def tensor(self, node: Node, item: Any) -> Finish:
        if self._policy == "all" and node.differs:
            return self.per_rank(node, PerRank())
        self._has_dtensors = self._has_dtensors or is_dtensor(item) or is_sharded_tensor(item)
        if not node.children and self._views.add_ordinary(node.key, item):
            return Filled(item)
        inner = item
        if node.children or _subclasses.is_subclass(item):
            inner = _subclasses.unwrapped(item)
            if _subclasses.is_subclass(inner) or _subclasses.DESCRIPTION in node.children:
                filled = plan_subclass(node, inner, self.tensor, self.value)
                return lambda: filled(item)
        self._views.add(node.key, inner)
        return Filled(item)

    def value(self, node: Node, old: Any) -> Finish:
        """If it is not stored, the engine refuses or reports that for all ranks."""
        if node.differs and self._policy == "all":
            return self.per_rank(node, PerRank())
        self.state.set(node.key, None, False)
        return self._once_loaded(node, old)

    def per_rank(self, node: Node, item: PerRank) -> Finish:
        if self._all_ranks and node.has_differences and not node.differs:
            loaded = self._list_by_rank(node)
        elif self._all_ranks or node.entry is Entry.PER_RANK or not node.exists:
            self.state.set(node.key, None, True)
            loaded = self._once_loaded(node, item.value, is_absorbed=not self._all_ranks)
        else:
            loaded = self.whole(node, item.value)

        def finish() -> PerRank:
            item.value = loaded()
            return item

        return finish

    def whole(self, node: Node, old: Any = None) -> Finish:
        """All that is stored at `node`, in place of `old`. Tensors are made on the host."""
        if _subclasses.DESCRIPTION in node.children and kind_of(old) is Kind.TENSOR:
            return self.tensor(node, old)
        if node.children and not (node.own_steps == [] and self._takes_own_steps(node)):
            return self._container(node, old)
        if node.children:  # They are other ranks'.
            self.steps_to_take(node)
        if node.entry is Entry.PER_RANK:
            return self.per_rank(node, PerRank())
        if node.entry is not Entry.TENSOR or (
            node.differs and (self.skips or self._policy == "all")
        ):
            return self.value(node, old)
        self.ask_for_notes()
        self._made.append(node)
        memory = naming(node.key, lambda: self._views.add_blank(node.key, node.code, node.shape))
        made = functools.partial(_dtypes.over, memory, node.code, node.shape)
        return lambda: self.absorber.absorb(old, made(as_numpy=node.key in self.notes.arrays))

    def steps_to_take(self, node: Node) -> set[Step]:
        """The keys below `node` that a container gains if it lacks them, and that are this rank's.

        Where the per_rank option says to leave the others out, a strict load does not miss them.
        """
        steps = set(node.children)
        if node.has_others_steps and not self._takes_own_steps(node):
            if not self.skips:
                return set()
            steps.clear()
        elif node.has_others_steps:
            steps.intersection_update(node.own_steps or ())
        if self.skips:
            steps = {step for step in steps if not node[step].differs}
        if self._policy != "same":
            self._passed_over += (node[step] for step in node.children.keys() - steps)
        return steps

    def is_only_others(self, node: Node, step: Step) -> bool:
        """Whether the container at `node` had `step` on other ranks, but not on this one."""
        if node.own_steps is None or not self._takes_own_steps(node):
            return False
        return step in node.children and step not in node.own_steps

    def pass_over(self, node: Node) -> None:
        """Lets a strict load leave out what is at `node` and below it."""
        self._passed_over.append(node)

    def settle(self) -> None:
        """The last step of planning. It asks for none of each key that was passed over."""
        self._views.count_changes()
        asked = set(self.state.asked_keys()) if self._passed_over else set()
        for node in (each for top in self._passed_over for each in top.walk()):
            if node.entry is None or node.key in asked:
                continue
            asked.add(node.key)
            if node.entry is not Entry.TENSOR or (node.differs and self.skips):
                self.state.set(node.key, None, node.entry is Entry.PER_RANK)
            else:
                self._views.add_nothing(node.key, node.code, node.shape)

    def refuse_unsharded_optimizers(self) -> None:
        """The `state_dict` of a fresh optimizer does not say how its state is to be sharded."""
        for made in self._made if self._has_dtensors else ():
            owner = self._root.find(made.key[:-3])
            if made.shape and made.key[-3:-2] == ("state",) and owner["param_groups"].exists:
                raise Error(
                    ErrorCode.MISMATCH,
                    f"{quoted(owner.key)} is the state_dict of a fresh optimizer, which would get "
                    "whole tensors beside a sharded model; put the optimizer itself in the state",
                    key=dotted(owner.key),
                )

    def ask_for_notes(self) -> None:
        if not self._asked_notes:
            notes = self._stored_notes.children.items()
            self._asked_notes = [n.key for s, n in notes if not str(s).startswith(_notes.GROUPS)]
            for key in self._asked_notes:
                self.state.set(key, None, False)

    @functools.cached_property
    def notes(self) -> _notes.Notes:
        notes = _notes.Notes()
        for key in sorted(self._asked_notes, key=repr):
            notes.add_stored(self.state.value(key))
        return notes

    def classes_at(self, node: Node, old: Any) -> Classes:
        """Those that may be made for `node`, where the state has `old`."""
        key, templates = node.key, self.templates
        around = (templates.get(key[:length]) for length in range(len(key) + 1))
        return Classes(itertools.chain([old], around), self.needs_classes)

    def saved_order(self, node: Node) -> list[Step]:
        """Empty if the checkpoint does not say."""
        return node.own_steps or self.notes.orders.get(node.key, [])

    def order_of(self, node: Node) -> list[Step]:
        noted = [step for step in self.saved_order(node) if step in node.children]
        return list(dict.fromkeys([*noted, *in_order(node.children)]))

    def _once_loaded(self, node: Node, old: Any, is_absorbed: bool = True) -> Finish:
        has_objects = not is_plain(old)
        if has_objects:
            self.ask_for_notes()

        def finish() -> Any:
            if node.key in self.missing:
                return old
            classes = self.classes_at(node, old)
            new = naming(node.key, lambda: _decode.decode(self.state.value(node.key), classes))
            is_exact = self.notes.is_exact.get(node.key) if has_objects else None
            return self.absorber.absorb(old, new, is_exact) if is_absorbed else new

        return finish

    def _takes_own_steps(self, node: Node) -> bool:
        return self._policy in ("same", "first") or any(map(is_extra_state, node.key))

    def _list_by_rank(self, node: Node) -> Finish:
        """For what was not saved as a PerRank, and of which only some keys differed."""
        policy, self._policy = self._policy, "all"
        merged = functools.cache(self.whole(node))
        self._policy = policy
        return lambda: [_of_rank(merged(), rank) for rank in range(self._saved_ranks)]

    def _container(self, node: Node, old: Any) -> Finish:
        if node.has_others_steps and not self._takes_own_steps(node):
            if not self.skips:
                raise Error(
                    ErrorCode.MISMATCH,
                    f"{quoted(node.key)} had other keys on each of {self._saved_ranks} ranks, and "
                    "this job has another number; the per_rank option can skip it "
                    "(own_or_skip), take the first (first) or load them all (all)",
                    key=dotted(node.key),
                )
            self.pass_over(node)
            return lambda: old
        if self.needs_classes:
            refuse_without_template(node)
        self.ask_for_notes()
        self.templates.setdefault(node.key, old)
        parts = {step: self.whole(node[step]) for step in self.steps_to_take(node)}
        if node.entry is not None and node.own_steps and self._policy != "same":
            self.pass_over(node)
        if node.entry is None or node.own_steps:
            return lambda: self.absorber.absorb(old, self._assemble(node, parts))
        if node.entry is not Entry.VALUE:
            raise Error(
                ErrorCode.UNSUPPORTED,
                f"{quoted(node.key)} is stored, and has keys below it",
                key=dotted(node.key),
            )
        beside = self.value(node, None)
        return lambda: self.absorber.absorb(
            old, _merged(node, beside(), self._assemble(node, parts))
        )

    def pass_over_value(self, node: Node) -> None:
        """For the value that some ranks had where this one has keys."""
        if (
            node.entry is Entry.VALUE
            and node.children
            and (not node.differs or self._policy != "same")
        ):
            self.value(node, None)

    def _assemble(self, node: Node, parts: dict[Step, Finish]) -> Any:
        for kind, make in ((LIST, list), (TUPLE, tuple)):
            indices = [step[1] for step in parts if isinstance(step, tuple) and step[0] == kind]
            if parts and sorted(indices) == list(range(len(parts))):
                return make(parts[kind, index]() for index in range(len(parts)))
        items: dict[Any, Any] = {
            step[1] if isinstance(step, tuple) else step: parts[step]()
            for step in self.order_of(node)
            if step in parts
        }
        if len(items) < len(parts):
            raise as_error(UnfitError("it is both a list and a dict"), node.key)
        if (name := self.notes.classes.get(node.key)) is None:
            return items
        return naming(node.key, lambda: self.classes_at(node, None).make(name, items, items))
