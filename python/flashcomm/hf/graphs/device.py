"""All that capture asks of a device. torch.npu and torch.cuda differ only in the name of their graph class."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from flashcomm.config import normalize

_Result = TypeVar("_Result")
_GRAPH_CLASSES = {"npu": "NPUGraph", "cuda": "CUDAGraph"}
# The values of variables that rule capture out. torch_npu's NPUGraph.cpp refuses the first, and vllm-ascend the second.
_FORBIDDEN = {"npu": {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}}


def device_obstacle(device: torch.device) -> str:
    """Why nothing can be captured on a device; or nothing."""
    if device.type not in _GRAPH_CLASSES:
        return f"the model is on {device.type}, which has no graphs"
    for variable, value in _FORBIDDEN.get(device.type, {}).items():
        if normalize(os.environ.get(variable, "")) == normalize(value):
            return f"torch_npu cannot capture under {variable}={value}"
    return ""


def capture(function: Callable[[], _Result], device: torch.device) -> tuple[Any, _Result]:
    """A graph of what `function` launches, none of which has run, and the result that each replay will fill."""
    module = torch.get_device_module(device)
    graph = getattr(module, _GRAPH_CLASSES[device.type])()
    # The outer stream, because a capture that fails to begin or end stays on its own.
    with module.device(device), module.stream(module.current_stream()), module.graph(graph), _never_waiting(module):
        return graph, function()


def describe_failure(error: RuntimeError) -> str:
    frames, home = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
    frame = next(each for each in reversed(frames) if not Path(each.filename).is_relative_to(home))
    cause = str(error).strip().partition("\n")[0]
    # The first is torch's own refusal, and the second is CANN's of a blocking copy, which torch_npu lets through.
    if "called a synchronizing" in cause or "aclrtMemcpy," in cause:
        cause = "the step reads back to the host, or copies from it"
    return f"the capture failed at {frame.filename}:{frame.lineno}: {cause}"


@contextmanager
def _never_waiting(module: Any) -> Iterator[None]:
    """torch then refuses a synchronisation itself. A refusal by the driver may leave a capture that cannot end."""
    before = module.get_sync_debug_mode()
    module.set_sync_debug_mode("error")
    try:
        yield
    finally:
        module.set_sync_debug_mode(before)
