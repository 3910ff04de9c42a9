"""A mixture of experts, split inside the experts, across them, or both."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm._group import GroupInfo, GroupLike, current_device, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.context import FC1Context, check_sharded
from flashcomm.layers.base import PlannedCall, from_first_rank, planned_sum, sum_type
from flashcomm.layers.loadable import Device, LoadableLayer, check_sizes, meta_tensor
from flashcomm.layers.moe_block import check_block
from flashcomm.layers.partition import Partition, features
from flashcomm.layers.reader import Reader
from flashcomm.quantization import KeepsScales, Scheme, Shard
from flashcomm.quantization.scheme import held_name


class LocalExperts(KeepsScales):
    """One rank's SiLU-gated experts, or its part of each, numbered from `first`."""

    gate_up_proj: Tensor
    down_proj: Tensor
    down_in_features: int  # each one's inner features on this rank
    _scheme: Scheme
    total = 0  # how many experts the router chooses from, once that is known; an NPU's routing needs it

    def __init__(self, gate_up: Tensor, down: Tensor, first: int, scheme: Scheme) -> None:
        super().__init__()
        if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            raise ValueError(
                f"ParallelMoE: gate_up is {list(gate_up.shape)} and down is {list(down.shape)}, "
                "but they must be [experts, 2 * inner, hidden] and [experts, hidden, inner]"
            )
        self.first = first
        scheme.hold(gate_up).give_to(self, "gate_up")
        scheme.hold(down).give_to(self, "down")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("act_fn", "_apply_gate"):
            raise RuntimeError(f"these experts run in a SiLU-gated kernel; set {name} before the model is split")
        super().__setattr__(name, value)

    def forward(self, x: Tensor, scale: Tensor | None, choices: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        return self._scheme.experts(self, x, scale, choices, weights, dtype)

    def destination(self, name: str, expert: int, projection: str) -> tuple[Tensor, int]:
        held = getattr(self, held_name(name, "down" if projection == "down" else "gate_up"))[expert - self.first]
        return held, self.down_in_features if projection == "up" else 0

    def extra_repr(self) -> str:
        return f"{len(self.down_proj)} from number {self.first}, {self.down_in_features} inner features each"


class _Routed(NamedTuple):
    """Tokens, with all that the experts need to know of them. Each field has a row for each token."""

    x: Tensor
    scale: Tensor | None
    choices: Tensor
    weights: Tensor
    shared_weight: Tensor | None


class ParallelMoE(LoadableLayer):
    """SiLU-gated experts, of which each rank holds some, or a part of each. Their results are reduced once.

    All ranks must call the constructor together: it checks that between them they hold every expert.

    Args:
        router: Takes `[tokens, hidden]`, and returns `(..., weights, choices)`, both `[tokens, top_k]`. It is the
            same on all ranks, and is never quantised.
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
        self.experts = LocalExperts(gate_up, down, first_expert, self._scheme)
        self.shared_expert = None if shared is None else LocalExperts(shared[0][None], shared[1][None], 0, self._scheme)
        self.shared_expert_gate = shared_gate
        self.requires_grad_(False)
        # Only flashcomm itself passes a GroupInfo, and it deals out all the experts by rule.
        self._experts_held = None if isinstance(group, GroupInfo) else _count_experts(self.experts, self._tp)
        self.experts.total = self._experts_held or 0
        if self.shared_expert is not None:
            self.shared_expert.total = 1

    @classmethod
    def from_module(cls, block: nn.Module, group: GroupLike = None, *, config: Config | None = None) -> "ParallelMoE":
        """Copies this rank's share of the experts of an MoE block, such as Qwen3-MoE's, and takes over its router.

        The experts are dealt out to `config.ep_size` sets of ranks, and each is split among the ranks of its set.
        The shared expert is split among all. A block that computes anything else than this layer would is refused.
        All ranks must call it together. If their blocks differ, the layer refuses to run until it is loaded.
        """
        check_block(block, "block")
        layer = split_block(block, group_info(group), config_or_default(config), Reader())
        layer._compare_source(block)
        return layer

    @classmethod
    def from_sizes(
        cls,
        router: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        group: GroupLike = None,
        *,
        shared_intermediate_size: int | None = None,
        shared_gate: nn.Module | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        config: Config | None = None,
    ) -> "ParallelMoE":
        """A layer of these whole sizes, split as by `from_module`, to be filled by `load_weight`.

        A shard id is `(expert, projection)`: the expert's number or `"shared"`, and `"gate"`, `"up"` or `"down"`.
        `router` and `shared_gate` are taken as they are.
        """
        check_sizes(num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size)
        tp, config = group_info(group), config_or_default(config)
        own, inner = Partition.of(tp, config).experts(num_experts, intermediate_size, config.ep_size)

        def weights(span: range, *lead: int) -> tuple[Tensor, Tensor]:
            gate_up = meta_tensor(*lead, 2 * len(span), hidden_size, dtype=dtype)
            return gate_up, meta_tensor(*lead, hidden_size, len(span), dtype=dtype)

        shards: dict[Hashable, Shard] = {}
        shared = None
        for expert in range(num_experts):
            shards |= _expert_shards(expert, hidden_size, intermediate_size, inner if expert in own else None)
        if shared_intermediate_size is not None:
            check_sizes(shared_intermediate_size=shared_intermediate_size)
            span = Partition.of(tp, config).features(shared_intermediate_size).own
            shards |= _expert_shards("shared", hidden_size, shared_intermediate_size, span)
            shared = weights(span)
        options: dict[str, Any] = {"first_expert": own.start, "shared": shared, "shared_gate": shared_gate}
        layer = cls(router, *weights(inner, len(own)), tp, config=config, **options)
        layer._allocate(shards, device, *(child for child in layer.children() if isinstance(child, LocalExperts)))
        layer._experts_held = layer.experts.total = num_experts
        return layer

    def _destination(self, name: str, shard_id: Any) -> tuple[Tensor, int]:
        expert, projection = shard_id
        if self.shared_expert is not None and expert == "shared":
            return self.shared_expert.destination(name, 0, projection)
        return self.experts.destination(name, expert, projection)

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` and the result are both whole, or both this rank's `[local_tokens, hidden]` if `ctx` is enabled."""
        return self._run(x, ctx)

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp, down = self._tp, self.experts.down_proj
        hidden, dtype = down.shape[1], x.dtype
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"ParallelMoE: x is {list(x.shape)}, but its last dimension must be {hidden}")
        if dtype != down.dtype and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type):
            dtype = self._like.dtype
        sum_dtype = sum_type(x)
        rows = x.reshape(math.prod(x.shape[:-1]), hidden)
        if self._shards_tokens(ctx):
            check_sharded(rows, ctx)
            # Each rank routes its own tokens and tells the others, so no two can route a token differently.
            routed = _Routed(*_ops.gather_together(self._route(rows, dtype), tp, ctx.num_tokens))
            partial = self._partial(routed, dtype).to(sum_dtype)
            y = _ops.reduce_scatter(partial, tp.name, tp.size, align=ctx.align, wire=self._config.wire)
        else:
            values, scale, *route = self._route(rows, dtype)
            partial = self._partial(_Routed(values, scale, *from_first_rank(route, tp)), dtype).to(sum_dtype)
            y = _ops.all_reduce(partial, tp.name, group_size=tp.size, wire=self._config.wire).view(x.shape)
        return y if sum_dtype == x.dtype else y.to(x.dtype)

    def _route(self, x: Tensor, dtype: torch.dtype) -> _Routed:
        *_, weights, choices = self.gate(x)
        shared_weight = None if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid()
        x, scale = self._scheme.quantize_input(x if x.dtype == dtype else x.to(dtype))
        return _Routed(x, scale, choices.long(), weights, shared_weight)

    def _partial(self, routed: _Routed, dtype: torch.dtype) -> Tensor:
        """This rank's part of the result, in float32."""
        x, scale, choices, weights, shared_weight = routed
        if (held := self._experts_held) is not None and x.device.type == "npu":
            # To raise, the host would have to read the choices. A token sent to no rank's expert becomes NaN instead.
            choices, weights = choices.clamp(max=held - 1), weights.masked_fill(choices >= held, math.nan)
        elif held is not None:
            message = f"ParallelMoE: the router chose an expert that no rank holds; the ranks hold 0 to {held - 1}"
            torch._assert_async((choices.cpu() < held).all(), message + ", so check each one's first_expert")
        total = self.experts(x, scale, choices, weights, dtype)
        if self.shared_expert is not None:
            weight = weights.new_ones(x.shape[0], 1) if shared_weight is None else shared_weight
            total += self.shared_expert(x, scale, choices.new_zeros(x.shape[0], 1), weight, dtype)
        return total

    def _planned_call(self, ctx: FC1Context) -> PlannedCall:
        return planned_sum(self._like.to(sum_type(self._like)), self.experts.down_proj.shape[1], ctx, self._config.wire)


def _count_experts(experts: LocalExperts, tp: GroupInfo) -> int:
    """How many experts the ranks hold between them, if that is all of each from number 0 on. Collective."""
    count, inner = len(experts.down_proj), experts.down_in_features
    mine = torch.tensor([experts.first, experts.first + count, inner], device=current_device(tp.device_type))
    held = [(range(first, stop), inner) for first, stop, inner in _ops.stack_ranks(mine, tp).tolist()]
    total = max((span.stop for span, _ in held if span), default=0)
    widths = {sum(inner for span, inner in held if expert in span) for expert in range(total)}
    if len(widths) != 1 or min(span.start for span, _ in held) < 0:
        raise ValueError(
            f"ParallelMoE: the ranks hold experts {[span for span, _ in held]} with {[inner for _, inner in held]} "
            "inner features, but between them must hold each expert exactly once, from number 0; check first_expert"
        )
    return total


def _expert_shards(expert: int | str, hidden: int, inner: int, span: range | None) -> dict[Hashable, Shard]:
    """The shards of one expert, of which this rank holds the inner features in `span`, or nothing."""
    outer, span = (range(0), range(0)) if span is None else (range(hidden), span)
    gate = Shard((inner, hidden), span, outer)
    return {(expert, "gate"): gate, (expert, "up"): gate, (expert, "down"): Shard((hidden, inner), outer, span)}


def split_block(block: Any, tp: GroupInfo, config: Config, reader: Reader) -> ParallelMoE:
    """This rank's share of a block that `check_block` would accept. It runs nothing, and talks to no other rank."""
    count, _, inner = block.experts.down_proj.shape
    partition, reader = Partition.of(tp, config), reader.for_layer(config)
    experts, gate = partition.experts(count, inner, config.ep_size)
    gate_up = reader.stack(block.experts.gate_up_proj, experts, [gate, features(gate, offset=inner)], dim=1)
    down = reader.stack(block.experts.down_proj, experts, [gate], dim=2)

    shared = None
    if mlp := getattr(block, "shared_expert", None):
        span = partition.features(mlp.down_proj.in_features).own
        both = reader.join([(mlp.gate_proj.weight, span), (mlp.up_proj.weight, span)])
        shared = both, reader.take(mlp.down_proj.weight, [span], dim=1)
    shared_gate = getattr(block, "shared_expert_gate", None)
    options: dict[str, Any] = {"first_expert": experts.start, "shared": shared, "shared_gate": shared_gate}
    layer = ParallelMoE(block.gate, gate_up, down, tp, config=config, **options)
    layer.experts.total = count
    return layer
