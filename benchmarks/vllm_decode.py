"""vLLM on the CPU at tensor-parallel size 2, with and without the plug-in. Run it with `tests/vllm/python`.

All engines are up at once and take turns, so that a drifting machine favours none.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker

PLUG_IN = "flashcomm"
PROMPT_TOKENS = 16
PREFILL_TOKENS = 512
SPIN_SECONDS = 1.2  # vLLM's idle workers poll for a second before they sleep


class GlooWorker(CPUWorker):  # type: ignore[misc]
    """Stock vLLM, kept off its own shared memory where it has that."""

    def init_device(self) -> None:
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
        super().init_device()


class SilentWorker(GlooWorker):
    """Stock vLLM whose ranks exchange nothing. Its tokens are wrong, and no transport could make it faster."""

    def init_device(self) -> None:
        CpuCommunicator.all_reduce = lambda _, x: x
        CpuCommunicator.all_gather = lambda self, x, dim=-1: torch.cat([x] * self.world_size, dim)
        super().init_device()


class Case(NamedTuple):
    """A batch of prompts. With one new token it times the prefill, and otherwise the decode steps."""

    batch: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"prefill of {self.prompt_tokens}" if self.new_tokens == 1 else f"decode, batch {self.batch}"


def transport(worker: Any) -> str:
    communicator = get_tp_group().device_communicator
    if type(communicator) is not CpuCommunicator:
        return type(communicator).__module__.partition(".")[0]
    return "gloo" if communicator.dist_module is torch.distributed else "shm"


def start_engines(args: argparse.Namespace) -> dict[str, Any]:
    # Each name has its worker class, and the transport that it must turn out to use.
    variants = {
        PLUG_IN: ("auto", "flashcomm"),
        "stock, gloo": (f"{Path(__file__).stem}.GlooWorker", "gloo"),
    }
    if hasattr(torch.ops._C, "init_shm_manager"):
        variants["stock, vLLM's shm"] = ("auto", "shm")
    else:
        print("vLLM has no shm of its own on this CPU, so timing it with no communication instead", file=sys.stderr)
        variants["stock, no communication"] = (f"{Path(__file__).stem}.SilentWorker", "gloo")

    cache = Path(os.environ.get("VLLM_CACHE_ROOT", Path.home() / ".cache/vllm"))
    engines = {}
    for name, (worker, expected) in variants.items():
        os.environ["FLASHCOMM_VLLM"] = str(int(name == PLUG_IN))
        os.environ["VLLM_CACHE_ROOT"] = str(cache / worker)  # the worker class is not in the key of vLLM's cache
        engines[name] = LLM(
            args.model,
            tensor_parallel_size=2,
            dtype=args.dtype,
            enforce_eager=args.eager,
            worker_cls=worker,
            enable_prefix_caching=False,
            max_model_len=PREFILL_TOKENS + 1,
            max_num_seqs=max(args.batches),
            max_num_batched_tokens=max(PREFILL_TOKENS + 1, PROMPT_TOKENS * max(args.batches)),
            num_gpu_blocks_override=max(args.batches) + 8,  # a block holds 128 tokens
        )
        if (found := engines[name].collective_rpc(transport)) != [expected] * 2:
            raise RuntimeError(f"the ranks of '{name}' use {found}, not {expected}")
    return engines


def step_seconds(llm: Any, case: Case) -> float:
    engine = llm.llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=case.new_tokens, ignore_eos=True, detokenize=False)
    for index in range(case.batch):
        prompt = [(index + 7 * position) % 500 for position in range(case.prompt_tokens)]
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, sampling)
    times = [time.perf_counter()]
    while engine.has_unfinished_requests():
        engine.step()
        times.append(time.perf_counter())
    if len(times) != case.new_tokens + 1:
        raise RuntimeError(f"{case} took {len(times) - 1} steps for {case.new_tokens} tokens, so the batch was split")
    return times[1] - times[0] if case.new_tokens == 1 else (times[-1] - times[1]) / (case.new_tokens - 1)


def measure(engines: dict[str, Any], cases: list[Case], rounds: int) -> dict[Case, dict[str, list[float]]]:
    names = list(engines)
    samples: dict[Case, dict[str, list[float]]] = {case: {name: [] for name in names} for case in cases}
    for turn in range(rounds):
        print(f"round {turn + 1} of {rounds}", file=sys.stderr)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(SPIN_SECONDS)
            step_seconds(engines[name], Case(1, PROMPT_TOKENS, 2))  # wakes its workers
            for case in cases:
                samples[case][name].append(step_seconds(engines[name], case))
    return samples


def report(samples: dict[Case, dict[str, list[float]]]) -> None:
    print("Median ms a step; time over flashcomm's, below 1 where flashcomm loses; that ratio's range over the rounds")
    for case, times in samples.items():
        print(case)
        ours = statistics.median(times[PLUG_IN])
        for name, seconds in times.items():
            median = statistics.median(seconds)
            ratios = [theirs / mine for theirs, mine in zip(seconds, times[PLUG_IN], strict=True)]
            versus = "" if name == PLUG_IN else f"  {median / ours:5.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
            print(f"  {name:24} {1000 * median:8.1f}{versus}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--new-tokens", type=int, default=12, choices=range(2, 129 - PROMPT_TOKENS), metavar="N")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()

    # So that each step can be timed here.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engines = start_engines(args)
    cases = [*(Case(batch, PROMPT_TOKENS, args.new_tokens) for batch in args.batches), Case(1, PREFILL_TOKENS, 1)]
    measure(engines, [case._replace(new_tokens=min(case.new_tokens, 2)) for case in cases], 1)  # to warm up
    report(measure(engines, cases, args.rounds))


if __name__ == "__main__":
    main()
