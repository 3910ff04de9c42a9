"""Fused matmul + collective ops and FlashComm1 for tensor-parallel LLM inference.

Importing the package registers `torch.ops.flashcomm`. The names in `__all__` are the public interface.
"""

from importlib.metadata import version as _version

from flashcomm import _effects, _native, ops  # noqa: F401
from flashcomm._ops import warmup
from flashcomm._rebind import rebind
from flashcomm.config import Config
from flashcomm.context import FC1Context, build_context, gather_sequence, pad_sequence, shard_sequence
from flashcomm.hf import from_pretrained, load_tokenizer, parallelize
from flashcomm.layers import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ParallelLMHead,
    ParallelMoE,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from flashcomm.ranks import launch
from flashcomm.routes import Explanation, Route, explain

__version__: str = _version("flashcomm")

cmake_prefix_path = _native.cmake_prefix_path
"""The folder to put in `CMAKE_PREFIX_PATH`, so that `find_package(flashcomm)` finds the C++ library."""

__all__ = [
    "ColumnParallelLinear",
    "Config",
    "Explanation",
    "FC1Context",
    "MergedColumnParallelLinear",
    "ParallelLMHead",
    "ParallelMoE",
    "QKVParallelLinear",
    "Route",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "build_context",
    "cmake_prefix_path",
    "explain",
    "from_pretrained",
    "gather_sequence",
    "launch",
    "load_tokenizer",
    "ops",
    "pad_sequence",
    "parallelize",
    "rebind",
    "shard_sequence",
    "warmup",
]
