"""Dynamic W8A8: int8 weights with a scale for each output channel, and int8 activations with one for each token."""

from typing import Any

import torch
from torch import Tensor

from flashcomm import _huge_pages, _ops
from flashcomm.quantization.scheme import Linear, Scheme, Shard, StoredRows, check_float

_BLOCK = 1 << 20  # elements


class W8A8Dynamic(Scheme):
    title = "dynamic W8A8"
    tensor_names = ("weight", "weight_scale")
    weight_dtype = torch.int8

    def _quantize_weight(self, weight: Tensor) -> dict[str, Tensor]:
        rows = weight.flatten(0, -2)
        if rows.is_cpu and rows.numel():  # a little at a time, so that the values are never held twice
            values, step = _huge_pages.empty(rows.shape, torch.int8, rows.device), -(-_BLOCK // rows.shape[1])
            scales = rows.new_empty(len(rows), dtype=torch.float32)
            for start in range(0, len(rows), step):
                block = slice(start, start + step)
                values[block], scales[block] = _ops.quantize(rows[block])
        else:
            values, scales = _ops.quantize(rows)
        return {"weight": values.view(weight.shape), "weight_scale": scales.view(weight.shape[:-1])}

    def read_stored(self, rows: StoredRows) -> dict[str, Tensor]:
        return {"weight_scale": rows.scales()}

    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        if name == "weight_scale":  # stored as [out], as [out, 1], or as one value for all channels
            scale = whole.reshape(1).expand(shard.whole[0]) if whole.numel() == 1 else whole.squeeze(-1)
            return {name: shard.of_vector(check_float(scale))}
        if whole.dtype == torch.int8:
            return {name: shard.of_matrix(whole)}
        values, scale = _ops.quantize(shard.of_matrix(check_float(whole)).to(like))
        return {"weight": values, "weight_scale": scale}

    def quantize_input(self, x: Tensor, layer: Linear | None = None) -> tuple[Tensor, Tensor]:
        return _ops.quantize(x)

    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return _ops.quantize_mm(x, w, bias, layer.weight_scale)

    def op_keywords(self, layer: Linear, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        return {"x_scale": x_scale, "w_scale": layer.weight_scale, "out_dtype": dtype}
