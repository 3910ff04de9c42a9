"""The gated MLP, split by intermediate feature, and the mixture of such MLPs."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from flashcomm import _ops
from flashcomm.context import FC1Context
from flashcomm.layers.base import span_of, split_evenly
from flashcomm.layers.moe import check_ep_size, split_block
from flashcomm.layers.moe_block import check_block
from flashcomm.models.sharder import Sharder, check_projections


class GatedMLP:
    """`gate_proj` and `up_proj` become one `gate_up_proj`."""

    def check(self, block: Any, name: str, sharder: Sharder) -> None:
        check_projections(block, name, "gate_proj", "up_proj", "down_proj")

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        sizes = split_evenly(block.down_proj.in_features, sharder.tp.size)
        spans = [span_of(sizes, rank) for rank in range(len(sizes))]
        block.gate_up_proj = sharder.merge_columns(block, [{"gate_proj": [span], "up_proj": [span]} for span in spans])
        block.down_proj = sharder.split_rows(block.down_proj, sizes)
        block.forward = partial(_forward, block)
        return block


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def _forward(block: Any, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
    both, activation = block.gate_up_proj(x, ctx), block.act_fn
    if both.is_cpu and is_silu(activation) and not (activation._forward_hooks or activation._forward_pre_hooks):
        return block.down_proj(_ops.gate(both), ctx)
    gate, up = both.tensor_split(2, dim=-1)
    return block.down_proj(activation(gate) * up, ctx)


class SparseMoE:
    """The block becomes a `ParallelMoE` around the same router."""

    def check(self, block: Any, name: str, sharder: Sharder) -> None:
        check_ep_size(sharder.tp, sharder.config)
        check_block(block, name)

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        return split_block(block, *sharder)
