"""What a second host buys, on two network namespaces whose link this script shapes.

    benchmarks/two_hosts.sh benchmarks/hosts.py [--sections ops,models,hidden,routes] [--llama-cpp FOLDER] [--json FILE]

The models are those of decode.py. Each host has one rank of one thread, on a core of its own.
"""

import argparse
import contextlib
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import contenders
import torch
import torch.distributed as dist
import transformers
from decode import parse_options
from rank_peer import Run, generating
from shapes import SHAPES, SHORT_PROMPT

import flashcomm
from checkpoints import write_random_model
from flashcomm import _ops
from flashcomm.bench.model import prompt_for, with_settings
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, Variant
from flashcomm.bench.workload import FUSED_OPS, Workload
from flashcomm.cli import bench, launch

ADDRESSES, GIGABIT = ("10.77.0.1", "10.77.0.2"), 1e9
PLAIN = {"fc1": "off", "fusion": "off", "overlap": "off", "wire": "exact"}
AUTO = {"fc1": "auto", "fusion": "auto", "overlap": "auto", "wire": "exact"}
ROUTES = {
    "plain": PLAIN,
    "fused": PLAIN | {"fusion": "auto"},
    "fused, FC1": PLAIN | {"fusion": "auto", "fc1": "on"},
    "fused, overlap": PLAIN | {"fusion": "auto", "overlap": "on"},
    "int8 wire": PLAIN | {"wire": "int8"},
    "auto, int8 wire": AUTO | {"wire": "int8"},
}


def shape_link(bits_per_second: float | None) -> None:
    """Limits what this host sends, as hosts.sh does; or lifts the limit."""
    limit = ["tbf", "rate", f"{bits_per_second:.0f}", "burst", "16k", "latency", "50ms"] if bits_per_second else []
    subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", *(limit or ["noqueue"])], check=True)
    dist.barrier()


@contextlib.contextmanager
def polled_socket() -> Iterator[Callable[[int], Callable[[], None]]]:
    """For a number of bytes, a function that exchanges them with the other host and does nothing else."""
    with socket.create_server((ADDRESSES[dist.get_rank()], 29600)) as server:
        dist.barrier()
        link = socket.create_connection((ADDRESSES[0], 29600)) if dist.get_rank() else server.accept()[0]
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def exchange(mine: bytes, theirs: memoryview) -> None:
        link.sendall(mine)
        received = 0
        while received < len(theirs):
            try:
                received += link.recv_into(theirs[received:], 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue

    with link:
        yield lambda size: partial(exchange, bytes(size), memoryview(bytearray(size)))


def gloo_group() -> Any:
    with mock.patch.dict(os.environ, FLASHCOMM_BACKEND="c10d"):
        flashcomm.warmup(group := dist.new_group())
    return group


def summing(x: torch.Tensor, group: Any = None, **options: str) -> Variant:
    return Variant(
        partial(torch.ops.flashcomm.all_reduce.default, x, flashcomm.build_context(0, group).group_name, **options)
    )


def measure_ops(args: argparse.Namespace, timer: Timer, report: Report) -> None:
    shape_link(GIGABIT)
    gloo = gloo_group()
    with polled_socket() as exchanging:
        for size in (2 << 10, 16 << 10):
            x = torch.ones(1, size // 4)
            variants = {"polled socket": Variant(exchanging(size)), "ucx": summing(x), "c10d": summing(x, gloo)}
            report.add("all-reduce", f"{size >> 10} KB", timer.compare("all-reduce", variants), "polled socket")
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn((4 << 20) // dtype.itemsize // 2048, 2048).to(dtype)
        variants = {wire: summing(x, wire=wire) for wire in ("int8", "exact")}
        report.add("all-reduce", f"4 MB of {dtype}", timer.compare("the wire", variants), "int8")
    for rate in (GIGABIT, GIGABIT / 4):  # on the slower link, TCP's work is a smaller part of the time
        shape_link(rate)
        for op in FUSED_OPS:
            measure_fused(op, rate, timer, report)


def measure_fused(op: str, rate: float, timer: Timer, report: Report, tokens: int = 1024, width: int = 2048) -> None:
    """With each rank's share of the matmul cut to take as long as the sending."""

    def parts(share: int) -> tuple[Workload, dict[str, Variant]]:
        k, n = (width, share) if op == "all_gather_mm" else (share, width)
        load, rows = Workload(op, tokens, k, n, "float32", timer.device), torch.ones(tokens, width)
        collective = {
            "mm_all_reduce": partial(flashcomm.ops.all_reduce, rows),
            "mm_reduce_scatter": partial(flashcomm.ops.reduce_scatter, rows),
            "all_gather_mm": partial(flashcomm.ops.all_gather, rows[: tokens // 2], tokens=tokens),
        }[op]
        matmul = partial(_ops.local_mm, load.x, load.weight.t())
        return load, {"matmul alone": Variant(matmul), "collective alone": Variant(collective)}

    alone = timer.compare(op, parts(1024)[1])
    share = 16 * round(64 * alone["collective alone"].median / alone["matmul alone"].median)
    load, variants = parts(share)
    variants |= {"auto": Variant(load.caller()), "unfused": Variant(load.caller(fusion="off"))}
    timer.require(op, all(load.is_right(variants[name].run()) for name in ("auto", "unfused")))
    report.add(
        op, f"{tokens} x {width}, a share of {share}, at {rate / 1e6:.0f} Mbit/s", timer.compare(op, variants), "auto"
    )


def in_turns(timer: Timer, case: str, runs: dict[str, Run], prompt: int, new: int) -> list[dict[str, Any]]:
    """The timings of the prefill, and those of a decode step."""
    variants = {title: Variant(partial(run, prompt, new)) for title, run in runs.items()}
    timings = timer.interleave(case, variants, lambda title, run: run())
    return [{title: both[column] for title, both in timings.items()} for column in (0, 1)]


def under(model: Any, settings: dict[str, str]) -> Run:
    def run(prompt: int, new: int) -> tuple[float, float]:
        with with_settings(model, **settings).setting():
            return generating(model)(prompt, new)

    return run


@contextlib.contextmanager
def llama_cpp_over_rpc(source: Path, folder: Path) -> Iterator[Run]:
    """Each host runs a server on its own core, and rank 0 a client that splits the tensors of Q8_0 between them."""
    cpus, endpoints = os.sched_getaffinity(0), [f"{address}:29700" for address in ADDRESSES]
    with contenders.llama_cpp("llama.cpp's server", source, cpus, "serve", endpoints[dist.get_rank()]) as server:
        server.wait_until_ready()
        dist.barrier()
        if dist.get_rank() != 0:
            yield lambda prompt, new: (0, 0)
            return
        with contenders.llama_cpp("llama.cpp", source, cpus, folder, "Q8_0", *endpoints) as client:
            yield lambda prompt, new: tuple(client.ask("generate", prompt, new - 1)[0])


def measure_models(args: argparse.Namespace, timer: Timer, report: Report) -> None:
    alone, gloo = dist.new_group([0]), gloo_group()
    for name in args.shapes:
        shape_link(None)
        (_, length, steps), folder = SHAPES[name], args.folder / name
        two, one = (
            flashcomm.from_pretrained(folder),
            flashcomm.from_pretrained(folder, alone) if dist.get_rank() == 0 else None,
        )
        ids = prompt_for(two, 1, length)
        got = two(ids, logits_to_keep=8).logits.float()
        timer.require(name, one is None or bool((one(ids, logits_to_keep=8).logits - got).norm() < 0.05 * got.norm()))
        runs = {"2 hosts": generating(two), "1 rank": generating(one)}
        runs["2 hosts on c10d"] = generating(flashcomm.from_pretrained(folder, gloo))
        with contextlib.ExitStack() as stack:
            if name == "1B":
                int8 = flashcomm.from_pretrained(folder, config=flashcomm.Config(quantization="w8a8_dynamic"))
                runs["2 hosts, W8A8"] = generating(int8)
                if args.llama_cpp:
                    runs["llama.cpp Q8_0 over RPC"] = stack.enter_context(llama_cpp_over_rpc(args.llama_cpp, folder))
            for run in runs.values():
                dist.barrier()
                run(SHORT_PROMPT, 2)
            shape_link(GIGABIT)
            timer.rounds = args.rounds
            report.add("time per token", name, in_turns(timer, name, runs, SHORT_PROMPT, steps + 1)[1], "2 hosts")
            timer.rounds = args.rounds if name == "small" else (args.rounds + 2) // 3
            report.add("prefill", f"{name}, {length} tokens", in_turns(timer, name, runs, length, 1)[0], "2 hosts")


def measure_hidden(args: argparse.Namespace, timer: Timer, report: Report) -> None:
    """Compute is the plain prefill on the unshaped link, less the time of its sums alone there."""
    for name in args.shapes:
        (config, length, _), model = SHAPES[name], flashcomm.from_pretrained(args.folder / name)
        partials = torch.ones(length, config["hidden_size"], dtype=torch.bfloat16)
        count = 2 * config["num_hidden_layers"] + 1

        def sums_alone(
            prompt: int, new: int, partials: torch.Tensor = partials, count: int = count
        ) -> tuple[float, float]:
            return count * timer.seconds(summing(partials).run, 4), 0

        def at_rate(rate: float | None, run: Run) -> Run:
            return lambda *request: shape_link(rate) or run(*request)  # type: ignore[func-returns-value]

        free = {"plain, unshaped": at_rate(None, under(model, PLAIN)), "sums, unshaped": at_rate(None, sums_alone)}
        timer.rounds = args.rounds if name == "small" else (args.rounds + 1) // 2
        first = in_turns(timer, name, free, length, 1)[0]
        rate = 1.05 * 8 * count * partials.nbytes / (first["plain, unshaped"].median - first["sums, unshaped"].median)
        shaped = {"sums": sums_alone, "plain": under(model, PLAIN), "auto": under(model, AUTO)}
        shaped["fused, FC1"] = under(model, ROUTES["fused, FC1"])
        timings = in_turns(timer, name, free | {title: at_rate(rate, run) for title, run in shaped.items()}, length, 1)[
            0
        ]
        report.add("sending equals compute", f"{name} at {rate / 1e6:.0f} Mbit/s", timings, "auto")
        times = {title: timing.median for title, timing in timings.items()}
        compute = times["plain, unshaped"] - times["sums, unshaped"]
        for title in ("auto", "fused, FC1"):
            hidden = (compute + times["sums"] - times[title]) / times["sums"]
            report.note(f"{name}, {title}: {hidden:.0%} of the sending is hidden")


def measure_routes(args: argparse.Namespace, timer: Timer, report: Report) -> None:
    model, (_, length, _) = flashcomm.from_pretrained(args.folder / "small"), SHAPES["small"]
    runs = {title: under(model, settings) for title, settings in ROUTES.items()}
    for title, rate in {"unshaped": None, "1 Gbit/s": GIGABIT, "100 Mbit/s": GIGABIT / 10}.items():
        shape_link(rate)
        timer.rounds = args.rounds if rate != GIGABIT / 10 else (args.rounds + 2) // 3
        report.add("prefill by route", f"small, {title}", in_turns(timer, title, runs, length, 1)[0], "plain")


SECTIONS = {"ops": measure_ops, "models": measure_models, "hidden": measure_hidden, "routes": measure_routes}


def measure(args: argparse.Namespace, report: Report) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for name in {"small", *args.shapes} if dist.get_rank() == 0 else ():
        write_random_model(args.folder / name, SHAPES[name].config)
    flashcomm.warmup()
    if (backend := flashcomm.explain("all_reduce", torch.ones(1, 1)).routes["all_reduce"].backend) != "ucx":
        raise RuntimeError(f"the group is on {backend}, not on ucx")
    with torch.no_grad():
        for section in args.sections:
            SECTIONS[section](args, Timer(torch.device("cpu"), args.rounds), report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--sections", type=lambda text: text.split(","), default=[*SECTIONS], metavar=",".join(SECTIONS)
    )
    args = parse_options(parser, rounds=7, shapes=("small", "1B"))
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"--sections has {unknown.pop()}, but the sections are {', '.join(SECTIONS)}")
    if os.environ.get("MASTER_ADDR") != ADDRESSES[0] or os.environ.get("WORLD_SIZE") != "2":
        parser.error("it changes the rate of eth0, so it runs only under benchmarks/two_hosts.sh, with a rank a host")
    launch.run_ranks(2, "cpu", bench.record, args, measure)


if __name__ == "__main__":
    main()
