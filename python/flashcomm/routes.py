"""`explain`: which route a call or a model takes, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm._group import GroupLike, group_info
from flashcomm.context import FC1Context, build_context
from flashcomm.layers.base import ParallelLayer


@dataclass(frozen=True)
class Route:
    """How one call of an op runs."""

    op: str
    backend: str  # "shm", "c10d" or "ascend"
    backend_reason: str
    fused: bool
    reason: str
    comm_mode: str | None  # what a fused Ascend op is launched with; None leaves it to torch_npu

    def __str__(self) -> str:
        how = ("fused" if self.fused else "unfused") + (f" ({self.comm_mode})" if self.comm_mode else "")
        return f"{self.op} on {self.backend}, {how}: {self.reason}"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it for a summary."""

    routes: dict[str, Route]  # by op name for a call; by module name for a model, whose silent layers are left out
    context: FC1Context | None = None  # for a model

    def __str__(self) -> str:
        lines = list(dict.fromkeys(f"back end {r.backend}: {r.backend_reason}" for r in self.routes.values()))
        if self.context is None:
            return "\n".join(lines + [str(route) for route in self.routes.values()])
        ctx = self.context
        lines.append(f"FC1 {'on' if ctx.enabled else 'off'} for tokens of shape {list(ctx.shape)}: {ctx.reason}")
        alike = Counter((name.rpartition(".")[2] or "layer", route) for name, route in self.routes.items())
        return "\n".join(lines + [f"{count} x {name}: {route}" for (name, route), count in alike.items()])


def explain(target: str | nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Says which route runs and why. It runs nothing and talks to no other rank.

    `explain(op_name, x, w=None, group=None, **keywords)` explains one call; the keywords are the op's own.

    `explain(module, tokens=1, *, is_prefill=None)` explains every parallel layer of a module. `tokens` is a count, a
    `(batch, length)` or an `FC1Context`; a length of 1 is taken for decode unless `is_prefill` says otherwise.
    """
    if isinstance(target, str):
        return Explanation({target: _route(target, *args, **kwargs)})
    if isinstance(target, nn.Module):
        return _explain_module(target, *args, **kwargs)
    raise TypeError(f"explain takes an op's name, such as 'mm_all_reduce', or a module, not {type(target).__name__}")


def _route(op: str, x: Tensor, w: Tensor | None = None, group: GroupLike | str = None, **keywords: Any) -> Route:
    name = group if isinstance(group, str) else group_info(group).name
    if "gather" in op and "num_tokens" not in keywords:
        raise TypeError(f"explaining {op} needs num_tokens, as calling it does")
    keywords.pop("group_size", None)  # the group tells
    backend, why, fused, comm_mode, reason = torch.ops.flashcomm._explain(op, x, w, name, **keywords)
    return Route(op, backend, why, fused == "fused", reason, None if comm_mode == "none" else comm_mode)


def _explain_module(
    module: nn.Module, tokens: int | Sequence[int] | FC1Context = 1, *, is_prefill: bool | None = None
) -> Explanation:
    layers = dict(_parallel_layers(module, ""))
    if not layers:
        raise ValueError(f"this {type(module).__name__} has no parallel layer; call flashcomm.parallelize on it first")
    if isinstance(tokens, FC1Context):
        ctx = tokens
    else:
        first = next(iter(layers.values()))
        if is_prefill is None:
            is_prefill = (tokens[-1] if isinstance(tokens, Sequence) else tokens) > 1
        device = next(first.parameters()).device
        ctx = build_context(tokens, first._tp, is_prefill=is_prefill, config=first._config, device=device)

    routes = {}
    for name, layer in layers.items():
        if call := layer._planned_call(ctx):
            routes[name] = _route(call.op, call.x, call.w, layer._tp.name, **call.keywords)
    return Explanation(routes, ctx)


def _parallel_layers(module: nn.Module, name: str) -> Iterator[tuple[str, ParallelLayer]]:
    if isinstance(module, ParallelLayer):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _parallel_layers(child, f"{name}.{child_name}" if name else child_name)
