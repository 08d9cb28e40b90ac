"""Orbax as a contender, on JAX arrays over the memory of the same tensors."""

from __future__ import annotations

import socket
import weakref
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import torch.distributed as dist

from compare.libraries import Library
from compare.state import State


def join_ranks() -> None:
    """Collective. Makes each rank a process of JAX."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = [f"127.0.0.1:{probe.getsockname()[1]}"]
    dist.broadcast_object_list(address)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address[0], dist.get_world_size(), dist.get_rank(), coordinator_bind_address=address[0]
    )


class Orbax(Library):
    """It compresses with zstd unless told not to. A load makes new arrays."""

    family = "orbax"
    loads_in_place = False

    def __init__(self, compress: bool) -> None:
        self.name = "Orbax" if compress else "Orbax, uncompressed"
        self._checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compress))
        self._mesh = jax.sharding.Mesh(jax.devices(), ("ranks",))
        self._trees: weakref.WeakKeyDictionary[State, dict[str, Any]] = weakref.WeakKeyDictionary()

    def _tree_of(self, state: State) -> dict[str, Any]:
        if state not in self._trees:
            self._trees[state] = {name: self._array_of(state, name) for name in state.shards}
        return self._trees[state]

    def _array_of(self, state: State, name: str) -> Any:
        cut = jax.sharding.PartitionSpec(*[None] * (state.axes[name] or 0), "ranks")
        return jax.make_array_from_single_device_arrays(
            tuple(state.tensors[name].shape),
            jax.sharding.NamedSharding(self._mesh, cut),
            [jax.dlpack.from_dlpack(state.shards[name])],
        )

    def save(self, state: State, path: Path) -> None:
        self._checkpointer.save(path, self._tree_of(state))

    def load(self, state: State, path: Path) -> None:
        places = ocp.checkpoint_utils.construct_restore_args(self._tree_of(state))
        jax.block_until_ready(self._checkpointer.restore(path, restore_args=places))
