"""What the second rank buys: `generate` on two ranks against one, against its matmuls alone, and against llama.cpp.

    python benchmarks/decode.py [--shapes small,1B] [--llama-cpp FOLDER] [--json FILE]

The models have random bfloat16 weights, and are kept in --folder. Every rank has one thread, and llama.cpp two.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import flashcomm
from flashcomm import _ops
from flashcomm.bench.model import prompt_for, time_generate
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, Variant
from flashcomm.cli import arguments, bench, launch

Run = Callable[[int, int], tuple[float, float]]  # from a prompt's length and the new tokens, the two times


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


# SmolLM2-135M's and Llama-3.2-1B's, each with its prefill's length and its number of decode steps.
SHAPES = {
    "small": (Shape(576, 1536, 30, 9, 3, 49152), 512, 24),
    "1B": (Shape(2048, 8192, 16, 32, 8, 128256), 256, 6),
}
SHORT_PROMPT = 16
REFERENCE = "2 ranks"


def write_random_model(folder: Path, shape: Shape) -> None:
    if (folder / "config.json").exists():
        return
    config = transformers.LlamaConfig(**shape._asdict(), tie_word_embeddings=True, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).named_parameters())
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    tensors = {
        name: noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape) + (like.dim() == 1)
        for name, like in parameters.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)


def generating(model: Any) -> Run:
    """`model` is None on a rank that sits this variant out."""
    return lambda prompt, new: time_generate(prompt_for(model, 1, prompt), new, "", lambda: model) if model else (0, 0)


def matmuls_alone(model: Any) -> Run:
    """The floor of a decode step: its matmuls and their sums, each called as a bare op."""
    calls: list[Callable[[], object]] = []
    for layer in model.modules() if model else ():
        if isinstance(layer, (flashcomm.ColumnParallelLinear, flashcomm.RowParallelLinear)):
            operands = layer.weight.new_ones(1, layer.weight.shape[1]), layer.weight.t()
            if isinstance(layer, flashcomm.RowParallelLinear):
                calls.append(partial(torch.ops.flashcomm.mm_all_reduce.default, *operands, layer._tp.name))
            else:
                calls.append(partial(_ops.local_mm, *operands))

    def run(prompt: int, new: int) -> tuple[float, float]:
        start = time.perf_counter()
        for call in calls * (new - 1):
            call()
        return 0, (time.perf_counter() - start) / max(new - 1, 1)

    return run


@contextlib.contextmanager
def peer_process(source: Path, cores: set[int], *args: str) -> Iterator[subprocess.Popen[str]]:
    """llama_cpp_peer.py, once it has said that it is ready."""
    paths = os.pathsep.join(str(source / name) for name in (".", "site", "vendor/llama.cpp/gguf-py"))
    environment = os.environ | {"PYTHONPATH": paths, "LLAMA_CPP_LIB_PATH": str(source / "build/bin")}
    environment.pop("OMP_NUM_THREADS", None)
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, str(script), *args]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as peer:
        if peer.stdout is None or not peer.stdout.readline():
            raise RuntimeError("llama.cpp did not start")
        try:
            yield peer
        finally:
            peer.kill()


@contextlib.contextmanager
def llama_cpp(
    source: Path, folder: Path, timer: Timer, servers: Sequence[str] = ()
) -> Iterator[Callable[[str, int, int], tuple[float, float]]]:
    """Rank 0 asks a process of llama.cpp for times, while the other rank sleeps.

    With `servers`, the ranks' addresses, each rank runs an RPC server on its own core, and the tensors are split.
    """
    own_cores, endpoints = os.sched_getaffinity(0), [f"{address}:29700" for address in servers]
    with contextlib.ExitStack() as stack:
        if servers:
            stack.enter_context(peer_process(source, own_cores, "serve", endpoints[dist.get_rank()]))
        cores = set().union(*timer.gather(own_cores))
        if dist.get_rank() != 0:
            yield lambda *request: (0, 0)
            return
        peer: Any = stack.enter_context(peer_process(source, own_cores if servers else cores, str(folder), *endpoints))

        def ask(kind: str, prompt: int, new: int) -> tuple[float, float]:
            print(kind, prompt, new, file=peer.stdin, flush=True)
            prefill, step = map(float, peer.stdout.readline().split())
            return prefill, step

        yield ask


def measure_shape(name: str, args: argparse.Namespace, timer: Timer, alone: Any, report: Report) -> None:
    (_, length, steps), folder = SHAPES[name], args.folder / name
    two, int8 = (
        flashcomm.from_pretrained(folder, config=flashcomm.Config(quantization=q)) for q in (None, "w8a8_dynamic")
    )
    one = flashcomm.from_pretrained(folder, alone) if dist.get_rank() == 0 else None
    ids = prompt_for(two, 1, 9)
    logits = [model(ids).logits.float() if model else None for model in (two, one, int8)]
    for other, tolerance in [(logits[1], 0.05), (logits[2], 0.3)]:
        timer.require(name, other is None or bool((other - logits[0]).norm() < tolerance * other.norm()))

    runs = {REFERENCE: generating(two), "1 rank": generating(one), "2 ranks, W8A8": generating(int8)}
    floors = {"2 ranks, matmuls and sums alone": matmuls_alone(two), "1 rank, matmuls alone": matmuls_alone(one)}
    with llama_cpp(args.llama_cpp, folder, timer) if args.llama_cpp else contextlib.nullcontext() as ask:
        runs |= {f"llama.cpp {kind}": partial(ask, kind) for kind in ("F16", "Q8_0", "Q4_0") if ask}
        for run in runs.values():
            dist.barrier()
            run(SHORT_PROMPT, 2)

        def interleave(chosen: dict[str, Run], prompt: int, rounds: int, sections: dict[str, int]) -> None:
            case, timer.rounds = f"{name}, {prompt} tokens", rounds
            variants = {title: Variant(partial(run, prompt, steps + 1)) for title, run in chosen.items()}
            timings = timer.interleave(case, variants, lambda title, run: run())
            for section, column in sections.items():
                report.add(section, case, {title: both[column] for title, both in timings.items()}, REFERENCE)

        interleave(runs | floors, SHORT_PROMPT, args.rounds, {"time per token": 1})
        interleave(runs, length, (args.rounds + 2) // 3, {"prefill": 0, "time per token": 1})


def measure(args: argparse.Namespace, report: Report) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    timer, alone = Timer(torch.device("cpu"), args.rounds), dist.new_group([0])
    report.note("Each time is shown over that of flashcomm on 2 ranks, so above 1 the 2 ranks are faster.")
    with torch.no_grad():
        for name in args.shapes:
            measure_shape(name, args, timer, alone, report)


def parse_options(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Adds the options that hosts.py has too, and parses."""
    parser.add_argument("--shapes", type=lambda text: text.split(","), default=list(SHAPES), metavar="small,1B")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--llama-cpp", type=lambda text: Path(text).resolve(), help="as `make bench` builds it")
    parser.add_argument("--json", type=arguments.output_file)
    parser.set_defaults(plot=None)
    arguments.add_rounds(parser, rounds)
    args = parser.parse_args()
    if unknown := set(args.shapes) - SHAPES.keys():
        parser.error(f"--shapes has {unknown.pop()}, but the shapes are {', '.join(SHAPES)}")
    return args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    args = parse_options(parser, rounds=9)
    for name in args.shapes:
        write_random_model(args.folder / name, SHAPES[name][0])
    launch.run_ranks(2, "cpu", bench.record, args, measure)


if __name__ == "__main__":
    main()
