"""Merges a LoRA adapter, as PEFT saves one, into whichever slices of the weights are read."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.hf.loading.checkpoint import StoredTensor, read_headers
from flashcomm.hf.loading.conversion import Weights
from flashcomm.hf.loading.lazy import Box, LazyTensor, blocks, shape_of
from flashcomm.hf.loading.repository import ADAPTER_CONFIG, Repository, read_json

# Any other setting that is switched on is refused: PEFT keeps gaining variants that compute something else.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights"),
    # Which tensors are stored, and how. The tensors and their modules show that too.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    "fan_in_fan_out",
    # Without effect on inference.
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "merge_weights", "megatron_core", "qalora_group_size"),
}
# Others, such as PiSSA and OLoRA, also change the base weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")


class Adapter:
    """Making one downloads the adapter, and refuses it if its settings are not plain LoRA's."""

    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        self._settings = settings = read_json(repository.require(ADAPTER_CONFIG))
        if settings.get("peft_type") != "LORA":
            raise self._refusal(f"is of the type {settings.get('peft_type')}, not LORA")
        if (initialization := settings.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
            raise self._refusal(f"has init_lora_weights={initialization!r}")
        if unknown := [name for name, value in settings.items() if value and name not in _UNDERSTOOD]:
            raise self._refusal(f"sets {', '.join(unknown)}")
        if not (file := repository.find("adapter_model.safetensors")):
            raise self._refusal("has no adapter_model.safetensors")
        self._tensors = read_headers([file])

    def merge_into(self, weights: Weights, model: Any) -> None:
        """Replaces the entries of `weights.tensors` that the adapter changes. Every one of its tensors must be used."""
        state = model.state_dict(keep_vars=True)
        factors: dict[str, dict[str, StoredTensor]] = {}
        for stored_name, tensor in self._tensors.items():
            name = stored_name.removeprefix("base_model.model.")
            factor = _FACTOR.fullmatch(name)
            name = f"{factor['module']}.weight" if factor else name.replace(".base_layer.", ".")
            target, converted = weights.target_of(name)
            if target not in weights.tensors or (converted and factor):
                raise self._refusal(f"holds '{stored_name}', for which {type(model).__name__} has no plain weight")
            if factor:
                tensor.check_is_float()
                factors.setdefault(target, {})[factor["factor"]] = tensor
                continue
            self._check_shape(tensor, state[target].shape)
            # PEFT copies a module to save, which unties it. Any other tensor is loaded into the weight in place.
            is_copy = ".base_layer." not in stored_name and self._is_saved_module(target)
            for alias in [target] if is_copy else [each for each in state if state[each] is state[target]]:
                if alias == target or not self._is_saved_module(alias):
                    weights.tensors[alias] = tensor
        for target, pair in factors.items():
            weights.tensors[target] = self._merged(weights.tensors[target], pair, target.removesuffix(".weight"), model)

    def _merged(self, base: LazyTensor, pair: dict[str, StoredTensor], name: str, model: Any) -> LazyTensor:
        from transformers.pytorch_utils import Conv1D

        module = model.get_submodule(name)
        if not isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            raise self._refusal(f"adapts {name}, which is a {type(module).__name__}")
        if len(pair) < 2:
            raise self._refusal(f"holds only one of lora_A and lora_B for {name}")
        # As in PEFT, the module decides whether its weight is [in, out], whatever fan_in_fan_out says.
        transposed = not isinstance(module, nn.Linear)
        outputs, inputs = reversed(base.shape) if transposed else base.shape
        rank, alpha = self._setting(name, "r", "rank_pattern"), self._setting(name, "lora_alpha", "alpha_pattern")
        self._check_shape(pair["A"], (rank, inputs))
        self._check_shape(pair["B"], (outputs, rank))
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        return _Merged(base, pair["A"], pair["B"], scale, transposed, module.weight.dtype)

    def _setting(self, module: str, name: str, exceptions: str) -> Any:
        for pattern, value in (self._settings.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._settings.get(name, 8)  # PEFT's default for both the rank and alpha

    def _is_saved_module(self, name: str) -> bool:
        return any(f"{module}." in name for module in self._settings.get("modules_to_save") or [])

    def _check_shape(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise self._refusal(f"holds '{tensor.name}' as {list(tensor.shape)}, where {list(shape)} would fit")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"flashcomm cannot merge the adapter '{self._name}': it {reason}; "
            "merge it with PEFT's merge_and_unload, and save the model to a folder of its own"
        )


class _Merged(LazyTensor):
    """`base + scale * b @ a`, or with the product transposed. The sum is taken in float32, and rounded once."""

    def __init__(
        self, base: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, transposed: bool, dtype: torch.dtype
    ) -> None:
        self.shape = base.shape
        self._base, self._a, self._b, self._scale, self._transposed, self._dtype = base, a, b, scale, transposed, dtype

    def read(self, box: Box) -> Tensor:
        out = torch.empty(shape_of(box), dtype=self._dtype, device="cpu")
        rank = slice(0, self._a.shape[0])
        for block in blocks(box):
            outputs, inputs = reversed(block) if self._transposed else block
            change = self._b.read((outputs, rank)).float() @ self._a.read((rank, inputs)).float() * self._scale
            rows = out[block[0].start - box[0].start : block[0].stop - box[0].start]
            rows.copy_(self._base.read(block)).add_(change.T if self._transposed else change)
        return out
