"""Packed weights as an NPU's weight-quantised matmul takes them: signed codes, `(code + offset) * scale`.

They are packed on the CPU first, and converted. Only some chips have a fused form of that matmul, so a layer runs it
and a plain collective.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from flashcomm import _ops
from flashcomm.quantization.packed import BLOCK, INT4, Packed
from flashcomm.quantization.scheme import Linear, Shard, sum_one_by_one

_LARGEST_OFFSET = 1 << 14  # beside a larger one, which float16 may not hold, the codes count for nothing


class PackedOnNpu(Packed):
    """It holds three tensors for a matrix, whose blocks have `places` in all:

    - `weight`: int8 `[out, places]`, or int32 `[out, places / 8]` if every code fits four bits.
    - `weight_scale`: `[2, out, blocks]`, the scales and the offsets; `[4, out, blocks]` if a block's halves differ.
    - `weight_order`: the input feature of each place, or one past the last; None if they are in order.
    """

    tensor_names = ("weight", "weight_scale")
    has_fused_ops = False

    def _quantize_weight(self, weight: Tensor, encoding: str = INT4) -> dict[str, Any]:
        if weight.is_meta or not weight.numel():
            return _unwritten(weight.shape, weight)
        packed = super()._quantize_weight(weight.cpu(), encoding)["weight"]
        return _converted(packed, weight.shape[-1], weight, is_vocabulary=encoding != INT4)

    def from_cpu(self, packed: Tensor, in_features: int, like: Tensor, is_vocabulary: bool = False) -> dict[str, Any]:
        if not packed.numel() or not in_features:
            return _unwritten((*packed.shape[:-1], in_features), like)
        return _converted(packed, in_features, like, is_vocabulary)

    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        if name != "weight":
            raise ValueError("int4 computes its scales from a floating-point weight")
        tensors = self._quantize_weight(super().slice(name, whole, shard, like.cpu())["weight"])
        return {name: tensors[name] for name in self.tensor_names}

    def write(self, held: Tensor, first_row: int, rows: Tensor, encoding: str = INT4) -> None:
        if held.dtype is torch.uint8:  # on its way here
            return super().write(held, first_row, rows, encoding)
        dim = int(held.dim() == 3)
        held.narrow(dim, first_row, rows.shape[dim]).copy_(rows)

    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = _multiply(x, layer.weight, layer.weight_scale, layer.weight_order)
        return y if bias is None else y + bias

    def look_up(self, layer: Linear, rows: Tensor, dtype: torch.dtype) -> Tensor:
        held = rows.clamp(min=0)
        pairs = torch.stack([embedding(held, each) for each in layer.weight_scale], -1).float()
        scales, offsets = pairs.unflatten(-1, (-1, 2, 1)).unbind(-2)
        values = ((embedding(held, layer.weight).float().view(*scales.shape[:3], -1) + offsets) * scales).flatten(1)
        if layer.weight_order is not None:
            values = values.index_select(1, layer.weight_order.argsort())
        return values[:, : layer.in_features].to(dtype).masked_fill(rows[:, None] < 0, 0)

    def experts(
        self, experts: Any, x: Tensor, x_scale: Tensor | None, choices: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The host reads the choices, and runs the experts one by one."""

        def project(name: str, index: int, x: Tensor) -> Tensor:
            held = (getattr(experts, f"{name}_{part}") for part in ("proj", "scale", "order"))
            return _multiply(x, *(None if each is None else each[index] for each in held))

        def expert_of(number: int) -> Any:
            if (index := number - experts.first) in range(len(experts.down_proj)) and experts.down_in_features:
                return lambda x: project("down", index, _ops.gate(project("gate_up", index, x)))
            return None

        return sum_one_by_one(expert_of, x, choices, weights)


def _unwritten(shape: Sequence[int], like: Tensor) -> dict[str, Any]:
    *stack, rows, blocks = *shape[:-1], -(-shape[-1] // BLOCK)
    return {
        "weight": like.new_empty(*stack, rows, blocks * BLOCK // 8, dtype=torch.int32),
        "weight_scale": like.new_empty(*stack, 2, rows, blocks, dtype=_scale_type(like)),
        "weight_order": None,
    }


def _converted(packed: Tensor, features: int, like: Tensor, is_vocabulary: bool) -> dict[str, Any]:
    """A matrix or a stack of them. The vocabulary's codes stay bytes, whose rows can be looked up and cut."""
    *values, orders = zip(*map(_ops.unpack_codes, packed.reshape(-1, *packed.shape[-2:])), strict=True)
    (codes, scales, offsets), order = map(_stacked, values), _stacked(orders, -1)
    is_flat = offsets.abs() >= _LARGEST_OFFSET * scales.abs()
    codes.unflatten(-1, (-1, BLOCK // 2)).masked_fill_(is_flat[..., None], 0)
    pairs = torch.stack([torch.where(is_flat, offsets, scales), torch.where(is_flat, 1, offsets / scales)], 1)
    first, second = pairs[..., 0::2], pairs[..., 1::2]
    pairs = first if torch.equal(first, second) else torch.cat([first, second], 1)
    if not is_vocabulary and codes.min() >= -8 and codes.max() < 8:
        codes = (codes[..., 0::2] & 15 | codes[..., 1::2] << 4).view(torch.int32)

    def placed(stack: Tensor) -> Tensor:
        return (stack if packed.dim() == 3 else stack[0]).contiguous().to(like.device)

    is_in_order = (order[:, :features] == torch.arange(features, device="cpu")).all()
    return {
        "weight": placed(codes),
        "weight_scale": placed(pairs.to(_scale_type(like))),
        "weight_order": None if is_in_order else placed(order.masked_fill(order < 0, features)),
    }


def _stacked(tensors: Sequence[Tensor], padding: int = 0) -> Tensor:
    """Under activation order, experts differ in their number of blocks."""
    width = max(each.shape[-1] for each in tensors)
    return torch.stack([pad(each, (0, width - each.shape[-1]), value=padding) for each in tensors])


def _scale_type(like: Tensor) -> torch.dtype:
    return torch.float16 if like.dtype is torch.float16 else torch.bfloat16


def _multiply(x: Tensor, codes: Any, scales: Any, order: Tensor | None) -> Tensor:
    if order is not None:
        x = pad(x, (0, 1)).index_select(1, order)
    elif missing := scales.shape[-1] * BLOCK - x.shape[1]:
        x = pad(x, (0, missing))
    return _ops.weight_quant_mm(x, codes, scales)
