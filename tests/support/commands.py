"""Runs commands as a user would, in a new interpreter or, without the seconds that its imports take, in a fork."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from callers import wait_until
from flashcomm.bench.timing import TokenClock
from flashcomm.ranks import processes
from ranks import FORKSERVER, prepare_fork

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK, check=False)


def run_forked(module, *arguments, **variables):
    """Like `python -m module arguments`, in a child of the fork server. The processes that it starts are forks too."""
    command = [module, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = FORKSERVER.Process(target=_run_module, args=(command, variables | LOOPBACK, outputs))
        process.start()
        try:
            process.join()
        finally:
            process.terminate()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))


def _run_module(command, variables, outputs):
    prepare_fork()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.update(variables)
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _: fork
    processes._spawn = processes.Fork
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


class Command:
    """`flashcomm ARGUMENTS` in a fork that a test can watch and signal. `prepare` runs in it first."""

    def __init__(self, *arguments, folder, prepare=None, hub=None):
        folder.mkdir(exist_ok=True)
        self._paths = [folder / "stdout", folder / "stderr"]
        for path in self._paths:
            path.write_text("")
        self.process = FORKSERVER.Process(target=_run, args=(list(map(str, arguments)), self._paths, prepare, hub))
        self.process.start()

    output = property(lambda self: self._paths[0].read_text())
    errors = property(lambda self: self._paths[1].read_text())

    def finish(self):
        self.process.join(120)
        self.process.kill()
        return self.process.exitcode

    @property
    def complaints(self):
        return [line for line in self.errors.splitlines() if not line.startswith("Load")]


def _run(arguments, paths, prepare, hub):
    prepare_fork()
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ["TMPDIR"], processes._spawn = str(paths[0].parent), processes.Fork
    if hub:
        constants = sys.modules["huggingface_hub.constants"]
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(hub), True
    if prepare:
        prepare[0](*prepare[1:])
    sys.argv = ["flashcomm", *arguments]
    runpy.run_module("flashcomm", run_name="__main__")


def on_host(network, host, *then):
    """A `prepare` that moves a command to a host of a `Network`, where no variable is set."""
    return _enter, network.entrance(), host, then


def _enter(entrance, host, then):
    entrance(host)
    del os.environ["GLOO_SOCKET_IFNAME"]
    if then:
        then[0](*then[1:])


def read_from(terminal):
    os.dup2(os.open(terminal, os.O_RDWR | os.O_NOCTTY), 0)
    sys.stdin = open(0)  # noqa: SIM115
    put = TokenClock.put

    def put_or_press_ctrl_c(clock, tokens):
        put(clock, tokens)
        if tokens.tolist() == [[4, 20, 5]]:
            signal.raise_signal(signal.SIGINT)

    TokenClock.put = put_or_press_ctrl_c


def type_into(chat, keyboard, text):
    """What a chat that reads from that keyboard's terminal prints before its next prompt."""
    prompts = chat.output.count("> ")
    os.write(keyboard, text.encode() + b"\n")
    wait_until(lambda: chat.output.count("> ") > prompts)
    return chat.output.split("> ")[-2].strip()


EXAMPLES = Path(__file__).parents[2] / "examples"
