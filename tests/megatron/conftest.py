"""Importing Megatron changes PyTorch's own loading, so scripts/test runs these apart."""

import older_megatron
import ranks
from buckets import folder, proxy, server, servers

__all__ = ["folder", "proxy", "server", "servers"]

ranks.preload(older_megatron.__name__, "megatron.core.models.gpt.gpt_layer_specs")
ranks.preload("megatron.training.training", "megatron.training.models.gpt")
ranks.preload("megatron.core.tokenizers.text.text_tokenizer", "shardkeep.megatron")
