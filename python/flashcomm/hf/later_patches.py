"""Checks code that reaches a block after it was split, as a block's own code is checked before."""

import copy
import inspect
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from flashcomm import _C
from flashcomm._compare import summary
from flashcomm._group import constant_when_traced
from flashcomm.hf.block import Block
from flashcomm.hf.choose_styles import StyledOutline
from flashcomm.hf.foreign import attention_function, code_of, is_foreign_function
from flashcomm.hf.mixins import original_class
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import Whole
from flashcomm.layers.reader import Reader


class _Blocks:
    """What a decoder's blocks ran when they were split, and what has been found in them since."""

    def __init__(self, decoder: Any) -> None:
        blocks = {name: module for name, module in decoder.named_modules() if isinstance(module, Block)}
        self._inside = {name: each for path, block in blocks.items() for name, each in block.named_modules(prefix=path)}
        self._kinds = list(dict.fromkeys(map(original_class, self._inside.values())))
        self._as_split = {name: _members(module) for name, module in self._inside.items()}
        self._find_replaced()
        self.checked, self.error = self.state(decoder), ""

    def state(self, decoder: Any) -> tuple[list[Any], list[Any]]:
        """The foreign code of the blocks' classes; and what has been put in them, with its settings."""
        if not self._snapshot.is_current():
            self._find_replaced()
        code = [attention_function(decoder.config), *(function for kind in self._kinds for function in code_of(kind))]
        return [function for function in code if is_foreign_function(function)], self._settings

    def _find_replaced(self) -> None:
        self.replaced = {
            (name, key): value
            for name, module in self._inside.items()
            for key, value in _members(module).items()
            if value is not (before := self._as_split[name].get(key)) and _is_new_code(module, key, before, value)
        }
        new = [inner for each in self.replaced.values() if isinstance(each, nn.Module) for inner in each.modules()]
        modules = [*self._inside.values(), *new]
        self._settings = [*self.replaced.items(), *(summary(_members(module)) for module in new)]
        self._held: list[object] = []
        self._snapshot = _C.Snapshot([], [each for m in modules for each in (vars(m), m._modules)], self._held)


_blocks: weakref.WeakKeyDictionary[Any, _Blocks] = weakref.WeakKeyDictionary()


def check_later_patches(decoder: Any) -> None:
    """Raises if a split block would be wrong with the code that it has now. The first call only notes that code."""
    if error := _find_unsound(decoder):
        raise RuntimeError(error)


@constant_when_traced  # a patch makes the compiler trace again
def _find_unsound(decoder: Any) -> str:
    blocks = _blocks.get(decoder) or _blocks.setdefault(decoder, _Blocks(decoder))
    if (now := blocks.state(decoder)) != blocks.checked:
        new, error = [*now[0], *blocks.replaced.values()], ""
        if new and (needs := _needs_whole(decoder, blocks.replaced)):
            error = (
                f"{needs[0]} is split, and {getattr(new[0], '__qualname__', type(new[0]).__name__)} has come into its "
                f"code since. That needs it {needs[1]}. Apply the change before the model is split, inside "
                "flashcomm.launch"
            )
        blocks.checked, blocks.error = now, error
    return blocks.error


def _members(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key[0] != "_" and key != "training"} | module._modules


def _is_new_code(module: nn.Module, key: str, before: Any, value: Any) -> bool:
    """Another activation, or a forward written anew. Wrappers and layers are made for the split block."""
    if _is_activation(before):
        return callable(value) and (not isinstance(value, nn.Module) or all(p.numel() == 1 for p in value.parameters()))
    is_rewritten = inspect.ismethod(value) and not module._modules.keys().isdisjoint(value.__code__.co_names)
    return key == "forward" and (_is_activation(module) or is_rewritten)


def _is_activation(module: Any) -> bool:
    is_theirs = isinstance(module, nn.Module) and not type(module).__module__.startswith("flashcomm.")
    return is_theirs and next(module.parameters(), None) is None


def _needs_whole(decoder: Any, replaced: dict[tuple[str, str], Any]) -> tuple[str, str] | None:
    """A split block that must not be, and why. The whole ones are gone, so it tries new ones that have no weights."""
    (layer,) = decoder._first_parallel
    splitter = Splitter(layer._tp, layer._config, Reader())
    with torch.inference_mode(False):
        with torch.device("meta"):
            skeleton = original_class(decoder)(copy.deepcopy(decoder.config))
        modules = dict(skeleton.named_modules(remove_duplicate=False))
        for (name, key), value in replaced.items():
            if (module := modules.get(name)) is not None:
                module._modules.pop(key, None)
                is_own = inspect.ismethod(value) and value.__self__ is decoder.get_submodule(name)
                setattr(module, key, MethodType(value.__func__, module) if is_own else copy.deepcopy(value))
        outline = StyledOutline(skeleton, decoder._plan, splitter, may_stay_whole=True)
    split = {name for name, module in decoder.named_modules() if isinstance(module, Block)}
    for name, style in outline.styles.items():
        if isinstance(style, Whole) and name in split and decoder.get_submodule(name)._edges.result != "whole":
            return name, style.description
    return None
