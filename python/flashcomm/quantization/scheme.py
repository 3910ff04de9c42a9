"""What the layers ask of a quantisation scheme."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from flashcomm import _ops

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


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


Linear = Any  # a module with a `bias`, and the tensors that its scheme names


class Held(NamedTuple):
    """A linear layer's tensors by name, as `scheme` holds them. Those that are not parameters become buffers."""

    scheme: "Scheme"
    tensors: Mapping[str, Tensor]
    in_features: int  # which the shape of a packed weight does not tell

    @classmethod
    def of(cls, scheme: "Scheme", tensors: Mapping[str, Tensor], in_features: int) -> "Held":
        """With the weight as a parameter."""
        return cls(scheme, {**tensors, "weight": frozen(tensors["weight"])}, in_features)

    def give_to(self, layer: nn.Module, prefix: str = "") -> None:
        """With a `prefix`, the tensors are one of the layer's several matrices. See `held_name`."""
        layer._scheme = self.scheme  # type: ignore[assignment]
        setattr(layer, held_name("in_features", prefix), self.in_features)
        for key, tensor in ({"weight_scale": None} | dict(self.tensors)).items():
            if hasattr(layer, name := held_name(key, prefix)):
                delattr(layer, name)
            if isinstance(tensor, nn.Parameter):
                layer.register_parameter(name, tensor)
            else:
                layer.register_buffer(name, tensor)


def held_name(name: str, prefix: str) -> str:
    """Under the prefix `down`, a `weight` is held as `down_proj`, and its `weight_scale` as `down_scale`."""
    return f"{prefix}_{'proj' if name == 'weight' else name.removeprefix('weight_')}" if prefix else name


class StoredRows(Protocol):
    """Some output features of a layer in a checkpoint: what it has beside their weights, in float32."""

    def scales(self) -> Tensor: ...

    def input_range(self) -> tuple[float, float]: ...

    def column_order(self) -> bytes: ...


class Scheme(ABC):
    """How a weight is held, how its stored tensors are sliced, and how it is multiplied. A scheme has no state."""

    title: ClassVar[str]
    tensor_names: ClassVar[tuple[str, ...]]  # what it holds for one weight, as checkpoints name it
    needs_exact_wire: ClassVar[bool] = False  # its partial results are too large for `wire="int8"` to round
    weight_dtype: ClassVar[torch.dtype | None] = None  # if it is not the activations'
    has_fused_ops: ClassVar[bool] = True  # whether the matmul ops take its weights, and with them the native decoder

    def hold(self, weight: Tensor) -> Held:
        """A floating-point `[..., out, in]` weight as a layer holds it."""
        if not weight.is_floating_point():
            raise TypeError(
                f"a weight is {weight.dtype}, but must be floating point; Config.quantization makes it int8 or int4"
            )
        return Held.of(self, self._quantize_weight(weight.detach()), weight.shape[-1])

    @abstractmethod
    def _quantize_weight(self, weight: Tensor) -> dict[str, Tensor]: ...

    def read_stored(self, rows: StoredRows) -> dict[str, Tensor]:
        """What it holds beside a weight that a checkpoint stores under this scheme."""
        return {}

    def hold_bias(self, bias: Tensor, is_stored: bool, like: Tensor) -> dict[str, Tensor]:
        """A stored layer's float32 bias, which is zeros if it has none, as the layer holds it."""
        return {"bias": frozen(bias.to(like))} if is_stored else {}

    def input_form(self, rows: StoredRows) -> Any:
        """Stored layers can share one matmul only if this is equal for them."""
        return self

    @abstractmethod
    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        """The held tensors, by name, that one stored tensor gives. `like` has the activations' type and device."""

    def write(self, held: Tensor, first_row: int, rows: Tensor) -> None:
        """Puts what `slice` gave into a held tensor."""
        held[first_row : first_row + len(rows)].copy_(rows)

    @abstractmethod
    def quantize_input(self, x: Tensor, layer: Linear | None = None) -> tuple[Tensor, Tensor | None]:
        """A `[tokens, in]` activation as the matmul takes it, and its scales. A static scheme needs the layer."""

    @abstractmethod
    def matmul(self, layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ w + bias` on this rank alone, for a floating-point `x`."""

    @abstractmethod
    def op_keywords(self, layer: Linear, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        """What a fused matmul op needs beside `x` and `w`, for activations of `dtype`. Its result may be wider."""

    def look_up(self, layer: Linear, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """These rows of an embedding's weight, and zeros for a negative number."""
        return nn.functional.embedding(rows.clamp(min=0), layer.weight).masked_fill(rows[:, None] < 0, 0)

    def stack(self, layers: Sequence[Linear]) -> dict[str, Tensor]:
        """The tensors of some layers, for `grouped_matmul`. Any `bias` is float32, and ends with a row of zeros."""
        tensors = {name: torch.stack([getattr(layer, name) for layer in layers]) for name in self.tensor_names}
        if any(layer.bias is not None for layer in layers):
            zeros = layers[0].weight.new_zeros(len(layers[0].weight), dtype=torch.float32)
            biases = [zeros if layer.bias is None else layer.bias.float() for layer in layers]
            tensors["bias"] = torch.stack([*biases, zeros])
        return tensors | {"weight": frozen(tensors["weight"])}

    def grouped_matmul(self, stack: Linear, x: Tensor, groups: Tensor) -> Tensor:
        """Each row of `x` times the weight of its group, without `bias`. The group past the last gives zeros."""
        return _ops.grouped_mm(*self.quantize_input(x), groups, stack.weight, stack.weight_scale, None, x.dtype)

    def experts(
        self, experts: Any, x: Tensor, x_scale: Tensor | None, choices: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The weighted sum, in float32, of the results of a `LocalExperts` for what `quantize_input` gave."""
        held = experts.gate_up_proj, experts.gate_up_scale, experts.down_proj, experts.down_scale
        return _ops.experts(x, x_scale, choices, weights, *held, experts.first, dtype, experts.total)


def sum_one_by_one(expert_of: Callable[[int], Any], x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum, in float32, of the chosen experts' results. `expert_of` gives None for another rank's."""
    total = torch.zeros_like(x, dtype=torch.float32)
    choices, shares = top_k_index.cpu().flatten(), top_k_weights.reshape(-1, 1).float()
    for number in choices.unique().tolist():
        if (expert := expert_of(number)) is not None:
            slots = torch.nonzero(choices == number)[:, 0]
            slots, tokens = torch.stack([slots, slots // top_k_index.shape[1]]).to(total.device)
            total.index_add_(0, tokens, expert(x.index_select(0, tokens)).float() * shares.index_select(0, slots))
    return total


class KeepsScales(nn.Module):
    """A module whose float32 scales, offsets and any bias that is a buffer stay so when it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, cast in list(self.named_buffers(recurse=False)):
            if name.endswith(("_scale", "_offset", "bias")) and scales[name].dtype == torch.float32 != cast.dtype:
                setattr(self, name, scales[name].to(cast.device))
        return self
