"""Starts what `decode.py` times. Each contender has processes of its own, which sleep between its turns."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_SECONDS_TO_SLEEP = 20


class Contender:
    """Processes that all get each request, as a line of words, and each answer it with a line of JSON."""

    def __init__(self, name: str, commands: Sequence[Sequence[object]], environment: Mapping[str, str] = {}) -> None:
        self.name, self._is_ready = name, False
        inherited = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        options: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "env": inherited | {**environment},
        }
        self._processes: list[Any] = [subprocess.Popen([*map(str, words)], text=True, **options) for words in commands]

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            self._answers()
            self._is_ready = True

    def ask(self, *words: object) -> list[Any]:
        """Each process's answer. It returns once they are all asleep again, so that the next turn has the cores."""
        self.wait_until_ready()
        for process in self._processes:
            print(*words, file=process.stdin, flush=True)
        answers, deadline = self._answers(), time.monotonic() + _SECONDS_TO_SLEEP
        while any(fields[0] == "R" for fields in self._stats("task/*/stat")):
            if time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} keeps a core busy between its turns, which would slow the others")
            time.sleep(0.002)
        return answers

    def seconds(self, *words: object) -> float:
        """Those of the slowest process."""
        return max(self.ask(*words))

    def cpu_seconds(self) -> float:
        return sum(int(fields[11]) + int(fields[12]) for fields in self._stats("stat")) / os.sysconf("SC_CLK_TCK")

    def huge_page_bytes(self) -> int:
        totals = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in self._processes)
        return 1024 * sum(int(text.partition("AnonHugePages:")[2].split()[0]) for text in totals)

    def _answers(self) -> list[Any]:
        answers = []
        for process in self._processes:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{self.name} ended with status {process.wait()}")
            answers.append(json.loads(line))
        return answers

    def _stats(self, pattern: str) -> Iterator[list[str]]:
        """The fields that follow the name."""
        for process in self._processes:
            for path in Path(f"/proc/{process.pid}").glob(pattern):
                with contextlib.suppress(OSError):  # the thread has ended
                    yield path.read_text().rpartition(")")[2].split()


def two_cores() -> list[int]:
    """A CPU of each of the first two physical cores that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) < 2:
        raise RuntimeError("the benchmark needs two physical cores, but may use only one")
    return list(cores.values())[:2]


def _on(cpus: Collection[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cpus))]


def on_host(host: int) -> list[str]:
    """One of those of `hosts.sh --beside`, with a /dev/shm of its own."""
    return ["ip", "netns", "exec", f"host{host}", "bash", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "-"]


@contextlib.contextmanager
def ranks(
    name: str,
    folder: Path,
    count: int,
    *quantization: str,
    python: str = sys.executable,
    apart: bool = False,
    **variables: str,
) -> Iterator[Contender]:
    """Two ranks with a core and a thread each, or one with both cores and two threads.

    Ranks that are `apart` are on the hosts of `hosts.sh --beside`, each of which has one core.
    """
    cores = two_cores()
    cores = cores[:count] if apart else cores
    environment = {"OMP_NUM_THREADS": str(len(cores) // count), "GLOO_SOCKET_IFNAME": "eth0" if apart else "lo"}
    with tempfile.TemporaryDirectory() as scratch:
        script = [python, _HERE / "rank_peer.py", folder, Path(scratch, "store")]
        commands = [[*_on(cores[rank::count]), *script, rank, count, *quantization] for rank in range(count)]
        if apart:
            commands = [[*on_host(rank), *words] for rank, words in enumerate(commands)]
        with Contender(name, commands, environment | variables) as contender:
            yield contender


def llama_cpp(name: str, source: Path, cpus: Collection[int], *args: object) -> Contender:
    """llama_cpp_peer.py with these arguments. glibc is told to give it huge pages, which our weights have too."""
    paths = os.pathsep.join(
        str(source / part) for part in (".", "site", "vendor/llama.cpp", "vendor/llama.cpp/gguf-py")
    )
    environment = {
        "PYTHONPATH": paths,
        "LLAMA_CPP_LIB_PATH": str(source / "build/bin"),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }
    return Contender(name, [[*_on(cpus), sys.executable, _HERE / "llama_cpp_peer.py", *args]], environment)


def bare_read(folder: Path, size: int) -> Contender:
    """bare_read.cpp on a buffer of that many bytes. It is compiled for this CPU, into `folder`."""
    source, compiler = _HERE / "bare_read.cpp", os.environ.get("CXX", "c++").split()
    with Path("/proc/cpuinfo").open() as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    program = folder.resolve() / f"bare_read-{zlib.crc32(source.read_bytes() + features.encode()):08x}"
    if not program.exists():
        subprocess.run([*compiler, "-std=c++17", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
    return Contender("the bare read", [[program, size, *two_cores()]])
