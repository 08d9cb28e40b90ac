"""Keeps a data loader from taking a position that was counted on another number of ranks."""

from __future__ import annotations

from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node


def if_as_many_ranks(node: Node, loader: Any, load: Finish, requests: Requests) -> Finish:
    """A position that is the same on all ranks is still in each one's own share of the data."""
    requests.ask_for_notes()

    def finish() -> Any:
        saved = requests.notes.loaders.get(node.key, requests.ranks)
        if saved == requests.ranks or requests.per_rank_mode == "first":
            return load()
        if requests.per_rank_mode != "own_or_skip":
            raise UnfitError(
                f"it counts the batches of one of {saved} ranks, and this job has "
                f"{requests.ranks}, so it would repeat or skip samples; save a position in the "
                "whole data instead, or use the per_rank option",
                ErrorCode.MISMATCH,
            )
        if node.key not in requests.missing:
            requests.late_findings["missing"].append(node.key)
        return loader

    return finish
