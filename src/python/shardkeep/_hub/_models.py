"""What transformers knows of a model: its class, and the names that its tensors have on disk."""

from __future__ import annotations

import copy
import sys
from typing import Any

from shardkeep._errors import UnfitError
from shardkeep._hub._splices import Traced

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrap(module: Any) -> Any:
    """Without what compile, DDP, FSDP1 and checkpointing have put around it."""
    import torch

    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrap(module.module)
    inner = [module._modules[name] for name in _WRAPPED if name in module._modules]
    return unwrap(inner[0]) if inner else module


def model_at(module: Any, key: str) -> Any:
    return unwrap(unwrap(module).get_submodule(key))


def is_flattened(module: Any) -> bool:
    """Whether it is in a wrapper of FSDP1, which keeps the parameters of the modules within it."""
    wrappers = getattr(module, "_modules", {})
    inner = wrappers.get("_orig_mod")
    return "_fsdp_wrapped_module" in wrappers or (inner is not None and is_flattened(inner))


def is_pretrained(model: object) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def class_of(model: Any) -> Any:
    """FSDP2 gives a module a class of its own making."""

    def is_made(kind: type) -> bool:
        return any(base.__module__.startswith("torch.distributed.") for base in kind.__mro__)

    return next(kind for kind in type(model).__mro__ if not is_made(kind))


def on_meta(kind: Any, config: Any) -> Any:
    import torch

    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def blueprint_of(model: Any) -> Any:
    """The whole of `model` as transformers builds it, which is what its conversions are made for.

    A class of the program's own may need other arguments, so such a model stands for itself.
    """
    kind = class_of(model)
    is_stock = kind.__module__.startswith("transformers.models.")
    return on_meta(kind, model.config) if is_stock else model


def on_disk(blueprint: Any, tensors: dict[str, Traced]) -> dict[str, Traced]:
    """What `save_pretrained` makes of the `tensors` of a `state_dict`."""
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins: Any = tensors
    try:
        return dict[str, Any](revert_weight_conversion(blueprint, stand_ins))
    except (AttributeError, TypeError, NotImplementedError) as cause:
        raise UnfitError(
            f"a {class_of(blueprint).__name__} is stored in a way that takes more than cutting, "
            f"joining and transposing its tensors ({cause}); use save_pretrained"
        ) from cause
