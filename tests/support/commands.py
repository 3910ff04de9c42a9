"""Runs commands as a user would, in a new interpreter or, without the seconds that its imports take, in a fork."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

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


EXAMPLES = Path(__file__).parents[2] / "examples"
