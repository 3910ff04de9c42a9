"""A GGUF's tensors under the names and in the order of a transformers checkpoint, as before conversion."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm.hf.loading.checkpoint import StoredTensor
from flashcomm.hf.loading.disk import fetched
from flashcomm.hf.loading.formats.gguf.config import ROTARY_TENSORS
from flashcomm.hf.loading.formats.gguf.file import Header, Stored
from flashcomm.hf.loading.lazy import Box
from flashcomm.hf.prequantized import PackedLinear
from flashcomm.quantization.packed import BLOCK, Columns

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_DELTA = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"}
_DELTA |= {"ssm_conv1d": "conv1d", "ssm_a": "A_log", "ssm_dt": "dt_bias", "ssm_norm": "norm", "ssm_out": "out_proj"}
_DELTA = {key: f"linear_attn.{name}" for key, name in _DELTA.items()}
_BY_TYPE = {
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate"}
    | {f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _DELTA),
}
_ROTATE_NEIGHBOURS = ("llama", "mixtral", "granite")
_NORMS_ADD_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


class _Order(NamedTuple):
    """The stored row or column of each of the model's, where they differ."""

    rows: Tensor | None = None
    cols: Tensor | None = None


class GgufTensor(StoredTensor):
    """A stored vector or matrix, or one expert's rows of a stack."""

    def __init__(
        self,
        name: str,
        stored: Stored,
        shape: tuple[int, ...],
        first_row: int = 0,
        order: _Order = _Order(),  # noqa: B008
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.name, self.file, self.shape, self.format = name, stored.file, torch.Size(shape), stored.type.name
        self.stored, self.order, self._first_row, self._convert = stored, order, first_row, convert

    def __str__(self) -> str:
        return f"'{self.stored.name}' in '{self.file}'"

    def bytes_of(self, rows: range, wanted: slice = slice(None)) -> Tensor:
        """`wanted` are the bytes of each row that will be read."""
        order = None if self.order.rows is None else self.order.rows[rows.start : rows.stop]
        span = rows if order is None else range(int(order.min()), int(order.max()) + 1)
        data = self.stored.rows(self._first_row + span.start, len(span))
        fetched(data[:, wanted])
        return data if order is None else data.index_select(0, order - span.start)

    def read(self, box: Box) -> Tensor:
        values = self.stored.values(self.bytes_of(range(box[0].start, box[0].stop) if box[1:] else range(1)))
        values = values if self.order.cols is None else values[:, self.order.cols]
        values = self._convert(values.float()) if self._convert else values
        return values.view(-1, *self.shape[1:])[(slice(None), *box[1:]) if box[1:] else box]

    def check_is_float(self) -> None:
        """Any type gives real values."""


class GgufLinear(PackedLinear):
    weight: GgufTensor

    def __init__(self, weight: GgufTensor, bias: StoredTensor | None) -> None:
        super().__init__(weight, bias)
        self.encoding = weight.format

    def columns(self, cols: range) -> Columns:
        """The stored blocks that hold any of them. A feature keeps its place in its block."""
        order = self.weight.order.cols
        stored = torch.arange(cols.start, cols.stop, device="cpu") if order is None else order[cols.start : cols.stop]
        blocks, numbers = torch.unique(stored // BLOCK, return_inverse=True)
        return Columns.at(numbers * BLOCK + stored % BLOCK, blocks)._replace(blocks_per_group=8)

    def pack(self, out: Tensor, first_row: int, rows: range, cols: range, columns: Columns) -> None:
        block, size = gguf.GGML_QUANT_SIZES[self.weight.stored.type]
        first, last = (int(columns.sources[end]) * BLOCK // block for end in (0, -1))
        try:
            data = self.weight.bytes_of(rows, slice(first * size, (last + 1) * size))
            _ops.pack_gguf(out, first_row, data, columns.sources)
        except ValueError as error:
            raise ValueError(f"{self.weight} is damaged: {error}") from error

    def read_values(self, box: Box) -> Tensor:
        return self.weight.read(box)


def tensors_of(header: Header, config: Any) -> Iterator[GgufTensor]:
    """It refuses a tensor that it has no name for."""
    in_a_layer = _IN_A_LAYER | _BY_TYPE.get(config.model_type, {})
    layers = header.metadata[f"{header.metadata['general.architecture']}.block_count"]
    for stored in header.tensors.values():
        found = re.fullmatch(r"(?:blk\.(\d{1,9})\.)?(\w+)(\.weight|\.bias|)", stored.name)
        number = re.match(r"blk\.(\d{1,9})\.", stored.name)
        if stored.name in ROTARY_TENSORS or (number and config.num_hidden_layers <= int(number[1]) < layers):
            continue  # the latter predict further tokens
        if not found or found[2] not in (in_a_layer if number else _OUTSIDE):
            raise ValueError(f"'{header.file}' has the tensor '{stored.name}', which flashcomm has no place for")
        key, suffix = found[2], "" if found[2] in ("ssm_a", "ssm_dt") else found[3]
        name = (f"model.layers.{number[1]}.{in_a_layer[key]}" if number else _OUTSIDE[key]) + suffix
        if len(stored.shape) != 3 if "{}" in name else len(stored.shape) > 2:
            raise ValueError(f"'{stored.name}' in '{stored.file}' has the impossible shape {list(stored.shape)}")
        if "{}" in name:
            yield from _experts(name, stored, config)
        else:
            yield _restored(name, key, stored, config)


def _experts(name: str, stored: Stored, config: Any) -> Iterator[GgufTensor]:
    count, rows, cols = stored.shape
    if count != (getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)):
        raise ValueError(f"'{stored.name}' in '{stored.file}' has {count} experts, which its settings do not")
    names = [name.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in name else [name]
    size = rows // len(names)
    for expert in range(count):
        for index, own in enumerate(names):
            yield GgufTensor(own.format(expert), stored, (size, cols), expert * rows + index * size)


def _restored(name: str, key: str, stored: Stored, config: Any) -> GgufTensor:
    shape, convert, features = stored.shape, None, None
    if key in ("attn_q", "attn_k") and config.model_type in _ROTATE_NEIGHBOURS:
        heads = config.num_attention_heads if key == "attn_q" else config.num_key_value_heads
        features = _swapped(shape[0], heads, config.head_dim // 2, 2, 1)
    elif key in _DELTA and "linear_attn" in name and key != "ssm_norm":
        # The value heads are stored as the first of each key head, then the second of each, and so on.
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        width = 1 if key in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
        features = _swapped(shape[-1 if key == "ssm_out" else 0], 1, values // keys, keys, width)
    if key == "ssm_a":
        convert = lambda negated: (-negated).log()  # noqa: E731
    elif key.endswith("norm") and key != "ssm_norm" and config.model_type in _NORMS_ADD_ONE:
        convert = lambda weight: weight - 1  # noqa: E731
    order = _Order(cols=features) if key == "ssm_out" or len(shape) == 1 else _Order(rows=features)
    shape = {"ssm_conv1d": (shape[0], 1, shape[-1]), "ffn_gate_inp_shexp": (1, shape[-1])}.get(key, shape)
    return GgufTensor(name, stored, shape, 0, order, convert)


def _swapped(size: int, *sizes: int) -> Tensor | None:
    """Indices below `size`, the last of which are viewed in four `sizes`, with the middle two swapped.

    If there are too few, the tensor's shape is wrong, and is refused as such.
    """
    indices, count = torch.arange(size, device="cpu"), torch.Size(sizes).numel()
    if not 0 < count <= size or 1 in sizes[1:3]:
        return None
    return torch.cat([indices[:-count], indices[-count:].view(sizes).transpose(1, 2).flatten()])
