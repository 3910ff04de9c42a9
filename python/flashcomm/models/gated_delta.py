"""Qwen3.5's gated-delta layers, split by head along with their convolution and recurrent state."""

import itertools
from functools import partial
from typing import Any

from torch import Tensor, nn

from flashcomm.context import FC1Context
from flashcomm.layers.base import check_plain, frozen
from flashcomm.models import delta_rule
from flashcomm.models.heads import DeltaShare, deal_delta_heads, features
from flashcomm.models.rewire import Columns, Output, Rewired
from flashcomm.models.sharder import Sharder, check_projections


class GatedDelta:
    """The four `in_proj_*` become one `in_proj`; what lies between it and `out_proj` stays transformers'."""

    def check(self, block: Any, name: str, sharder: Sharder) -> None:
        check_projections(block, name, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
        check_plain(block.conv1d, nn.Conv1d, f"{name}.conv1d")

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        shares = deal_delta_heads(block.num_v_heads, block.num_k_heads, sharder.tp.size)
        rows = [_rows_of(block, share) for share in shares]
        mine, my_rows, take = shares[sharder.tp.rank], rows[sharder.tp.rank], sharder.reader.take

        block.in_proj = sharder.merge_columns(block, rows)
        block.out_proj = sharder.split_rows(block.out_proj, [len(s.counted) * block.head_v_dim for s in shares])
        block.A_log, block.dt_bias = (frozen(take(p, [mine.value_heads])) for p in (block.A_log, block.dt_bias))
        conv = block.conv1d
        conv.weight = frozen(take(conv.weight, my_rows["in_proj_qkv"]))
        block.conv_dim = conv.in_channels = conv.out_channels = conv.groups = len(conv.weight)
        block.num_k_heads, block.num_v_heads = len(mine.key_heads), len(mine.value_heads)
        block.key_dim, block.value_dim = block.num_k_heads * block.head_k_dim, block.num_v_heads * block.head_v_dim

        edges = itertools.accumulate((sum(map(len, spans)) for spans in my_rows.values()), initial=0)
        block._columns = {name: Columns(*edge) for name, edge in zip(my_rows, itertools.pairwise(edges), strict=True)}
        block._real_columns = None if mine.counted else Columns(0, 0)
        delta_rule.prepare(type(block))
        block.forward = partial(_forward, block)
        return block


def _rows_of(block: Any, share: DeltaShare) -> dict[str, list[range]]:
    """`in_proj_qkv` packs all queries, then all keys, then all values, and so does the convolution."""
    queries, keys = (
        [features(range(head, head + 1), block.head_k_dim, offset) for head in share.key_heads]
        for offset in (0, block.key_dim)
    )
    return {
        "in_proj_qkv": [*queries, *keys, features(share.value_heads, block.head_v_dim, 2 * block.key_dim)],
        "in_proj_z": [features(share.value_heads, block.head_v_dim)],
        "in_proj_b": [share.value_heads],
        "in_proj_a": [share.value_heads],
    }


def _forward(block: Any, hidden_states: Tensor, *args: Any, ctx: FC1Context | None = None, **kwargs: Any) -> Tensor:
    for only_for_attention in ("position_embeddings", "position_ids"):
        kwargs.pop(only_for_attention, None)
    rewired = Rewired(block, {**block._columns, "out_proj": Output(block.out_proj, block._real_columns, ctx)})
    # The copy has no decorator to rename the cache's old keyword.
    forward = type(block).forward if "cache_params" in kwargs else delta_rule.forward_of(type(block))
    return forward(rewired, block.in_proj(hidden_states, ctx), *args, **kwargs)
