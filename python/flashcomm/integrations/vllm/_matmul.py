"""On the CPU, whose matmul is the faster: vLLM's or ours. docs/vllm.md has the measurement."""

import copy
import itertools
import platform
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from flashcomm import _ops
from flashcomm._group import group_info
from flashcomm._native import _C
from flashcomm.integrations.vllm import _proof, logger
from flashcomm.integrations.vllm._decoders import Decoder
from flashcomm.integrations.vllm._deferred import as_rows, ops

FEW_ROWS, ALL_ROWS = 32, 1 << 62

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # an op can be given only a number
_numbers = itertools.count()


def rows_won(model: nn.Module, dtype: torch.dtype, group: Any) -> int:
    """Up to how many rows ours is the faster, on the CPUs of all ranks. Collective."""
    from vllm.utils.cpu_resource_utils import get_memory_node_info, get_visible_memory_node

    rows = 0
    if platform.machine() == "x86_64" and not current_platform.is_zen_cpu():  # which means that it has zentorch
        is_native = torch.cpu._is_avx512_bf16_supported() if dtype == torch.bfloat16 else dtype == torch.float32
        # vLLM multiplies only by a packed weight and we only by a plain one, so to take just some calls takes both.
        copies = 2 * group.size() * sum(parameter.nbytes for parameter in model.parameters())
        if not is_native and not torch.cpu._is_amx_tile_supported():
            rows = ALL_ROWS
        elif _C.panels_match_aten() and copies <= get_memory_node_info(get_visible_memory_node()[0]).total_memory / 2:
            rows = FEW_ROWS
    return int(_ops.stack_ranks(torch.tensor(rows), group_info(group)).min())


def local_layers(model: nn.Module, decoder: Decoder) -> list[Any]:
    """The unquantised layers whose matmul has no collective beside it: the column-parallel ones, and the head."""
    layers: list[Any] = [layer for block in decoder.blocks for layer in block.module.children()]
    layers = [layer for layer in layers if isinstance(layer, linear.ColumnParallelLinear)]
    layers += [module._modules.get("lm_head") for module in model.modules()]
    methods = linear.UnquantizedLinearMethod, UnquantizedEmbeddingMethod
    plain = [layer for layer in layers if type(getattr(layer, "quant_method", None)) in methods]
    return [layer for layer in plain if layer.weight.dim() == 2]  # a recurrent block keeps its convolution in one


def take(layer: Any, rows: int) -> None:
    """Makes the layer's matmul ours up to that many rows, if the two agree once vLLM has packed the weight."""
    stock = layer.quant_method
    layer.quant_method, layer.matmul_number = copy.copy(stock), next(_numbers)
    _layers[layer.matmul_number] = layer

    def process(loaded: Any) -> None:
        weight, bias = loaded.weight, getattr(loaded, "bias", None)
        x = _proof.noise(3, weight.shape[1], like=weight)
        ours = _ours(loaded, x, bias).detach()
        stock.process_weights_after_loading(loaded)
        if why := _proof.objection(lambda: stock.apply(loaded, x, bias), lambda: ours):
            logger.warning("flashcomm left a matmul: %s", why)
            loaded.quant_method = stock
            return
        loaded.weight, loaded.quant_method.apply = weight, _ours if rows == ALL_ROWS else _faster
        if rows == ALL_ROWS:
            loaded.cpu_linear = None  # it holds the packed weight
        if rows == ALL_ROWS and bias is not None:
            bias.data = bias.data.to(weight.dtype)  # vLLM widens it for AMX

    layer.quant_method.process_weights_after_loading = process


def _ours(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    y = ops._local_mm.default(as_rows(x), layer.weight.t(), bias)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def _faster(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops._faster_mm.default(x, layer.weight, bias, layer.matmul_number)


# A compiled graph is replayed at every size, so only an op can choose by it.
torch.library.define("flashcomm::_faster_mm", "(Tensor x, Tensor weight, Tensor? bias, int layer) -> Tensor")
torch.library.register_fake("flashcomm::_faster_mm", lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))


@torch.library.impl("flashcomm::_faster_mm", "cpu")
def _choose(x: Tensor, weight: Tensor, bias: Tensor | None, number: int) -> Tensor:
    layer = _layers[number]
    if x.numel() <= FEW_ROWS * x.shape[-1]:
        return _ours(layer, x, bias)
    return type(layer.quant_method).apply(layer.quant_method, layer, x, bias)
