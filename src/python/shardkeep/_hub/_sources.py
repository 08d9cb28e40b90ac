"""Makes sense of the `source`, `key` and `config` of an export."""

from __future__ import annotations

import json
import os
import pathlib
import tempfile
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError, name_of
from shardkeep._hub import _adapters, _models, _pretrained
from shardkeep._hub._weights import Contents, as_they_are
from shardkeep._torch._dtensor import local_of
from shardkeep._torch._kinds import Kind, is_dtensor, kind_of

_CONFIG_NAME = "config.json"
_GENERATION_NAME = "generation_config.json"


class Source(NamedTuple):
    contents: Contents
    key: str | None  # Of the model in the checkpoint, if that is known.
    state: Any = None  # To be saved first, if there is no checkpoint yet.


def _config_in(folder: pathlib.Path) -> pathlib.Path | None:
    paths = (folder / name for name in (_adapters.CONFIG_NAME, _CONFIG_NAME))
    return next((path for path in paths if _text_of(path) is not None), None)


def _text_of(path: pathlib.Path) -> str | None:
    contents = _core.read_json_file(path)
    return None if contents is None else contents.decode("utf-8-sig")


def _contents_for_file(given: pathlib.Path) -> Contents:
    path = _config_in(given) or given
    if (text := _text_of(path)) is None:
        raise UnfitError(f"there is no configuration at {str(given)!r}", ErrorCode.NOT_FOUND)
    fields = json.loads(text)
    if "peft_type" in fields:
        return _adapters.of_config({_adapters.CONFIG_NAME: text})
    files = {_CONFIG_NAME: text}
    if (generation := _text_of(path.with_name(_GENERATION_NAME))) is not None:
        files[_GENERATION_NAME] = generation

    import transformers

    if fields.get("model_type") not in transformers.CONFIG_MAPPING:  # Its code is not run.
        return Contents(files, as_they_are)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as local:  # It may be in a bucket.
        print(text, file=local, flush=True)
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_json_file(local.name)
    return _pretrained.of_config(config, files)


def _contents_for(config: Any) -> Contents:
    if config is None:
        return Contents({}, as_they_are)
    if isinstance(config, str | os.PathLike):
        return _contents_for_file(pathlib.Path(config))
    if hasattr(config, "peft_type"):
        return _adapters.of_config(_adapters.files_of(config))
    if hasattr(config, "architectures"):
        return _pretrained.of_config(config)
    raise UnfitError(
        f"config is a {name_of(type(config))}, and not a configuration or the path of one",
        ErrorCode.INVALID_ARGUMENT,
    )


def of_checkpoint(path: pathlib.Path, key: str | None, config: Any) -> Source:
    return Source(_contents_for(_config_in(path) if config is None else config), key)


def _descend(item: Any, key: str) -> tuple[Any, str]:
    """The object at as much of `key` as leads to one, and the rest of `key`."""
    kind = kind_of(item)
    inner = dict(_models.unwrap(item).named_children()) if kind is Kind.MODULE else item
    step, _, rest = key.partition(".")
    if kind in (Kind.MODULE, Kind.DICT) and step in inner and not _models.is_flattened(item):
        return _descend(inner[step], rest)
    return item, key


def _refuse_subclasses(model: Any) -> None:
    """A checkpoint has the tensors that those are made of, under names that no loader knows."""
    for name, parameter in model.named_parameters():
        local = local_of(parameter) if is_dtensor(parameter) else parameter
        if hasattr(local, "__tensor_flatten__"):
            raise UnfitError(f"{name!r} is a {name_of(type(local))}; use save_pretrained")


def _of_module(module: Any, key: str, config: Any) -> Source:
    model = _models.model_at(module, key)
    if config is None and _adapters.has_adapter(model):
        tensors, contents = _adapters.of_model(module, key)
        return Source(contents, "", tensors)
    _refuse_subclasses(model)
    if config is None and _models.is_pretrained(model):
        dtypes = (each.dtype for each in module.parameters() if each.is_floating_point())
        return Source(_pretrained.of_model(model, next(dtypes, None)), key, module)
    return Source(_contents_for(config), key, module)


def of_live(source: Any, key: str | None, config: Any) -> Source:
    item, rest = _descend(source, key or "")
    if kind_of(item) is Kind.MODULE:
        return _of_module(item, rest, config)
    if kind_of(item) is Kind.DICT:
        return Source(_contents_for(config), None if key is None else rest, item)
    raise UnfitError(
        f"it is given a {name_of(type(item))}, and not a module, a dict or a path",
        ErrorCode.INVALID_ARGUMENT,
    )
