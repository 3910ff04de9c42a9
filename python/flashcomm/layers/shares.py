"""Copies slices of parameters into tensors of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Reader:
    """Reads parameters that are in memory. A subclass may read them from elsewhere, and place the copies elsewhere."""

    def read(self, parameter: Tensor, index: tuple[slice | int, ...]) -> Tensor:
        return parameter.detach()[index]

    def empty(self, parameter: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=parameter.dtype, device=parameter.device)

    def join(self, parts: Sequence[tuple[Tensor, range]], dim: int = 0) -> Tensor:
        """Slices along `dim` of several parameters, one after another."""
        shape = list(parts[0][0].shape)
        shape[dim] = sum(len(span) for _, span in parts)
        return self._fill(self.empty(parts[0][0], shape), parts, (), dim)

    def take(self, parameter: Tensor, spans: Sequence[range] | None = None, dim: int = 0) -> Tensor:
        """Slices along `dim` of one parameter; by default, all of it."""
        return self.join([(parameter, span) for span in spans or [range(parameter.shape[dim])]], dim)

    def stack(self, parameter: Tensor, experts: range, spans: Sequence[range], dim: int) -> Tensor:
        """The same slices along `dim` of some entries of the first dimension, read an entry at a time."""
        shape = [len(experts), *parameter.shape[1:]]
        shape[dim] = sum(map(len, spans))
        out = self.empty(parameter, shape)
        if out.is_meta:
            return out
        for own, expert in zip(out, experts, strict=True):
            self._fill(own, [(parameter, span) for span in spans], (expert,), dim - 1)
        return out

    def _fill(self, out: Tensor, parts: Sequence[tuple[Tensor, range]], lead: tuple[int, ...], dim: int) -> Tensor:
        for target, (parameter, span) in zip(out.split([len(span) for _, span in parts], dim), parts, strict=True):
            if target.numel():
                target.copy_(self.read(parameter, (*lead, *[slice(None)] * dim, slice(span.start, span.stop))))
        return out
