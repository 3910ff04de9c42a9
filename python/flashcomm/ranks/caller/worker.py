"""A rank of a model with no launcher. It holds its share, and does what the caller's messages say."""

import contextlib
import copy
import logging
import os
import pickle
import select
import sys
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Cache

from flashcomm._group import GroupInfo, group_info
from flashcomm._ops import warmup
from flashcomm._rebind import rebind
from flashcomm.hf.batching.steps import run_step
from flashcomm.hf.lockstep import cached_tokens, run_fed_step
from flashcomm.ranks import devices
from flashcomm.ranks.caller import patches, user_globals
from flashcomm.ranks.caller.caches import options_of
from flashcomm.ranks.caller.messages import NOTE, decode, encode
from flashcomm.ranks.caller.sealed import Absent
from flashcomm.ranks.caller.settings import Changes, Settings
from flashcomm.ranks.failures import Failure
from flashcomm.ranks.processes import Parent, flush_streams, open_store

_AWAKE_SECONDS = 0.01  # after a message; waking a sleeping rank for each token would slow a small model down
_AS_IT_IS = contextlib.nullcontext()


def work(
    all_devices: list[torch.device], most_threads: int, seed: int, store: int, rank: int, parent: Parent
) -> NoReturn:
    torch.manual_seed(seed)  # so that what a function draws in `on_ranks` is the same on all
    torch.set_grad_enabled(False)
    torch.set_num_threads(min(devices.become_rank(rank, all_devices).threads, most_threads))
    logger, handler = logging.getLogger("flashcomm"), logging.Handler()
    handler.emit = lambda record: parent.send(NOTE, pickle.dumps((record.levelno, record.getMessage())))  # type: ignore[method-assign]
    logger.handlers, logger.propagate = [logging.NullHandler() if rank else handler], False
    Worker(rank, all_devices, store, parent).serve()


class Worker:
    """Each public method from `join` on is a message."""

    fingerprints, register = staticmethod(patches.fingerprints), staticmethod(patches.register)
    update_globals = staticmethod(user_globals.update_globals)

    def __init__(self, rank: int, all_devices: list[torch.device], store: int, parent: Parent) -> None:
        self.device, self._rank, self._size = all_devices[rank], rank, len(all_devices)
        self._store, self._parent = store, parent
        self._tp: GroupInfo  # once it has joined
        self._model: Any = None
        self._settings: Settings | None = None
        self._caches: dict[Hashable, Cache] = {}
        self._number = NOTE
        self._failure: Failure | None = None
        # By the id of each of this call's caches: its key, and how many of its layers the caller knows.
        self._used: dict[int, tuple[Hashable, int | None]] = {}
        self._new: list[Hashable] = []  # those that the caller knows only from the last answer
        parent.on_nudge = partial(devices.abort_world, self.device)

    def serve(self) -> NoReturn:
        channel, poll = self._parent.channel, select.poll()
        poll.register(channel, select.POLLIN)
        while True:
            until = time.monotonic() + _AWAKE_SECONDS
            while not poll.poll(0) and time.monotonic() < until:
                os.sched_yield()
            number, message = channel.receive()
            if number == NOTE:
                self._caches.pop(pickle.loads(message), None)
            elif number == self._number:
                self._drop_new_caches()
                self._parent.send(number, self._failure or b"")
            else:
                self._number, self._failure, self._used = number, None, {}
                self._answer(message)

    def _answer(self, message: memoryview) -> None:
        unconfirmed, self._new, method = self._new, [], ""
        try:
            with torch.inference_mode() if message[-1] else _AS_IT_IS:
                method, args, autocast = decode(message, self)
                given = [self._caches[key] for key, _ in self._used.values()]
                with torch.autocast(self.device.type, autocast) if autocast else _AS_IT_IS:
                    result = getattr(self, method)(*args)
            changes = self._settings.changes() if self._settings and self._rank == 0 and "step" not in method else {}
            self._parent.send(self._number, encode((result, changes, given), self))
            if self._settings and changes:
                self._settings.agree(changes)
        except BaseException as error:
            if method == "join":
                raise  # the peers would wait for this rank, so the caller must end them
            self._failure = Failure.of(error)
            self._parent.send(self._number, self._failure)
            if self.device.type == "cpu":  # an accelerator may have collectives queued, which its peers need
                self._leave()  # so that no peer waits for this rank
        if method == "join":  # the last call has failed on some rank
            self._new = unconfirmed
            self._drop_new_caches()

    def refer(self, cache: Cache) -> tuple[Any, ...]:
        key, known = self._used.get(id(cache)) or ((self._number, len(self._new)), None)
        if known is None:
            self._keep(key, cache)
        kinds = [] if known == len(cache.layers) else [_plain_class(layer) for layer in cache.layers]
        return key, cached_tokens(cache), options_of(cache), _plain_class(cache) if known is None else None, kinds

    def resolve(self, *reference: Any) -> Cache:
        key, known, values, *kind = reference
        if kind:
            self._keep(key, object.__new__(*kind))
        vars(cache := self._cache(key)).update(values)
        self._used[id(cache)] = key, known
        return cache

    def _keep(self, key: Hashable, cache: Cache) -> None:
        self._caches[key] = cache
        self._new.append(key)

    def _cache(self, key: Hashable) -> Cache:
        if key not in self._caches:
            raise RuntimeError("its part of this cache was lost to an earlier error; start a new cache")
        return self._caches[key]

    def _drop_new_caches(self) -> None:
        while self._new:
            self._caches.pop(self._new.pop(), None)

    def _leave(self) -> None:
        if dist.is_initialized():
            devices.abort_world(self.device)
            dist.destroy_process_group()

    def join(self, prefix: str) -> None:
        self._leave()
        store, backend = open_store(self._store, prefix), devices.BACKENDS[self.device.type]
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=self._size)
        warmup(device=self.device)
        self._tp = group_info(None)
        if self._model is not None:
            rebind(self._model)

    def load(self, load: Callable[..., Any], settings: dict[str, list[str] | None]) -> None:
        with torch.inference_mode(False):  # or nobody could write to the weights outside that mode
            self._model = load(group=None, device=self.device)
        self._settings = Settings(self._model, settings)

    def configure(self, changes: Changes) -> None:
        assert self._settings
        self._settings.apply(changes)

    def run(self, module: str, method: str, args: Any, kwargs: Any) -> Any:
        return self._report(getattr(self._model.get_submodule(module), method)(*args, **kwargs))

    def step(self, kwargs: Any) -> Any:
        """`run`, for the model and one more token of sequences that it has cached. That changes no settings."""
        return self._report(run_fed_step(self._tp, self.device, self._model, kwargs))

    def batch_step(self, step: Any) -> Any:
        return self._report(run_step(self._model, step))

    def _report(self, output: Any) -> Any:
        """All ranks have the same result. All but the first only keep the caches in it."""
        if self._rank == 0:
            return output
        values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
        return [value for value in values if isinstance(value, Cache)]

    def on_ranks(self, function: Callable[..., Any], args: Any) -> Any:
        try:
            return function(self._model, *args)
        finally:
            flush_streams()

    def read_cache(self, key: Hashable, index: int, name: str, args: Any) -> list[Any]:
        """The value, or nothing if there is no such attribute."""
        if not hasattr(layer := self._cache(key).layers[index], name):
            return []
        value = getattr(layer, name) if args is None else getattr(layer, name)(*args)
        return [torch.utils._pytree.tree_map_only(Tensor, partial(_Outline.of, name), value)]

    def edit_cache(self, key: Hashable, method: str, args: Any, kwargs: Any) -> Any:
        getattr(self._cache(key), method)(*args, **kwargs)
        return cached_tokens(self._cache(key))

    def copy_cache(self, key: Hashable, key_of_copy: Hashable) -> None:
        self._caches[key_of_copy] = copy.deepcopy(self._cache(key))


class _Outline:
    """Arrives as an `Absent` tensor."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Any:
        is_count = tensor.numel() == 1 and not tensor.is_floating_point()
        return tensor if is_count else cls(f"a cache's {name}", tuple(tensor.shape), tensor.dtype, tensor.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, self._arguments


def _plain_class(value: Any) -> type:
    """Its nearest class that is neither one of ours nor made at run time."""
    named = (
        kind for kind in type(value).__mro__ if getattr(sys.modules.get(kind.__module__), kind.__name__, 0) is kind
    )
    return next(kind for kind in named if not kind.__module__.startswith("flashcomm."))
