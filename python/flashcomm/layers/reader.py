"""Copies slices of parameters into tensors of their own."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from flashcomm import _huge_pages
from flashcomm.config import Config, config_or_default


class Reader:
    """Reads parameters that are in memory. A subclass may read them from elsewhere, and place the copies elsewhere."""

    _device: torch.device | None = None  # of the copies; by default, each parameter's own
    _is_temporary = False

    def for_layer(self, config: Config | None) -> "Reader":
        """The reader for weights that go to a layer of this config, which may quantise them and drop them."""
        reader = copy.copy(self)
        reader._is_temporary = config_or_default(config).quantization is not None
        return reader

    def read(self, parameter: Tensor, index: tuple[slice | int, ...]) -> Tensor:
        return parameter.detach()[index]

    def empty(self, parameter: Tensor, shape: Sequence[int]) -> Tensor:
        return _huge_pages.empty(
            shape, parameter.dtype, self._device or parameter.device, is_temporary=self._is_temporary
        )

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
