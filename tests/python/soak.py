"""Mixed calls with random stalls, every result checked, and kills at random moments. `make soak` runs it in full."""

import argparse
import itertools
import os
import random
import statistics
import time

import torch
import torch.distributed as dist

from ranks import World, new_group
from reference import share_of

ops = torch.ops.flashcomm
OPS = ["all_reduce", "reduce_scatter", "all_gather", "mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"]


def draw_case(rng, rank, size):
    """An op's arguments, and its result by float64. The numbers are small and whole, so exact in every type."""
    name, dtype = rng.choice(OPS), rng.choice([torch.float32, torch.bfloat16, torch.float16])
    tokens, n = (rng.randint(300, 1200), 1031) if rng.random() < 0.01 else (rng.randint(0, 40), rng.randint(1, 96))
    k, align = rng.randint(1, 9), rng.choice([1, 1, 2, 16])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    xs, ws, bias = (
        torch.randint(-1, 2, shape, generator=generator).double()
        for shape in [(size, tokens, k if "mm" in name else n), (size, k, n), (n,)]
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
    tensors = [x.to(dtype), ws[rank].to(dtype)] if "mm" in name else [x.to(dtype)]
    return getattr(ops, name).default, tensors, keywords, expected.to(dtype)


class Caller:
    def __init__(self, seed, cases):
        self.shared_rng, self.own_rng = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        self.cases = [draw_case(self.shared_rng, dist.get_rank(), dist.get_world_size()) for _ in range(cases)]

    def call(self, group):
        op, tensors, keywords, expected = self.shared_rng.choice(self.cases)
        if self.own_rng.random() < 0.002:  # peers then spin, yield or sleep, by the length of the stall
            time.sleep(10 ** self.own_rng.uniform(-5, -1.5))
        assert torch.equal(op(*tensors, group, **keywords), expected), f"{op} is wrong for {tensors[0].shape}"


def make_calls(seed, count):
    caller = Caller(seed, 300)
    for _ in range(count):
        caller.call(dist.group.WORLD.group_name)


_prepared = []


def prepare_for_a_kill(seed, set_up):
    _prepared[:] = Caller(seed, 12), [new_group() if set_up else dist.new_group().group_name for _ in range(4)]
    dist.barrier()


def call_until_error():
    """A group that is not set up yet is set up by its first call, where a kill is then likely to land."""
    caller, groups = _prepared
    try:
        for group in itertools.chain(*([group] * 5 for group in groups), itertools.cycle(groups)):
            caller.call(group)
    except RuntimeError as error:
        return str(error), time.monotonic()


def kill_one(rng, sizes):
    """Returns how long the last survivor took to raise, and whether any did so in set-up."""
    size = rng.choice(sizes)
    victim = rng.randrange(size)
    with World(size) as world:
        world.run(prepare_for_a_kill, rng.getrandbits(32), set_up=rng.random() < 0.5)
        world.start(call_until_error)
        time.sleep(rng.uniform(0, 0.004 * size * size))
        world.processes[victim].kill()
        killed = time.monotonic()
        messages, times = zip(*world.results(set(range(size)) - {victim}, timeout=30), strict=True)
    assert all(f"rank {victim} died" in message for message in messages), (victim, messages)
    assert max(times) - killed < 1, max(times) - killed
    return max(times) - killed, any("set-up" in message for message in messages)


def soak(calls, kills, seed=0, sizes=range(2, 9)):
    rng, files = random.Random(seed), set(os.listdir("/dev/shm"))
    for size in sizes:
        share = -(-calls // len(sizes))
        with World(size) as world:
            world.start(make_calls, rng.getrandbits(32), share)
            world.results(timeout=3600)
        print(f"{share} calls on {size} ranks: all right", flush=True)
    delays, in_set_up = zip(*(kill_one(rng, sizes) for _ in range(kills)), strict=True)
    assert set(os.listdir("/dev/shm")) <= files
    print(
        f"{kills} kills, {sum(in_set_up)} of them met in set-up: the last survivor raised after a median of "
        f"{statistics.median(delays) * 1e3:.0f} ms, and {max(delays) * 1e3:.0f} ms at most"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    soak(**vars(parser.parse_args()))
