"""Keeps a compiled program's collectives as they were written: all of them, in their order, on every rank.

An effect tells torch's compilers that an op is no pure function, which they may drop or merge. It does not stop
inductor from ordering calls by the sizes of their tensors, which may differ between ranks. So while a graph is traced,
each call is also given the result of the one before, as its `after`.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import get_proxy_mode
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
    "_all_reduce_copy",
    "_expect_equal",
)
_INDUCTOR_KEEPS_UNUSED_CALLS = torch.__version__ >= "2.13"
_last_results: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the tracer of each graph


def _trace(mode: Any, op: OpOverload, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call after the one before it, and with a token for its effect only where nothing else would keep it.

    Inductor caches no graph that has a token, and npugraph_ex captures none. Without one, `after` keeps two calls from
    being merged, and `has_side_effect` keeps those whose results are unused.
    """
    api: Any = PythonFunctionalizeAPI(mode)
    tracer = getattr(get_proxy_mode(), "tracer", None)
    if tracer in _last_results:
        kwargs = kwargs | {"after": api.wrap_tensors(_last_results[tracer])}
    if _INDUCTOR_KEEPS_UNUSED_CALLS or args[0].device.type == "npu":
        args, kwargs = api.unwrap_tensors((args, kwargs))
        result = api.wrap_tensors(op(*args, **kwargs))
    else:
        result = mode.__torch_dispatch__(op, types, args, kwargs)
    if tracer is not None:  # unwrapped, it stays this call's result even if the program overwrites it
        _last_results[tracer] = api.unwrap_tensors(result[0] if isinstance(result, Sequence) else result)
    return result


def _trace_in_place(mode: Any, _in_place: OpOverload, _types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Traces `all_reduce_`: torch ignores the effect of an op that writes to an argument."""
    with mode:
        args[0].copy_(torch.ops.flashcomm._all_reduce_copy.default(*args, **kwargs))


for _name in _COLLECTIVES:
    _op = getattr(torch.ops.flashcomm, _name).default
    _register_effectful_op(_op, _EffectType.ORDERED)
    has_side_effect(_op)
    torch.library.register_torch_dispatch(_op, FunctionalTensorMode, _trace)
torch.library.register_torch_dispatch("flashcomm::all_reduce_", FunctionalTensorMode, _trace_in_place)
