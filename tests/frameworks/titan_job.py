"""The part of torchtitan's trainer that uses its checkpoint manager, on CPUs.

The trainer itself needs an accelerator. The optimizers, the schedule and the average are its own.
"""

import torch
import torch.distributed as dist
import transformers
from ranks import describe, preload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.models.base.state_dict_adapter import StateDictAdapter

preload("torchtitan.components.optim", "shardkeep.torchtitan")


def llama_config(width=8, layers=2):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 11}
    return transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=2, attention_dropout=0.2, **sizes
    )


class SameNames(StateDictAdapter):
    def to_hf(self, state_dict, **_):
        return dict(state_dict)

    from_hf = to_hf


class Loader:
    """Its state has the form of torchtitan's, with a key for each data-parallel rank."""

    def __init__(self, rank, size):
        self.rank, self.size, self.position = rank, size, {"read": 0}

    def __next__(self):
        read = self.position["read"] + 1
        self.position = {"read": read, "buffer": [torch.full((read,), self.rank)]}
        generator = torch.Generator().manual_seed(100 * read + self.rank)
        return torch.randint(11, (2, 5), generator=generator)

    def state_dict(self):
        return {"dp_world_size": self.size, f"dp_rank_{self.rank}": self.position}

    def load_state_dict(self, state):
        if state["dp_world_size"] != self.size:
            raise ValueError("cannot resume after changing the data-parallel degree")
        self.position = state[f"dp_rank_{self.rank}"]


class Job:
    def __init__(self, manager, folder, seed=0, assets=None, place=None, buffer=False, **config):
        torch.manual_seed(seed)
        self.model = transformers.LlamaForCausalLM(llama_config())
        if buffer:
            self.model.register_buffer("own", torch.tensor([seed + dist.get_rank()]))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=mesh)
        assert all(isinstance(each, DTensor) for each in self.model.parameters())
        parts = {"model_parts": [self.model]}
        adam = AdamW.Config(pattern=".*", lr=0.05, fused=False)
        self.optimizers = OptimizersContainer.Config(optimizers=[adam]).build(**parts)
        self.schedule = LRSchedulersContainer.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=20
        )
        self.average = EMA.Config(decays=[0.5]).build(**parts)
        self.loader = Loader(*(place or (dist.get_rank(), dist.get_world_size())))
        self.step = self.note = 0
        self.manager = manager.Config(**({"interval": 2, "keep_latest_k": 2} | config)).build(
            optimizers=self.optimizers,
            lr_schedulers=self.schedule,
            ema=self.average,
            extra_states={"train_state": self, "dataloader": self.loader},
            sd_adapter=SameNames(None, assets),
            base_folder=str(folder),
            **parts,
        )
        torch.manual_seed(10 * seed + dist.get_rank())

    def state_dict(self):
        return {"step": self.step, "note": self.note}

    def load_state_dict(self, state):
        self.step, self.note = state["step"], state["note"]

    def load(self, step=-1):
        assert self.manager.load(step)
        return self

    def train(self, until, ends=False):
        while self.step < until:
            tokens = next(self.loader)
            self.model(tokens, labels=tokens).loss.backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedule.step()
            self.step += 1
            self.average.step(self.step)
            self.manager.save(self.step, last_step=ends and self.step == until)
        return self

    def close(self):
        self.manager.close()
        dist.barrier()
        return self

    def weights(self):
        return described(self.model.state_dict())

    def snapshot(self):
        states = [each.state_dict() for each in (self.optimizers, self.average, self.schedule)]
        return self.step, self.weights(), [described(state) for state in states]


def described(state):
    return describe({k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in state.items()})
