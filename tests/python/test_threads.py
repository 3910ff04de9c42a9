"""A group serves one thread at a time."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ranks import World, c10d, new_group, shm

ops = torch.ops.flashcomm


def two_threads():
    group = new_group()

    def work(value):
        for _ in range(200):
            assert ops.all_reduce(torch.full((4, 4), value), group).eq(2 * value).all(), "mixed data"

    # The first thread to use the group is the same one on both ranks; past that they race.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(work, 1.0).result()
        dist.barrier()  # a rank that raced ahead would break the group under a peer's last call
        return [repr(job.exception()) for job in [first.submit(work, 1.0), second.submit(work, 100.0)]]


@pytest.mark.parametrize("backend", ["shm", "c10d"])
def test_two_threads_get_right_results_or_a_clear_error(backend):
    with World(2) as world:
        world.run(os.putenv, "FLASHCOMM_BACKEND", backend)
        for _ in range(10):
            world.start(two_threads)
            outcomes = [outcome for rank in world.results(timeout=60) for outcome in rank]
            assert all(outcome == "None" or "RuntimeError" in outcome for outcome in outcomes), outcomes
            assert any("thread" in outcome for outcome in outcomes) or set(outcomes) == {"None"}, outcomes


@pytest.mark.on(shm(2) + c10d(2))
@pytest.mark.parametrize("threaded_ranks", [[0], [0, 1]], ids=str)
def test_a_thread_for_each_request(tp, threaded_ranks):
    for _ in range(50):
        with ThreadPoolExecutor(1) as worker:
            call = (lambda *args: worker.submit(tp.op, *args).result()) if tp.rank in threaded_ranks else tp.op
            assert call("all_reduce", torch.ones(1, 1)).item() == call("all_reduce", torch.ones(1, 1)).item() == 2


@pytest.mark.on(c10d(2))
def test_c10d_refuses_a_second_live_worker(tp):
    group = new_group()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(ops.all_reduce, torch.ones(1, 1), group).result()
        with pytest.raises(RuntimeError, match="a second worker thread"):
            second.submit(ops.all_reduce, torch.ones(1, 1), group).result()


@pytest.mark.on(shm(2))
def test_threads_that_take_turns_in_different_orders(tp):
    group, workers = new_group(), [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
    for worker in workers:
        worker.submit(ops.all_reduce, torch.ones(1, 1), group).result()
    with pytest.raises(RuntimeError, match=r"from the thread of call 1, but .* from the thread of call 2"):
        workers[tp.rank].submit(ops.all_reduce, torch.ones(1, 1), group).result()
