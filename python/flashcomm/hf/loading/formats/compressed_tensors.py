"""compressed-tensors, as llm-compressor writes it: groups of settings in config.json, and scales beside each weight."""

from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.loading.checkpoint import Checkpoint
from flashcomm.hf.loading.formats.base import INTEGERS_OR_FLOATS, Format, Int8Linear, QuantizedWeight, setting
from flashcomm.hf.loading.formats.grouped import SCALE_FORMATS, GroupedLinear, rows_of
from flashcomm.hf.loading.repository import Repository
from flashcomm.hf.prequantized import channels
from flashcomm.quantization import W8A8_STATIC

_UNPACKED = ("int-quantized", "naive-quantized")
# The package's defaults.
_ARGUMENTS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "tensor", "dynamic": False}
_REORDERED = ("group", "dynamic", "true")  # the kinds of activation order that store each column's group


class CompressedTensors(Format):
    """Every group must be W8A8, W4A16 or W8A16. The tensors then tell each layer's scheme, whatever its targets are."""

    title = "compressed-tensors"
    code_suffixes = ("weight", "weight_packed")

    @classmethod
    def find(cls, repository: Repository, hf_config: Any) -> "CompressedTensors | None":
        settings = setting(hf_config, "quantization_config") or setting(hf_config, "compression_config")
        is_ours = isinstance(settings, dict) and settings.get("quant_method") in (cls.title, "compressed_tensors")
        return cls(repository, settings) if is_ours else None

    def __init__(self, repository: Repository, settings: dict[str, Any]) -> None:
        super().__init__(repository)
        for name in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
            if settings.get(name):
                raise self.refusal(name)
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self.refusal(f"format {sparsity}")
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict) or not all(isinstance(each, dict) for each in groups.values()):
            raise self.refusal(f"config_groups {groups!r:.80}")
        self._packed: list[dict[str, Any]] = []  # the settings of the weights of groups that quantise nothing else
        inputs = [each for group in groups.values() if (each := self._check_group(group, settings.get("format")))]
        self._static = {not each["dynamic"] for each in inputs}
        self._needs_zero_point = not any(each["symmetric"] for each in inputs if not each["dynamic"])

    def _check_group(self, group: dict[str, Any], default_format: str | None) -> dict[str, Any]:
        """Returns the settings of the group's inputs."""
        weights, inputs = (_arguments(group.get(name)) for name in ("weights", "input_activations"))
        layout = group.get("format") or default_format
        if group.get("output_activations"):
            raise self.refusal("output_activations")
        if not inputs and weights and weights["type"] == "int" and weights["num_bits"] in (4, 8):
            if weights["strategy"] not in ("channel", "group") or weights["dynamic"]:
                raise self.refusal(f"W{weights['num_bits']}A16 with {_describe(weights)} weights")
            if layout != "pack-quantized":
                raise self.refusal(f"W{weights['num_bits']}A16 in the format {layout}")
            self._packed.append(weights)
            return inputs
        if not all(each and (each["type"], each["num_bits"]) == ("int", 8) for each in (weights, inputs)):
            bits = "W{}A{}".format(*(each.get("num_bits", 16) for each in (weights, inputs)))
            raise self.refusal(f"{bits} of the type {(weights or inputs).get('type')}")
        if weights["strategy"] not in ("tensor", "channel") or weights["dynamic"] or not weights["symmetric"]:
            raise self.refusal(f"W8A8 with {_describe(weights)} weights")
        is_per_token = inputs["dynamic"] is True and inputs["strategy"] == "token" and inputs["symmetric"]
        if not is_per_token and (inputs["dynamic"] or inputs["strategy"] != "tensor"):
            raise self.refusal(f"W8A8 with {_describe(inputs)} activations")
        if layout not in _UNPACKED:
            raise self.refusal(f"format {layout}")
        return inputs

    def _layer(self, checkpoint: Checkpoint, name: str) -> QuantizedWeight | None:
        tensors = checkpoint.tensors
        if f"{name}.weight_packed" in tensors:
            return _Packed(checkpoint, name, self._packed).weight
        if tensors[f"{name}.weight"].format != "I8" and f"{name}.weight_scale" not in tensors:
            return None
        if not self._static:
            raise ValueError(f"{tensors[f'{name}.weight']} is quantised, but not packed as the config says")
        is_static = f"{name}.input_scale" in tensors if len(self._static) > 1 else True in self._static
        return _Linear(checkpoint, name, is_static, self._needs_zero_point).as_weight()


class _Linear(Int8Linear):
    def __init__(self, checkpoint: Checkpoint, name: str, is_static: bool, needs_zero_point: bool) -> None:
        super().__init__(checkpoint, name, is_static)
        self._scale = self._take("weight_scale")
        self._take_weight_offset("weight_zero_point")
        if is_static:
            self._input_scale = self._take("input_scale", per_channel=False)
            if needs_zero_point or self._has("input_zero_point"):
                self._input_offset = self._take("input_zero_point", INTEGERS_OR_FLOATS, per_channel=False)
                self.bias_cancels_offset = False
        self._drop("input_scale", "input_zero_point")  # early releases saved them for dynamic layers too

    def _read_scales(self, rows: range) -> Tensor:
        scales = channels(self._scale, rows).float()
        return scales * self.read_input_range()[0] if self.scheme is W8A8_STATIC else scales


class _Packed(GroupedLinear):
    """A word holds several input features, or the zero points of several output features. All are unsigned."""

    def __init__(self, checkpoint: Checkpoint, name: str, groups: list[dict[str, Any]]) -> None:
        super().__init__(checkpoint, name)
        shape = self._take("weight_shape", ["I32", "I64"], (2,))
        rows, cols = shape.read(shape.whole).tolist()
        self._words = self._take("weight_packed", ["I32"], (rows, None))
        self._scale = self._take("weight_scale", SCALE_FORMATS, (rows, None))
        fitting = [
            (each["num_bits"], size, each["symmetric"], str(each.get("actorder")).lower() in _REORDERED)
            for each in groups
            if isinstance(size := each.get("group_size") if each["strategy"] == "group" else cols, int) and size > 0
            if (-(-cols * each["num_bits"] // 32), -(-cols // size)) == (self._words.shape[1], self._scale.shape[1])
        ]
        if len({each[:2] for each in fitting}) != 1:
            raise ValueError(f"{self._words} and its scales must fit the bits and group_size of one of config_groups")
        bits, size, *_ = fitting[0]
        self._describe(self._words, (rows, cols), bits, self._scale.format, size)
        self._zero = None
        if self._has("weight_zero_point") or not any(symmetric for _, _, symmetric, _ in fitting):
            is_packed = getattr(checkpoint.tensors.get(f"{name}.weight_zero_point"), "format", "") != "I8"
            sizes = -(-rows * bits // 32) if is_packed else rows, self._group_count
            self._zero = self._take("weight_zero_point", ["I32", "I8"], sizes)
        if self._has("weight_g_idx") or (self._group_count > 1 and all(each[3] for each in fitting)):
            self._index = self._take("weight_g_idx", ["I32", "I64"], (cols,))

    def _codes(self, rows: range, cols: range) -> Tensor:
        return self._fields(self._words, cols, rows, 1)

    def _scales(self, rows: range) -> Tensor:
        return rows_of(self._scale, rows)

    def _zeros(self, rows: range) -> Tensor:
        if self._zero is not None and self._zero.format == "I32":
            return self._fields(self._zero, rows, range(self._group_count), 0).t()
        signed = torch.zeros(len(rows), self._group_count) if self._zero is None else rows_of(self._zero, rows)
        return (signed.short() + (1 << self._bits - 1)).to(torch.uint8)


def _arguments(given: Any) -> dict[str, Any]:
    return _ARGUMENTS | {name: value for name, value in given.items() if value is not None} if given else {}


def _describe(arguments: dict[str, Any]) -> str:
    symmetry = "symmetric" if arguments["symmetric"] else "asymmetric"
    return f"{'dynamic' if arguments['dynamic'] else 'static'} {symmetry} per-{arguments['strategy']}"
