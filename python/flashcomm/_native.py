"""Loads the C++ extension, once it is known to match the running torch, and passes down what its set-up needs."""

import importlib.util
import logging
from pathlib import Path

import torch

import flashcomm
from flashcomm._build import TORCH_VERSION
from flashcomm.config import shared_settings
from flashcomm.profile import load_for

_running = str(torch.__version__).partition("+")[0]
if _running != TORCH_VERSION:
    raise ImportError(
        f"flashcomm was built against torch {TORCH_VERSION}, but torch {_running} is installed. Rebuild it: "
        "pip install --force-reinstall --no-deps --no-cache-dir <the flashcomm folder, sdist or git URL>"
    )

from flashcomm import _C  # noqa: E402

_ucx = importlib.util.find_spec("libucx")
_C.set_hooks(
    lambda message: logging.getLogger("flashcomm").warning("%s", message),
    load_for,
    lambda: [("flashcomm's version", flashcomm.__version__), *shared_settings()],
    str(Path(_ucx.origin).parent) if _ucx and _ucx.origin else "",
)

cmake_prefix_path = str(Path(_C.__file__).parent / "share" / "cmake")

__all__ = ["TORCH_VERSION", "_C", "cmake_prefix_path"]
