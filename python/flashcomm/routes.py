"""`explain`: which route a call or a model takes, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm._group import group_info
from flashcomm.context import FC1Context, build_context
from flashcomm.hf.decoder import Layer
from flashcomm.hf.report import describe_blocks, describe_fast_route, find_decoder, summarize
from flashcomm.layers.base import ParallelLayer, PlannedCall


@dataclass(frozen=True)
class Route:
    """How one call of an op runs."""

    op: str
    backend: str  # "shm", "ucx", "c10d" or "ascend"
    backend_reason: str
    fused: bool
    reason: str
    comm_mode: str | None  # what a fused Ascend op is launched with; None leaves it to torch_npu
    wire: str = "exact"  # the form in which partial results travel
    wire_reason: str = ""  # why that is exact, if int8 was asked for

    def __str__(self) -> str:
        how = ("fused" if self.fused else "unfused") + (f" ({self.comm_mode})" if self.comm_mode else "")
        how += "" if self.wire == "exact" else f", {self.wire} on the wire"
        why_exact = f"; the wire stays exact, as {self.wire_reason}" if self.wire_reason else ""
        return f"{self.op} on {self.backend}, {how}: {self.reason}{why_exact}"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it for a summary."""

    routes: dict[str, Route]  # by op name for a call; by module name for a model, whose silent layers are left out
    context: FC1Context | None = None  # for a model
    blocks: dict[str, str] = field(default_factory=dict)  # how each block of a model is split, or why it stays whole
    layers: dict[str, str] = field(default_factory=dict)  # whether each decoder layer takes the fast route, or why not
    overlap: bool = False  # whether a model's pass is cut into parts
    overlap_reason: str = ""
    shares: tuple[int, ...] = ()  # in proportion to which a model is dealt, by rank

    def __str__(self) -> str:
        lines = list(dict.fromkeys(f"back end {r.backend}: {r.backend_reason}" for r in self.routes.values()))
        if self.context is None:
            return "\n".join(lines + [str(route) for route in self.routes.values()])
        ctx = self.context
        lines.append(f"FC1 {'on' if ctx.enabled else 'off'} for tokens of shape {list(ctx.shape)}: {ctx.reason}")
        if len(set(self.shares)) > 1:
            lines.append(f"shares: {', '.join(f'{share / sum(self.shares):.0%}' for share in self.shares)}")
        if self.overlap_reason:
            lines.append(f"overlap {'on' if self.overlap else 'off'}: {self.overlap_reason}")
        alike = Counter((name.rpartition(".")[2] or "layer", route) for name, route in self.routes.items())
        lines += [f"{count} x {name}: {route}" for (name, route), count in alike.items()]
        return "\n".join(lines + summarize(self.blocks) + summarize(self.layers))


def explain(target: str | nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Says which route runs and why. It runs nothing and talks to no other rank.

    `explain(op_name, x, w=None, group=None, **keywords)` explains one call; the keywords are the op's own.

    `explain(module, tokens=1, *, is_prefill=None)` explains every parallel layer of a module. `tokens` is a count, a
    `(batch, length)` or an `FC1Context`; a length of 1 is taken for decode unless `is_prefill` says otherwise.
    """
    if isinstance(target, str):
        return Explanation({target: _route(target, *args, **kwargs)})
    if isinstance(target, nn.Module) and (name := vars(target).get("_flashcomm_name")) is not None:
        ranks: Any = target._flashcomm_ranks  # with no launcher, only they have the parallel layers
        return ranks.on_ranks(target, _explain_part, (name, args, kwargs))[0]
    if isinstance(target, nn.Module):
        return _explain_module(target, *args, **kwargs)
    raise TypeError(f"explain takes an op's name, such as 'mm_all_reduce', or a module, not {type(target).__name__}")


def _explain_part(model: nn.Module, name: str, args: Any, kwargs: Any) -> Explanation:
    return _explain_module(model.get_submodule(name), *args, **kwargs)


def _route(op: str, x: Tensor, *args: Any, **keywords: Any) -> Route:
    """`args` are the op's own tensors after `x`, and then the group."""
    names = ["w"] * (op.startswith("mm_") or not op.endswith("_norm")) + ["residual", "weight"] * op.endswith("_norm")
    if len(args) > len(names) + 1:
        raise TypeError(f"explaining {op} takes x, {', '.join(names)} and the group; the rest are keywords")
    keywords = dict(zip([*names, "group"], args, strict=False), **keywords)
    w, group = keywords.pop("w", None), keywords.pop("group", None)
    name = group if isinstance(group, str) else group_info(group).name
    if "gather" in op and "num_tokens" not in keywords:
        raise TypeError(f"explaining {op} needs num_tokens, as calling it does")
    keywords.pop("group_size", None)  # the group tells
    backend, why, fused, comm_mode, reason, *wire = torch.ops.flashcomm._explain(op, x, w, name, **keywords)
    return Route(op, backend, why, fused == "fused", reason, None if comm_mode == "none" else comm_mode, *wire)


def _explain_module(
    module: nn.Module, tokens: int | Sequence[int] | FC1Context = 1, *, is_prefill: bool | None = None
) -> Explanation:
    _, first = next(_parallel_layers(module, ""), (None, None))
    if first is None:
        raise ValueError(f"this {type(module).__name__} has no parallel layer; call flashcomm.parallelize on it first")
    decoder, device = find_decoder(module), first._like.device
    overlap, why = False, ""
    if isinstance(tokens, FC1Context):
        ctx = tokens
    else:
        if is_prefill is None:
            is_prefill = (tokens[-1] if isinstance(tokens, Sequence) else tokens) > 1
        if decoder is None:
            ctx = build_context(tokens, first._tp, is_prefill=is_prefill, config=first._config, device=device)
        else:
            ctx = decoder.context_for(tokens, is_prefill, device)
            overlap, why = decoder.overlap_for(ctx.shape if is_prefill else (1,), device.type)
            ctx = without_fc1(ctx, "a pass that is cut into parts does not use it") if overlap else ctx

    routes, shares = {}, first._flashcomm_partition.shares
    for name, layer, (op, x, w, keywords) in planned_calls(module, ctx):
        routes[name] = _route(op, x, w, layer._tp.name, deferred=overlap and op == "mm_all_reduce", **keywords)
    if decoder is None:
        return Explanation(routes, ctx, shares=shares)
    layers = describe_fast_route(module, device.type)
    return Explanation(routes, ctx, describe_blocks(module), layers, overlap, why, shares)


def without_fc1(ctx: FC1Context, reason: str) -> FC1Context:
    tokens = ctx.num_tokens
    return ctx._replace(enabled=False, reason=reason, padded_tokens=tokens, local_tokens=tokens, pad_size=0)


def planned_calls(module: nn.Module, ctx: FC1Context) -> Iterator[tuple[str, ParallelLayer, PlannedCall]]:
    """The op that each parallel layer of a module would call, with the layer and its name."""
    decoder = find_decoder(module)
    # A model's embedding, and whatever else lies outside its layers, sees all tokens.
    whole = without_fc1(ctx, ctx.reason)
    in_layers = {inner for layer in module.modules() if isinstance(layer, Layer) for inner in layer.modules()}
    for name, layer in _parallel_layers(module, ""):
        if call := layer._planned_call(ctx if decoder is None or layer in in_layers else whole):
            yield name, layer, call


def _parallel_layers(module: nn.Module, name: str) -> Iterator[tuple[str, ParallelLayer]]:
    if isinstance(module, ParallelLayer):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _parallel_layers(child, f"{name}.{child_name}" if name else child_name)
