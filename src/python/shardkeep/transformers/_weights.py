"""Which of a model's tensors a step holds: all, or under PEFT those that are not the base's."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PreTrainedConfig

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_adapted(model: Any) -> bool:
    """FSDP1 mixes an adapter and its base in flat parameters, so there the whole is saved."""
    return bool(getattr(model, "peft_config", None)) and not any(
        isinstance(part, FullyShardedDataParallel) for part in model.modules()
    )


def _vocabulary_size(config: Any) -> int | None:
    text = config.get_text_config() if isinstance(config, PreTrainedConfig) else None
    return getattr(text, "vocab_size", None)


def has_base_vocabulary(model: Any) -> bool:
    """Whether the embeddings are known to be the base model's, and not resized since it loaded."""
    config: Any = getattr(model, "config", None)
    if (size := _vocabulary_size(config)) is None:
        return True
    try:
        base = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(config.name_or_path) and _vocabulary_size(base) == size


def _statistics_of(layer: Any) -> Any:
    """In a module they are saved as buffers, of which any rank's will do on another number."""
    statistics = torch.nn.Module()
    for name, buffer in layer.named_buffers(recurse=False):
        statistics.register_buffer(name, buffer)
    return statistics


def weights_of(model: Any, with_embeddings: bool) -> Any:
    """An adapter's are the model's own tensors, where `get_peft_model_state_dict` would gather."""
    if not is_adapted(model):
        return model
    tensors = model.state_dict(keep_vars=True)  # First, since FSDP2 then puts its shards back.
    # A frozen batch norm still updates its statistics.
    norms = {
        _unwrapped(name): _statistics_of(part)
        for name, part in model.named_modules()
        if getattr(part, "track_running_stats", False)
    }
    statistics = {id(buffer) for part in norms.values() for buffer in part.buffers()}
    changed = set()
    if with_embeddings:
        layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        changed = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return norms | {
        _unwrapped(name): tensor
        for name, tensor in tensors.items()
        if id(tensor) not in statistics
        if getattr(tensor, "requires_grad", False)
        or id(tensor) in changed
        or not model.peft_config.keys().isdisjoint(name.split("."))
    }
