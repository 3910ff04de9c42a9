"""Pickles functions that a new process cannot import, such as those of a script or a notebook."""

import importlib
import io
import sys
from types import ModuleType
from typing import Any

import torch


def dumps(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle does not take a subclass, such as that of `torch.ops`, for a module.
            if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            if isinstance(value, torch._ops._OpNamespace):  # such as a script's `ops = torch.ops.flashcomm`
                return getattr, (torch.ops, value.name)
            return super().reducer_override(value)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()
