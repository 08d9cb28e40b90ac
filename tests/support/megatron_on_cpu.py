"""Stands in for the GPU that Megatron takes for granted, and builds its real trainer."""

import importlib
import os
import sys
import types
import unittest.mock
import zlib

import torch
import torch.distributed as dist

WORDS = 120
MODEL = (
    "--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 8"
    " --group-query-attention --num-query-groups 4 --swiglu --normalization RMSNorm"
    " --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights"
    f" --vocab-size {WORDS} --make-vocab-size-divisible-by 8"
)
_TRAINER = (
    "--tokenizer-type NullTokenizer --seq-length 8 --max-position-embeddings 64"
    " --micro-batch-size 1 --global-batch-size 12 --train-iters 10 --lr 0.01"
    " --transformer-impl local"
    " --use-cpu-initialization --distributed-backend gloo --use-distributed-optimizer"
    " --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion"
    " --no-persist-layer-norm --no-bias-swiglu-fusion --no-bias-dropout-fusion"
    " --hidden-dropout 0 --attention-dropout 0 --no-one-logger --disable-jit-fuser"
)


def _on_host(function):
    def call(*arguments, **options):
        if "cuda" in str(options.get("device")):
            options["device"] = "cpu"
        return function(*arguments, **options)

    return call


def pretend_the_host_is_a_gpu():
    cuda, plain_type = torch.cuda, torch.Tensor.type
    cuda.current_device = lambda: "cpu"
    cuda.device_count = lambda: 1
    torch.compiler.set_stance("force_eager")
    cuda.current_stream = cuda.stream = cuda.Stream = cuda.Event = unittest.mock.MagicMock()
    for name in ["synchronize", "set_device", "manual_seed"]:  # torch.compile tells them apart.
        setattr(cuda, name, lambda *_, **__: None)
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.Tensor.type = lambda self, *to: (
        plain_type(self, *to) if to else plain_type(self).replace("torch.", "torch.cuda.")
    )
    for name in ["tensor", "zeros", "ones", "empty", "full", "arange"]:
        setattr(torch, name, _on_host(getattr(torch, name)))
    cuda.is_current_stream_capturing = lambda: False
    rotary = importlib.import_module("megatron.core.models.common.embeddings.rotary_pos_embedding")
    rotary.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    if release() < (0, 17):
        _hide_steps()


def _hide_steps():
    """Older releases count on a fused Adam, which has no "step" for each parameter."""
    owner = importlib.import_module("megatron.core.optimizer").DistributedOptimizer
    get = owner._get_main_param_and_optimizer_states
    owner._get_main_param_and_optimizer_states = lambda *arguments: {
        name: tensor for name, tensor in get(*arguments).items() if name != "step"
    }


def forbid_object_collectives():
    def refuse(*_, **__):
        raise AssertionError("an object collective was called")

    for name in dir(dist):
        if name.endswith(("_object", "_object_list")):
            setattr(dist, name, refuse)
            setattr(dist.distributed_c10d, name, refuse)


def release():
    import megatron.core

    return tuple(map(int, megatron.core.__version__.split(".")[:2]))


def make_gpt(config, words, positions=64, **options):
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    return GPTModel(config, spec, words, positions, position_embedding_type="rope", **options)


def _make_older_trainer():
    """Before 0.20, a training script brings its own model."""
    from megatron.core.enums import ModelType
    from megatron.training import arguments, get_args, initialize, training

    def provide(pre_process, post_process, **_):
        config = arguments.core_transformer_config_from_args(get_args())
        stage = {"pre_process": pre_process, "post_process": post_process}
        return make_gpt(config, get_args().padded_vocab_size, **stage)

    if release() >= (0, 18):
        arguments.parse_and_validate_args()
    initialize._compile_dependencies = lambda: None
    initialize.initialize_megatron(allow_no_cuda=True)
    return training.setup_model_and_optimizer(
        model_provider_func=provide, model_type=ModelType.encoder_or_decoder
    )


def make_trainer(flags):
    """The model, optimizer and scheduler that `pretrain` would make."""
    pretend_the_host_is_a_gpu()
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain", *_TRAINER.split(), *flags.split()]
    if release() < (0, 16):
        sys.argv.remove("--disable-jit-fuser")
    if release() < (0, 20):
        return _make_older_trainer()
    from megatron.core.enums import ModelType
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, global_vars, initialize, training

    args = arguments.parse_and_validate_args()
    model = None if release() >= (0, 21) else argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(config)
    if release() < (0, 21):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    groups = initialize.initialize_megatron(
        allow_no_cuda=True, training=True, skip_dependency_compilation=True
    )
    groups = groups or ProcessGroupCollection.use_mpu_process_groups()
    return training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, cfg_container=config, pg_collection=groups
    )


def set_checkpoint_flags(**flags):
    from megatron.training import global_vars

    is_new = release() >= (0, 21)
    vars(global_vars.get_run_config().checkpoint if is_new else global_vars.get_args()).update(
        flags
    )


def resume(trainer, **options):
    """As `pretrain` does, from --load."""
    from megatron.training import checkpointing

    options |= {"restore_training_state": True} if release() >= (0, 20) else {}
    return checkpointing.load_checkpoint(*trainer, **options)


def pattern_for(shard):
    """Its part of a random tensor that depends only on the key. Padding is zero."""
    shape = list(shard.global_shape)
    if shard.allow_shape_mismatch:
        shape[0] = WORDS
    key = shard.key.replace("output_layer", "output")
    whole = torch.zeros(shard.global_shape)
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    whole[: shape[0]] = torch.randn(shape, generator=generator) / 4
    extent = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    box = tuple(slice(at, at + n) for at, n in zip(shard.global_offset, extent, strict=True))
    return whole[box].reshape(shard.local_shape).to(shard.dtype)


def metadata(**more):
    from megatron.core import parallel_state

    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)
    } | more


def tensors_of(model):
    from megatron.core.dist_checkpointing import ShardedTensor, dict_utils, mapping

    state = [chunk.sharded_state_dict(metadata=metadata()) for chunk in model]
    mapping.apply_factories(state)
    return [item for item in dict_utils.nested_values(state) if isinstance(item, ShardedTensor)]


def optimizer_ranges(optimizer):
    """Each tensor of state, and what it should hold: a function of the parameter's elements."""
    for part in optimizer.chained_optimizers:
        for parameter in part.model_param_group_index_map:
            own = part._get_model_param_range_map(parameter)["param"]
            elements = parameter.detach().flatten()[own.start : own.end].float()
            state = part._get_main_param_and_optimizer_states(parameter)
            yield state["param"], elements * (1.001 if parameter.element_size() == 2 else 1)
            yield state["exp_avg"], elements * 3
            yield state["exp_avg_sq"], elements.square()


@torch.no_grad()
def fill(model, optimizer):
    for shard in tensors_of(model):
        shard.data.copy_(pattern_for(shard))
    for state, expected in optimizer_ranges(optimizer):
        state.copy_(expected)


def check(model, optimizer=None):
    shards = tensors_of(model)
    assert shards
    for shard in shards:
        assert torch.equal(shard.data, pattern_for(shard)), shard.key
    for state, expected in optimizer_ranges(optimizer) if optimizer else ():
        assert torch.equal(state, expected)
