"""Checks a job's arguments against the configuration of a model that came from Hugging Face.

Such a checkpoint has no saved arguments, and its weights fit a model that computes something else.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from shardkeep import ErrorCode
from shardkeep.megatron import _files
from shardkeep.megatron._shared import MegatronError


def _wanted_by(config: dict[str, Any]) -> dict[str, Any]:
    """Megatron's arguments, with None for those that `config` leaves open."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type"))
    normalizes = config.get("norm_topk_prob")
    return {
        "swiglu": True,
        "normalization": "RMSNorm",
        "rotary_interleaved": False,
        "position_embedding_type": None if rope_type == "yarn" else "rope",
        "rotary_base": rope.get("rope_theta", config.get("rope_theta")),
        "use_rope_scaling": rope_type == "llama3",
        "rope_scaling_factor": rope.get("factor") if rope_type == "llama3" else None,
        "rotary_seq_len_interpolation_factor": rope.get("factor")
        if rope_type == "linear"
        else None,
        "layernorm_epsilon": config.get("rms_norm_eps"),
        "num_attention_heads": config.get("num_attention_heads"),
        "untie_embeddings_and_output_weights": not config.get("tie_word_embeddings"),
        "moe_router_topk": config.get("num_experts_per_tok"),
        "moe_router_pre_softmax": None if normalizes is None else not normalizes,
    }


def _check(folder: Any, args: Any) -> None:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if "model_type" not in config:
        return
    faults = [
        f"{name} is {getattr(args, name)!r} and not {wanted!r}"
        for name, wanted in _wanted_by(config).items()
        if wanted is not None and getattr(args, name) != wanted
    ]
    if faults:
        raise MegatronError(
            ErrorCode.MISMATCH,
            f"this job's model is not the one that '{file}' describes: {', '.join(faults)}; "
            "correct the flags or, if you mean them, change or remove that file",
        )


def checking_arguments(load: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron calls `load` for the common state first, on every rank, so nothing has changed."""

    def load_checked(load_dir: Any, args: Any, *more: Any, **options: Any) -> Any:
        loaded = load(load_dir, args, *more, **options)
        state, folder = loaded[:2]
        if "args" not in state:
            _check(_files.path_of(folder), args)
        return loaded

    return load_checked
