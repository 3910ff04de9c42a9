"""A mixture of experts, split inside the experts, across them, or both."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm._group import GroupLike, GroupInfo, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.context import FC1Context, check_sharded
from flashcomm.layers.base import (
    ParallelLayer,
    PlannedCall,
    check_plain,
    check_unhooked,
    planned_sum,
    span_of,
    split_evenly,
)
from flashcomm.layers.quantization import KeepsScales, prepare_weight
from flashcomm.layers.shares import Reader


class _Experts(KeepsScales):
    gate_up_scale: Tensor | None
    down_scale: Tensor | None

    def __init__(self, gate_up: Tensor, down: Tensor, first: int, config: Config) -> None:
        super().__init__()
        if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            raise ValueError(
                f"ParallelMoE: gate_up is {list(gate_up.shape)} and down is {list(down.shape)}, "
                "but they must be [experts, 2 * inner, hidden] and [experts, hidden, inner]"
            )
        self.first = first
        self.gate_up_proj, gate_up_scale = prepare_weight(gate_up, config)
        self.down_proj, down_scale = prepare_weight(down, config)
        self.register_buffer("gate_up_scale", gate_up_scale)
        self.register_buffer("down_scale", down_scale)

    def forward(self, x: Tensor, scale: Tensor | None, choices: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        own = self.gate_up_proj, self.gate_up_scale, self.down_proj, self.down_scale
        return _ops.experts(x, scale, choices, weights, *own, self.first, dtype)

    def extra_repr(self) -> str:
        return f"{len(self.down_proj)} from number {self.first}, {self.down_proj.shape[2]} inner features each"


class _Routed(NamedTuple):
    """Tokens, with all that the experts need to know of them. Each field has a row for each token."""

    x: Tensor
    scale: Tensor | None
    choices: Tensor
    weights: Tensor
    shared_weight: Tensor | None


class ParallelMoE(ParallelLayer):
    """SiLU-gated experts, of which each rank holds some, or a part of each. Their results are reduced once.

    Args:
        router: Takes `[tokens, hidden]`, and returns `(..., weights, choices)`, both `[tokens, top_k]`, as
            transformers' routers do. It is the same on all ranks, and is never quantised.
        gate_up: This rank's `[experts, 2 * inner, hidden]`: its gate rows, then the matching up rows.
        down: This rank's `[experts, hidden, inner]`.
        group: A process group or 1-D device mesh; the default is the world.
        first_expert: The number of this rank's first expert.
        shared: This rank's `(gate_up, down)` part of an expert that takes every token, without the first dimension.
        shared_gate: Takes `[tokens, hidden]` to `[tokens, 1]`, whose sigmoid weighs the shared expert.
        config: The default is `Config.from_env()`.
    """

    def __init__(
        self,
        router: nn.Module,
        gate_up: Tensor,
        down: Tensor,
        group: GroupLike | GroupInfo = None,
        *,
        first_expert: int = 0,
        shared: tuple[Tensor, Tensor] | None = None,
        shared_gate: nn.Module | None = None,
        config: Config | None = None,
    ) -> None:
        super().__init__(group, config)
        if shared is None and shared_gate is not None:
            raise ValueError("ParallelMoE: there is a shared_gate, but no shared expert for it to weigh")
        self._keep_dtype_of(down)
        self.gate = router
        self.experts = _Experts(gate_up, down, first_expert, self._config)
        self.shared_expert = None if shared is None else _Experts(shared[0][None], shared[1][None], 0, self._config)
        self.shared_expert_gate = shared_gate
        self.requires_grad_(False)

    @classmethod
    def from_module(cls, block: nn.Module, group: GroupLike = None, *, config: Config | None = None) -> "ParallelMoE":
        """Copies this rank's share of the experts of a transformers Qwen MoE block, and takes over its router.

        The experts are dealt out to `config.ep_size` sets of ranks, and each is split among the ranks of its set.
        The shared expert is split among all.
        """
        tp, config = group_info(group), config_or_default(config)
        check_block(block, "block", tp, config)
        return split_block(block, tp, config, Reader())

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` and the result are both whole, or both this rank's `[local_tokens, hidden]` if `ctx` is enabled."""
        return self._run(x, ctx)

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp, hidden = self._tp, self.experts.down_proj.shape[1]
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"ParallelMoE: x is {list(x.shape)}, but its last dimension must be {hidden}")
        rows = x.reshape(math.prod(x.shape[:-1]), hidden)
        if not self._shards_tokens(ctx):
            partial = self._partial(self._route(rows), x.dtype)
            return _ops.all_reduce(partial, tp.name, group_size=tp.size).view(x.shape)
        check_sharded(rows, ctx)
        # Each rank routes its own tokens and tells the others, so no two can route a token differently.
        routed = _Routed(*_ops.gather_together(self._route(rows), tp, ctx.num_tokens))
        return _ops.reduce_scatter(self._partial(routed, x.dtype), tp.name, tp.size, align=ctx.align)

    def _route(self, x: Tensor) -> _Routed:
        *_, weights, choices = self.gate(x)
        shared_weight = None if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid()
        x, scale = _ops.quantize(x) if self._config.quantization else (x, None)
        return _Routed(x, scale, choices.long(), weights, shared_weight)

    def _partial(self, routed: _Routed, dtype: torch.dtype) -> Tensor:
        x, scale, choices, weights, shared_weight = routed
        total = self.experts(x, scale, choices, weights, dtype)
        if self.shared_expert is not None:
            weight = weights.new_ones(x.shape[0], 1) if shared_weight is None else shared_weight
            total = total + self.shared_expert(x, scale, choices.new_zeros(x.shape[0], 1), weight, dtype)
        return total.to(dtype)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall:
        return planned_sum(self._like, self.experts.down_proj.shape[1], ctx)


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def check_block(block: Any, name: str, tp: GroupInfo, config: Config) -> None:
    """Refuses a transformers MoE block that `split_block` would not reproduce."""
    if type(block).__name__ not in ("Qwen3MoeSparseMoeBlock", "Qwen3_5MoeSparseMoeBlock"):
        raise ValueError(f"{name} is a {type(block).__name__}, not the MoE block of Qwen3-MoE or Qwen3.5-MoE")
    if tp.size % config.ep_size:
        raise ValueError(f"ep_size is {config.ep_size}, which does not divide the group's {tp.size} ranks")
    check_unhooked(block, name)
    for part in ("experts", "shared_expert") if hasattr(block, "shared_expert") else ("experts",):
        module = getattr(block, part)
        if type(module).__module__ != type(block).__module__:
            raise ValueError(f"{name}.{part} is a {type(module).__name__}; merge adapters into the weights first")
        if not is_silu(module.act_fn):
            raise ValueError(f"{name}.{part} uses {type(module.act_fn).__name__}, but experts must use SiLU")
        check_unhooked(module, f"{name}.{part}")
    if hasattr(block, "shared_expert"):
        for projection in ("gate_proj", "up_proj", "down_proj"):
            check_plain(getattr(block.shared_expert, projection), nn.Linear, f"{name}.shared_expert.{projection}")


def split_block(block: Any, tp: GroupInfo, config: Config, reader: Reader) -> ParallelMoE:
    count, _, inner = block.experts.down_proj.shape
    set_size = tp.size // config.ep_size
    experts = span_of(split_evenly(count, config.ep_size), tp.rank // set_size)
    gate = span_of(split_evenly(inner, set_size), tp.rank % set_size)
    up = range(inner + gate.start, inner + gate.stop)
    gate_up = reader.stack(block.experts.gate_up_proj, experts, [gate, up], dim=1)
    down = reader.stack(block.experts.down_proj, experts, [gate], dim=2)

    shared = None
    if mlp := getattr(block, "shared_expert", None):
        span = span_of(split_evenly(mlp.down_proj.in_features, tp.size), tp.rank)
        both = reader.join([(mlp.gate_proj.weight, span), (mlp.up_proj.weight, span)])
        shared = both, reader.take(mlp.down_proj.weight, [span], dim=1)
    shared_gate = getattr(block, "shared_expert_gate", None)
    options: dict[str, Any] = {"first_expert": experts.start, "shared": shared, "shared_gate": shared_gate}
    return ParallelMoE(block.gate, gate_up, down, tp, config=config, **options)
