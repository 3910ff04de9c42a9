"""The forward of a row-parallel layer that flashcomm serves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_Forward = Callable[[Any, Tensor], Any]


class Claim(NamedTuple):
    """Marks a layer as ours, as its `flashcomm_claim`."""

    group_name: str
    fusion: str
    comm_mode: str


def fused_where_claimed(stock_forward: _Forward) -> _Forward:
    """Wraps `RowParallelLinear.forward`, which is also where vllm-ascend's subclass ends up."""

    def forward(layer: Any, input_: Tensor) -> Any:
        claim = getattr(layer, "flashcomm_claim", None)
        if claim is None or not layer.reduce_results:  # a model may turn this off at any time
            return stock_forward(layer, input_)

        x = input_ if layer.input_is_parallel else input_.chunk(layer.tp_size, -1)[layer.tp_rank]
        y = torch.ops.flashcomm.mm_all_reduce.default(
            as_rows(x),
            layer.weight.t(),
            claim.group_name,
            bias=None if layer.skip_bias_add else layer.bias,  # every rank holds all of it
            fusion=claim.fusion,
            comm_mode=claim.comm_mode,
        )
        if x.dim() != 2:
            y = y.view(*x.shape[:-1], y.shape[1])
        return (y, layer.bias if layer.skip_bias_add else None) if layer.return_bias else y

    return forward


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else torch.atleast_2d(x).flatten(0, -2)
