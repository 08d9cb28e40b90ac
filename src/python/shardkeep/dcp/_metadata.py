"""DCP's description of a checkpoint, in which each tensor is one chunk."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

import shardkeep
from shardkeep import Listing, TensorInfo
from shardkeep.dcp._errors import as_dcp_errors


def _describe_tensor(tensor: TensorInfo) -> Any:
    size = torch.Size(tensor.shape)
    whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return metadata.TensorStorageMetadata(metadata.TensorProperties(tensor.dtype), size, [whole])


def _describe_items(listing: Listing) -> dict[str, Any]:
    tensors = {name: _describe_tensor(tensor) for name, tensor in listing.tensors.items()}
    return tensors | {name: metadata.BytesStorageMetadata() for name in listing.values}


def metadata_of(listing: Listing, path: str) -> Any:
    return metadata.Metadata(
        state_dict_metadata=_describe_items(listing),
        planner_data=listing.keys,
        storage_meta=metadata.StorageMeta(checkpoint_id=path),
    )


class SavedMetadata(metadata.Metadata):  # type: ignore[misc]
    """What a save returns. No rank has seen all keys, so they are read when first asked for."""

    def __init__(self, path: str) -> None:
        self.storage_meta = metadata.StorageMeta(checkpoint_id=path)
        self._folder = path if path.startswith("s3:/") else os.path.abspath(path)

    @functools.cached_property
    def _listed(self) -> Listing:
        with as_dcp_errors():
            return shardkeep.inspect(self._folder)

    @functools.cached_property
    def state_dict_metadata(self) -> dict[str, Any]:
        return _describe_items(self._listed)

    @functools.cached_property
    def planner_data(self) -> Any:
        return self._listed.keys

    def __repr__(self) -> str:
        return f"<Metadata of {self._folder!r}>"
