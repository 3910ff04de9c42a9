"""Qwen3 as an inference engine writes it: built from sizes, then loaded a tensor at a time.

torchrun --nproc-per-node 3 examples/engine_block.py
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

import flashcomm
from flashcomm import (
    Config,
    FC1Context,
    MergedColumnParallelLinear,
    ParallelLMHead,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)

# Where the projections that a checkpoint stores apart go: the merged layer, and the shard id.
MERGED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


def rotate(x: Tensor, theta: float) -> Tensor:
    """The rotary embedding of `[batch, heads, length, head_size]`, from position 0."""
    length, size = x.shape[-2:]
    angles = torch.outer(torch.arange(length), theta ** (-torch.arange(0, size, 2) / size)).to(x.device)
    cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, sizes: Any, config: Config) -> None:
        super().__init__()
        hidden, heads, bias = sizes.hidden_size, sizes.num_attention_heads, sizes.attention_bias
        self.head_size, self.theta = sizes.head_dim, sizes.rope_parameters["rope_theta"]
        self.qkv_proj = QKVParallelLinear(
            hidden, self.head_size, heads, sizes.num_key_value_heads, bias=bias, config=config
        )
        self.o_proj = RowParallelLinear.from_sizes(
            heads * self.head_size, hidden, bias=bias, shard_sizes=self.qkv_proj.query_shard_sizes, config=config
        )
        self.q_norm, self.k_norm = (nn.RMSNorm(self.head_size, sizes.rms_norm_eps) for _ in "qk")

    def forward(self, x: Tensor, ctx: FC1Context) -> Tensor:
        parts = self.qkv_proj(x, ctx).split(self.qkv_proj.output_partition_sizes, -1)  # all tokens, this rank's heads
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in parts)
        q, k = rotate(self.q_norm(q), self.theta), rotate(self.k_norm(k), self.theta)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2), ctx)


class MLP(nn.Module):
    def __init__(self, sizes: Any, config: Config) -> None:
        super().__init__()
        hidden, inner = sizes.hidden_size, sizes.intermediate_size
        self.gate_up_proj = MergedColumnParallelLinear(hidden, [inner, inner], config=config)
        self.down_proj = RowParallelLinear.from_sizes(inner, hidden, config=config)

    def forward(self, x: Tensor, ctx: FC1Context) -> Tensor:
        gate, up = self.gate_up_proj(x, ctx).split(self.gate_up_proj.output_partition_sizes, -1)
        return self.down_proj(silu(gate) * up, ctx)


class DecoderLayer(nn.Module):
    def __init__(self, sizes: Any, config: Config) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(sizes, config), MLP(sizes, config)
        self.input_layernorm = nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)

    def forward(self, x: Tensor, ctx: FC1Context) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), ctx)
        return x + self.mlp(self.post_attention_layernorm(x), ctx)


class Qwen3(nn.Module):
    """`sizes` is the model's config. This is the prefill alone: an engine adds its KV cache in `Attention`."""

    def __init__(self, sizes: Any, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = VocabParallelEmbedding(sizes.vocab_size, sizes.hidden_size, config=config)
        self.layers = nn.ModuleList(DecoderLayer(sizes, config) for _ in range(sizes.num_hidden_layers))
        self.norm = nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.lm_head = ParallelLMHead(sizes.vocab_size, sizes.hidden_size, config=config)
        if sizes.tie_word_embeddings:
            self.lm_head.tie_weights(self.embed_tokens)
        self.requires_grad_(False)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for key, tensor in tensors:
            *path, last, name = key.removeprefix("model.").split(".")
            last, shard_id = MERGED.get(last, (last, None))
            module: Any = self.get_submodule(".".join([*path, last]))
            if isinstance(module, nn.RMSNorm):
                module.weight.copy_(tensor)
            else:
                module.load_weight(name, tensor, shard_id)

    def forward(self, ids: Tensor) -> Tensor:
        ctx = flashcomm.build_context(ids.shape, config=self.config)
        x = self.embed_tokens(ids, ctx)  # under FC1, only this rank's tokens from here to the head
        for layer in self.layers:
            x = layer(x, ctx)
        return self.lm_head(self.norm(x), ctx)


def main() -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
    sizes = AutoConfig.for_model(
        "qwen3", vocab_size=1000, hidden_size=96, intermediate_size=250, num_hidden_layers=2, **heads
    )
    reference, ids = AutoModelForCausalLM.from_config(sizes), torch.randint(1000, (1, 301))

    model = Qwen3(sizes, Config.from_env())
    model.load_weights(reference.state_dict().items())
    torch.testing.assert_close(model(ids), reference(ids).logits)
    if dist.get_rank() == 0:
        print(f"the logits equal transformers'\n{flashcomm.explain(model, ids.shape)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
