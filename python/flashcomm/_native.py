"""Loads the C++ extension, once it is known to match the running torch."""

from pathlib import Path

import torch

from flashcomm._build import TORCH_VERSION

_running = str(torch.__version__).partition("+")[0]
if _running != TORCH_VERSION:
    raise ImportError(
        f"flashcomm was built against torch {TORCH_VERSION}, but torch {_running} is installed. Rebuild it: "
        "pip install --force-reinstall --no-deps --no-cache-dir <the flashcomm folder, sdist or git URL>"
    )

from flashcomm import _C  # noqa: E402

cmake_prefix_path = str(Path(_C.__file__).parent / "share" / "cmake")

__all__ = ["TORCH_VERSION", "_C", "cmake_prefix_path"]
