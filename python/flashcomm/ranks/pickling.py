"""Pickles functions and classes that a new process cannot import, such as those of a script or a notebook."""

import functools
import importlib
import io
import sys
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time, as Python's own are not


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler_class()(buffer).dump(value)
    return buffer.getvalue()


@functools.cache
def pickler_class() -> Any:
    import cloudpickle  # `import flashcomm` needs only torch

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle does not take a subclass, such as that of `torch.ops`, for a module.
            if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            if isinstance(value, torch._ops._OpNamespace):  # such as a script's `ops = torch.ops.flashcomm`
                return getattr, (torch.ops, value.name)
            if isinstance(value, type) and (module := _true_home(value)):
                return getattr, (module, value.__name__)
            return super().reducer_override(value)

    return Pickler


def _true_home(kind: type) -> ModuleType | None:
    """The module of a native class that names another, as PyO3's do. cloudpickle would try to copy such a class."""
    if not kind.__flags__ & _HEAP_TYPE or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind:
        return None
    native = (each for each in vars(kind).values() if isinstance(each, (BuiltinFunctionType, MethodDescriptorType)))
    if not any(getattr(each, "__objclass__", getattr(each, "__self__", None)) is kind for each in native):
        return None
    modules = [module for name, module in sys.modules.copy().items() if name != "__main__" and module]
    holders = [module for module in modules if getattr(module, "__dict__", {}).get(kind.__name__) is kind]
    # The extension itself is the best, since a module that only imports the class may do anything when it is imported.
    return max(holders, key=lambda module: str(vars(module).get("__file__")).endswith(".so"), default=None)
