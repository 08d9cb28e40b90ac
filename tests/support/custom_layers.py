"""What Megatron's own layers lack: OLMo 2, Gemma, and latent attention on a CPU."""

import functools

import torch
import torch.nn.functional as F
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention

_SIZES = (
    "--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --swiglu"
    " --group-query-attention --num-query-groups 2 --normalization RMSNorm --norm-epsilon 0.01"
    " --position-embedding-type rope --disable-bias-linear --vocab-size 120"
)
_GEMMA = f"{_SIZES} --window-size 2,0 --window-attn-skip-freq 2"
FLAGS = {
    "olmo2": f"{_SIZES} --rotary-base 50 --untie-embeddings-and-output-weights",
    "gemma2": f"{_GEMMA} --attn-logit-softcapping 50",
    "gemma3_text": _GEMMA,
}


def allow_latent_attention():
    """It uses a class of Transformer Engine's, and passes two sizes that only that takes."""
    plain = DotProductAttention.__init__

    def make(self, *arguments, k_channels=None, v_channels=None, **options):
        plain(self, *arguments, **options)

    DotProductAttention.__init__ = make
    multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})


class _Norm(torch.nn.Module):
    """Over as many of the last axes as make its size."""

    def __init__(self, size, offset=0):
        super().__init__()
        self.weight, self._offset = torch.nn.Parameter(torch.zeros(size)), offset

    def forward(self, states):
        rows = states.reshape(-1, len(self.weight))
        return F.rms_norm(rows, self.weight.shape, self.weight + self._offset, 0.01).view_as(states)


def _norm_after(linear, norm):
    linear.post_layernorm = norm
    linear.register_forward_hook(lambda _, __, result: (norm(result[0]), result[1]))


def _olmo2(model):
    for layer in model.decoder.layers:
        layer.input_layernorm = layer.pre_mlp_layernorm = torch.nn.Identity()
        layer.self_attention.q_layernorm, layer.self_attention.k_layernorm = _Norm(32), _Norm(16)
        _norm_after(layer.self_attention.linear_proj, _Norm(32))
        _norm_after(layer.mlp.linear_fc2, _Norm(32))


def _gemma(model):
    model.embedding.register_forward_hook(lambda _, __, states: states * 32**0.5)
    model.decoder.final_layernorm = _Norm(32, 1)
    model.config.activation_func = functools.partial(F.gelu, approximate="tanh")
    for layer in model.decoder.layers:
        layer.input_layernorm, layer.pre_mlp_layernorm = _Norm(32, 1), _Norm(32, 1)
        layer.mlp.activation_func = model.config.activation_func
        _norm_after(layer.self_attention.linear_proj, _Norm(32, 1))
        _norm_after(layer.mlp.linear_fc2, _Norm(32, 1))


def _gemma2(model):
    _gemma(model)
    model.register_forward_hook(lambda _, __, logits: 30 * torch.tanh(logits / 30))


def _gemma3_text(model):
    _gemma(model)
    wide = type(model.rotary_pos_emb)(8, 1.0, rotary_base=1_000_000, use_cpu_initialization=True)
    for number, layer in enumerate(model.decoder.layers):
        attention = layer.self_attention
        attention.q_layernorm, attention.k_layernorm = _Norm(8, 1), _Norm(8, 1)
        if number % 2:
            attention.register_forward_pre_hook(
                lambda _, given, named: (given, named | {"rotary_pos_emb": wide(8)}),
                with_kwargs=True,
            )


def customize(model, family):
    {"olmo2": _olmo2, "gemma2": _gemma2, "gemma3_text": _gemma3_text}[family](model)
