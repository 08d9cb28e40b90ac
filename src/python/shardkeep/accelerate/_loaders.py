"""The order of a prepared data loader's samples, which Accelerate's own save does not keep.

An epoch's order is drawn from random generators when it starts. So their state is noted then, and a
resumed epoch is started from that state again. The position within the epoch is the program's
affair, through `skip_first_batches`, unless the loader is a stateful one.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    SeedableRandomSampler,
    SkipBatchSampler,
)
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from shardkeep import Error, ErrorCode
from shardkeep.accelerate._random import random_state, set_random_state


@dataclass
class _Progress:
    """That of a prepared loader, and of the copies that `skip_first_batches` makes of it."""

    epoch: dict[str, Any] | None = None  # How the last one started, unless it has ended.
    iterating: Any = None  # The loader or copy that is in that epoch now.
    resumed: dict[str, Any] | None = None  # What was loaded, until an epoch starts.
    original: Callable[[], Any] = lambda: None  # A weak reference, once it has been loaded.
    exact_samples: bool = True  # As that load was told.
    before_workers: dict[str, Any] | None = None  # See `make`.


_progress = WeakIdKeyDictionary()


def _batch_samplers(loader: Any) -> list[Any]:
    """From the outermost wrapper to the program's own. There are none for a stream."""
    if isinstance(loader.dataset, IterableDataset):
        return []
    chain = [loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler]
    while isinstance(chain[-1], BatchSamplerShard | SkipBatchSampler):
        chain.append(chain[-1].batch_sampler)
    return [each for each in chain if each is not None]


def _progress_of(loader: Any) -> _Progress:
    shared = [loader.dataset, *_batch_samplers(loader)][-1]
    progress: _Progress = _progress.setdefault(shared, _Progress())
    return progress


def _sampler_of(loader: Any) -> Any:
    return getattr([None, *_batch_samplers(loader)][-1], "sampler", None)


def _skipped_batches(loader: Any) -> int:
    return sum(getattr(each, "skip_batches", 0) for each in [loader, *_batch_samplers(loader)])


def _total_batch_size(loader: Any) -> int | None:
    """Over all ranks, if each batch has that many samples."""
    chain = _batch_samplers(loader)
    if not chain or isinstance(loader, DataLoaderDispatcher):
        return None
    return loader.total_batch_size if getattr(chain[-1], "batch_size", None) else None


def _generators_of(loader: Any) -> dict[str, torch.Generator]:
    found = {
        "loader": loader.generator,
        "sampler": getattr(_sampler_of(loader), "generator", None),
        "synchronized": getattr(loader, "synchronized_generator", None),
    }
    return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


def _generator_states(loader: Any) -> dict[str, torch.Tensor]:
    return {name: generator.get_state() for name, generator in _generators_of(loader).items()}


def _set_generators(loader: Any, states: dict[str, torch.Tensor]) -> None:
    sampler = _sampler_of(loader)
    if "sampler" in states and isinstance(sampler, RandomSampler) and sampler.generator is None:
        sampler.generator = torch.Generator()  # Accelerate makes one only for several ranks.
    for name, generator in _generators_of(loader).items():
        if name in states:
            generator.set_state(states[name])


def _start_from_here(loader: Any) -> dict[str, Any]:
    return {
        "generators": _generator_states(loader),
        "random": random_state(),
        "batches": 0,
        "draws_seed": True,  # Whether the loader draws one for its workers before it shuffles.
        "is_late": False,  # Whether it has shuffled already.
    }


def make(
    stock: Callable[..., None],
    self: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    batch_sampler: Any = None,
    **kwargs: Any,
) -> None:
    """In place of a loader's `__init__`, in which a stateful one makes its first iterator. With
    workers, that shuffles at once."""
    if use_stateful_dataloader and kwargs.get("num_workers"):
        parts = {name: kwargs.get(name) for name in ("sampler", "generator")}
        unmade = SimpleNamespace(dataset=dataset, batch_sampler=batch_sampler, **parts)
        _progress_of(unmade).before_workers = _start_from_here(unmade)
    stock(self, dataset, use_stateful_dataloader, batch_sampler, **kwargs)


def _note_start(loader: Any) -> dict[str, Any]:
    is_primed = getattr(loader, "_initial_iter_for_state_dict", False)
    is_primed = is_primed and not loader._iterator._finished
    if is_primed and loader.num_workers:
        return _progress_of(loader).before_workers or _start_from_here(loader) | {"is_late": True}
    keeps_workers = loader.persistent_workers and loader._iterator is not None
    return _start_from_here(loader) | {"draws_seed": not (is_primed or keeps_workers)}


@contextlib.contextmanager
def _starting_as(loader: Any, epoch: dict[str, Any]) -> Iterator[None]:
    """An iterator that starts in this context draws the order of `epoch`."""
    with contextlib.ExitStack() as undo:

        def lend(owner: Any, generator: torch.Generator | None) -> None:
            undo.callback(setattr, owner, "generator", owner.generator)
            owner.generator = generator

        undo.callback(set_random_state, random_state())
        _set_generators(loader, epoch["generators"])
        set_random_state(epoch["random"])
        if not epoch["draws_seed"]:
            lend(loader.base_dataloader, torch.Generator())
        if _is_shuffled(loader) and "sampler" not in epoch["generators"]:
            lend(_sampler_of(loader), None)  # A process that was alone drew from its own.
        yield


def _is_shuffled(loader: Any) -> bool:
    """Whether its order depends on the state of a generator, and not just on the epoch."""
    sampler = _sampler_of(loader)
    return isinstance(sampler, RandomSampler) and not isinstance(sampler, SeedableRandomSampler)


def _inexact(cause: str) -> Error:
    reason = (
        f"the data loader would repeat or skip samples, since {cause}; to accept that, call "
        "shardkeep.accelerate.install(exact_samples=False)"
    )
    return Error(ErrorCode.MISMATCH, reason)


def _check_skipped(loader: Any, saved: dict[str, Any]) -> None:
    """Programs count their place in batches, which stand for other samples if the size changes."""
    old, new = saved["total_batch_size"], _total_batch_size(loader)
    if saved["epoch"] and old and new and old != new:
        seen, skipped = saved["epoch"]["batches"] * old, _skipped_batches(loader) * new
        if skipped not in (0, seen):
            raise _inexact(
                f"{seen} were seen in batches of {old} over all ranks, and skip_first_batches "
                f"skips {skipped} in batches of {new}"
            )


def iterate(stock: Callable[[Any], Iterator[Any]], self: Any) -> Iterator[Any]:
    """In place of a loader's `__iter__`. Unless it follows a load, it changes nothing."""
    progress, batches = _progress_of(self), stock(self)
    if progress.resumed and progress.exact_samples:
        _check_skipped(self, progress.resumed)
    resumed, progress.resumed = progress.resumed or {}, None
    done = _skipped_batches(self)
    if resumed and done and _batch_samplers(self) and not len(self):
        return  # The save was made at the last batch, so the generators are past this epoch.
    epoch = resumed.get("epoch")
    if epoch and (resumed["was_iterating"] or done or self.use_stateful_dataloader):
        dropped = resumed.get("batches_to_drop", 0)
        with _starting_as(self, epoch):
            first = list(itertools.islice(batches, dropped, dropped + 1))
        if self.use_stateful_dataloader:
            done = dropped or epoch["batches"]
    else:
        epoch, first = _note_start(self), []
    progress.epoch, progress.iterating = epoch, self
    try:
        for count, batch in enumerate(itertools.chain(first, batches), done + 1):
            epoch["batches"] = count
            first.clear()
            yield batch
        if (original := progress.original()) is not None:  # A copy counts epochs for itself.
            original.iteration = self.iteration
    finally:
        if progress.epoch is epoch:
            progress.iterating = None
            progress.epoch = None if self.end_of_dataloader else epoch


def state_of(loader: Any) -> dict[str, Any]:
    progress = _progress_of(loader)
    if progress.resumed is not None:
        return progress.resumed
    current = loader if progress.iterating is None else progress.iterating
    is_at_end = progress.iterating is not None and current.end_of_dataloader
    return {
        "iteration": current.iteration + is_at_end,
        "generators": _generator_states(loader),
        "seed": getattr(_sampler_of(loader), "initial_seed", None),
        "epoch": None if is_at_end else progress.epoch,
        "was_iterating": progress.iterating is not None,
        "total_batch_size": _total_batch_size(loader),
        "stateful": loader.state_dict() if loader.use_stateful_dataloader else None,
    }


def to_resume(
    loader: Any, saved: dict[str, Any], has_same_ranks: bool, exact_samples: bool
) -> dict[str, Any]:
    """What to give `restore`. A stateful loader's position holds for one number of ranks, so on
    another it is counted in samples."""

    def refuse(cause: str) -> None:
        if exact_samples:
            raise _inexact(cause)

    epoch = saved["epoch"]
    if epoch and epoch["is_late"] and _is_shuffled(loader):
        refuse("its workers had shuffled the saved epoch before install() was called")
    if has_same_ranks:
        return saved
    if saved["stateful"] and hasattr(loader.dataset, "state_dict"):
        refuse("the state of its data set was saved by another number of ranks")
    if not (loader.use_stateful_dataloader and epoch):
        return saved | {"stateful": None}
    old, new = saved["total_batch_size"], _total_batch_size(loader)
    if not old or not new or epoch["batches"] * old % new:
        refuse(
            "it was saved within an epoch by another number of ranks, which needs a data set with "
            "indices, and the same batch size over all ranks"
        )
    batches = epoch["batches"] * old // new if old and new else 0
    return saved | {
        "stateful": None,
        "batches_to_drop": batches,
        "epoch": epoch | {"batches": batches},
        "total_batch_size": new,
    }


def restore(loader: Any, saved: dict[str, Any], exact_samples: bool) -> None:
    """It may use the process's random generators, so restore those afterwards."""
    stateful, sampler = saved["stateful"], _sampler_of(loader)
    if saved["seed"] is not None and isinstance(sampler, SeedableRandomSampler):
        sampler.initial_seed = saved["seed"]
    if loader.use_stateful_dataloader and (saved["epoch"] or saved["iteration"]):
        loader.load_state_dict(stateful or {})
        if stateful and not saved["epoch"]:  # It runs through the ended epoch again. Do that now.
            loader.base_dataloader.state_dict()
    loader.set_epoch(saved["iteration"])
    _set_generators(loader, saved["generators"])
    progress = _progress_of(loader)
    progress.epoch = progress.iterating = None
    progress.resumed, progress.original = saved, weakref.ref(loader)
    progress.exact_samples = exact_samples
