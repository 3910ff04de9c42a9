"""One rank's inputs to a fused op, and what it must return."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import flashcomm
from flashcomm import _ops

FUSED_OPS = ("mm_all_reduce", "mm_reduce_scatter", "all_gather_mm")
# Few-token matmuls are bound by memory, and a model's weights never stay in the cache, so copies take turns.
_COLD_UP_TO_TOKENS = 32
_COLD_BYTES = 128 << 20


class Workload:
    """`[tokens, k] @ [k, n]` on each rank. `dtype` is a name, and may be "int8"."""

    def __init__(self, op: str, tokens: int, k: int, n: int, dtype: str, device: torch.device) -> None:
        self.op, self.gathers = op, op == "all_gather_mm"
        self._ctx = flashcomm.build_context(tokens, config=flashcomm.Config(fc1="on"), device=device)
        self._dtype = torch.bfloat16 if dtype == "int8" else getattr(torch, dtype)
        self._int8, self._cold = dtype == "int8", tokens <= _COLD_UP_TO_TOKENS
        generator = torch.Generator().manual_seed(0 if self.gathers else self._ctx.rank)
        self.x = torch.randn(tokens, k, generator=generator).to(device)
        self.weight = (torch.randn(n, k, generator=generator) / max(k, 1) ** 0.5).to(device)
        self.next_weight = self._cycle_copies(self.weight)

        self._expected = torch.nn.functional.linear(self.x, self.weight)
        if not self.gathers:
            dist.all_reduce(self._expected)
        if op == "mm_reduce_scatter":
            self._expected = flashcomm.shard_sequence(self._expected, self._ctx)
        self._call = self._prepare()

    def _cycle_copies(self, weight: Tensor, view: Callable[[Tensor], Tensor] = lambda w: w) -> Callable[[], Tensor]:
        copies = min(_COLD_BYTES // max(weight.nbytes, 1), 1024) if self._cold else 0
        return itertools.cycle([view(weight), *(view(weight.clone()) for _ in range(copies))]).__next__

    def _prepare(self) -> tuple[Tensor, Callable[[], Tensor], tuple[Any, ...], dict[str, Any]]:
        ctx, weight = self._ctx, self.weight.to(self._dtype)
        x = (flashcomm.shard_sequence(self.x, ctx) if self.gathers else self.x).to(self._dtype)
        keywords: dict[str, Any] = {"num_tokens": ctx.num_tokens} if self.gathers else {}
        keywords["shard_sizes"] = [weight.shape[0 if self.gathers else 1]] * ctx.size
        if self._int8:
            (x, keywords["x_scale"]), (weight, keywords["w_scale"]) = _ops.quantize(x), _ops.quantize(weight)
        if self.op == "mm_reduce_scatter":
            return x, self._cycle_copies(weight, Tensor.t), (ctx.group_name, ctx.size), keywords | {"align": ctx.align}
        return x, self._cycle_copies(weight, Tensor.t), (ctx.group_name,), keywords

    def caller(self, **options: str) -> Callable[[], Tensor]:
        x, next_w, group, keywords = self._call
        op = partial(getattr(torch.ops.flashcomm, self.op).default, **keywords, **options)
        return lambda: op(x, next_w(), *group)

    def route(self, **options: str) -> flashcomm.Route:
        x, next_w, _, keywords = self._call
        return flashcomm.explain(self.op, x, next_w(), **keywords, **options).routes[self.op]

    def is_right(self, result: Tensor) -> bool:
        tolerance = 1e-4 if result.dtype == torch.float32 else 0.1 if self._int8 else 0.05
        if result.shape != self._expected.shape:
            return False
        return bool((result.float() - self._expected).abs().max() <= tolerance * self._expected.abs().max())
