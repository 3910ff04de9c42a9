"""Attention, split by head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm.context import FC1Context
from flashcomm.models.heads import deal_heads, features
from flashcomm.models.rewire import Columns, Output, Rewired, with_global
from flashcomm.models.sharder import Sharder, check_projections


class Attention:
    """`q_proj`, `k_proj` and `v_proj` become one `qkv_proj`; what lies between it and `o_proj` stays transformers'."""

    def check(self, block: Any, name: str, sharder: Sharder) -> None:
        check_projections(block, name, "q_proj", "k_proj", "v_proj", "o_proj")

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        width = block.head_dim
        heads, kv_heads = block.o_proj.in_features // width, block.k_proj.out_features // width
        q_width = block.q_proj.out_features // heads  # in Qwen3.5 each head's query is followed by its gate
        shares = deal_heads(heads, kv_heads, sharder.tp.size)
        mine = shares[sharder.tp.rank]

        rows = [
            {
                "q_proj": [features(share.heads, q_width)],
                "k_proj": [features(share.kv_heads, width)],
                "v_proj": [features(share.kv_heads, width)],
            }
            for share in shares
        ]
        block.qkv_proj = sharder.merge_columns(block, rows)
        block.o_proj = sharder.split_rows(block.o_proj, [len(share.heads) * width for share in shares])
        block.num_key_value_groups = mine.group_size

        q, kv = len(mine.heads) * q_width, len(mine.kv_heads) * width
        block._columns = {
            "q_proj": Columns(0, q, mine.blanks_before * q_width, mine.blanks_after * q_width),
            "k_proj": Columns(q, q + kv),
            "v_proj": Columns(q + kv, q + 2 * kv),
        }
        real = features(range(len(mine.heads)), width, mine.blanks_before * width)
        block._real_columns = Columns(real.start, real.stop) if mine.blanks_before or mine.blanks_after else None
        block._first_head, block._head_counts = mine.blanks_before, [len(share.heads) for share in shares]
        block.forward = partial(_forward, block)
        return block


def _forward(block: Any, hidden_states: Tensor, *args: Any, ctx: FC1Context | None = None, **kwargs: Any) -> Any:
    rewired = Rewired(block, {**block._columns, "o_proj": Output(block.o_proj, block._real_columns, ctx)})
    forward = type(block).forward
    # The one decorator only renames the cache's old keyword, and the compiler fuses the rotation by itself.
    if hidden_states.is_cpu and "past_key_values" not in kwargs and not torch.compiler.is_compiling():
        forward = with_global(forward, "apply_rotary_pos_emb", _rotate_both)
    return forward(rewired, block.qkv_proj(hidden_states, ctx), *args, **kwargs)


def _rotate_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' `apply_rotary_pos_emb` in two ops instead of sixteen."""
    if cos.dtype != q.dtype:
        cos, sin = cos.to(q.dtype), sin.to(q.dtype)
    return _ops.rotate(q, cos, sin), _ops.rotate(k, cos, sin)


def whole_attention(block: Any, weights: Tensor) -> Tensor:
    """The attention weights of all heads, from this rank's `[batch, heads, queries, keys]`."""
    tp, counts = block.o_proj._tp, block._head_counts
    return _ops.join_shards(weights.narrow(1, block._first_head, counts[tp.rank]), 1, counts, tp)
