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
from shardkeep._hub._weights import Contents, Weights, as_they_are, sole_key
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


def _own_tensors(module: Any, adapter: str) -> dict[str, Any]:
    """PEFT chooses and names them. It would gather those that are sharded, so it gets stand-ins."""
    import peft
    import torch

    tensors = module.state_dict()
    given, originals = {}, {}
    for name, wrapped in Unwrapper(module).rename(tensors).items():
        tensor = given[name] = tensors[wrapped]
        if is_torch_tensor(tensor) and type(tensor) is not torch.Tensor:
            given[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            originals[id(given[name])] = tensor
    chosen = peft.get_peft_model_state_dict(_models.unwrap(module), given, adapter)
    for name, tensor in chosen.items():
        if id(tensor) not in originals and getattr(tensor, "is_meta", False):
            raise UnfitError(f"PEFT computes {name!r} from whole tensors; use save_pretrained")
    return {name: originals.get(id(tensor), tensor) for name, tensor in chosen.items()}


def of_model(module: Any) -> tuple[dict[str, Any], Contents]:
    """The tensors to save of a PeftModel, or of a model of transformers that has an adapter."""
    model = _models.unwrap(module)
    if len(model.peft_config) > 1:
        names = ", ".join(map(repr, model.peft_config))
        raise UnfitError(f"it has several adapters, {names}; use save_pretrained")
    ((adapter, config),) = model.peft_config.items()
    tensors = _own_tensors(module, adapter)
    if _models.is_pretrained(model):
        tensors, base = {f"{_PREFIX}.{name}": each for name, each in tensors.items()}, model
    else:
        base = model.get_base_model()
    return tensors, Contents(files_of(config, base), as_they_are)


def _name_on_disk(name: str) -> str:
    name = name.replace(f".modules_to_save.{_DEFAULT}.", ".")
    name = name.replace(f".lora_magnitude_vector.{_DEFAULT}.weight", ".lora_magnitude_vector")
    return ".".join(part for part in name.split(".") if part != _DEFAULT)


def _lora_tensors(weights: Weights, key: str | None) -> dict[str, Traced]:
    if key is None:
        key = sole_key(weights.keys_before(_PREFIX))
    stored = weights.under(key)
    own = {name: weight for name, weight in stored.items() if _DEFAULT in name.split(".")}
    if not own and any(name.endswith(".lora_A.weight") for name in stored):  # As on disk already.
        own = stored
    if not any(".lora_" in name for name in own):
        raise UnfitError(f"it has no LoRA adapter that is named {_DEFAULT!r}", ErrorCode.MISMATCH)
    prefix = "" if next(iter(own)).startswith(f"{_PREFIX}.") else f"{_PREFIX}."
    return {prefix + _name_on_disk(name): weight.traced() for name, weight in own.items()}


def of_config(files: dict[str, str]) -> Contents:
    """For a checkpoint that should have such an adapter, with or without its model."""
    config = json.loads(files[CONFIG_NAME])
    if config["peft_type"] != "LORA" or config.get("bias", "none") != "none":
        raise UnfitError(
            "only the model can tell which tensors belong to an adapter that is not a LoRA, or "
            "that trains biases; load the checkpoint, and export the model"
        )
    return Contents(files, _lora_tensors)
