"""The caller's side of a call: one message to every rank, and one answer from each.

The caller sleeps until they come, and Ctrl-C may end the call at any point. The next call then sends that message
again, and a rank that has had it only repeats whether it failed. So all ranks act on a message, and each once.
"""

import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import PretrainedConfig

from flashcomm.ranks.caller.caches import CachesOfCall
from flashcomm.ranks.caller.messages import NOTE, decode, encode
from flashcomm.ranks.caller.sealed import refuse, refuse_copy
from flashcomm.ranks.caller.settings import Settings
from flashcomm.ranks.caller.worker import work
from flashcomm.ranks.failures import Failure, RankError, as_one_error, first_cause
from flashcomm.ranks.processes import Processes, store_file

_GRACE_SECONDS = 5  # for a rank to come out of a call that has failed on another, before its collectives are aborted
_ABORT_SECONDS = 60  # for it to come out then, and to join the others again, before all are ended


class Link:
    """It holds no reference to the model, whose end closes it."""

    __reduce_ex__ = refuse_copy

    def __init__(self, all_devices: list[torch.device]) -> None:
        self.device, self._size = all_devices[0], len(all_devices)
        self.settings: Settings | None = None
        main = partial(work, all_devices, torch.get_num_threads(), torch.initial_seed(), store_file())
        self._ranks = Processes(self._size, main)
        self._lock = threading.Lock()
        self._number = 0
        self._unanswered: tuple[int, bytes] | None = None
        self._are_joined = False
        self._trouble: dict[int, Failure] = {}  # by rank, since they last joined
        self._ended: Callable[[], Exception] | None = None  # makes the error of all later calls

    def call(self, method: str, *args: Any, from_all: bool = False) -> list[Any]:
        """Calls a method of every `Worker`. Returns rank 0's result, or those of all. Threads take turns."""
        if self._ranks.is_inherited:
            raise RuntimeError("this model's ranks belong to the process that loaded it; load it after the fork")
        with self._lock:
            if self._ended:
                raise self._ended()
            if self._unanswered:
                self._exchange(*self._unanswered)
            # The ranks may have failed at different points, which only some back ends can tell.
            if self._trouble or not self._are_joined:
                self._call("join", (uuid.uuid4().hex,))
                self._are_joined, self._trouble = True, {}
            if self.settings and (changes := self.settings.changes()):
                if any(isinstance(value, PretrainedConfig) for value in changes.values()):
                    refuse("a config can be edited, but not replaced,")
                self.settings.agree(dict.fromkeys(changes, object()))  # until it is known that the ranks have them
                self._call("configure", (changes,))
                self.settings.agree(changes)
            return self._call(method, args, from_all)

    def note(self, dropped: Hashable) -> None:
        """Has the ranks drop a cache. A finalizer may call it."""
        self._ranks.send(NOTE, pickle.dumps(dropped))

    def close(self, error: Callable[[], Exception] = lambda: RuntimeError("this model's ranks have ended")) -> None:
        self._ended = self._ended or error
        self._ranks.close()

    def _call(self, method: str, args: tuple[Any, ...], from_all: bool = False) -> list[Any]:
        caches, kind = CachesOfCall(self), self.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        # The last byte is the mode in which a rank must make the tensors, as it decodes them.
        message = encode((method, args, autocast), caches) + bytes([torch.is_inference_mode_enabled()])
        caches.begin()
        self._number += 1
        answers, failures = self._exchange(self._number, message)
        if failures:
            raise as_one_error(failures, self._size)
        results = [decode(answers[rank], caches) for rank in range(self._size if from_all else 1)]
        if self.settings and (changes := results[0][1]):
            self.settings.apply(changes)
        return [result for result, _, _ in results]

    def _exchange(self, number: int, message: bytes) -> tuple[dict[int, memoryview], dict[int, Failure]]:
        self._unanswered = number, message
        self._ranks.send(number, message)
        answers: dict[int, memoryview] = {}
        failures: dict[int, Failure] = {}
        is_aborted = bool(self._trouble)
        while len(answers.keys() | failures.keys()) < self._size:
            if (received := self._ranks.receive(self._patience(is_aborted))) is None:
                if is_aborted:
                    self._give_up(first_cause(self._trouble), ", and the ranks are stuck in a collective")
                self._ranks.nudge()
                is_aborted = True
                continue
            rank, answered, answer = received
            if not isinstance(answer, Failure):
                if answered == NOTE:
                    logging.getLogger("flashcomm").log(*pickle.loads(answer))
                elif answered == number:
                    answers[rank] = answer
            elif answered == NOTE:  # it has died, or could not start or join
                if is_aborted and self.device.type != "cpu":  # which may be what it has died of
                    self._give_up(first_cause(self._trouble), f", and rank {rank} did not recover")
                self._give_up(RankError(rank, answer))
            elif answered == number:
                failures[rank] = self._trouble[rank] = answer
        self._unanswered = None
        return answers, failures

    def _patience(self, is_aborted: bool) -> float | None:
        """After a failure an accelerator's ranks may wait for each other, until HCCL's timeout of half an hour."""
        if not self._trouble or self.device.type == "cpu":
            return None
        return _ABORT_SECONDS if is_aborted else _GRACE_SECONDS

    def _give_up(self, cause: RankError, more: str = "") -> NoReturn:
        failure = cause.failure._replace(text=f"{cause.failure.text}{more}; load the model again")
        self.close(error := partial(RankError, cause.rank, failure))
        raise error()
