"""What the layers ask of a quantisation scheme."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Shard(NamedTuple):
    """The block of a whole `[out_features, in_features]` weight that one rank holds."""

    whole: tuple[int, int]
    rows: range
    cols: range

    def of_matrix(self, matrix: Tensor) -> Tensor:
        _check_shape(matrix, self.whole)
        return matrix[self.rows.start : self.rows.stop, self.cols.start : self.cols.stop]

    def of_vector(self, vector: Tensor) -> Tensor:
        """This rank's entries of a vector that has one for each output feature."""
        _check_shape(vector, self.whole[:1])
        return vector[self.rows.start : self.rows.stop]


def _check_shape(tensor: Tensor, expected: Sequence[int]) -> None:
    if list(tensor.shape) != list(expected):
        raise ValueError(f"it is {list(tensor.shape)}, but the whole, unsharded tensor must be {list(expected)}")


def check_float(tensor: Tensor) -> Tensor:
    """Refuses integers and float8, whose values mean nothing without the scales of their own scheme."""
    if tensor.dtype not in _FLOAT_TYPES:
        raise ValueError(f"it is {tensor.dtype}, but must be float32, bfloat16 or float16; see Config.quantization")
    return tensor


Linear = Any  # a module with a `bias`, and the tensors that its scheme names


class Scheme(ABC):
    """How a weight is held, how its stored tensors are sliced, and how it is multiplied. A scheme has no state."""

    title: ClassVar[str]
    tensor_names: ClassVar[tuple[str, ...]]  # what it holds for one weight, as checkpoints name it
    needs_exact_wire: ClassVar[bool] = False  # its partial results are too large for `wire="int8"` to round

    @abstractmethod
    def quantize_weight(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """A floating-point `[..., out, in]` weight as a layer holds it, and its scales."""

    @abstractmethod
    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        """The held tensors, by name, that one stored tensor gives. `like` has the activations' type and device."""

    @abstractmethod
    def quantize_input(self, x: Tensor, layer: Linear | None = None) -> tuple[Tensor, Tensor | None]:
        """A `[tokens, in]` activation as the matmul takes it, and its scales. A static scheme needs the layer."""

    @abstractmethod
    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ w + bias` on this rank alone, for a floating-point `x`."""

    @abstractmethod
    def op_keywords(self, layer: Linear, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        """What a fused matmul op needs beside `x` and `w`, for activations of `dtype`. Its result may be wider."""


class KeepsScales(nn.Module):
    """A module whose scales, offsets and any bias that is a buffer stay float32 when it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, cast in list(self.named_buffers(recurse=False)):
            if name.endswith(("_scale", "_offset", "bias")) and cast.dtype != torch.float32:
                setattr(self, name, scales[name].to(cast.device))
        return self
