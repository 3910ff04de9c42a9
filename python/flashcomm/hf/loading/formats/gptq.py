"""GPTQ and AWQ, which both store `qweight`, `qzeros` and `scales`, with the input features first."""

from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.loading.checkpoint import Checkpoint
from flashcomm.hf.loading.formats.base import Format, QuantizedWeight, describe, setting
from flashcomm.hf.loading.formats.grouped import SCALE_FORMATS, GroupedLinear, rows_of
from flashcomm.hf.loading.repository import Repository

_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the first is each one's default
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight output features


class GptqOrAwq(Format):
    code_suffixes = ("qweight",)

    @classmethod
    def find(cls, repository: Repository, hf_config: Any) -> "GptqOrAwq | None":
        settings = setting(hf_config, "quantization_config")
        method = str(settings.get("quant_method")).strip().lower() if isinstance(settings, dict) else ""
        return cls(repository, method, settings) if method in _LAYOUTS else None

    def __init__(self, repository: Repository, method: str, settings: dict[str, Any]) -> None:
        super().__init__(repository)
        self.title = method.upper()
        names = ("version", "format", "checkpoint_format") if method == "awq" else ("checkpoint_format", "format")
        named = next((settings[name] for name in names if settings.get(name)), _LAYOUTS[method][0])
        self._layout = str(named).strip().lower()
        if self._layout not in _LAYOUTS[method]:
            raise self.refusal(f"format {named}")
        if (bits := settings.get("bits", settings.get("w_bit"))) not in ((4,) if method == "awq" else (4, 8)):
            raise self.refusal(f"{bits} bits")
        for name in ("is_marlin_format", "adapter", "rotation"):
            if settings.get(name):
                raise self.refusal(name)
        if settings.get("backend") == "llm-awq":
            raise self.refusal("backend llm-awq")
        self._group_size = settings.get("group_size", settings.get("q_group_size"))
        self._is_reordered = method == "gptq" and bool(settings.get("desc_act")) and not settings.get("static_groups")

    def _layer(self, checkpoint: Checkpoint, name: str) -> QuantizedWeight:
        kind = _Awq if self._layout == "gemm" else _Gptq
        return kind(checkpoint, name, self._group_size, self._layout, self._is_reordered).weight


class _Gptq(GroupedLinear):
    """A word holds several input features, or in `qzeros` several output features. A layer may have its own bits."""

    def __init__(self, checkpoint: Checkpoint, name: str, group_size: Any, layout: str, is_reordered: bool) -> None:
        super().__init__(checkpoint, name)
        self._scale = self._take("scales", SCALE_FORMATS, (None, None))
        groups, rows = self._scale.shape
        self._zero = self._take("qzeros", ["I32"], (groups, None))
        bits = {-(-rows // 8): 4, -(-rows // 4): 8}.get(self._zero.shape[1])
        if bits is None:
            raise ValueError(f"{self._zero} is {describe(self._zero)}, which fits neither 4 bits nor 8")
        cols = self._take_codes(rows, bits)
        size = group_size if isinstance(group_size, int) and group_size > 0 else cols
        self._describe(self._words, (rows, cols), bits, self._scale.format, size)
        if self._has("g_idx") or (is_reordered and groups > 1):
            self._index, self._group_count = self._take("g_idx", ["I32", "I64"], (cols,)), groups
        elif self._group_count != groups:
            raise ValueError(f"{self._scale} has {groups} groups, which does not fit a group_size of {group_size}")
        # The first format stores each word of zero points less a one in every field, borrows included.
        self._addend = {4: 0x11111111, 8: 0x01010101}[bits] if layout == "gptq" else 0

    def _take_codes(self, rows: int, bits: int) -> int:
        """Returns the number of input features."""
        self._words = self._take("qweight", ["I32"], (None, rows))
        return self._words.shape[0] * 32 // bits

    def _codes(self, rows: range, cols: range) -> Tensor:
        return self._fields(self._words, cols, rows, 0)

    def _scales(self, rows: range) -> Tensor:
        return rows_of(self._scale, rows, 1)

    def _zeros(self, rows: range) -> Tensor:
        return self._fields(self._zero, rows, range(self._group_count), 1, self._addend).t()


class _Awq(_Gptq):
    """Every word holds eight output features, interleaved."""

    def _take_codes(self, rows: int, bits: int) -> int:
        self._words = self._take("qweight", ["I32"], (None, self._zero.shape[1]))
        return self._words.shape[0]

    def _codes(self, rows: range, cols: range) -> Tensor:
        return self._fields(self._words, rows, cols, 1).t()

    def _split(self, data: Tensor) -> Tensor:
        return super()._split(data).view(-1, 8).index_select(1, torch.tensor(_AWQ_NIBBLES, device="cpu"))
