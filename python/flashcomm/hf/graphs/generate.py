"""Puts a `DecodeStep` into transformers' own decoding loop, which still samples, stops and streams.

At each step the loop prepares the model's inputs, calls it, and extends the mask and the positions. The step does all
three on the device, so while one `generate` call lasts, the methods that do them are overridden on the model.
"""

import dataclasses
import logging
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.distributed_c10d import _resolve_process_group
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from flashcomm._group import GroupInfo
from flashcomm._ops import share_text
from flashcomm.config import Config
from flashcomm.hf.graphs.obstacles import CACHE_KEYWORDS, call_obstacle, model_obstacle
from flashcomm.hf.graphs.step import DecodeStep
from flashcomm.hf.report import decoder_in

_LENGTH_UNIT = 256  # a cache's length is rounded up to this, so that calls of about one length share a graph
# What a step calls in transformers, beside the files that define its modules.
_SHARED_CODE = (
    "cache_utils",
    "masking_utils",
    "modeling_rope_utils",
    "integrations.sdpa_attention",
    "integrations.moe",
)


@dataclasses.dataclass
class _Kept:
    """What outlives a call: the last step, or else why there could be none, and the conditions of either."""

    conditions: Any = None
    step: DecodeStep | None = None
    obstacle: str = ""
    warned: set[str] = dataclasses.field(default_factory=set)


_kept: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()  # apart, as models can be pickled


def generate_with_graph(generate: "partial[Any]", model: Any, tp: GroupInfo) -> Any:
    """Calls transformers' `generate`, whose arguments are bound, with its decode step captured if the config asks."""
    if decoder_in(model)._first_parallel[0]._config.graph == "off":
        return generate()
    return _Call(model, tp).run(generate)


def why_eager(model: Any) -> str:
    """The reasons that this rank has given for not capturing the model's decode step; or nothing."""
    return "; ".join(sorted(_kept.get(model, _Kept()).warned))


class _Call:
    """One `generate` call. All its ranks capture, or none does."""

    step: DecodeStep

    def __init__(self, model: Any, tp: GroupInfo) -> None:
        self.model, self.tp, self.kept = model, tp, _kept.setdefault(model, _Kept())
        self.overrides = ExitStack()
        self.conditions: Any = None  # set if the call has a step
        self.is_decoding = False

    def run(self, generate: "partial[Any]") -> Any:
        if generate.keywords.get("custom_generate") is not None:
            self._warn("it was given custom_generate")
            return generate()
        with self.overrides:
            self._override("_prepare_cache_for_generation", self._prepare_cache)
            result = generate()
        if self.conditions is None:
            return result
        if not isinstance(result, Tensor):  # the caller may go on from its cache, and the next call reuses the step's
            self.step.copy_cache_to(self.callers_cache)
            result[self.cache_keyword] = self.callers_cache
        kept = self.kept
        kept.conditions, kept.obstacle = self.conditions, self.step.obstacle
        kept.step = None if kept.obstacle else self.step
        return result

    def _override(self, name: str, method: Callable[..., Any]) -> None:
        """`method` takes the original first."""
        self._set(name, partial(method, getattr(self.model, name)))

    def _set(self, name: str, value: Any) -> None:
        """Gives the model an attribute of its own, until the overrides end."""
        own = vars(self.model)
        self.overrides.callback(partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name))
        own[name] = value

    def _prepare_cache(
        self, original: Any, generation_config: Any, model_kwargs: dict[str, Any], mode: Any, batch: int, length: int
    ) -> None:
        """Decides whether to capture: by now transformers has settled the call's options and sizes."""
        self.overrides.close()
        obstacle = self._agree(model_obstacle(self.model) or call_obstacle(generation_config, model_kwargs, mode))
        original(generation_config, model_kwargs, mode, batch, length)
        if obstacle:
            return
        self.cache_keyword = next(name for name in CACHE_KEYWORDS if model_kwargs.get(name) is not None)
        length = max(length, getattr(generation_config, "max_cache_len", None) or 0)
        batch *= generation_config.num_return_sequences
        if not self._take_step(model_kwargs["position_ids"].shape[:-1], batch, length + -length % _LENGTH_UNIT):
            return
        self.callers_cache, model_kwargs[self.cache_keyword] = model_kwargs[self.cache_keyword], self.step.cache
        self._override("prepare_inputs_for_generation", self._prepare_inputs)
        self._override("_update_model_kwargs_for_generation", self._update_model_kwargs)
        self._override("_valid_auto_compile_criteria", self._is_compiled)
        self._override("get_compiled_call", lambda *_: self._forward)
        if not _can_prepare_masks(self.model):  # then the prefill makes its own from the padding, as the step does
            self._set("create_masks_for_generate", _padding)

    def _take_step(self, *sizes: Any) -> bool:
        """Takes the kept step if it suits every rank, and otherwise a new one. False if it is known to be no use."""
        kept, conditions = self.kept, (sizes, _captured_state(self.model, self.tp))
        if any(share_text("" if conditions == kept.conditions else "changed", self.tp)):
            kept.step, kept.obstacle = None, ""
        if kept.obstacle:
            return False
        step, kept.step, kept.conditions = kept.step, None, None  # a call that fails keeps nothing
        if step is not None:
            step.cache.reset()
        positions_shape, batch, length = sizes
        self.step = step or DecodeStep(self.model, positions_shape, batch, length, self.cache_keyword)
        self.conditions = conditions
        return True

    def _is_ours(self, model_kwargs: dict[str, Any]) -> bool:
        """False in a second `generate`, which a logits processor or a streamer may start inside this one."""
        return model_kwargs.get(self.cache_keyword) is self.step.cache

    def _is_compiled(self, original: Any, model_kwargs: dict[str, Any], *args: Any) -> Any:
        return self._is_ours(model_kwargs)

    def _update_model_kwargs(self, original: Any, outputs: Any, model_kwargs: dict[str, Any], **options: Any) -> Any:
        if not self._is_ours(model_kwargs):
            return original(outputs, model_kwargs, **options)
        if not self.is_decoding:
            model_kwargs = original(outputs, model_kwargs, **options)
            self.step.start(model_kwargs.get("attention_mask"), model_kwargs["position_ids"])
            self.is_decoding = True
        return model_kwargs

    def _prepare_inputs(self, original: Any, input_ids: Tensor, **model_kwargs: Any) -> Any:
        if self.is_decoding and self._is_ours(model_kwargs):
            return {"input_ids": input_ids[:, -1:]}
        return original(input_ids, **model_kwargs)

    def _forward(self, **inputs: Any) -> Any:
        if self.is_decoding:
            return self.step(self.model, inputs["input_ids"], self._agree)
        return self.model(**inputs)  # a chunk of the prefill

    def _agree(self, obstacle: str) -> str:
        """Collective. The obstacle of the first rank that has one."""
        obstacles = share_text(obstacle, self.tp)
        for rank, theirs in enumerate(obstacles):
            if theirs:
                self._warn(theirs if all(obstacles) else f"on rank {rank}, {theirs}")
                return theirs
        return ""

    def _warn(self, obstacle: str) -> None:
        if self.tp.rank == 0 and obstacle not in self.kept.warned:
            self.kept.warned.add(obstacle)
            logging.getLogger("flashcomm").warning("generate decodes eagerly, and not as a graph: %s", obstacle)


def _can_prepare_masks(model: Any) -> bool:
    """For a static cache, `generate` prepares a mask for each type of layer. In 5.5 it fails on linear attention."""
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return set(layer_types) <= LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING.keys()


def _padding(attention_mask: Tensor, **_: Any) -> Tensor:
    return attention_mask


def _captured_state(model: Any, tp: GroupInfo) -> list[Any]:
    """What a graph fixes: the addresses of the weights, the settings and code behind its launches, and the group."""
    device_type = model.device.type
    state = [
        weakref.ref(_resolve_process_group(tp.name)),  # type: ignore[arg-type]
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        model.config._attn_implementation,
        model.config.to_dict(),
        _code_of(model),
    ]
    for module in model.modules():
        tensors = [*module._parameters.values(), *module._buffers.values()]
        state += [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors if each is not None]
        state += [type(module).forward, *(v for v in vars(module).values() if isinstance(v, (int, float, str, Config)))]
    return state


def _code_of(model: Any) -> list[Any]:
    """The functions and methods of transformers that a step may call, any of which may be patched."""
    homes = {type(module).__module__ for module in model.modules()} | {f"transformers.{name}" for name in _SHARED_CODE}
    files = [sys.modules[home] for home in sorted(homes & sys.modules.keys()) if home.startswith("transformers.")]
    members = [member for file in files for member in vars(file).values()]
    members += [member for kind in members if isinstance(kind, type) for member in vars(kind).values()]
    return [*filter(callable, members), *ALL_ATTENTION_FUNCTIONS.values()]
