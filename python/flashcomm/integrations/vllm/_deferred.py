"""Activations whose communication is put off, so that the layer that reads them can fuse it with its own work.

They pass through a model's own forward in place of tensors. Our layers know them. To any other reader, such as the code
that collects hidden states for speculative decoding, each behaves as the whole tensor, which is then computed once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

ops = torch.ops.flashcomm


class Comm(NamedTuple):
    """How a model's layers communicate. A compiled graph holds all of it as constants."""

    group_name: str
    min_tokens: int  # steps of this many tokens or more use FC1
    align: int
    fusion: str
    comm_mode: str
    wire: str


class Deferred:
    """Stands for a tensor of the type, device and leading shape of `x`."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.value: Tensor | None = None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def whole(self) -> Tensor:
        if self.value is None:
            self.value = self.compute()
        return self.value

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*whole(args), **{name: whole(value) for name, value in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.x if name in ("shape", "dtype", "device", "ndim") else self.whole(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.whole()[index]

    def __add__(self, other: Any) -> Any:
        return self.whole() + whole(other)

    def __mul__(self, other: Any) -> Tensor:
        return self.whole() * whole(other)

    __radd__ = __add__
    __rmul__ = __mul__


class Unsummed(Deferred):
    """The output of a row-parallel layer: the sum over the ranks of `x`, or of `x @ weight.T`, plus `bias`."""

    def __init__(self, x: Tensor, comm: Comm, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__(x)
        self.comm, self.weight, self.bias = comm, weight, bias

    @property
    def shape(self) -> torch.Size:
        return self.x.shape if self.weight is None else self.x.shape[:-1] + self.weight.shape[:1]

    def compute(self) -> Tensor:
        comm, rows = self.comm, as_rows(self.x)
        if self.weight is None:
            y = ops.all_reduce.default(rows, comm.group_name, wire=comm.wire)
        else:
            options = {"bias": self.bias, "fusion": comm.fusion, "comm_mode": comm.comm_mode, "wire": comm.wire}
            y = ops.mm_all_reduce.default(rows, self.weight.t(), comm.group_name, **options)
        return y if self.x.ndim == 2 else y.view(self.shape)


class Sharded(Deferred):
    """A tensor of which, in a step that uses FC1, `x` holds only this rank's rows."""

    def __init__(self, x: Tensor, comm: Comm) -> None:
        super().__init__(x)
        self.comm = comm

    def compute(self) -> Tensor:
        return ops._whole_rows.default(self.x, *self.comm[:3])


class Stream(Deferred):
    """The hidden states of a transformers layer, which adds to them itself: `residual`, plus a block's `output`.

    The norm that reads it does the addition, and leaves the result in `residual`.
    """

    def __init__(self, residual: Tensor | Deferred, output: Tensor | Deferred | None = None) -> None:
        super().__init__(residual.x if isinstance(residual, Deferred) else residual)
        self.residual, self.output = residual, output

    def compute(self) -> Tensor:
        return whole(self.residual) if self.output is None else whole(self.residual) + whole(self.output)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Unsummed) and (self.value is not None or self.output is None):
            return Stream(self.residual if self.value is None else self.value, other)
        return self.whole() + whole(other)


def whole(value: Any) -> Any:
    """`value`, with a tensor in place of each deferred one."""
    if isinstance(value, Deferred):
        return value.whole()
    if type(value) in (tuple, list):
        return type(value)([whole(item) for item in value])
    return value


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else torch.atleast_2d(x).flatten(0, -2)
