"""Private mounts and networks for test processes. As root, or wherever user namespaces are allowed."""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PYTHON = sys.executable


def unshare(*flags):
    return ["unshare", *([] if os.geteuid() == 0 else ["--user", "--map-root-user"]), *flags]


def _with_sbin():
    return {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


def run_isolated(flags, script, *args, timeout=300):
    """Runs a bash script in new namespaces, which end with it. Returns its standard output."""
    command = [*unshare("--pid", "--fork", "--kill-child", "--mount-proc", *flags), "bash", "-euc", script, "-", *args]
    command = ["chrt", "--batch", "0", *command]  # for gloo's sake, as in ranks.py
    environment = {**_with_sbin(), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Network:
    """Hosts on one switch, each with its own network and /dev/shm. `layout` has a digit for each rank: its host.

    Host h is 10.77.0.(h + 1) on eth0. It also has a `spare` interface, which the group does not use.
    """

    def __init__(self, layout):
        self.layout, self.switch = layout, _hold(unshare("--net"))
        self.at_switch("ip link add switch up type bridge")
        self.hosts = [self._add_host(host) for host in range(len(set(layout)))]

    def _add_host(self, host):
        holder = _hold([*_inside(self.switch), "unshare", "--net", "--mount"])
        self.at_switch(f"ip link add port{host} up master switch type veth peer name eth0 netns {holder.pid}")
        script = f"""
            mount -t tmpfs tmpfs /dev/shm; mount -t sysfs sysfs /sys; ip link set lo up
            ip address add 10.77.0.{host + 1}/24 dev eth0; ip link set eth0 up
            ip link add spare up type veth peer name spare1; ip link set spare1 up
            ip address add 10.78.0.1/24 dev spare
        """
        subprocess.run([*_inside(holder), "--mount", "bash", "-euc", script], check=True, env=_with_sbin())
        return holder

    def at_switch(self, command):
        subprocess.run([*_inside(self.switch), *command.split()], check=True, env=_with_sbin())

    def slow_down_link_to(self, host, rate, latency):
        self.at_switch(f"tc qdisc add dev port{host} root tbf rate {rate} burst 16k latency {latency}")

    def entrance(self, then=None):
        """A function that moves a new rank to its host, and then calls `then`."""
        return functools.partial(_enter, [self.hosts[int(host)].pid for host in self.layout], then)

    def close(self):
        for holder in [*self.hosts, self.switch]:
            holder.communicate()


class Traffic(NamedTuple):
    received: int
    sent: int


def link_traffic(pid="self"):
    """The bytes that have crossed eth0 on the host of that process."""
    counters = Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2].split()
    return Traffic(received=int(counters[0]), sent=int(counters[8]))


def _hold(command):
    """A process that keeps the namespaces that `command` makes, until its input closes."""
    holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline(), f"{command} failed"
    return holder


def _inside(holder):
    as_root = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return ["nsenter", "--target", str(holder.pid), *as_root, "--net"]


def _enter(holders, then, rank):
    folder, libc = os.getcwd(), ctypes.CDLL(None, use_errno=True)
    for kind in ["user"] * (os.geteuid() != 0) + ["net", "mnt"]:
        with open(f"/proc/{holders[rank]}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    if then:
        then(rank)
