"""Every place where the plug-in attaches to vLLM.

It registers no out-of-tree layer: that name has one holder, and on an NPU it is vllm-ascend.
"""

import functools
import os
from typing import Any

from torch import nn
from vllm import envs
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.v1.worker.worker_base import WorkerWrapperBase

import flashcomm
from flashcomm.config import Config


@functools.cache  # vLLM may load a plug-in more than once
def install(config: Config) -> None:
    # vLLM hashes this table into the keys of its compile caches, and copies the variables that it names to Ray workers.
    envs.environment_variables["FLASHCOMM_VLLM"] = lambda: _compiled_in(config)
    for name in os.environ:
        if name.startswith("FLASHCOMM_"):
            envs.environment_variables.setdefault(name, lambda: None)

    # vLLM's CPU worker and vllm-ascend's both patch vLLM as they start, which is after plug-ins load. A module that we
    # imported now would keep the unpatched names, so the rest waits until the worker exists.
    init_device = WorkerWrapperBase.init_device

    def attach_and_init_device(worker: WorkerWrapperBase) -> None:
        _attach(config)
        init_device(worker)

    WorkerWrapperBase.init_device = attach_and_init_device


def _compiled_in(config: Config) -> str:
    """What a compiled graph holds as constants. vLLM replays a cached graph without checking any guard."""
    group = get_tp_group().device_group.group_name if model_parallel_is_initialized() else None
    return f"{flashcomm.__version__} fusion={config.fusion} comm_mode={config.comm_mode} group={group}"


@functools.cache
def _attach(config: Config) -> None:
    from torch._inductor import config as inductor
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.model_loader import base_loader
    from vllm.platforms import current_platform

    from flashcomm.integrations.vllm._claim import claim_layers
    from flashcomm.integrations.vllm._linear import fused_where_claimed

    # This pass moves ops that have an ordered effect, by tensor size. Ranks must call collectives in one order.
    inductor.reorder_for_peak_memory = False

    initialize_model = base_loader.initialize_model

    def initialize_and_claim(vllm_config: Any, **kwargs: Any) -> nn.Module:
        model = initialize_model(vllm_config, **kwargs)
        claim_layers(model, vllm_config, config)
        return model

    base_loader.initialize_model = initialize_and_claim
    RowParallelLinear.forward = fused_where_claimed(RowParallelLinear.forward)
    if current_platform.is_cpu():
        communicator = f"{__package__}._communicator.Communicator"
        type(current_platform).get_device_communicator_cls = staticmethod(lambda: communicator)
