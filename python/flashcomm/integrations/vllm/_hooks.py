"""Every place where the plug-in attaches to vLLM.

It registers no out-of-tree layer: such a name has one holder, and on an NPU it is vllm-ascend.
"""

import functools
import os
from typing import TYPE_CHECKING, Any

from torch import nn
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.v1.worker.worker_base import WorkerWrapperBase

import flashcomm
from flashcomm.config import Config

if TYPE_CHECKING:
    from flashcomm.integrations.vllm._claim import Claim

_logger = init_logger("vllm.flashcomm")  # vLLM prints only the loggers under its own
_loading: list["Claim"] = []  # on the models that the worker is loading: its own, and any draft model
_applied: list[str] = []  # what was done to them


@functools.cache  # vLLM may load a plug-in more than once
def install(config: Config) -> None:
    # vLLM hashes this table into the keys of its compile caches, and copies the variables that it names to Ray workers.
    # It replays a cached graph without checking any guard, so the key must have all that a graph holds as constants.
    envs.environment_variables["FLASHCOMM_VLLM"] = lambda: f"{flashcomm.__version__} {config} {_applied}"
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
    WorkerWrapperBase.load_model = _load_model  # it has none, and passes the call on to its worker


def _load_model(wrapper: WorkerWrapperBase, *args: Any, **kwargs: Any) -> None:
    _loading.clear()
    wrapper.worker.load_model(*args, **kwargs)
    tp = get_tp_group()
    _applied[:] = [tp.device_group.group_name, *(f"{claim} {claim.comm}" for claim in _loading)]
    while _loading:
        claim = _loading.pop(0)
        claim.apply()
        if tp.is_first_rank:
            _logger.info("%s", claim)


@functools.cache
def _attach(config: Config) -> None:
    from torch._inductor import config as inductor
    from vllm.model_executor.model_loader import base_loader
    from vllm.platforms import current_platform

    from flashcomm.integrations.vllm._claim import Claim

    # This pass moves ops that have an ordered effect, by tensor size. Ranks must call collectives in one order.
    inductor.reorder_for_peak_memory = False

    initialize_model = base_loader.initialize_model

    def initialize_and_claim(vllm_config: Any, **kwargs: Any) -> nn.Module:
        model = initialize_model(vllm_config, **kwargs)
        _loading.append(Claim(model, vllm_config, config))
        return model

    base_loader.initialize_model = initialize_and_claim
    if current_platform.is_cpu():
        communicator = f"{__package__}._communicator.Communicator"
        type(current_platform).get_device_communicator_cls = staticmethod(lambda: communicator)
