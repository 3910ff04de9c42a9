"""Blocks for the tests of the layers, and ways to run and watch them."""

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from flashcomm import ColumnParallelLinear, Config, RowParallelLinear, build_context, gather_sequence, shard_sequence
from reference import randn


class Block(nn.Module):
    """A column + row block with a residual, beside the float64 layers that it was cut from."""

    def __init__(self, group, config, width=24, inner=50, dtype=torch.float32, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        up, down = nn.Linear(width, inner, dtype=dtype), nn.Linear(inner, width, dtype=dtype)
        self.group, self.config = group, config
        self.up = ColumnParallelLinear.from_linear(up, group, config=config).to(device)
        self.down = RowParallelLinear.from_linear(down, group, config=config).to(device)
        whole = nn.Sequential(up, nn.ReLU(), down).double().requires_grad_(False)
        self.expected = lambda x: (x.double() + whole(x.double())).to(dtype)

    def forward(self, x):
        ctx = build_context(x.shape[:-1], self.group, config=self.config)
        x = shard_sequence(x, ctx)
        return gather_sequence(x + self.down(self.up(x, ctx).relu(), ctx), ctx)


def block_of(family, **overrides):
    """One MoE block of transformers', with 5 random experts of 7 features."""
    sizes = {"hidden_size": 36, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 7}
    experts = {"num_experts": 5, "num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
    settings = {**sizes, **experts, "shared_expert_intermediate_size": 11, "num_hidden_layers": 1, **overrides}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(family, **settings), experts_implementation="eager"
        )
    block = model.layers[0].mlp.to_empty(device="cpu").eval().requires_grad_(False)
    for seed, tensor in enumerate(block.state_dict().values()):
        tensor.copy_(0.2 * randn(*tensor.shape, seed=seed))
    return block


class Collectives(TorchDispatchMode):
    """Records the name and the input's type of each public op."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        library, name = str(function).split(".")[:2]
        if library == "flashcomm" and not name.startswith("_"):
            self.calls.append((name, args[0].dtype))
        return function(*args, **kwargs or {})


def run(layer, x, fc1, group=None):
    ctx = build_context(x.shape[:-1], group, config=Config(fc1=fc1))
    return gather_sequence(layer(shard_sequence(x, ctx), ctx), ctx)
