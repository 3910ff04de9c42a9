"""Ranks as child processes that never outlive this one.

Each is a new interpreter that does not import `__main__`, or for a command a fork. It has a socket for messages, and a
second one, its lifeline, which the kernel closes when this process ends in any way.
"""

import contextlib
import functools
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from flashcomm.ranks.channel import Channel, above_streams
from flashcomm.ranks.failures import Failure
from flashcomm.ranks.pickling import dumps

_PROGRAM = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[3:]; "  # in a group of its own, it gets no Ctrl-C
    "from flashcomm.ranks.processes import serve; serve(*map(int, sys.argv[1:3]))"
)
_SPARE_FILES, _FILES_PER_RANK = 16, 4
_alive: "weakref.WeakSet[Processes]" = weakref.WeakSet()


class Parent:
    """The process that started this rank."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.on_nudge: Callable[[], None] = lambda: None  # runs in another thread

    def send(self, number: int, answer: bytes | Failure) -> None:
        if isinstance(answer, Failure):
            self.channel.send(~number, pickle.dumps(answer))
        else:
            self.channel.send(number, answer)


class Processes:
    """Runs `main(rank, parent)` in a new process for each of `size` ranks.

    What `main` returns arrives pickled as message 0. So does a `Failure`, for its error or for the end of its process.
    """

    def __init__(self, size: int, main: Callable[[int, Parent], Any]) -> None:
        pickled = dumps(main)
        _check_room_for_files(size)
        self.is_inherited = False  # in a fork of the process that started them
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._lifelines: list[Channel] = []
        self._poll, self._rank_of = select.poll(), dict[int, int]()
        _alive.add(self)
        try:
            for rank in range(size):
                self._start(rank)
            self.send(0, pickled)
        except BaseException:
            self.close()
            raise

    def send(self, number: int, data: bytes) -> None:
        """To every rank that lives."""
        for channel in self._channels:
            try:  # noqa: SIM105  # `suppress` is slow for what each token runs
                channel.send(number, data)
            except ConnectionError:
                pass  # `receive` reports its end

    def receive(self, timeout: float | None = None) -> tuple[int, int, memoryview | Failure] | None:
        """A rank, and the number and contents of its next message. None if the time runs out."""
        for descriptor, _ in self._poll.poll(timeout and timeout * 1000):
            rank = self._rank_of[descriptor]
            try:
                number, data = self._channels[rank].receive()
            except ConnectionError:
                return rank, 0, Failure(_describe_exit(self._processes[rank].wait()))
            return (rank, number, data) if number >= 0 else (rank, ~number, pickle.loads(data))
        return None

    def nudge(self) -> None:
        """Makes every rank call its `on_nudge`, even while it is busy."""
        for lifeline in self._lifelines:
            with contextlib.suppress(ConnectionError):
                lifeline.send(0)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        self._close_channels()

    def _start(self, rank: int) -> None:
        with contextlib.ExitStack() as stack:
            descriptors = []
            for kept in (self._channels, self._lifelines):
                ours, theirs = Channel.pair()
                kept.append(ours)
                descriptors.append(stack.enter_context(contextlib.closing(theirs)).fileno())
            self._lifelines[rank].send(rank)
            self._processes.append(_spawn(*descriptors))
        self._rank_of[self._channels[rank].fileno()] = rank
        self._poll.register(self._channels[rank], select.POLLIN)

    def _close_channels(self) -> None:
        channels, self._channels, self._lifelines = [*self._channels, *self._lifelines], [], []
        for channel in channels:
            channel.close()

    def _disown(self) -> None:
        """In a fork, which must neither keep the ranks alive nor end them."""
        self._close_channels()
        self.is_inherited, self._processes = True, []


def _disown_all() -> None:
    for processes in _alive:
        processes._disown()


os.register_at_fork(after_in_child=_disown_all)


def serve(messages: int, lifeline: int) -> NoReturn:
    """All that a rank's process does."""
    fill_closed_streams()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may write to the terminal, though it is not in the foreground
    parent, line = Parent(Channel(messages)), Channel(lifeline)
    os.register_at_fork(after_in_child=parent.channel.close)  # or else a fork would hide this rank's death
    rank, _ = line.receive()
    watcher = threading.Thread(target=_watch, args=(line, parent), daemon=True)
    watcher.start()
    with contextlib.suppress(ImportError):
        import tqdm

        tqdm.tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leave behind
    with contextlib.suppress(ConnectionError):  # the parent is gone
        try:
            result = pickle.loads(parent.channel.receive()[1])(rank, parent)
            flush_streams()
            parent.send(0, dumps(result))
        except BaseException as error:
            failure = Failure.of(error)
            with contextlib.suppress(OSError):
                flush_streams()
            parent.send(0, failure)
    watcher.join()  # leaving now would make the peers report a lost rank before the parent has read this
    os._exit(1)


@functools.cache
def store_file() -> int:
    """The descriptor of a file with no name, in which this process's ranks meet.

    It is never closed: a store writes to its path when it is destroyed, by when the number might be another file's.
    """
    return above_streams(os.memfd_create("flashcomm-store"))


def open_store(descriptor: int, prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, dist.FileStore(f"/proc/self/fd/{descriptor}", -1))


def fill_closed_streams() -> None:
    """Or else the next files that are opened would take their numbers, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def flush_streams() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _spawn(messages: int, lifeline: int) -> "subprocess.Popen[bytes]":
    paths = [str(path) or os.getcwd() for path in sys.path]
    command = [sys.executable, "-c", _PROGRAM, str(messages), str(lifeline), *paths]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=(messages, lifeline, store_file()))


class Fork(subprocess.Popen[bytes]):
    """In place of `_spawn`: a rank that need not import again what this process has."""

    def __init__(self, messages: int, lifeline: int, threads: int | None = None) -> None:
        self._descriptors, self._threads = (messages, lifeline), threads
        store_file()
        flush_streams()
        super().__init__("a fork")

    def _execute_child(self, *_: Any) -> None:
        if pid := os.fork():
            self.pid, self._child_created = pid, True
            return
        try:
            os.setpgid(0, 0)
            for number in (signal.SIGTERM, signal.SIGHUP):
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            if self._threads:
                torch.set_num_threads(self._threads)
            serve(*self._descriptors)
        finally:
            os._exit(1)


@contextlib.contextmanager
def forking() -> Iterator[None]:
    """Within it, ranks are forks. It is for a command, which is known to have started no device or pool of threads.

    A fork would wait for ever for such a pool's threads, so this process computes on one.
    """
    global _spawn
    before, threads = _spawn, torch.get_num_threads()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    _spawn = functools.partial(Fork, threads=threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        _spawn = before
        torch.set_num_threads(threads)


def _watch(lifeline: Channel, parent: Parent) -> NoReturn:
    try:
        while True:
            lifeline.receive()
            parent.on_nudge()
    finally:
        os._exit(1)


def _check_room_for_files(ranks: int) -> None:
    """gloo aborts the process if it runs out of descriptors at the wrong moment."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + _SPARE_FILES + _FILES_PER_RANK * ranks
    if 0 <= limit < needed:
        raise OSError(f"too many open files: the ranks need a limit of {needed}, but it is {limit}; raise ulimit -n")


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"died: it exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"died: it was killed by {names.get(-status, f'signal {-status}')}"
