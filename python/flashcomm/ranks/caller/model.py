"""Turns a model with no weights into the caller's: it runs on the ranks, and refuses what would not reach them."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from flashcomm.hf.batching import offer_batching
from flashcomm.hf.lockstep import check_batched
from flashcomm.hf.mixins import intercept, is_from_transformers
from flashcomm.hf.native.run import cache_in
from flashcomm.ranks.caller.caches import is_filled
from flashcomm.ranks.caller.link import Link
from flashcomm.ranks.caller.patches import Patches
from flashcomm.ranks.caller.sealed import Absent, add_mixin, refuse, seal
from flashcomm.ranks.caller.settings import Settings
from flashcomm.ranks.caller.threads import one_thread
from flashcomm.ranks.on_ranks import offer_on_ranks

_NEED_WEIGHTS = ("get_image_features", "get_video_features", "get_audio_features")  # `generate` calls them itself
_TABLES = ("_parameters", "_buffers", "_modules")


class RemoteModel:
    """The model holds this, which has no reference to it."""

    def __init__(self, model: Any, link: Link, load: Callable[..., Any]) -> None:
        self._link, self._patches = link, Patches(model, link.call)
        self._vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", sys.maxsize)
        self._generating: set[int] = set()  # threads
        settings = dict(_settings_of(model))
        link.call("load", load, settings)
        self._patches.check_after_loading()
        link.settings = Settings(model, settings)
        weakref.finalize(model.get_decoder(), link.close)

        _replace_tensors(model, link.device)
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        in_lists = {inner for module in lists for inner in module.modules()}
        for name, module in model.named_modules():
            vars(module).update(_flashcomm_ranks=self, _flashcomm_name=name)
            for method in ("forward", *(method for method in _NEED_WEIGHTS if hasattr(module, method))):
                if module in in_lists:  # what a projection returns there is one rank's share
                    vars(module)[method] = partial(refuse, f"{name} cannot be called by itself")
                else:
                    vars(module)[method] = self._remote(name, method, getattr(module, method))
            if module is not model:
                vars(module).update(_flashcomm_open=tuple(settings.get(name) or ()), _flashcomm_root=weakref.ref(model))
                add_mixin(module, _Sealed)
                object.__setattr__(module, "__dict__", seal(vars(module), name))
        self._install_methods(model)

    def on_ranks(self, model: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        self._patches.forget()
        return self._link.call("on_ranks", function, args, from_all=True)

    def close(self) -> None:
        self._link.close()

    def batch_steps(self) -> Callable[[Any], Any]:
        """For continuous batching: a function that has the ranks run a step, from a thread of its own."""
        self._patches.check()

        def run(step: Any) -> Any:
            return self._link.call("batch_step", step)[0]

        return run

    def generate(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Looks for patches before the first step and after the last. At each, it would slow a small model down."""
        check_batched(args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")))
        if (me := threading.get_ident()) in self._generating:  # as its own assistant
            return own(*args, **kwargs)
        self._patches.check()
        computes_little = self._link.device.type == "cpu" and kwargs.get("assistant_model") is None
        try:
            self._generating.add(me)
            with one_thread() if computes_little else contextlib.nullcontext():
                result = own(*args, **kwargs)
        finally:
            self._generating.discard(me)
        self._patches.check()
        return result

    def _remote(self, module: str, method: str, own: Callable[..., Any]) -> Callable[..., Any]:
        called = "__call__" if method == "forward" else method  # with the hooks that `on_ranks` has added
        is_whole = (module, method) == ("", "forward")

        def call(args: Any, kwargs: Any) -> Any:
            ids = kwargs.get("input_ids", args[0] if args else None)
            if threading.get_ident() not in self._generating:
                self._patches.check()
            if self._link.device.type != "cpu":
                _check_ids(ids, self._vocabulary)
            if is_whole and not args and _is_step(ids, kwargs):
                return self._link.call("step", kwargs)[0]
            return self._link.call("run", module, called, args, kwargs)[0]

        untraced = torch.compiler.disable(call)

        def remote(*args: Any, **kwargs: Any) -> Any:
            return (untraced if torch.compiler.is_compiling() else call)(args, kwargs)

        vars(remote)["__signature__"] = inspect.signature(own)  # transformers reads it
        remote.__name__, remote.__doc__ = method, own.__doc__
        return remote

    def _install_methods(self, model: Any) -> None:
        values = vars(model)
        values |= {table: seal(values[table], f"the model's {table[1:]}") for table in _TABLES}
        for method in ("load_state_dict", "load_adapter", "add_adapter"):
            values[method] = partial(refuse, f"{method} cannot be called")
        for method in ("save_pretrained", "resize_token_embeddings"):
            values[method] = partial(_refuse_for_good, method)
        values["_get_static_cache_init_shape"] = lambda: None  # each rank's cache takes the shape of its own heads
        values["_apply"] = partial(self._convert, weakref.ref(model))
        offer_on_ranks(model, self)
        if hasattr(model, "generate"):
            _intercept_generate(model.__class__)
            offer_batching(model.__class__)

    def _convert(self, reference: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `to`, `half`, `cpu` and their like come down to."""
        if dtype := _target_dtype(convert, self._link.device):
            self._link.call("on_ranks", _cast, (dtype,))
            _replace_tensors(reference(), self._link.device, dtype)
        return reference()


@functools.cache
def _intercept_generate(kind: type) -> None:
    """On the class, since a method must keep the model alive in `from_pretrained(...).generate(...)`."""

    def generate(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ranks = vars(model).get("_flashcomm_ranks")
        return ranks.generate(own, *args, **kwargs) if isinstance(ranks, RemoteModel) else own(*args, **kwargs)

    intercept(kind, "generate", generate)


class _Sealed:
    """Mixed into every module but the model itself."""

    _flashcomm_name = "a part of the model"
    _flashcomm_open: tuple[str, ...] = ()  # the attributes that are among the `Settings`
    _flashcomm_root: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._flashcomm_open or (name == "training" and value == self._flashcomm_root().training):
            object.__setattr__(self, name, value)
        elif (now := getattr(self, name, ...)) is not value and not (isinstance(now, (int, float)) and now == value):
            refuse(f"{self._flashcomm_name}.{name} cannot be changed")

    def __delattr__(self, name: str) -> None:
        refuse(f"{self._flashcomm_name}.{name} cannot be deleted")

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if _target_dtype(fn, self._flashcomm_root().device):
            refuse(f"{self._flashcomm_name} cannot be converted by itself")
        return self


def _settings_of(model: Any) -> Iterator[tuple[str, list[str] | None]]:
    """The configs, and what a forward pass may read of the modules around the decoder."""
    decoder, seen = model.get_decoder(), set()
    for name, module in model.named_modules():
        configs = [(f"{name}.config".lstrip("."), vars(module).get("config"))]
        for path, config in configs:
            if isinstance(config, transformers.PretrainedConfig) and id(config) not in seen:
                seen.add(id(config))
                configs += [(f"{path}.{key}", value) for key, value in vars(config).items()]
                yield path, None
        if module is not model and module is not decoder and decoder in module.modules():
            yield name, [key for key in vars(module) if key[0] != "_" and key not in ("config", "training")]
    common = {*dir(transformers.PreTrainedModel), *dir(transformers.GenerationMixin), "generation_config"}
    own = [key for key in (*vars(model), *dir(type(model))) if key[0] != "_" and key not in common]
    if not is_from_transformers(model):
        private = [key for key, value in vars(model).items() if key[0] == "_" and isinstance(value, (int, float, str))]
        own += [key for key in private if key not in common]
    yield "", [*(key for key in own if key not in (*_NEED_WEIGHTS, "on_ranks")), "config", "training", "_loss_function"]


def _replace_tensors(model: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """With `Absent` ones. Tied weights stay tied."""
    made: dict[int, tuple[Tensor, Absent]] = {}
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, old in table.items():
                if isinstance(old, Tensor) and (old.is_meta or table is not vars(module)):
                    kind = dtype if dtype and old.is_floating_point() else old.dtype
                    _, new = made.setdefault(id(old), (old, Absent(f"{prefix}.{name}", old.shape, kind, device)))
                    vars(new)["_is_param"] = table is module._parameters  # `isinstance(new, nn.Parameter)` reads it
                    dict.__setitem__(table, name, new)


def _target_dtype(convert: Callable[[Tensor], Tensor], home: torch.device) -> torch.dtype | None:
    """The type to which it converts, if any. Refuses another device."""
    first, second = (convert(torch.empty(0, dtype=dtype, device=home)) for dtype in (torch.float32, torch.float16))
    if (first.device.type, first.device.index or 0) != (home.type, home.index or 0):
        advice = "pass device= to from_pretrained, or device=model.device to a pipeline"
        raise RuntimeError(f"this model's ranks cannot move from {home} to {first.device}; {advice}")
    return first.dtype if first.dtype == second.dtype else None


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    model.to(dtype)


def _is_step(ids: Any, kwargs: dict[str, Any]) -> bool:
    return isinstance(ids, Tensor) and ids.shape[1:] == (1,) and is_filled(cache_in(kwargs))


def _check_ids(ids: Any, vocabulary: int) -> None:
    """On an accelerator, a lookup outside the embedding leaves the device unusable for the rest of the process."""
    if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
        on_host = ids.cpu()
        if wrong := on_host[(on_host < 0) | (on_host >= vocabulary)][:1].tolist():
            raise IndexError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")


def _refuse_for_good(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"each rank holds only its share, so {method} works neither here nor in model.on_ranks; "
        "load the model with transformers for that, and save it"
    )
