"""Rank 0 tells the others what to do next. Messages are JSON, so that nothing from a network is unpickled."""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

import torch

from flashcomm import _ops
from flashcomm._group import GroupInfo, current_device

BEAT_SECONDS = 0.5  # the longest silence of a leader that waits: so a lost rank is found, and no wait times out
_SIZE_BYTES, _FIRST_BYTES = 8, 512  # a decode step's message fits the first exchange


class Leader:
    """Rank 0's side. Whoever sends holds `lock` until all ranks have done what the message says."""

    def __init__(self, tp: GroupInfo) -> None:
        self.tp, self.lock = tp, threading.RLock()
        self._has_ended = False

    def send(self, message: dict[str, Any]) -> None:
        with self.lock:
            if self._has_ended:
                raise RuntimeError("the other ranks no longer follow this one")
            _broadcast(json.dumps(message).encode(), self.tp)

    def end(self, result: Any = None) -> None:
        with self.lock:
            self.send({"end": result})
            self._has_ended = True

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait of any length, such as for the user. If a rank is lost, the next message raises."""
        is_over = threading.Event()

        def beat() -> None:
            with contextlib.suppress(RuntimeError):
                while not is_over.wait(BEAT_SECONDS):
                    self.send({})

        (thread := threading.Thread(target=beat)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


class Follower:
    """The side of any other rank. It yields the messages up to the end, and then has the leader's `result`."""

    def __init__(self, tp: GroupInfo) -> None:
        self.tp, self.result = tp, None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while "end" not in (message := json.loads(_broadcast(b"", self.tp))):
            if message:
                yield message
        self.result = message["end"]


def _broadcast(data: bytes, tp: GroupInfo) -> bytes:
    data = len(data).to_bytes(_SIZE_BYTES, "little") + data
    received = _of_first_rank(data[:_FIRST_BYTES], _FIRST_BYTES, tp)
    end = _SIZE_BYTES + int.from_bytes(received[:_SIZE_BYTES], "little")
    if end > _FIRST_BYTES:
        received += _of_first_rank(data[_FIRST_BYTES:], end - _FIRST_BYTES, tp)
    return received[_SIZE_BYTES:end]


def _of_first_rank(data: bytes, size: int, tp: GroupInfo) -> bytes:
    mine = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(current_device(tp.device_type))
    return _ops.stack_ranks(mine, tp)[0].cpu().numpy().tobytes()
