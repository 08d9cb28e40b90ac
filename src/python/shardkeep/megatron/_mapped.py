"""Holds a job to the arguments of a model that came from Hugging Face.

Megatron restores and compares only a few of them, and the weights fit a model that computes
something else. ckpt-convert adds two attributes to those that it saves: `further_arguments` names
the ones that --use-checkpoint-args leaves out, and `allowed_arguments` has the values of each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep import ErrorCode
from shardkeep.megatron import _files
from shardkeep.megatron._shared import MegatronError


def _check(file: Any, saved: Any, args: Any) -> None:
    faults = [
        f"{name} is {getattr(args, name, None)!r} and not {allowed[0]!r}"
        for name, allowed in saved.allowed_arguments.items()
        if getattr(args, name, None) not in allowed
    ]
    if faults:
        raise MegatronError(
            ErrorCode.MISMATCH,
            f"this job's model is not the one that '{file}' describes: {', '.join(faults)}; "
            "correct the flags or, if you mean them, remove that file",
        )


def checking_arguments(load: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron calls `load` for the common state first, on every rank, so nothing has changed."""

    def load_checked(load_dir: Any, args: Any, *more: Any, **options: Any) -> Any:
        loaded = load(load_dir, args, *more, **options)
        state, folder = loaded[:2]
        saved = state.get("args")
        if not hasattr(saved, "allowed_arguments"):
            return loaded
        file = _files.path_of(folder) / "config.json"
        if hasattr(args, "params_dtype"):  # The job's arguments are complete.
            del state["args"]  # Megatron would look in them for what only a training run saves.
            if file.exists():
                _check(file, saved, args)
        elif file.exists():
            for name in saved.further_arguments:
                setattr(args, name, getattr(saved, name))
        return loaded

    return load_checked
