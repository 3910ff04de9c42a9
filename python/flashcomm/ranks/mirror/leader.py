"""Rank 0, in the caller's process. It has the other ranks make each call with it, and regroups them after an error."""

import collections
import contextlib
import functools
import os
import queue
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache

from flashcomm.ranks import cores, devices
from flashcomm.ranks.mirror.borrowed import ctrl_c_held_back, fewer_threads
from flashcomm.ranks.mirror.caches import OtherParts, new_number
from flashcomm.ranks.mirror.follower import follow
from flashcomm.ranks.mirror.messages import Encoder, caches_in
from flashcomm.ranks.private_group import PrivateGroup
from flashcomm.ranks.processes import Failure, Processes, RankError, first_cause, is_echo, store_file

_ANSWER_SECONDS = 60  # for a rank to come out of a call that has failed


class Leader:
    """It holds no reference to the model, whose end closes it."""

    def __init__(self, all_devices: list[torch.device], load: Callable[..., Any]) -> None:
        name, size = f"flashcomm-{uuid.uuid4().hex[:12]}", len(all_devices)
        members = [PrivateGroup(name, rank, size, device, store_file()) for rank, device in enumerate(all_devices)]
        self.threads = min(torch.get_num_threads(), cores.threads_for(size))
        self._load, self._member = load, members[0]
        self._others = Processes(
            range(1, size), functools.partial(follow, members, self.threads, load), members[0].abort
        )
        self._lock = threading.Lock()
        self._caller: int | None = None  # the thread that is making a call
        self._outbox: collections.deque[bytes] = collections.deque()
        self._attempts = 0
        self._ended: Callable[[], Exception] | None = None  # makes the error of all later calls

    @property
    def is_in_call(self) -> bool:
        return self._caller == threading.get_ident()

    def load(self) -> Any:
        self._regroup(timeout=None)
        self.tell("load")
        # torch would not count the writes to weights that were made in inference mode.
        with fewer_threads(self.threads), devices.selected(self._member.device), torch.inference_mode(False):
            try:
                return self._load(group=self._member.group, device=self._member.device)
            except RuntimeError as error:
                if is_echo(Failure.of(error)):
                    self._recover(error)
                raise

    def call(
        self, module: str, method: str, own: Callable[..., Any], args: Any, kwargs: Any, check: Callable[[], None]
    ) -> Any:
        """After `check`, calls `own` here, and a method of a module on the other ranks. Threads take turns."""
        if self._others.is_inherited:
            raise RuntimeError("this model's ranks belong to the process that loaded it; load it after the fork")
        with fewer_threads(self.threads), self._lock, ctrl_c_held_back(), devices.selected(self._member.device):
            if self._ended:
                raise self._ended()
            check()
            if not (self._member.is_joined and self._others.inbox.empty()):
                self._regroup()
            number = new_number()
            message, used = self._encode_call(module, method, args, kwargs, number)
            try:
                self._caller = threading.get_ident()
                self._outbox.append(message)
                self._flush()
                output = own(*args, **kwargs)
            except BaseException as error:
                self._caller = None
                self.tell("drop_cache", number)
                self._recover(error)
                raise
            self._caller = None
            made = [cache for cache in caches_in(output) if id(cache) not in used]
            for parts in [*used.values(), *(OtherParts.attach(cache, number, self.tell) for cache in made)]:
                parts.end_call()
            self._flush()
            # Only a forward pass has collectives, in which this rank would learn of another's error.
            if method != "forward" and (cause := first_cause(self._regroup(timeout=None))):
                raise cause
            return output

    def tell(self, *message: Any) -> None:
        """Sends a message that needs no answer, now or else with the next call. A finalizer may call it."""
        if self._ended or self._others.is_inherited or (self.is_in_call and message[0] == "edit_cache"):
            return  # within a call, the other ranks make the same edits
        self._outbox.append(self._encode(*message))
        if self._lock.acquire(blocking=False):
            try:
                with ctrl_c_held_back():
                    self._flush()
            finally:
                self._lock.release()

    def close(self, error: Callable[[], Exception] = lambda: RuntimeError("this model's ranks have ended")) -> None:
        self._ended = self._ended or error
        if not self._others.is_inherited:
            self._others.close()
            self._member.leave()

    def _encode(self, *message: Any) -> bytes:
        return Encoder(self._member.device, lambda cache: None).encode(*message)

    def _encode_call(self, module: str, method: str, args: Any, kwargs: Any, number: int) -> tuple[bytes, Any]:
        """The message, and the other ranks' parts of the caches in it, by the caches' ids."""
        used: dict[int, OtherParts] = {}
        new: dict[int, Cache] = {}

        def number_of(cache: Cache) -> int | None:
            if parts := OtherParts.of(cache, self.tell):
                used[id(cache)] = parts
                return parts.number
            new[new_number()] = cache  # pickled after the arguments, and so complete by then
            return None

        kind = self._member.device.type
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        message = Encoder(self._member.device, number_of).encode(
            "call", module, method, args, kwargs, modes, new, number
        )
        used |= {id(cache): OtherParts.attach(cache, key, self.tell) for key, cache in new.items()}
        for parts in used.values():
            parts.begin_call()
        return message, used

    def _flush(self) -> None:
        try:
            while self._outbox:
                self._others.send(self._outbox.popleft())
        except BaseException:
            self.close(lambda: RuntimeError("a message to this model's ranks was cut short; load the model again"))
            raise

    def _recover(self, error: BaseException) -> None:
        """After a failed call. Raises another rank's error, if that is what caused `error`.

        The ranks may have failed at different points, which only some back ends can tell. So they always regroup.
        """
        self._leave()
        if isinstance(error, Exception) and not self._ended:
            failures = []
            with contextlib.suppress(TimeoutError):  # the next call tries again
                failures = self._regroup()
            if is_echo(Failure.of(error)) and (cause := first_cause(failures)):
                raise cause

    def _leave(self) -> None:
        self._member.leave()
        self._others.nudge()

    def _regroup(self, timeout: float | None = _ANSWER_SECONDS) -> list[tuple[int, Failure]]:
        """Makes a new group. Returns the errors that the ranks have had since the last one was made."""
        self._leave()
        self._attempts += 1
        variables = {name: value for name, value in os.environ.items() if name.startswith("FLASHCOMM_")}
        self._outbox.append(self._encode("leave", self._attempts, variables))
        self._flush()
        failures, awaited = [], set(range(1, self._member.size))
        while awaited:
            try:
                rank, answer = self._receive(timeout)
            except queue.Empty:
                raise TimeoutError(f"rank {min(awaited)} has not answered for {timeout} s") from None
            if isinstance(answer, Failure):
                failures.append((rank, answer))
            elif answer == self._attempts:
                awaited.remove(rank)
        self._join()
        return failures

    def _join(self) -> None:
        """In a thread, because torch's wait for a rank sees neither that rank's death nor Ctrl-C."""

        def join() -> None:
            try:
                self._member.join(self._attempts)
                self._others.inbox.put((0, None))
            except Exception as error:
                self._others.inbox.put((0, Failure.of(error)))

        try:
            self._others.send(self._encode("join", self._attempts))
            threading.Thread(target=join, name="flashcomm-join", daemon=True).start()
            rank, failure = self._receive(None)
            if failure:
                raise RankError(rank, failure)
        except BaseException as error:
            cause = str(error) or type(error).__name__
            self.close(lambda: RuntimeError(f"this model's ranks could not form a group ({cause}); load it again"))
            raise

    def _receive(self, timeout: float | None) -> tuple[int, Any]:
        rank, answer = self._others.inbox.get(timeout=timeout)
        if isinstance(answer, Failure) and not answer.kind:
            self.close(functools.partial(RankError, rank, Failure(f"{answer.text}; load the model again")))
            assert self._ended
            raise self._ended()
        return rank, answer
