"""A rank other than 0. It holds its share of the model, and does what the messages of rank 0 say."""

import contextlib
import copy
import os
import pickle
import select
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from flashcomm.ranks import devices
from flashcomm.ranks.mirror.messages import Here, caches_in
from flashcomm.ranks.private_group import PrivateGroup
from flashcomm.ranks.processes import Failure, Parent

_AWAKE_SECONDS = 0.01  # after a message; waking a sleeping rank for each token would slow a small model down


class Follower:
    """Each public method is a message."""

    def __init__(self, member: PrivateGroup, parent: Parent, load: Callable[..., Any]) -> None:
        self._member, self._parent, self._load = member, parent, load
        self._model: Any = None
        self._modules: dict[str, Any] = {}

    def serve(self) -> NoReturn:
        messages, poll = self._parent.messages, select.poll()
        poll.register(messages, select.POLLIN)
        while True:
            until = time.monotonic() + _AWAKE_SECONDS
            while not poll.poll(0) and time.monotonic() < until:
                os.sched_yield()
            data = messages.recv_bytes()
            try:
                name, *args = pickle.loads(data)
                getattr(self, name)(*args)
            except Exception as error:
                self._parent.send(Failure.of(error))
                self._member.leave()  # so that no peer waits for this rank, or pairs with its next call

    def leave(self, attempt: int, variables: dict[str, str]) -> None:
        """Before `join`, at which the ranks compare `variables`."""
        self._member.leave()
        for name in [name for name in os.environ if name.startswith("FLASHCOMM_")]:
            del os.environ[name]
        os.environ.update(variables)
        self._parent.send(attempt)

    def join(self, attempt: int) -> None:
        self._member.join(attempt)

    def load(self) -> None:
        self._model = self._load(group=self._member.group, device=self._member.device)
        self._modules = dict(self._model.named_modules())

    def configure(self, module: str, values: dict[str, Any]) -> None:
        vars(self._modules[module].config).update(values)

    def call(self, module: str, method: str, args: Any, kwargs: Any, modes: Any, new: Any, number: int) -> None:
        """`new` has the caches that this rank sees for the first time. One that the call makes gets `number`."""
        Here.caches.update(new)
        if not self._member.is_joined:
            return  # rank 0 has yet to read of this rank's failure
        is_inference, autocast = modes
        casting = torch.autocast(self._member.device.type, autocast) if autocast else contextlib.nullcontext()
        with torch.inference_mode() if is_inference else torch.no_grad(), casting:
            output = getattr(self._modules[module], method)(*args, **kwargs)
        for cache in caches_in(output):
            if not any(cache is known for known in Here.caches.values()):
                Here.caches[number] = cache

    def edit_cache(self, number: int, method: str, args: Any, kwargs: Any, is_inference: bool) -> None:
        if (cache := Here.caches.pop(number, None)) is not None:
            with torch.inference_mode(is_inference):
                getattr(cache, method)(*args, **kwargs)
            Here.caches[number] = cache

    def copy_cache(self, number: int, number_of_copy: int, is_inference: bool) -> None:
        if number in Here.caches:
            with torch.inference_mode(is_inference):
                Here.caches[number_of_copy] = copy.deepcopy(Here.caches[number])

    def drop_cache(self, number: int) -> None:
        Here.caches.pop(number, None)


def follow(members: list[PrivateGroup], threads: int, load: Callable[..., Any], rank: int, parent: Parent) -> NoReturn:
    member = members[rank]
    torch.set_num_threads(threads)
    devices.select(member.device)
    Here.device, parent.on_nudge = member.device, member.abort
    Follower(member, parent, load).serve()
