"""Tells torch's compilers that a collective is no pure function, which they may drop or merge on one rank alone."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.node import has_side_effect

from flashcomm import _ops  # noqa: F401  (defines the ops)


def keep_every_call(op: OpOverload) -> None:
    has_side_effect(op)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, _functionalize)


def pickle_by_name(op: OpOverload) -> None:
    """torch_npu's compilers pickle a graph's arguments, and an op that writes to a tensor becomes one."""
    op.__reduce_ex__ = lambda _protocol: (pkgutil.resolve_name, (f"torch:ops.{op}",))  # type: ignore[method-assign, assignment]


def _functionalize(mode: Any, op: OpOverload, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An effect makes a CPU token an input of the graph, which npugraph_ex cannot capture. So on an NPU the op is
    traced as it is. That compiler neither reorders nor merges calls, and `has_side_effect` keeps the unused ones."""
    if args[0].device.type != "npu":
        return mode.__torch_dispatch__(op, types, args, kwargs)
    api = PythonFunctionalizeAPI(mode)
    args, kwargs = api.unwrap_tensors((args, kwargs))
    return api.wrap_tensors(op(*args, **kwargs))


_NAMES = (
    "mm_reduce_scatter",
    "mm_all_reduce",
    "all_gather_mm",
    "reduce_scatter",
    "all_gather",
    "all_reduce",
    "all_reduce_norm",
    "mm_all_reduce_norm",
)
for _name in (*_NAMES, "_all_reduce_copy"):
    keep_every_call(getattr(torch.ops.flashcomm, _name).default)
for _name in (*_NAMES, "all_reduce_"):
    pickle_by_name(getattr(torch.ops.flashcomm, "_ordered_" + _name).default)
