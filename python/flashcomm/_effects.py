"""Tells torch's compilers that a collective is no pure function, which they may drop or merge on one rank alone."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.node import has_side_effect

from flashcomm import _native  # noqa: F401  (defines the ops)

_COLLECTIVES = (
    "mm_reduce_scatter",
    "mm_all_reduce",
    "all_gather_mm",
    "reduce_scatter",
    "all_gather",
    "all_reduce",
    "all_reduce_norm",
    "mm_all_reduce_norm",
)


def _trace(mode: Any, op: OpOverload, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a bare op with its effect, except on an NPU.

    An effect makes a CPU token an input of the graph, which npugraph_ex cannot capture. That compiler neither reorders
    nor merges calls, and `has_side_effect` keeps those whose results are unused.
    """
    if args[0].device.type != "npu":
        return mode.__torch_dispatch__(op, types, args, kwargs)
    api: Any = PythonFunctionalizeAPI(mode)
    args, kwargs = api.unwrap_tensors((args, kwargs))
    return api.wrap_tensors(op(*args, **kwargs))


def _trace_in_place(mode: Any, _op: OpOverload, _types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Traces a bare `all_reduce_`: torch ignores the effect of an op that writes to an argument."""
    with mode:
        args[0].copy_(torch.ops.flashcomm._all_reduce_copy.default(*args, **kwargs))


def _pickle_by_name(op: Any) -> None:
    """npugraph_ex pickles the arguments of a graph's nodes, and an op that writes to a tensor becomes one."""
    op.__reduce_ex__ = lambda _protocol: (pkgutil.resolve_name, (f"torch:ops.{op}",))


for _name in (*_COLLECTIVES, "_all_reduce_copy"):
    _bare = getattr(torch.ops.flashcomm, _name).default
    _register_effectful_op(_bare, _EffectType.ORDERED)
    has_side_effect(_bare)
    torch.library.register_torch_dispatch(_bare, FunctionalTensorMode, _trace)
torch.library.register_torch_dispatch("flashcomm::all_reduce_", FunctionalTensorMode, _trace_in_place)

for _name in (*_COLLECTIVES, "all_reduce_"):
    _pickle_by_name(getattr(torch.ops.flashcomm, "_ordered_" + _name).default)
