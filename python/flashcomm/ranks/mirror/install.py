"""Turns rank 0's share of a model into one that the caller can use alone."""

import contextlib
import functools
import inspect
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from flashcomm.hf.hooks import any_real
from flashcomm.hf.lockstep import check_batched
from flashcomm.hf.mixins import intercept
from flashcomm.hf.report import decoder_in
from flashcomm.layers.base import ParallelLayer
from flashcomm.ranks.mirror.borrowed import ctrl_c_gated, fewer_threads
from flashcomm.ranks.mirror.leader import Leader
from flashcomm.ranks.mirror.weights import Snapshot

_REPEATED = ("half", "float", "bfloat16", "set_attn_implementation")
_REFUSED = ("load_state_dict", "generate_batch", "init_continuous_batching", "load_adapter", "add_adapter")
_USE_LAUNCH = "use flashcomm.launch to run your own code on every rank"
_NO_GRAPH = f"only rank 0 runs generate; {_USE_LAUNCH}"


def install(model: Any, leader: Leader) -> None:
    """Every call of a module that communicates is then made on all ranks. The rest runs on rank 0 alone."""
    decoder, names = decoder_in(model), {module: name for name, module in model.named_modules()}
    inside = {module for layer in decoder._layers for module in layer.modules()}
    repeated = [decoder, *(m for m in names if isinstance(m, ParallelLayer) and m not in inside)]
    if any(child is decoder for child in model.children()):
        repeated.append(model)  # one message for a step, in place of the decoder's and the head's

    def repeat(name: str, method: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if leader.is_in_call:
            return own(*args, **kwargs)
        if home.type != "cpu":
            _check_ids(kwargs.get("input_ids", args[0] if args else None), vocabulary)
        if method == "forward":
            return leader.call(name, method, own, args, kwargs, functools.partial(watch.before_call, name))
        return leader.call(name, method, functools.partial(watch.change_weights, own), args, kwargs, watch.before_call)

    def generate(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check_batched(args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")))
        with fewer_threads(leader.threads), ctrl_c_gated(), watch.generating():
            return own(*args, **kwargs)

    def only_in_call(name: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not leader.is_in_call:
            raise RuntimeError(f"{name} cannot be called by itself, since other ranks hold parts of it; {_USE_LAUNCH}")
        return own(*args, **kwargs)

    def only_to_dtype(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and (device.type, device.index or 0) != (home.type, home.index or 0):
            advice = "pass device= to from_pretrained, or device=model.device to a pipeline"
            raise RuntimeError(f"this model's ranks cannot move from {home} to {device}; {advice}")
        return own() if dtype is None else repeat("", "to", own, dtype)

    home = decoder._first_parallel[0]._like.device
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", sys.maxsize)
    for module in repeated:
        _Method.wrap(module, "forward", torch.compiler.disable(functools.partial(repeat, names[module], "forward")))
    for module in inside:
        if isinstance(module, ParallelLayer):
            _Method.wrap(module, "_run", functools.partial(only_in_call, names[module]))
    for method in _REPEATED:
        _wrap_on_class(model, method, functools.partial(repeat, "", method))
    for method in _REFUSED:
        _Method.wrap(model, method, functools.partial(_refuse, method))
    _wrap_on_class(model, "to", only_to_dtype)
    _wrap_on_class(model, "generate", generate)
    vars(model).pop("_flashcomm_lockstep", None)  # `generate` has no other rank's to keep in step with
    if decoder._first_parallel[0]._config.graph == "on":
        logging.getLogger("flashcomm").warning("generate decodes eagerly, and not as a graph: %s", _NO_GRAPH)
    watch = _Watch(leader, model, decoder, names[decoder], {names[module]: module for module in repeated})
    weakref.finalize(decoder, leader.close)


def _check_ids(ids: Any, vocabulary: int) -> None:
    """On an accelerator, a lookup outside the embedding leaves the device unusable for the rest of the process."""
    if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
        on_host = ids.cpu()
        if wrong := on_host[(on_host < 0) | (on_host >= vocabulary)][:1].tolist():
            raise IndexError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{method} would run on rank 0 alone; {_USE_LAUNCH}")


def _wrap_on_class(model: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Unlike a `_Method`, it keeps the model alive for the call, as `from_pretrained(...).to(...)` needs."""
    if hasattr(model, name):
        vars(model).setdefault("_flashcomm_wrappers", {})[name] = wrapper
        _look_for_wrappers(model.__class__, name)


@functools.cache
def _look_for_wrappers(kind: type, name: str) -> None:
    def call(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        wrapper = vars(model).get("_flashcomm_wrappers", {}).get(name) if type(model) is kind else None
        return own(*args, **kwargs) if wrapper is None else wrapper(own, *args, **kwargs)

    intercept(kind, name, call)


class _Method:
    """Replaces a method of one module, which keeps its class. It makes no reference cycle, so `del model` works."""

    def __init__(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._module, self._name, self._wrapper = weakref.ref(module), name, wrapper
        self.__name__, self.__doc__ = name, getattr(module, name).__doc__
        self.__signature__ = inspect.signature(getattr(module, name))  # transformers reads it

    @classmethod
    def wrap(cls, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the module's own method, and then the arguments."""
        if hasattr(module, name):
            setattr(module, name, cls(module, name, wrapper))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is None:
            raise RuntimeError(f"the model of this {self._name} has been deleted; keep a reference to it")
        return self._wrapper(functools.partial(getattr(type(module), self._name), module), *args, **kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError("this model cannot be copied or pickled, since other processes hold parts of it")


class _Watch:
    """Looks for changes to rank 0's model that the other ranks must know of."""

    def __init__(self, leader: Leader, model: Any, decoder: Any, decoder_name: str, repeated: dict[str, Any]) -> None:
        self._leader, self._model = leader, weakref.ref(model)
        configs = {"": model.config} | ({} if decoder.config is model.config else {decoder_name: decoder.config})
        self._configs = {name: (vars(config), dict(vars(config))) for name, config in configs.items()}
        self._hooks_seen = RemovableHandle.next_id
        self._repeated = weakref.WeakValueDictionary(repeated)
        self._thread = threading.local()
        self._take_snapshots()

    def _take_snapshots(self) -> None:
        for name, module in self._repeated.items():
            module._flashcomm_snapshot = Snapshot(module, name)

    def change_weights(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """With a method that all ranks call."""
        result = method(*args, **kwargs)
        self._take_snapshots()
        return result

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Looks at the weights before the first step and after the last. At each, it would slow a small model by 2%."""
        outer, checked = getattr(self._thread, "checked", None), set[str]()
        self._thread.checked = checked
        try:
            yield
        finally:
            self._thread.checked = outer
        self._check_weights(checked)

    def _check_weights(self, names: Iterable[str]) -> None:
        for name in names:
            if change := self._repeated[name]._flashcomm_snapshot.change():
                raise RuntimeError(f"{change} on rank 0 alone, so the ranks no longer hold one model; {_USE_LAUNCH}")

    def before_call(self, called: str | None = None) -> None:
        """`called` names a module, if the call runs no other."""
        checked = getattr(self._thread, "checked", None)
        if called is None or checked is None:
            self._check_weights(self._repeated if called is None else [called])
        elif called not in checked:
            self._check_weights([called])
            checked.add(called)
        for name, (now, known) in self._configs.items():
            if now != known:
                changed = {key: value for key, value in now.items() if key not in known or known[key] != value}
                self._leader.tell("configure", name, changed)
                known.clear()
                known.update(now)
        if self._hooks_seen != RemovableHandle.next_id and (model := self._model()) is not None:
            self._hooks_seen = RemovableHandle.next_id
            for name, module in model.named_modules():
                for hooks in (module._forward_pre_hooks, module._forward_hooks):
                    for key, hook in hooks.items():
                        if any_real({key: hook}) and not isinstance(hook, _ReadOnlyHook):
                            hooks[key] = _ReadOnlyHook(hook, name, self._leader)


class _ReadOnlyHook:
    """Only rank 0 has the caller's hooks. One that changed a value within a call would make the ranks differ."""

    def __init__(self, hook: Callable[..., Any], name: str, leader: Leader) -> None:
        self._hook, self._name, self._leader = hook, name, leader

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        if not self._leader.is_in_call:
            return self._hook(module, *values)
        tensors = [value for value in torch.utils._pytree.tree_leaves(values) if isinstance(value, Tensor)]
        before = [tensor.clone() for tensor in tensors]
        result = self._hook(module, *values)
        is_same = (torch.allclose(now, old, 0, 0, equal_nan=True) for now, old in zip(tensors, before, strict=True))
        if (result is not None and result is not values[-1]) or not all(is_same):
            raise RuntimeError(f"a hook on {self._name} changed a value on rank 0 alone; {_USE_LAUNCH}")
        return result
