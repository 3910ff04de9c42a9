"""A mixture-of-experts block: its routed experts and its shared ones."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from flashcomm.context import FC1Context
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.mixins import mix_in
from flashcomm.hf.prequantized import StoredExperts, needs_exact_wire, stacking, stored_of
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import is_norm
from flashcomm.hf.styles.experts import Experts
from flashcomm.hf.styles.mlp import MLP
from flashcomm.hf.styles.one_route import take_first_ranks_result, take_first_ranks_route
from flashcomm.layers.moe import ParallelMoE, split_block
from flashcomm.layers.reader import Reader

_ROUTERS = ("gate", "router", "shared_expert_gate")


class MoE:
    """The block's own forward runs, with the router whole on every rank.

    If all that it does is weigh and add the experts' results, the ranks sum its output, once. Otherwise they sum the
    output of each part.
    """

    def __init__(self, block: nn.Module, experts: Experts, shared: list[MLP], is_linear: bool) -> None:
        self.block, self.experts, self.shared = block, experts, shared
        parts = [experts.module, *(mlp.block for mlp in shared)]
        others = [child for name, child in block.named_children() if name not in _ROUTERS and child not in parts]
        self.sums_once = is_linear and not any(is_norm(child) or list(child.parameters()) for child in others)
        rows = [getattr(mlp.block, mlp.row) for mlp in shared if self.sums_once]
        self.exact_wire = needs_exact_wire([parts[0], *rows])
        self.description = experts.description + ("; the shared expert by intermediate feature" if shared else "")

    def apply(self, splitter: Splitter) -> None:
        experts = _split_experts(self.experts, splitter)
        for mlp in self.shared:
            mlp.split_weights(splitter, reduce=not self.sums_once)
            splitter.add_edges(mlp.block, "summed", outermost=False)
        if not self.sums_once:
            splitter.add_edges(
                experts, "partial", outermost=False, exact_wire=self.exact_wire, dtype=self.experts.dtype
            )
            take_first_ranks_result(self.block, splitter.tp)  # it may make more of its own choices
        splitter.add_edges(
            self.block, "partial" if self.sums_once else "whole", exact_wire=self.exact_wire, dtype=self.experts.dtype
        )


class LooseExperts:
    """Experts that a layer calls itself, with no block around them."""

    def __init__(self, experts: Experts) -> None:
        self.experts, self.block, self.description = experts, experts.module, experts.description
        self.exact_wire = needs_exact_wire([experts.module])

    def apply(self, splitter: Splitter) -> None:
        experts = _split_experts(self.experts, splitter)
        splitter.add_edges(experts, "partial", outermost=False, exact_wire=self.exact_wire, dtype=self.experts.dtype)


class ProvenMoE:
    """A block that a probe has shown to equal `ParallelMoE` becomes one. Under FC1 each rank routes its own tokens."""

    def __init__(self, layer: nn.Module, name: str, description: str) -> None:
        self.layer, self.name, self.description = layer, name, description

    @staticmethod
    def has_one_scheme(block: Any) -> bool:
        """Whether a checkpoint has quantised none of the block's experts, or all as `ParallelMoE` would."""
        stored, shared = stored_of(block.experts), _stored_shared(block)
        return bool(stacking(stored, *shared)) if stored else not any(any(each.layers) for each in shared)

    def apply(self, splitter: Splitter) -> None:
        block = getattr(self.layer, self.name)
        if stored_of(block.experts):
            moe = _read_stored(block, splitter)
        else:
            moe = split_block(block, splitter.tp, splitter.config, splitter.reader)
        mix_in(moe, _InModel)._pass = splitter.state
        setattr(self.layer, self.name, moe)


def _split_experts(style: Experts, splitter: Splitter) -> nn.Module:
    experts = style.split_weights(splitter)
    if style.takes_every_token:
        take_first_ranks_result(style.parent.router, splitter.tp)  # type: ignore[arg-type]
    else:
        take_first_ranks_route(experts, splitter.tp)
    return experts


def _stored_shared(block: Any) -> list[StoredExperts]:
    """The shared expert, if there is one. A layer that is not quantised is None."""
    if (mlp := getattr(block, "shared_expert", None)) is None:
        return []
    return [StoredExperts(*([stored_of(linear)] for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))]


def _read_stored(block: Any, splitter: Splitter) -> ParallelMoE:
    tp, config = splitter.tp, dataclasses.replace(splitter.config, quantization=stacking(stored_of(block.experts)))
    moe = split_block(block, tp, config, Reader())  # on the meta device
    moe._keep_dtype_of(splitter.like)
    count, _, inner = block.experts.down_proj.shape
    share = splitter.partition.experts(count, inner, config.ep_size)
    splitter.stored.fill_experts(moe.experts, stored_of(block.experts), *share)
    if moe.shared_expert is not None:
        span = splitter.partition.features(block.shared_expert.down_proj.in_features).own
        splitter.stored.fill_experts(moe.shared_expert, _stored_shared(block)[0], range(1), span)
    return moe


class _InModel(nn.Module):
    """Mixed into a `ParallelMoE` that a transformers layer calls, and so without a context."""

    _pass: ForwardPass

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Any:
        return super().forward(x, self._pass.ctx if ctx is None else ctx)
