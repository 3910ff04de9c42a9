"""Checks code that reaches a block after it was split, as a block's own code is checked before."""

import copy
import weakref
from typing import Any

import torch

from flashcomm.hf.block import Block
from flashcomm.hf.choose_styles import StyledOutline
from flashcomm.hf.foreign import attention_function, code_of, is_foreign_function
from flashcomm.hf.mixins import original_class
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import Whole
from flashcomm.layers.reader import Reader

# For each decoder, the classes in its blocks, and the foreign functions with which those are known to be right.
_checked: weakref.WeakKeyDictionary[Any, tuple[list[type], list[Any]]] = weakref.WeakKeyDictionary()


def check_later_patches(decoder: Any) -> None:
    """Raises if a split block would be wrong with the code that it has now. The first call only notes that code."""
    if decoder not in _checked:
        blocks = [module for module in decoder.modules() if isinstance(module, Block)]
        kinds = list(dict.fromkeys(original_class(module) for block in blocks for module in block.modules()))
        _checked[decoder] = kinds, _foreign_code(decoder, kinds)
    kinds, known = _checked[decoder]
    if (code := _foreign_code(decoder, kinds)) and code != known:
        _refuse_unsound(decoder, code[0])
        _checked[decoder] = kinds, code


def _foreign_code(decoder: Any, kinds: list[type]) -> list[Any]:
    code = [attention_function(decoder.config), *(function for kind in kinds for function in code_of(kind))]
    return [function for function in code if is_foreign_function(function)]


def _refuse_unsound(decoder: Any, function: Any) -> None:
    """The whole blocks are gone, so it chooses styles for new ones that have no weights."""
    (layer,) = decoder._first_parallel
    splitter = Splitter(layer._tp, layer._config, Reader())
    with torch.inference_mode(False):
        with torch.device("meta"):
            skeleton = original_class(decoder)(copy.deepcopy(decoder.config))
        outline = StyledOutline(skeleton, decoder._plan, splitter, may_stay_whole=True)
    split = {name for name, module in decoder.named_modules() if isinstance(module, Block)}
    for name, style in outline.styles.items():
        if isinstance(style, Whole) and name in split and decoder.get_submodule(name)._edges.result != "whole":
            raise RuntimeError(
                f"{name} is split, and {function.__qualname__} has come into its code since. That needs it "
                f"{style.description}. Apply the change before the model is split, inside flashcomm.launch"
            )
