"""Fused matmul + collective ops and FlashComm1 for tensor-parallel LLM inference.

Importing the package registers `torch.ops.flashcomm`. The names in `__all__` are the public interface.
"""

from importlib.metadata import version as _version

from flashcomm._ops import warmup
from flashcomm.config import Config
from flashcomm.context import FC1Context, build_context, gather_sequence, pad_sequence, shard_sequence
from flashcomm.layers import ColumnParallelLinear, ParallelMoE, RowParallelLinear
from flashcomm.models import from_pretrained, parallelize
from flashcomm.routes import Explanation, Route, explain

__version__ = _version("flashcomm")

__all__ = [
    "ColumnParallelLinear",
    "Config",
    "Explanation",
    "FC1Context",
    "ParallelMoE",
    "Route",
    "RowParallelLinear",
    "build_context",
    "explain",
    "from_pretrained",
    "gather_sequence",
    "pad_sequence",
    "parallelize",
    "shard_sequence",
    "warmup",
]
