"""Weights and activations as they are."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm.quantization.scheme import Linear, Scheme, Shard, check_float


class Unquantized(Scheme):
    title = "unquantised"
    tensor_names: ClassVar[tuple[str, ...]] = ("weight",)

    def _quantize_weight(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight}

    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        return {"weight": shard.of_matrix(check_float(whole))}

    def quantize_input(self, x: Tensor, layer: Linear | None = None) -> tuple[Tensor, None]:
        return x, None

    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return _ops.local_mm(x, w, bias)

    def op_keywords(self, layer: Linear, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        return {}
