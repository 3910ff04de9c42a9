"""Ranks as child processes that never outlive this one.

Each is a new interpreter that does not import `__main__`. It has a socket for messages, and a second one, its lifeline,
which the kernel closes when this process ends in any way.
"""

import contextlib
import fcntl
import functools
import os
import pickle
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from flashcomm.ranks.pickling import dumps

_PROGRAM = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[3:]; "  # in a group of its own, it gets no Ctrl-C
    "from flashcomm.ranks.processes import serve; serve(*map(int, sys.argv[1:3]))"
)
_SPARE_FILES, _FILES_PER_RANK = 16, 4
_alive: "weakref.WeakSet[Processes]" = weakref.WeakSet()


class Failure(NamedTuple):
    """An error of a rank, or its end."""

    text: str
    kind: str = ""  # the error's class; empty if the process has ended
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(str(error).strip(), type(error).__name__, "".join(traceback.format_exception(error)))


class RankError(RuntimeError):
    """Names a rank that raised an error or died. Its cause holds that rank's traceback."""

    def __init__(self, rank: int, failure: Failure) -> None:
        super().__init__(rank, failure)
        self.rank, self.failure = rank, failure
        if failure.traceback:
            self.__cause__ = RuntimeError(f"on rank {rank}:\n{failure.traceback}")

    def __str__(self) -> str:
        text, kind, _ = self.failure
        return f"rank {self.rank} raised {kind}: {text}".removesuffix(": ") if kind else f"rank {self.rank} {text}"


class Parent:
    """The process that started this rank."""

    def __init__(self, messages: Connection) -> None:
        self.messages = messages
        self.on_nudge: Callable[[], None] = lambda: None  # runs in another thread

    def send(self, value: Any) -> None:
        self.messages.send_bytes(dumps(value))


class Processes:
    """Runs `main(rank, parent)` in a new process for each of `ranks`.

    What they send arrives in `inbox` with their rank, and so does what `main` returns. An error, or the end of a
    process, arrives as a `Failure`, after a call of `on_failure` in another thread.
    """

    def __init__(
        self, ranks: Sequence[int], main: Callable[[int, Parent], Any], on_failure: Callable[[], None] = lambda: None
    ) -> None:
        pickled = dumps(main)
        _check_room_for_files(len(ranks))
        self.inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self.is_inherited = False  # in a fork of the process that started them
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._messages: dict[Connection, int] = {}
        self._lifelines: list[Connection] = []
        self._listener = threading.Thread(target=self._listen, args=(on_failure,), name="flashcomm-ranks", daemon=True)
        _alive.add(self)
        try:
            for rank in ranks:
                self._start(rank)
            self._listener.start()
            self.send(pickled)
        except BaseException:
            self.close()
            raise

    def send(self, data: bytes) -> None:
        """To every rank that lives."""
        for messages in self._messages:
            with contextlib.suppress(ConnectionError):  # the listener reports its end
                messages.send_bytes(data)

    def nudge(self) -> None:
        """Makes every rank call its `on_nudge`, even while it is busy."""
        for lifeline in self._lifelines:
            with contextlib.suppress(ConnectionError):
                lifeline.send_bytes(b"")

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()
        if self._listener.ident is None:  # otherwise it closes them, once it has seen every rank end
            self._close_sockets()

    def _start(self, rank: int) -> None:
        with contextlib.ExitStack() as stack:
            messages, their_messages = _socket_pair()
            self._messages[messages] = rank
            stack.enter_context(their_messages)
            lifeline, their_lifeline = _socket_pair()
            self._lifelines.append(lifeline)
            stack.enter_context(their_lifeline)
            lifeline.send(rank)
            self._processes[rank] = _spawn(their_messages.fileno(), their_lifeline.fileno())

    def _listen(self, on_failure: Callable[[], None]) -> None:
        living = dict(self._messages)
        while living:
            ready: list[Any] = wait(list(living))
            for messages in ready:
                rank = living[messages]
                try:
                    data = messages.recv_bytes()
                except (EOFError, OSError):
                    del living[messages]
                    value = Failure(_describe_exit(self._processes[rank].wait()))
                else:
                    value = _load(data)
                if isinstance(value, Failure):
                    on_failure()
                self.inbox.put((rank, value))
        self._ended()

    def _ended(self) -> None:
        # Another thread may be about to send, so the sockets are closed only by their last reference.
        self._messages, self._lifelines = {}, []

    def _close_sockets(self) -> None:
        for connection in (*self._messages, *self._lifelines):
            connection.close()
        self._ended()

    def _disown(self) -> None:
        """In a fork, which must neither keep the ranks alive nor end them."""
        self._close_sockets()
        self.is_inherited, self._processes = True, {}


def _disown_all() -> None:
    for processes in _alive:
        processes._disown()


os.register_at_fork(after_in_child=_disown_all)


def serve(messages: int, lifeline: int) -> NoReturn:
    """All that a rank's process does."""
    fill_closed_streams()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may write to the terminal, though it is not in the foreground
    for descriptor in (messages, lifeline):
        os.set_inheritable(descriptor, False)
    parent, line = Parent(Connection(messages)), Connection(lifeline)
    os.register_at_fork(after_in_child=parent.messages.close)  # or else a fork would hide this rank's death
    rank = line.recv()
    watcher = threading.Thread(target=_watch, args=(line, parent), daemon=True)
    watcher.start()
    with contextlib.suppress(ImportError):
        import tqdm

        tqdm.tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leave behind
    with contextlib.suppress(ConnectionError):  # the parent is gone
        try:
            result = parent.messages.recv()(rank, parent)
            _flush(sys.stdout, sys.stderr)
            parent.send(result)
        except BaseException as error:
            with contextlib.suppress(OSError):
                _flush(sys.stdout, sys.stderr)
            parent.send(Failure.of(error))
    watcher.join()  # leaving now would make the peers report a lost rank before the parent has read this
    os._exit(1)


@functools.cache
def store_file() -> int:
    """The descriptor of a file with no name, in which this process's ranks meet.

    It is never closed: a store writes to its path when it is destroyed, by when the number might be another file's.
    """
    return _above_streams(os.memfd_create("flashcomm-store"))


def open_store(descriptor: int, prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, dist.FileStore(f"/proc/self/fd/{descriptor}", -1))


def fill_closed_streams() -> None:
    """Or else the next files that are opened would take their numbers, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def first_cause(failures: Iterable[tuple[int, Failure]]) -> RankError | None:
    """The first of `failures` that is not just a rank's finding that a peer has failed."""
    return next((RankError(rank, failure) for rank, failure in failures if not is_echo(failure)), None)


def is_echo(failure: Failure) -> bool:
    """Whether the error comes from the group, as it does on the peers of a rank that fails."""
    signs = ("flashcomm: rank", "group is broken", "gloo", "nccl", "hccl", "connection closed")
    return failure.kind.startswith(("Runtime", "Dist")) and any(sign in failure.text.lower() for sign in signs)


def _spawn(messages: int, lifeline: int) -> "subprocess.Popen[bytes]":
    paths = [str(path) or os.getcwd() for path in sys.path]
    command = [sys.executable, "-c", _PROGRAM, str(messages), str(lifeline), *paths]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=(messages, lifeline, store_file()))


def _watch(lifeline: Connection, parent: Parent) -> NoReturn:
    try:
        while True:
            lifeline.recv_bytes()
            parent.on_nudge()
    finally:
        os._exit(1)


def _socket_pair() -> tuple[Connection, Connection]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    ours, theirs = (Connection(_above_streams(end.detach())) for end in ends)
    return ours, theirs


def _above_streams(descriptor: int) -> int:
    """Moves a descriptor, which may have taken the number of a closed standard stream."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)


def _check_room_for_files(ranks: int) -> None:
    """gloo aborts the process if it runs out of descriptors at the wrong moment."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + _SPARE_FILES + _FILES_PER_RANK * ranks
    if 0 <= limit < needed:
        raise OSError(f"too many open files: the ranks need a limit of {needed}, but it is {limit}; raise ulimit -n")


def _load(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return Failure.of(error)


def _flush(*streams: Any) -> None:
    for stream in filter(None, streams):
        stream.flush()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"died: it exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"died: it was killed by {names.get(-status, f'signal {-status}')}"
