"""Tiny models, and what transformers and Megatron compute with them."""

import copy
import os
import unittest.mock

import torch
import transformers

WORDS = torch.tensor([[1, 50, 119, 3, 3, 77, 20, 9]])
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 120}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
# An epsilon that is large enough to show in the logits, and that is no default.
_SIZES |= {"rms_norm_eps": 0.01, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def make_hub_model(folder, family, kind=transformers.AutoModelForCausalLM, **facts):
    """Its norms and biases are random too."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | facts))
    model = kind.from_config(config).eval()
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.25)
    # It imports DeepSpeed, which sets a variable by which later ranks would believe in a GPU.
    with unittest.mock.patch.dict(os.environ):
        model.save_pretrained(folder)
    return model


def logits_of_megatron(model):
    mask = torch.ones(8, 8, dtype=torch.bool).triu(1)[None, None]
    with torch.no_grad():
        logits = model[0].eval()(WORDS, torch.arange(8)[None], mask, runtime_gather_output=True)
    return logits.numpy()


def logits_of_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(WORDS).logits.numpy()
