"""On the CPU, whose matmul is the faster: vLLM's or ours. docs/vllm.md has the measurement."""

import copy
import importlib.util
import platform
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from flashcomm import _ops
from flashcomm._group import group_info
from flashcomm._native import _C
from flashcomm.integrations.vllm._decoders import Decoder, is_plain
from flashcomm.integrations.vllm._deferred import as_rows, ops


def always_wins(group: Any) -> bool:
    """Whether ours wins at few rows and ties at many, on the CPUs of all ranks. Collective."""
    wins = _C.panels_match_aten() and importlib.util.find_spec("zentorch") is None  # vLLM would use that instead
    return bool(_ops.stack_ranks(torch.tensor(wins), group_info(group)).all())


def wins_when_fused(dtype: torch.dtype, backend: str) -> bool:
    """On other CPUs: whether hiding a link's time, or widening a type that they lack, makes up for vLLM's packing."""
    # Only ranks that share memory are sure to have the same instructions, and so to decide alike.
    if backend != "shm":
        return dtype != torch.float32
    return dtype == torch.bfloat16 and platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()


def local_layers(model: nn.Module, decoder: Decoder) -> list[Any]:
    """The unquantised layers whose matmul has no collective beside it: the column-parallel ones, and the head."""
    kinds = linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear
    columns: list[Any] = [
        layer
        for block in decoder.blocks
        for layer in list[Any](block.module.children())
        if any(is_plain(layer, kind) for kind in kinds)
        and is_plain(layer.quant_method, linear.UnquantizedLinearMethod)
        and layer.weight.dim() == 2  # a recurrent block keeps its convolution in such a layer, and needs it packed
    ]
    heads: dict[Any, None] = {module._modules.get("lm_head"): None for module in model.modules()}
    return columns + [
        head
        for head in heads
        if isinstance(head, VocabParallelEmbedding) and is_plain(head.quant_method, UnquantizedEmbeddingMethod)
    ]


def take_matmul(layer: Any) -> None:
    """Whenever vLLM's CPU back end has loaded a layer's weights, it chooses the layer's `cpu_linear`."""
    layer.quant_method = copy.copy(layer.quant_method)
    layer.quant_method.process_weights_after_loading = lambda loaded: setattr(loaded, "cpu_linear", _linear)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = ops._local_mm.default(as_rows(x), weight.t(), bias)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])
