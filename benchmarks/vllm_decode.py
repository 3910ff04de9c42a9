"""vLLM on the CPU, with and without the plug-in, on a Llama-shaped model with random weights.

    tests/vllm/python -m torch.distributed.run --nproc-per-node 2 benchmarks/vllm_decode.py

Each rank forks one engine for each contender. All are up at once and take turns, so that a drifting machine favours
none, under the default scheduler and then under the policy that `chrt -b 0` sets.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import statistics
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")  # so that each step can be timed here

import torch
import torch.distributed as dist
import transformers
import vllm
import vllm.envs

PLUG_IN, GLOO, SHM, SILENT = "flashcomm", "stock, gloo", "stock, vLLM's shm", "stock, no collectives"
POLICIES = {"the default scheduler": os.SCHED_OTHER, "chrt -b 0": os.SCHED_BATCH}
PROMPT_TOKENS = 4
RANK, LOCAL_RANK, RANKS, LOCAL_RANKS = (
    int(os.environ.get(name, -1)) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
)


class Case(NamedTuple):
    """A batch of prompts. With one new token it times the prefill, and otherwise the decode steps."""

    batch: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"prefill of {self.prompt_tokens}" if self.new_tokens == 1 else f"decode, batch {self.batch}"


class Engine(NamedTuple):
    """It is stopped between its turns, because gloo's threads wake every 10 ms even when they are idle."""

    pid: Any
    pipe: Connection

    def time(self, policy: int, case: Case) -> float:
        os.kill(self.pid, signal.SIGCONT)
        self.pipe.send((policy, case))
        seconds = self.pipe.recv()
        os.kill(self.pid, signal.SIGSTOP)
        return seconds


def save_config(folder: str, args: argparse.Namespace) -> None:
    """Llama-3.2-1B's proportions. With 4 of its 16 layers and a quarter of its vocabulary, the head keeps its share."""
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=args.hidden,
        intermediate_size=4 * args.hidden,
        num_hidden_layers=args.layers,
        num_attention_heads=args.hidden // 64,
        num_key_value_heads=max(args.hidden // 256, RANKS),
        vocab_size=8000 * args.layers,
        max_position_embeddings=args.prefill + 128,
    ).save_pretrained(folder)


def start_engine(name: str, port: int, model: str, args: argparse.Namespace) -> Any:
    from vllm.distributed import get_tp_group
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.models import registry
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    os.environ["FLASHCOMM_VLLM"] = str(int(name.startswith(PLUG_IN)))
    os.environ.update(setting.split("=", 1) for setting in name.split()[1:] if "=" in setting)
    # What follows is not in the key of vLLM's compile cache.
    os.environ["VLLM_CACHE_ROOT"] = str(Path(vllm.envs.VLLM_CACHE_ROOT) / "".join(filter(str.isalnum, name)))
    if name in (GLOO, SILENT):
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    if name == SILENT:  # its tokens are wrong, and no transport could make it faster
        CpuCommunicator.all_reduce = lambda _, x: x
        CpuCommunicator.all_gather = lambda self, x, dim=-1: torch.cat([x] * self.world_size, dim)

    address = f"tcp://{os.environ['MASTER_ADDR']}:{port}"
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    ExecutorWithExternalLauncher._distributed_args = lambda _: (address, RANK, LOCAL_RANK)
    registry._run_in_subprocess = lambda inspect: inspect()
    llm = vllm.LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=RANKS,
        seed=0,
        dtype=args.dtype,
        enforce_eager=args.eager,
        enable_prefix_caching=False,
        max_num_seqs=max(args.batches),
        max_num_batched_tokens=max(args.prefill, PROMPT_TOKENS * max(args.batches)),
        num_gpu_blocks_override=max(args.batches) + args.prefill // 128 + 4,  # a block holds 128 tokens
    )
    communicator = get_tp_group().device_communicator
    is_ours, has_shm = type(communicator) is not CpuCommunicator, communicator.dist_module is not dist
    if is_ours != name.startswith(PLUG_IN) or (not is_ours and has_shm != (name == SHM)):
        raise RuntimeError(f"'{name}' communicates by {communicator} over {communicator.dist_module}")
    return llm.llm_engine


def step_seconds(engine: Any, case: Case) -> float:
    """The slowest rank's median step."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=case.new_tokens, ignore_eos=True, detokenize=False)
    for index in range(case.batch):
        prompt = [(index + 7 * position) % 500 for position in range(case.prompt_tokens)]
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, sampling)
    dist.barrier()
    times = []
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    if len(times) != case.new_tokens:
        raise RuntimeError(f"{case} took {len(times)} steps for {case.new_tokens} tokens, so the batch was split")
    seconds = torch.tensor(statistics.median(times[1:] or times))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def serve(pipe: Connection, *engine_args: Any) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the standard output
    engine = start_engine(*engine_args)
    pipe.send(None)
    while True:
        policy, case = pipe.recv()
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread), policy, os.sched_param(0))
        pipe.send(step_seconds(engine, case))


def fork_engines(model: str, args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Engine]:
    for module in ("entrypoints.llm", "v1.worker.cpu_worker", "model_executor.models.llama"):
        importlib.import_module(f"vllm.{module}")  # once, for all engines

    names = [PLUG_IN, *(f"{PLUG_IN} {settings}" for settings in args.also), GLOO]
    if RANKS == LOCAL_RANKS:
        names += [SHM] * hasattr(torch.ops._C, "init_shm_manager") + [SILENT] * args.all_stock
    if SHM in names and not args.all_stock:
        names.remove(GLOO)
    context, engines = multiprocessing.get_context("fork"), {}
    for port, name in enumerate(names, int(os.environ["MASTER_PORT"]) + 1):
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, name, port, model, args))
        process.start()
        stack.callback(process.kill)
        theirs.close()
        ours.recv()  # it is up
        engines[name] = Engine(process.pid, ours)
    return engines


def measure(engines: dict[str, Engine], policy: int, cases: list[Case], rounds: int) -> dict[Case, Any]:
    names = list(engines)
    samples: dict[Case, Any] = {case: defaultdict(list) for case in cases}
    for turn in range(rounds):
        for case in cases:
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                samples[case][name].append(engines[name].time(policy, case))
    return samples


def report(title: str, samples: dict[Case, Any]) -> None:
    print(f"Under {title}: median ms a step; time over flashcomm's, below 1 where flashcomm loses; that ratio's range")
    for case, times in samples.items():
        print(case)
        ours, width = statistics.median(times[PLUG_IN]), max(map(len, times))
        for name, seconds in times.items():
            median = statistics.median(seconds)
            ratios = [theirs / mine for theirs, mine in zip(seconds, times[PLUG_IN], strict=True)]
            versus = "" if name == PLUG_IN else f"  {median / ours:5.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
            print(f"  {name:{width}} {1000 * median:8.1f}{versus}", flush=True)


def prepare_rank() -> None:
    """Takes this rank's share of the cores, and tells vLLM at which address the other hosts reach it."""
    cpus = sorted(os.sched_getaffinity(0))
    share = max(len(cpus) // LOCAL_RANKS, 1)
    os.sched_setaffinity(0, cpus[LOCAL_RANK * share :][:share] or cpus)
    torch.set_num_threads(share)
    with socket.socket(type=socket.SOCK_DGRAM) as route:  # sends nothing
        route.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        os.environ["VLLM_HOST_IP"] = route.getsockname()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=8, choices=range(2, 129 - PROMPT_TOKENS), metavar="N")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--all-stock", action="store_true", help="also stock on gloo, and with no collectives")
    parser.add_argument("--also", nargs="+", default=[], metavar="NAME=VALUE", help="the plug-in with these variables")
    args = parser.parse_args()
    if RANKS < 2:
        parser.error("start it on two ranks or more, with torch.distributed.run")

    prepare_rank()
    cases = [*(Case(batch, PROMPT_TOKENS, args.new_tokens) for batch in args.batches), Case(1, args.prefill, 1)]
    model = f"{vllm.envs.VLLM_CACHE_ROOT}/llama-rank{RANK}"  # its path is in the key of the compile cache
    save_config(model, args)
    with contextlib.ExitStack() as stack:
        engines = fork_engines(model, args, stack)
        measure(engines, os.SCHED_BATCH, [case._replace(new_tokens=min(case.new_tokens, 2)) for case in cases], 1)
        for title, policy in POLICIES.items():
            samples = measure(engines, policy, cases, args.rounds)
            if RANK == 0:
                report(title, samples)


if __name__ == "__main__":
    main()
