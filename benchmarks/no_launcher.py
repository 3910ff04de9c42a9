"""Decode of `from_pretrained(tp=2)` with no launcher, against the same call under torchrun. They take turns.

    python benchmarks/no_launcher.py [--shape small|1B] [--rounds N]

The models are those of decode.py. Every rank has one thread, which is torchrun's default.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from decode import SHAPES, SHORT_PROMPT, generating, write_random_model

import flashcomm
from flashcomm.bench.timing import Timing
from flashcomm.cli import arguments


def load(args: argparse.Namespace) -> Callable[[], float]:
    """A function that gives the seconds for each token of one `generate`."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    model, steps = flashcomm.from_pretrained(args.folder / args.shape, tp=2), SHAPES[args.shape][2]
    run = partial(generating(model), SHORT_PROMPT, steps + 1)
    return lambda: run()[1]


def answer_requests(args: argparse.Namespace) -> None:
    """On torchrun's ranks, which sleep between two lines of standard input."""
    run = load(args)
    while True:
        request = [sys.stdin.readline() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(request)
        if not request[0]:
            return dist.destroy_process_group()
        seconds = run()
        if dist.get_rank() == 0:
            print(seconds, flush=True)


@contextlib.contextmanager
def under_torchrun() -> Iterator[Callable[[], float]]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, pipe = [*torchrun, "--nproc-per-node=2", *sys.argv], subprocess.PIPE
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as job:

        def run() -> float:
            assert job.stdout
            print(file=job.stdin, flush=True)
            return float(job.stdout.readline())

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    arguments.add_rounds(parser, 41)
    args = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return answer_requests(args)
    write_random_model(args.folder / args.shape, SHAPES[args.shape][0])
    with under_torchrun() as run_theirs:
        runs = {"torchrun": run_theirs, "no launcher": load(args)}
        times: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(args.rounds + 1):
            for name in sorted(runs, reverse=turn % 2 == 1):
                times[name].append(runs[name]())
    theirs, ours = (samples[1:] for samples in times.values())  # the first round warms up
    ratio = Timing.of([our / their for our, their in zip(ours, theirs, strict=True)])
    for name, samples in zip(times, (theirs, ours), strict=True):
        print(f"{name:<12}{Timing.of(samples).median * 1e3:7.2f} ms a token")
    print(
        f"Time over torchrun's (below 1 is faster): {ratio.median:.3f}, quartiles {ratio.low:.3f} to {ratio.high:.3f}"
    )


if __name__ == "__main__":
    main()
