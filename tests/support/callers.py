"""A process with no process group, as a user's script is, and what tests ask about its children."""

import contextlib
import os
import re
import socket
import time
from pathlib import Path

import torch.distributed as dist

from flashcomm.ranks import processes
from ranks import World


def in_new_process(function, *args):
    """The ranks that `function` starts are forks, which spares their imports."""
    with World(1) as world:
        return world.run(_without_group, function, *args)[0]


def _without_group(function, *args):
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    processes._spawn = processes.Fork
    return function(*args)


def _status(pid):
    """The fields of /proc/PID/stat from the third on."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return ["Z", "0"]


def children(pid=None):
    parent = str(pid or os.getpid())
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal() and _status(name)[1] == parent)


def is_running(pid):
    return _status(pid)[0] != "Z"


def cpu_seconds(pid):
    return sum(map(int, _status(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def listening_hosts(pid):
    """Of the process's TCP sockets, as /proc/net/tcp writes them."""
    own = {os.path.realpath(link).rpartition("[")[2][:-1] for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in own}


LOOPBACK_HOST = "0100007F"


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])
