"""Two hosts at 1 Gbit/s against two ranks on shared memory, on the same cores; unequal hosts; and the prediction.

    benchmarks/hosts.sh --beside python benchmarks/links.py [--sections link,shares,fc1,prediction]

The models are those of decode.py. It changes the rate of both hosts' eth0, and slows one core with a real-time process.
"""

import argparse
import contextlib
import itertools
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

import contenders
from contenders import Contender
from decode import names_among, parse_options
from rounds import Turn, check_logits, interleave, ratio_of
from shapes import SHAPES, SHORT_PROMPT
from table import Result, table

from checkpoints import write_random_model

DECODE = "decode", SHORT_PROMPT, 16
# It takes a core for part of the time, in turns that are much shorter than the work between two sums.
HANDICAP = """
import os, sys, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print(flush=True)
while True:
    start = time.perf_counter()
    time.sleep(100e-6)
    slept = time.perf_counter() - start
    while time.perf_counter() - start < (1 + float(sys.argv[1])) * slept:
        pass
"""


def shape_link(rate: str) -> None:
    for host in ("host0", "host1"):
        limit = ["tbf", "rate", rate, "burst", "16k", "latency", "50ms"]
        subprocess.run(["tc", "-n", host, "qdisc", "replace", "dev", "eth0", "root", *limit], check=True)


@contextlib.contextmanager
def started(
    args: argparse.Namespace, shape: str, kind: str, apart: bool = True, count: int = 2, **variables: str
) -> Iterator[Contender]:
    write_random_model(folder := args.folder / shape, SHAPES[shape].config)
    name = "shared memory" if not apart else "2 hosts" if count > 1 else "1 host"
    with contenders.ranks(
        name, folder, count, *[kind] * (kind != "bf16"), apart=apart, python=sys.executable, **variables
    ) as ranks:
        check_logits(ranks, folder, kind)
        if (backend := ranks.ask("backend")[0]) != ("ucx" if apart and count > 1 else "shm"):
            raise RuntimeError(f"the ranks on {name} took {backend}")
        ranks.ask(*DECODE[:2], 2)
        yield ranks


def compare(row: str, shape: str, above: Turn, below: Turn, rounds: int) -> Result:
    times = interleave(f"{shape}, {row}", {"above": [above], "below": [below]}, rounds)
    return ratio_of(row, shape, *([1e3 * each for each in times[side]] for side in times), "ms")  # type: ignore[call-arg, arg-type]


def measure_link(args: argparse.Namespace) -> Iterator[Result]:
    for shape, kind in itertools.product(args.shapes, ("int4", "bf16")):
        prefill, lead = ("prefill", SHAPES[shape].prompt), "int4-" * (kind == "int4")
        with started(args, shape, kind, apart=False) as near, started(args, shape, kind) as far:
            if kind == "int4":
                yield compare("int4", shape, Turn(near, DECODE), Turn(far, DECODE), 2 * args.rounds)
            yield compare(f"{lead}prefill", shape, Turn(near, prefill), Turn(far, prefill), (args.rounds + 2) // 3)
            if shape == "1B":
                yield compare(
                    f"{lead}drafted", shape, Turn(far, ("step", 6, 3)), Turn(far, ("step", 1, 3)), args.rounds
                )


@contextlib.contextmanager
def first_core_slowed(busy: float) -> Iterator[None]:
    command = ["taskset", "-c", str(contenders.two_cores()[0]), sys.executable, "-c", HANDICAP, str(busy)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as handicap:
        try:
            if not (handicap.stdout and handicap.stdout.readline()):
                raise RuntimeError("no core can be slowed: that needs the right to real-time scheduling")
            yield
        finally:
            handicap.kill()


def measure_shares(args: argparse.Namespace) -> Iterator[Result]:
    """It first finds how much of a core to take for a host on it, alone, to decode half as fast."""
    request, busy = (*DECODE[:2], 6), 0.7

    def slowdown_of(one: Contender) -> float:
        free = one.seconds(*request)
        with first_core_slowed(busy):
            return one.seconds(*request) / free

    with started(args, "1B", "bf16", count=1) as one:
        for _ in range(4):
            used, slowdown = busy, statistics.median(slowdown_of(one) for _ in range(3))
            if abs(slowdown - 2) < 0.06:
                break
            busy = (1 + busy) * 2 / slowdown - 1
    with (
        first_core_slowed(used),
        started(args, "1B", "bf16", FLASHCOMM_SHARES="even") as even,
        started(args, "1B", "bf16") as auto,
    ):
        result = compare("shares", "1B", Turn(even, request), Turn(auto, request), args.rounds)
        yield result._replace(detail=f"{result.detail}; {slowdown:.2f} times as slow, shares {auto.ask('shares')[0]}")


def measure_fc1(args: argparse.Namespace) -> Iterator[Result]:
    """On models whose prefill cannot be overlapped."""
    for shape in ("SmolLM3", "MoE"):
        prefill = "prefill", SHAPES[shape].prompt
        with started(args, shape, "bf16", FLASHCOMM_FC1="off") as plain, started(args, shape, "bf16") as default:
            for rate in ("100mbit", "1gbit"):
                shape_link(rate)
                result = compare("fc1", shape, Turn(plain, prefill), Turn(default, prefill), (args.rounds + 1) // 2)
                yield result._replace(detail=f"{result.detail}, at {rate}")


def predicted(arguments: Sequence[object], is_measured: bool) -> list[float]:
    """From `flashcomm explain`: the seconds of a token and of a prefill on one host, and then on two."""
    commands = []
    for host, core in enumerate(contenders.two_cores()[: 1 + is_measured]):
        job = ["--nnodes", 2, "--node-rank", host, "--master-addr", "10.77.0.1"] if is_measured else ["--tp", 2]
        command = [
            *contenders.on_host(host),
            "taskset",
            "-c",
            core,
            sys.executable,
            "-m",
            "flashcomm",
            "explain",
            *arguments,
            *job,
        ]
        commands.append(subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True))
    print(text := "".join(each.communicate()[0] for each in commands).partition("Prediction")[2])
    return [float(value) / (1000 if unit == "ms" else 1) for value, unit in re.findall(r"in ([\d.]+) (m?s)", text)]


def measure_prediction(args: argparse.Namespace) -> Iterator[Result]:
    for shape, kind in (("small", "bf16"), ("1B", "int4")):
        requests = DECODE, ("prefill", SHAPES[shape].prompt)
        flags = [args.folder / shape, "--tokens", SHAPES[shape].prompt, *["--quantization", kind] * (kind != "bf16")]
        with started(args, shape, kind, count=1) as one, started(args, shape, kind) as two:
            for rate in ("100mbit", "1gbit"):
                shape_link(rate)
                times = [
                    interleave(f"{shape}, {rate}", {each.name: [Turn(each, request)] for each in (one, two)}, rounds)
                    for request, rounds in zip(requests, (args.rounds, (args.rounds + 3) // 4), strict=True)
                ]
                real = [statistics.median(each[side.name]) for side in (one, two) for each in times]
                for link, given in {
                    "measured": [],
                    "given": ["--link", rate, "--latency", 35, "--burst", "16k"],
                }.items():
                    said = predicted([*flags, *given], is_measured=not given)
                    for work, name in enumerate(("decode", "prefill")):
                        gains = said[work] / said[work + 2], real[work] / real[work + 2]
                        print(
                            f"{shape}, {kind}, {rate}, {link} link, {name}: two hosts' time is predicted at "
                            f"{said[work + 2] / real[work + 2]:.2f} of the real; "
                            f"their gain at {gains[0]:.2f}, for {gains[1]:.2f}",
                            flush=True,
                        )
    yield from ()


SECTIONS = {"link": measure_link, "shares": measure_shares, "fc1": measure_fc1, "prediction": measure_prediction}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sections", type=names_among(SECTIONS), default=[*SECTIONS], metavar="A,B")
    args = parse_options(parser, rounds=7, shapes=("1B", "8B"))
    results: list[Result] = []
    for section in args.sections:
        shape_link("1gbit")
        results += SECTIONS[section](args)
    print("", *table(results), sep="\n")


if __name__ == "__main__":
    main()
