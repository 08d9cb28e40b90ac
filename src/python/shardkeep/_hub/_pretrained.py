"""The contents of a folder that `from_pretrained` of transformers opens."""

from __future__ import annotations

import copy
import functools
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError
from shardkeep._hub import _models
from shardkeep._hub._splices import Traced
from shardkeep._hub._weights import Contents, Weight, Weights, sole_key


def files_written_by(write: Callable[[str], object]) -> dict[str, str]:
    """Given a folder. A configuration knows best how it is written."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {path.name: path.read_text("utf-8") for path in pathlib.Path(folder).iterdir()}


def _files_of(model: Any, config: Any) -> dict[str, str]:
    from transformers.dynamic_module_utils import custom_object_save

    kind = _models.class_of(model)
    config.architectures = [kind.__name__]

    def write(folder: str) -> None:
        if model.is_remote_code():
            custom_object_save(object.__new__(kind), folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    return files_written_by(write)


def _refuse_quantized(config: Any) -> None:
    if getattr(config, "quantization_config", None) is not None:
        raise UnfitError("only its quantizer can write a quantized model; use save_pretrained")


def _converted(blueprint: Any, stored: dict[str, Weight]) -> dict[str, Traced]:
    """Of tied weights, the one that transformers ties to the other is left out."""
    left_out = set(blueprint._keys_to_ignore_on_save or ())
    for name, other in blueprint.all_tied_weights_keys.items():
        if name in stored and other in stored and stored[name].origin == stored[other].origin:
            left_out.add(name)
    tensors = {name: weight.traced() for name, weight in stored.items() if name not in left_out}
    return _models.on_disk(blueprint, tensors)


def of_model(model: Any, dtype: Any) -> Contents:
    """For a checkpoint that has just been saved of it."""
    _refuse_quantized(model.config)
    config, blueprint = copy.deepcopy(model.config), _models.blueprint_of(model)
    config.dtype = dtype
    return Contents(
        _files_of(model, config),
        lambda weights, key: _converted(blueprint, weights.under(key or "")),
    )


def _class_for(config: Any) -> Any:
    import transformers

    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])
    if not config.architectures and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    raise UnfitError(
        f"the configuration's architectures is {config.architectures}, and must name the model's "
        "class in transformers",
        ErrorCode.INVALID_ARGUMENT,
    )


def _needed(blueprint: Any) -> dict[str, Traced]:
    """`from_pretrained` would make up any of these that it does not find."""
    optional = {*blueprint.all_tied_weights_keys, *(blueprint._keys_to_ignore_on_save or ())}
    tensors = blueprint.state_dict().items()
    return {name: Traced.whole((name,), t.shape) for name, t in tensors if name not in optional}


def _faults(needed: dict[str, Traced], stored: dict[str, Weight]) -> list[str]:
    shapes = {name: weight.shape for name, weight in stored.items()}
    return [name for name, tensor in needed.items() if shapes.get(name) != tensor.shape]


def _checked(blueprint: Any, weights: Weights, key: str | None) -> dict[str, Traced]:
    needed = _needed(blueprint)
    if key is None:
        found = weights.keys_before(next(iter(needed)))
        key = sole_key(
            [each for each in found if not _faults(needed, weights.under(each))] or found[:1]
        )
    stored = weights.under(key)
    faults = _faults(needed, stored)
    if not faults:
        return _converted(blueprint, stored)
    if not _faults(_models.on_disk(blueprint, needed), stored):  # It has been converted already.
        return {name: weight.traced() for name, weight in stored.items()}
    name = f"{key}.{faults[0]}".lstrip(".")
    if faults[0] in stored:
        fault = f"is stored as {list(stored[faults[0]].shape)}"
    else:
        fault = f"is not stored{weights.suggestion(name)}"
    raise Error(
        ErrorCode.MISMATCH,
        f"a {type(blueprint).__name__} of this configuration needs {name!r} of shape "
        f"{list(needed[faults[0]].shape)}, which {fault}",
        key=name,
    )


def of_config(config: Any, files: dict[str, str] | None = None) -> Contents:
    """For a checkpoint that should have such a model. `files` are what `config` was read from."""
    _refuse_quantized(config)
    blueprint = _models.on_meta(_class_for(config), config)
    files = files or _files_of(blueprint, copy.deepcopy(config))
    return Contents(files, functools.partial(_checked, blueprint))
