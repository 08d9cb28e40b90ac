"""The contents of a folder that PEFT opens."""

from __future__ import annotations

import copy
import functools
import json
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._hub import _models
from shardkeep._hub._pretrained import files_written_by
from shardkeep._hub._splices import Traced
from shardkeep._hub._weights import Contents, Weight, Weights, as_they_are, sole_key
from shardkeep._runtime._reports import logger
from shardkeep._torch._kinds import is_torch_tensor
from shardkeep._torch._names import Unwrapper

CONFIG_NAME = "adapter_config.json"
_PREFIX = "base_model.model"
_DEFAULT = "default"


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def files_of(config: Any, base: Any = None) -> dict[str, str]:
    """`base` is the model that it adapts, if that is known."""
    config, mapping = copy.deepcopy(config), None
    config.inference_mode = True
    if base is not None and config.base_model_name_or_path is None:
        config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    if base is not None and config.task_type is None:
        kind = _models.class_of(base)
        mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return files_written_by(functools.partial(config.save_pretrained, auto_mapping_dict=mapping))


def _state_at(module: Any, key: str) -> dict[str, Any]:
    tensors, prefix = module.state_dict(), f"{key}.".lstrip(".")
    names = Unwrapper(module).rename(tensors).items()
    return {new.removeprefix(prefix): tensors[old] for new, old in names if new.startswith(prefix)}


def _own_tensors(model: Any, tensors: dict[str, Any], adapter: str) -> dict[str, Any]:
    """PEFT chooses and names them. It would gather those that are sharded, so it gets stand-ins."""
    import peft
    import torch

    given, originals = dict(tensors), {}
    for name, tensor in tensors.items():
        if is_torch_tensor(tensor) and type(tensor) is not torch.Tensor:
            given[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            originals[id(given[name])] = tensor
    chosen = peft.get_peft_model_state_dict(model, given, adapter)
    for name, tensor in chosen.items():
        if id(tensor) not in originals and getattr(tensor, "is_meta", False):
            raise UnfitError(f"PEFT computes {name!r} from whole tensors; use save_pretrained")
    return {name: originals.get(id(tensor), tensor) for name, tensor in chosen.items()}


def of_model(module: Any, key: str) -> tuple[dict[str, Any], Contents]:
    """With the tensors to save. At `key` is a PeftModel, or another model with an adapter."""
    model = _models.model_at(module, key)
    if len(model.peft_config) > 1:
        names = ", ".join(map(repr, model.peft_config))
        raise UnfitError(f"it has several adapters, {names}; use save_pretrained")
    ((adapter, config),) = model.peft_config.items()
    tensors = _own_tensors(model, _state_at(module, key), adapter)
    if _models.is_pretrained(model):
        tensors, base = {f"{_PREFIX}.{name}": each for name, each in tensors.items()}, model
    else:
        base = model.get_base_model()
    return tensors, Contents(files_of(config, base), as_they_are)


def _name_on_disk(name: str) -> str:
    name = name.replace(f".modules_to_save.{_DEFAULT}.", ".")
    name = name.replace(f".lora_magnitude_vector.{_DEFAULT}.weight", ".lora_magnitude_vector")
    return ".".join(part for part in name.split(".") if part != _DEFAULT)


def _is_embedding(name: str) -> bool:
    return name.replace(".base_layer.", ".").endswith((".embed_tokens.weight", ".lm_head.weight"))


def _vocabulary_of(base: str | None) -> int | None:
    """Of the model that an adapter is for, if its configuration is on this host."""
    import transformers

    try:
        fields, _ = transformers.PretrainedConfig.get_config_dict(base, local_files_only=True)
    except OSError:
        return None
    size: int | None = (fields.get("text_config") or fields).get("vocab_size")
    return size


def _changed_embeddings(stored: dict[str, Weight], base: str | None) -> dict[str, Weight]:
    """An adapter is of no use without those that have been resized for it."""
    found = {name: weight for name, weight in stored.items() if _is_embedding(name)}
    size = _vocabulary_of(base) if found and base else None
    if found and size is None:
        logger.warning(
            "export: the base model is unknown, so its embeddings are taken as unchanged"
        )
    return {name: weight for name, weight in found.items() if size not in (None, weight.shape[0])}


def _lora_tensors(base: str | None, weights: Weights, key: str | None) -> dict[str, Traced]:
    if key is None:
        key = sole_key(weights.keys_before(_PREFIX))
    stored = weights.under(key)
    if any(".base_layer." in name and not _is_embedding(name) for name in stored):  # A whole model.
        own = {name: weight for name, weight in stored.items() if _DEFAULT in name.split(".")}
        stored = own | _changed_embeddings(stored, base)
    tensors = {_name_on_disk(name): weight.traced() for name, weight in stored.items()}
    if not any(name.endswith((".lora_A.weight", ".lora_embedding_A")) for name in tensors):
        raise UnfitError(f"it has no LoRA adapter that is named {_DEFAULT!r}", ErrorCode.MISMATCH)
    return {f"{_PREFIX}.{name.removeprefix(f'{_PREFIX}.')}": each for name, each in tensors.items()}


def of_config(files: dict[str, str]) -> Contents:
    """For a checkpoint that should have such an adapter, with or without its model."""
    config = json.loads(files[CONFIG_NAME])
    if config["peft_type"] != "LORA" or config.get("bias", "none") != "none":
        raise UnfitError(
            "only the model can tell which tensors belong to an adapter that is not a LoRA, or "
            "that trains biases; load the checkpoint, and export the model"
        )
    return Contents(files, functools.partial(_lora_tensors, config.get("base_model_name_or_path")))
