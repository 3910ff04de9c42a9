"""Static W8A8: int8 weights, and int8 activations with one calibrated scale and offset for all tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm.quantization.scheme import Linear, Scheme, Shard, StoredRows

_MAX_SUM_BIAS = 2**30
_NEEDS_CALIBRATION = "static W8A8 needs calibration, so it comes only from a checkpoint, by from_pretrained"


class W8A8Static(Scheme):
    """`y = (q @ weight.T) * deq_scale + bias`, where `q = clamp(round(x / input_scale + input_offset))`.

    All but the weight are float32. The bias cancels what the offset adds to the product, which may be far larger than
    `y`. So on the CPU the product is also summed in float32; a device's int8 matmul gives only 16 bits.
    """

    title = "static W8A8"
    tensor_names = ("weight", "deq_scale", "input_scale", "input_offset")
    needs_exact_wire = True
    weight_dtype = torch.int8

    def _quantize_weight(self, weight: Tensor) -> dict[str, Tensor]:
        raise ValueError(_NEEDS_CALIBRATION)

    def read_stored(self, rows: StoredRows) -> dict[str, Tensor]:
        scales = rows.scales()
        scale, offset = (scales.new_tensor([value]) for value in rows.input_range())
        return {"deq_scale": scales, "input_scale": scale, "input_offset": offset}

    def hold_bias(self, bias: Tensor, is_stored: bool, like: Tensor) -> dict[str, Tensor]:
        return {"bias": bias.to(like.device)}

    def input_form(self, rows: StoredRows) -> Any:
        return self, rows.input_range()

    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        raise ValueError(_NEEDS_CALIBRATION)

    def quantize_input(self, x: Tensor, layer: Linear | None = None) -> tuple[Tensor, Tensor]:
        assert layer is not None
        return _ops.quantize(x, layer.input_scale, layer.input_offset)

    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        (values, ones), dtype = self.quantize_input(x, layer), _product_type(w, x.dtype)
        return _ops.local_mm(values, w, None if bias is None else bias.to(dtype), ones, layer.deq_scale, dtype).to(
            x.dtype
        )

    def op_keywords(self, layer: Linear, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        dtype = _product_type(layer.weight, dtype)
        return {"x_scale": x_scale, "w_scale": layer.deq_scale, "bias": layer.bias.to(dtype), "out_dtype": dtype}

    def stack(self, layers: Sequence[Linear]) -> dict[str, Tensor]:
        """The bias joins the integer sum, so that the offset cancels before any rounding. `bias` keeps what is left."""
        tensors = super().stack(layers)
        bias, scales = tensors["bias"][:-1], tensors["deq_scale"]
        steps = (bias / scales.masked_fill(scales == 0, 1)).clamp(-_MAX_SUM_BIAS, _MAX_SUM_BIAS).round()
        bias -= steps * scales
        return tensors | {"sum_addend": steps.int()}

    def grouped_matmul(self, stack: Linear, x: Tensor, groups: Tensor) -> Tensor:
        held = groups.clamp(max=len(stack.weight) - 1)
        steps = x.float() / stack.input_scale.index_select(0, held) + stack.input_offset.index_select(0, held)
        values, ones = steps.round().clamp(-128, 127).to(torch.int8), steps.new_ones(len(x))
        return _ops.grouped_mm(values, ones, groups, stack.weight, stack.deq_scale, stack.sum_addend, x.dtype)


def _product_type(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if weight.is_cpu else dtype
