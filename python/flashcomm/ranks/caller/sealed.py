"""Stand-ins for what only the ranks hold. They can be looked at, and raise an error for all else."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"{what} here: the model is in its ranks' processes, and this one has only its outline. "
        "Use model.on_ranks(function), which calls function(that rank's model) on every rank"
    )


def refuse_copy(*args: Any) -> NoReturn:
    raise TypeError("this cannot be copied or saved, since the model's ranks hold it; model.on_ranks reaches them")


class Absent(Tensor):
    """Has a shape, a type and a device, but no values."""

    label: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __reduce_ex__ = __deepcopy__ = refuse_copy

    def __new__(cls, label: str, shape: Any, dtype: torch.dtype, device: torch.device) -> "Absent":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.label = label
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Absent":  # type: ignore[override]
        absent = next(each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Absent))
        if op is not torch.ops.aten.detach.default:
            absent._refuse()
        return Absent(absent.label, absent.shape, absent.dtype, absent.device)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"{self.label} cannot be read or written")

    numpy = tolist = untyped_storage = __dlpack__ = _refuse
    data = property(Tensor.detach, _refuse)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label} {list(self.shape)} of {self.dtype}, held by the ranks>"


_WRITERS = ("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "append", "clear", "extend", "insert")
_WRITERS += ("move_to_end", "pop", "popitem", "remove", "reverse", "setdefault", "sort", "update")  # type: ignore[assignment]


def seal(value: Any, label: str) -> Any:
    """A copy of a dict or a list that cannot be changed, at any depth. Anything else is returned as it is."""
    if isinstance(value, dict):
        sealed = _sealed(dict)({key: seal(each, f"{label}.{key}") for key, each in value.items()})
    elif isinstance(value, list):
        sealed = _sealed(list)(seal(each, label) for each in value)
    else:
        return value
    sealed.label = label
    return sealed


@functools.cache
def _sealed(kind: type) -> type:
    def write(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (kind is dict and len(args) == 2 and self.get(args[0], self) is args[1]):  # as `tie_weights` does
            refuse(f"{self.label} cannot be changed")

    writers = {name: write for name in _WRITERS if hasattr(kind, name)}
    return type(kind.__name__, (kind,), writers | {"__reduce_ex__": refuse_copy})


_as_made: dict[type, set[str]] = {}  # the members of each class that `add_mixin` has made


def add_mixin(instance: Any, mixin: type) -> None:
    kind: type = type(instance)
    instance.__class__ = _with_mixin(kind, mixin)


@functools.cache
def _with_mixin(kind: type, mixin: type) -> type:
    """A subclass of the same name. It has one base, or an instance could not take it for its class."""
    members = {name: value for name, value in vars(mixin).items() if name not in ("__dict__", "__weakref__")}
    members["_layer_type"] = None  # or transformers would take it for all caches' layers of that type
    made = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
    _as_made[made] = set(vars(made))
    return made


def check_classes_unpatched() -> None:
    """`type(module)` is one of these subclasses, which the ranks do not have."""
    for kind, names in _as_made.items():
        for name in vars(kind).keys() - names:
            if name[0] != "_" or callable(vars(kind)[name]):
                refuse(f"{kind.__name__}.{name} cannot be patched")
