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
from shardkeep.megatron._shared import MegatronError, logger

# Megatron 0.15 has these arguments under their older names.
_OLDER_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
}


def _name_in(args: Any, name: str) -> str:
    older = _OLDER_NAMES.get(name, name)
    return older if hasattr(args, older) else name


def _check(file: Any, saved: Any, args: Any) -> None:
    faults = [
        f"{name} is {value!r} and not {allowed[0]!r}"
        for name, allowed in saved.allowed_arguments.items()
        if (value := getattr(args, _name_in(args, name), None)) not in allowed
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
        saved, file = state.get("args"), _files.path_of(folder) / "config.json"
        if saved is None and file.exists():
            logger.warning("'%s' has no arguments to check this job's by; map it again", folder)
        if not hasattr(saved, "further_arguments"):
            return loaded
        # The job's own steps then have it too, so that a restart restores the same.
        args.further_arguments = saved.further_arguments
        is_trained = not hasattr(saved, "allowed_arguments")
        if not hasattr(args, "params_dtype"):  # --use-checkpoint-args is completing them.
            for name in saved.further_arguments if is_trained or file.exists() else ():
                if hasattr(saved, _name_in(saved, name)):
                    setattr(args, _name_in(args, name), getattr(saved, _name_in(saved, name)))
        elif not is_trained:
            del state["args"]  # Megatron would look in them for what only a training run saves.
            if file.exists():
                _check(file, saved, args)
        return loaded

    return load_checked
