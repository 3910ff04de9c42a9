"""Loads the C++ extension, once it is known to match the running torch, and passes down what its set-up needs."""

import importlib.util
import logging
from pathlib import Path

import torch

import flashcomm
from flashcomm._build import TORCH_VERSION

_running = str(torch.__version__).partition("+")[0]
if _running != TORCH_VERSION:
    raise ImportError(
        f"flashcomm was built against torch {TORCH_VERSION}, but torch {_running} is installed. Rebuild it: "
        "pip install --force-reinstall --no-deps --no-cache-dir <the flashcomm folder, sdist or git URL>"
    )

from flashcomm import _C  # noqa: E402


def device_name(device: torch.device | str) -> str:
    """A name that tells one model of chip from another."""
    device = torch.device(device)
    return _C.cpu_name() if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device.index))


def is_capturing(device: torch.device | str) -> bool:
    module = torch.get_device_module(torch.device(device))
    return hasattr(module, "is_current_stream_capturing") and bool(module.is_current_stream_capturing())


_ucx = importlib.util.find_spec("libucx")
_C.set_hooks(
    lambda message: logging.getLogger("flashcomm").warning("%s", message),
    device_name,
    is_capturing,
    lambda: [("flashcomm's version", flashcomm.__version__), *flashcomm.config.shared_settings()],
    str(Path(_ucx.origin).parent) if _ucx and _ucx.origin else "",
)

cmake_prefix_path = str(Path(_C.__file__).parent / "share" / "cmake")

__all__ = ["TORCH_VERSION", "_C", "cmake_prefix_path", "device_name"]
