"""Chooses the form of the distributed optimizer's state, and makes Megatron build it our way."""

from __future__ import annotations

import functools
from typing import Any

import shardkeep
from shardkeep.megatron import _local, _optimizer, _release
from shardkeep.megatron._shared import as_megatron_errors, logger, own_rank, settings

# Keys of the metadata that an optimizer's `sharded_state_dict` is given. All but one are our own.
_FORM = "distrib_optim_sharding_type"
_MAIN_NAME = "shardkeep_main_name"
_IS_OUR_CHOICE = "shardkeep_chose_form"  # And not the user's, so Megatron's own form would do too.
_UNPLACED = "shardkeep_unplaced"  # The list of parameters that `falling_back` is collecting.


def in_model_space(
    self: Any, model_sharded_state_dict: Any, is_loading: bool = False, metadata: Any = None
) -> Any:
    metadata = metadata or {}
    main_name = metadata.get(_MAIN_NAME, "fp32_param")
    try:
        return _optimizer.sharded_state(self, model_sharded_state_dict, main_name)
    except _optimizer.UnplacedError as error:
        if _UNPLACED not in metadata:
            raise error.for_user() from None
        metadata[_UNPLACED].append(str(error))
        return {}


def without_gather(stock: Any) -> Any:
    """Megatron's way to the reshardable form gathers, and then collects garbage for a long time."""

    def sharded_state_dict(
        self: Any,
        model_sharded_state_dict: Any = None,
        is_loading: bool = False,
        sharding_type: str | None = None,
        metadata: Any = None,
    ) -> Any:
        model_state = model_sharded_state_dict or {}
        if (sharding_type or (metadata or {}).get(_FORM)) != "fully_reshardable":
            return stock(self, model_state, is_loading, sharding_type, metadata)
        metadata = (metadata or {}) | {_FORM: "fully_sharded_model_space", _MAIN_NAME: "param"}
        state = stock(self, model_state, is_loading, None, metadata)
        return state | {"param_state_sharding_type": "fully_reshardable"}

    return sharded_state_dict


def regrouping(load_state_dict: Any) -> Any:
    return lambda self, state_dict: load_state_dict(
        self, _optimizer.regroup(state_dict, self.chained_optimizers)
    )


def _may_reshard(checkpoint: Any, model: Any, has_tier: bool) -> bool:
    """Megatron's own local checkpoints refuse it, and these models hide their parameters."""
    sizes = [getattr(model, f"{kind}gtp_weight_remat_size", 1) for kind in ("", "expert_")]
    return not (
        (getattr(checkpoint, "non_persistent_ckpt_type", None) == "local" and not has_tier)
        or getattr(model, "moe_single_grouped_weight", False)
        or any(size not in (None, 1) for size in sizes)
    )


def reshardable(build: Any, is_wanted: bool, has_tier: bool) -> Any:
    """For `_build_sharded_state_dict_metadata`."""

    @functools.wraps(build)
    def build_metadata(*arguments: Any, **options: Any) -> Any:
        metadata = build(*arguments, **options)
        is_default = is_wanted and metadata.get(_FORM) == "dp_reshardable"
        if is_default and _may_reshard(
            *_release.flags_of_metadata(*arguments, **options), has_tier
        ):
            metadata |= {_FORM: "fully_reshardable", _IS_OUR_CHOICE: True}
        # Here this is the same but for a name, and Megatron allows it in a local checkpoint.
        if _local.is_local.get() and metadata.get(_FORM) == "fully_reshardable":
            metadata[_FORM] = "fully_sharded_model_space"
        return metadata

    return build_metadata


def falling_back(generate: Any) -> Any:
    """For `generate_state_dict`. If any rank has a parameter whose state cannot be placed in the
    model's tensors, all go back to Megatron's own form, and the metadata then says so."""

    @functools.wraps(generate)
    def generate_state_dict(*arguments: Any, **options: Any) -> Any:
        metadata = (options.get("optim_sd_kwargs") or {}).get("metadata") or {}
        if not metadata.pop(_IS_OUR_CHOICE, False):
            return generate(*arguments, **options)
        metadata[_UNPLACED] = []
        try:
            state = generate(*arguments, **options)
        finally:
            unplaced = metadata.pop(_UNPLACED)
        with as_megatron_errors():
            if not shardkeep.default_checkpointer(timeout=settings.timeout).sum(len(unplaced)):
                return state
        if unplaced:
            logger.warning(
                "rank %d: %s, so the optimizer's state keeps the form dp_reshardable, which loads "
                "only under the same tensor and pipeline parallelism",
                own_rank(),
                unplaced[0],
            )
        del state
        metadata[_FORM] = "dp_reshardable"
        return generate(*arguments, **options)

    return generate_state_dict
