"""Which row-parallel layers flashcomm takes, and why it leaves the others."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.platforms import current_platform

import flashcomm
from flashcomm.config import Config
from flashcomm.integrations.vllm._linear import FLOATS, Claim

_logger = init_logger("vllm.flashcomm")  # vLLM prints only the loggers under its own


def claim_layers(model: nn.Module, vllm_config: Any, config: Config) -> None:
    """Takes what it can of a model whose weights vLLM has yet to repack. All ranks of the group decide alike."""
    tp = get_tp_group()
    layers = [module for module in model.modules() if isinstance(module, RowParallelLinear)]
    left: Counter[str] = Counter()
    for layer in layers:
        if reason := _engine_obstacle(vllm_config) or _layer_obstacle(layer, tp.world_size):
            left[reason] += 1
            continue
        layer.flashcomm_claim = Claim(tp.device_group.group_name, config.fusion, config.comm_mode)
        layer._cpu_skip_gemm_dispatch = True  # or the CPU back end swaps the weight for a packed one that we can't read

    taken = len(layers) - left.total()
    line = f"flashcomm took {taken} of {len(layers)} row-parallel layers"
    if taken:
        flashcomm.warmup(tp.device_group)  # set-up cannot run inside a graph capture
        line += f", on {_backend(tp.device_group)}"
    if tp.is_first_rank:
        _logger.info("; ".join([line, *(f"left {count}: {reason}" for reason, count in left.items())]))


def _engine_obstacle(vllm_config: Any) -> str | None:
    if vllm_config.lora_config is not None:
        return "LoRA is enabled"
    # The pass is gone from vLLM 0.32, but the releases that vllm-ascend runs on have it.
    if getattr(vllm_config.compilation_config.pass_config, "enable_sp", False):
        return "the sequence-parallel pass rewrites vLLM's own all-reduce"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    extras = vllm_config.additional_config
    if isinstance(extras, dict) and (extras.get("rl_config") or {}).get("sleep_mode_extra_cleanup"):
        return "vllm-ascend replaces the process group after sleep"
    return None


def _layer_obstacle(layer: Any, group_size: int) -> str | None:
    if not _is_plain(layer, RowParallelLinear):
        return f"subclass {type(layer).__name__}"
    if getattr(layer, "custom_op", None) is not None:
        return f"vllm-ascend runs {type(layer.custom_op).__name__}"
    if not _is_plain(layer.quant_method, UnquantizedLinearMethod):
        return f"quantised by {type(layer.quant_method).__name__}"
    if layer.weight.dtype not in FLOATS:
        return f"{layer.weight.dtype} weights"
    if group_size == 1 or layer.tp_size != group_size:
        return "not split across ranks"
    if not layer.reduce_results:
        return "reduce_results is off"
    return None


def _is_plain(value: object, stock: type) -> bool:
    """Whether it is of vLLM's own class, or of vllm-ascend's replacement for it, which computes the same."""
    return type(value) is stock or type(value).__name__ == f"Ascend{stock.__name__}"


def _backend(group: ProcessGroup) -> str:
    probe = torch.empty(0, 0, device=current_platform.device_type)
    return flashcomm.explain("all_reduce", probe, group=group).routes["all_reduce"].backend
