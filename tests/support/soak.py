"""Mixed calls and whole `generate` calls, all checked, with stalls, errors, kills and odd ranks at random moments.

`make soak` runs it in full.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import time

import torch
import torch.distributed as dist

import flashcomm
from odd_rank import run_trials
from ranks import World, new_group
from reference import share_of
from tiny_models import tiny, token_ids

ops = torch.ops.flashcomm
OPS = ["all_reduce", "reduce_scatter", "all_gather", "mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"]
OPS += ["all_reduce_", "all_reduce_norm", "mm_all_reduce_norm"]
BACKENDS = ("shm", "ucx", "c10d")
EPS = 0.5


def draw_case(rng, rank, size):
    """An op's arguments, and its result by float64. The numbers are small and whole, so sums are exact in any type."""
    name, dtype = rng.choice(OPS), rng.choice([torch.float32, torch.bfloat16, torch.float16])
    tokens, n = (rng.randint(300, 1200), 1031) if rng.random() < 0.01 else (rng.randint(0, 40), rng.randint(1, 96))
    k, align = rng.randint(1, 9), rng.choice([1, 1, 2, 16])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    xs, ws, bias, residual = (
        torch.randint(-1, 2, shape, generator=generator).double()
        for shape in [(size, tokens, k if "mm" in name else n), (size, k, n), (n,), (tokens, n)]
    )
    keywords = {"bias": bias.to(dtype), "fusion": rng.choice(["on", "off"])} if "mm" in name else {}
    if "gather" in name:
        x, expected = share_of(xs[0], rank, size, align), xs[0] @ ws[rank] + bias if "mm" in name else xs[0]
        keywords["num_tokens"] = tokens
    else:
        x, expected = xs[rank], (xs @ ws).sum(0) + bias if "mm" in name else xs.sum(0)
    if "scatter" in name:
        expected = share_of(expected, rank, size, align)
        keywords |= {"group_size": size, "align": align}
    tensors = [x, ws[rank]] if "mm" in name else [x]
    if "norm" in name:
        tensors, expected, keywords["eps"] = [*tensors, residual, bias], expected + residual, EPS
    return name, [tensor.to(dtype) for tensor in tensors], keywords, expected.to(dtype)


def checked_call(name, tensors, keywords, expected, group):
    op = getattr(ops, name).default
    if name == "all_reduce_":
        op(got := tensors[0].clone(), group)
    elif "norm" in name:
        (normed, got), sums = op(*tensors, group, **keywords), expected.double()
        wanted = sums * (sums.square().mean(1, keepdim=True) + EPS).rsqrt() * tensors[-1]
        assert torch.allclose(normed.double(), wanted, rtol=4 * torch.finfo(got.dtype).eps), f"{name}'s norm is wrong"
    else:
        got = op(*tensors, group, **keywords)
    assert torch.equal(got, expected), f"{name} is wrong for {tensors[0].shape}"


class Caller:
    def __init__(self, seed, cases):
        self.shared_rng, self.own_rng = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        self.cases = [draw_case(self.shared_rng, dist.get_rank(), dist.get_world_size()) for _ in range(cases)]

    def call(self, group):
        case = self.shared_rng.choice(self.cases)
        if self.own_rng.random() < 0.002:  # peers then spin, yield or sleep, by the length of the stall
            time.sleep(10 ** self.own_rng.uniform(-5, -1.5))
        if self.shared_rng.random() < 0.002:  # a mistake that all ranks make breaks nothing
            with contextlib.suppress(TypeError, ValueError):
                ops.all_reduce(torch.ones(1, 1, dtype=torch.long), group)
        checked_call(*case, group)


def make_calls(seed, count):
    caller = Caller(seed, 300)
    for _ in range(count):
        caller.call(dist.group.WORLD.group_name)


class Requests:
    """A model, some `generate` calls, and the tokens that the unsharded model gives for each."""

    def __init__(self, seed, group=None):
        self.rng, whole = random.Random(seed), tiny("llama", eos_token_id=None)
        config = flashcomm.Config(fc1=self.rng.choice(["on", "off"]))
        self.model = flashcomm.parallelize(tiny("llama", eos_token_id=None), group, config)
        calls = [
            {"input_ids": token_ids(batch, length), "max_new_tokens": 4, "num_beams": beams}
            for batch, length, beams in [(1, 5, 1), (2, 3, 1), (1, 7, 2)]
        ]
        self.cases = [(call, whole.generate(**call)) for call in calls]

    def call(self, _group=None):
        call, expected = self.rng.choice(self.cases)
        assert torch.equal(self.model.generate(**call), expected)


@contextlib.contextmanager
def error_at_call(count, error):
    """Raises `error`, or sends Ctrl-C, on the way into the `count`th module, processor or criterion from now."""

    def watch(frame, event, _):
        nonlocal count
        is_ours = frame.f_globals.get("__name__", "").startswith(("torch.nn", "transformers", "flashcomm"))
        if event == "call" and is_ours and frame.f_code.co_name in ("forward", "__call__"):
            count -= 1
            if count == 0:
                raised.append(time.monotonic())
                if error is not KeyboardInterrupt:
                    raise error("injected")
                signal.raise_signal(signal.SIGINT)

    raised = []
    sys.setprofile(watch)
    try:
        yield raised
    finally:
        sys.setprofile(None)


def generate_with_errors(seed, count):
    """Returns, for each call that met an error, how long the last rank took to raise."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    requests, rng, size, delays = Requests(seed), random.Random(seed), dist.get_world_size(), []
    for _ in range(count):
        culprits = rng.sample(range(size), rng.choice([1, 1, 1, 2]))
        plans = {rank: (rng.randint(1, 80), rng.choice([MemoryError, KeyboardInterrupt])) for rank in culprits}
        ended = None
        try:
            with error_at_call(*plans.get(dist.get_rank(), (-1, None))) as raised:
                requests.call()
        except (MemoryError, KeyboardInterrupt, RuntimeError) as error:
            ended = time.monotonic(), repr(error)
        reports = [None] * size
        dist.all_gather_object(reports, (raised, ended))
        starts, ends = [at for each, _ in reports for at in each], [each for _, each in reports]
        assert all(ends) if starts else not any(ends), reports
        if starts:
            assert all("MemoryError" in text or "KeyboardInterrupt" in text for _, text in ends), ends
            delays.append(max(ends)[0] - min(starts))
    requests.call()
    return delays


_prepared = []


def prepare_for_a_kill(seed, during):
    if during == "generate":
        _prepared[:] = Requests(seed), [None]
    else:
        groups = [dist.new_group().group_name if during == "set-up" else new_group() for _ in range(4)]
        _prepared[:] = Caller(seed, 12), groups
    dist.barrier()


def call_until_error():
    """A group that is not set up yet is set up by its first call, where a kill is then likely to land."""
    caller, groups = _prepared
    try:
        for group in itertools.chain(*([group] * 5 for group in groups), itertools.cycle(groups)):
            caller.call(group)
    except RuntimeError as error:
        return str(error), time.monotonic()


@contextlib.contextmanager
def world_on(backend, size):
    with World(size) as world:
        world.run(os.putenv, "FLASHCOMM_BACKEND", backend)
        yield world


def kill_one(rng, backend, size, during):
    """Returns how long the last survivor took to raise."""
    victim = rng.randrange(size)
    with world_on(backend, size) as world:
        world.run(prepare_for_a_kill, rng.getrandbits(32), during)
        world.start(call_until_error)
        time.sleep(rng.uniform(0, 0.004 * size * size))
        world.processes[victim].kill()
        killed = time.monotonic()
        messages, times = zip(*world.results(set(range(size)) - {victim}, timeout=30), strict=True)
    for message in messages:
        assert f"rank {victim} died" in message or (backend == "c10d" and "gloo" in message), (victim, messages)
    return max(times) - killed


def our_files():
    return {name for name in os.listdir("/dev/shm") if name.startswith("flashcomm")}


def report(what, delays):
    median, most = statistics.median(delays), max(delays)
    print(f"{len(delays)} {what}: all raised after a median of {median * 1e3:.0f} ms, and {most * 1e3:.0f} ms at most")
    assert most < 1


def soak(calls, requests, changes, kills, seed=0, sizes=range(2, 9), backends=BACKENDS):
    """The counts are for each back end. The slower ones make a tenth of the `calls`."""
    rng, files = random.Random(seed), our_files()
    for backend in backends:
        delays, share = [], -(-calls // len(sizes) // (1 if backend == "shm" else 10))
        for size in sizes:
            with world_on(backend, size) as world:
                world.start(make_calls, rng.getrandbits(32), share)
                world.results(timeout=3600)
                world.start(generate_with_errors, rng.getrandbits(32), -(-requests // len(sizes)))
                delays += world.results(timeout=3600)[0]
                world.start(run_trials, rng.getrandbits(32), -(-changes // len(sizes)))
                outcomes = dict(world.results(timeout=3600)[0])
            print(f"{backend} on {size} ranks: {share} calls, all right; with one odd rank, {outcomes}", flush=True)
        report(f"errors in generate on {backend}", delays)
        moments = itertools.islice(itertools.cycle(["set-up", "calls", "generate"]), kills)
        report(f"kills on {backend}", [kill_one(rng, backend, rng.choice(sizes), during) for during in moments])
    assert our_files() <= files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=700)
    parser.add_argument("--changes", type=int, default=700)
    parser.add_argument("--kills", type=int, default=66)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=range(2, 9))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    soak(**vars(parser.parse_args()))
