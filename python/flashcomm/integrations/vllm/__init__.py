"""The vLLM plug-in, and every place where it attaches to vLLM.

It registers no out-of-tree layer: such a name has one holder, and on an NPU it is vllm-ascend.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import flashcomm
from flashcomm.config import Config, normalize

logger = logging.getLogger("vllm.flashcomm")  # vLLM prints only the loggers under its own
_loading: list[Any] = []  # the claims on the models that the worker is loading: its own, and any draft model
_applied: list[str] = []  # what was done to them


@contextlib.contextmanager
def _or_leave() -> Iterator[None]:
    """For a release in which something that the plug-in needs has moved."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning("flashcomm cannot attach to this vLLM: %r", error)


@functools.cache  # vLLM may load a plug-in more than once
@_or_leave()
def register() -> None:
    """vLLM calls this in each of its processes, through `flashcomm_vllm`, unless `FLASHCOMM_VLLM` is off."""
    from vllm import envs
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    if normalize(text := os.environ["FLASHCOMM_VLLM"]) != "on":
        raise ValueError(f"FLASHCOMM_VLLM is {text!r}, but must be 1 (on, true, yes) or 0 (off, false, no)")
    config = Config.from_env()

    # vLLM hashes this table into the keys of its compile caches, and copies the variables that it names to Ray workers.
    # It replays a cached graph without checking any guard, so the key must have all that a graph holds as constants.
    envs.environment_variables["FLASHCOMM_VLLM"] = lambda: f"{flashcomm.__version__} {config} {_applied}"
    for name in os.environ:
        if name.startswith("FLASHCOMM_"):
            envs.environment_variables.setdefault(name, lambda: None)

    # vLLM's CPU worker and vllm-ascend's both patch vLLM as they start, which is after plug-ins load. A module that we
    # imported now would keep the unpatched names, so the rest waits until the worker exists.
    init_device = WorkerWrapperBase.init_device

    def attach_and_init_device(worker: Any, *args: Any, **kwargs: Any) -> Any:
        _attach(config)
        return init_device(worker, *args, **kwargs)

    # So far it has no load_model, and passes the call on to its worker.
    load_model = getattr(WorkerWrapperBase, "load_model", None)

    def load_and_apply(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        _loading.clear()
        _applied.clear()
        result = (load_model.__get__(wrapper) if load_model else wrapper.worker.load_model)(*args, **kwargs)
        while _loading:
            _applied.append(_loading.pop(0).apply())
        return result

    WorkerWrapperBase.init_device, WorkerWrapperBase.load_model = attach_and_init_device, load_and_apply


@functools.cache
@_or_leave()
def _attach(config: Config) -> None:
    from torch._inductor import config as inductor
    from vllm.model_executor.model_loader import base_loader
    from vllm.platforms import current_platform

    from flashcomm.integrations.vllm._claim import Claim, asks_for_fc1

    device = current_platform.device_type
    if device not in ("cpu", "npu") and config.fusion != "on" and not asks_for_fc1(config):
        logger.warning("flashcomm takes nothing on %s unless FLASHCOMM_FUSION or FLASHCOMM_FC1 is on", device)
        return

    # This pass moves ops that have an ordered effect, by tensor size. Ranks must call collectives in one order.
    inductor.reorder_for_peak_memory = False

    initialize_model = base_loader.initialize_model

    def initialize_and_claim(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        model = initialize_model(vllm_config, *args, **kwargs)
        with _or_leave():
            _loading.append(Claim(model, vllm_config, config))
        return model

    base_loader.initialize_model = initialize_and_claim
    if device == "cpu":
        from flashcomm.integrations.vllm._communicator import Communicator

        name = f"{Communicator.__module__}.{Communicator.__name__}"
        type(current_platform).get_device_communicator_cls = staticmethod(lambda: name)
