"""The order of a prepared data loader's samples, which Accelerate's own save does not keep.

An epoch's order is drawn from random generators when it starts. So their state is noted then, and a
resumed epoch is started from that state again. The position within the epoch is the program's
affair, through `skip_first_batches`, unless the loader is a stateful one.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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

_log = logging.getLogger("shardkeep")


@dataclass
class _Progress:
    """That of a prepared loader, and of the copies that `skip_first_batches` makes of it."""

    epoch: dict[str, Any] | None = None  # How the last one started, unless it has ended.
    iterating: Any = None  # The loader or copy that is in that epoch now.
    resumed: dict[str, Any] | None = None  # What was loaded, until an epoch starts.
    original: Callable[[], Any] = lambda: None  # A weak reference, once it has been loaded.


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


def _note_start(loader: Any) -> dict[str, Any]:
    # A stateful loader makes its first iterator when it is prepared, which is before this.
    is_primed = getattr(loader, "_initial_iter_for_state_dict", False)
    generators = _generator_states(loader)
    return {
        "generators": generators,
        "random": random_state(),
        "batches": 0,
        "is_late": is_primed and (loader.num_workers > 0 or "sampler" not in generators),
    }


def iterate(stock: Callable[[Any], Iterator[Any]], self: Any) -> Iterator[Any]:
    """In place of a loader's `__iter__`. Unless it follows a load, it changes nothing."""
    progress, batches = _progress_of(self), stock(self)
    resumed, progress.resumed = progress.resumed or {}, None
    done = _skipped_batches(self)
    if resumed and done and _batch_samplers(self) and not len(self):
        return  # The save was made at the last batch, so the generators are past this epoch.
    epoch = resumed.get("epoch")
    if epoch and (resumed["was_iterating"] or done or self.use_stateful_dataloader):
        present = random_state()
        _set_generators(self, epoch["generators"])
        set_random_state(epoch["random"])
        dropped = resumed.get("batches_to_drop", 0)
        first = list(itertools.islice(batches, dropped, dropped + 1))
        set_random_state(present)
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


def for_other_ranks(loader: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """A stateful loader's position holds for one number of ranks, so it is counted in samples."""
    if not (loader.use_stateful_dataloader and saved["epoch"]):
        return saved | {"stateful": None}
    old, new = saved["total_batch_size"], _total_batch_size(loader)
    if not old or not new or saved["epoch"]["batches"] * old % new:
        raise Error(
            ErrorCode.MISMATCH,
            "a stateful data loader was saved within an epoch by another number of ranks, and "
            "would repeat or skip samples; that needs a data set with indices, and the same "
            "batch size over all ranks",
        )
    batches = saved["epoch"]["batches"] * old // new
    return saved | {
        "stateful": None,
        "batches_to_drop": batches,
        "epoch": saved["epoch"] | {"batches": batches},
        "total_batch_size": new,
    }


def _keeps_order(loader: Any, epoch: dict[str, Any]) -> bool:
    sampler = _sampler_of(loader)
    if isinstance(sampler, SeedableRandomSampler) or not isinstance(sampler, RandomSampler):
        return True
    return not epoch["is_late"] and ("sampler" in epoch["generators"] or sampler.generator is None)


def restore(loader: Any, saved: dict[str, Any]) -> None:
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
    if saved["epoch"] and not _keeps_order(loader, saved["epoch"]):
        _log.warning(
            "the rest of this epoch is shuffled anew, so samples may be repeated or skipped; "
            "DataLoaderConfiguration(use_seedable_sampler=True) prevents that"
        )
    progress = _progress_of(loader)
    progress.epoch = progress.iterating = None
    progress.resumed, progress.original = saved, weakref.ref(loader)
