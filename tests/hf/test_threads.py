"""Calls that take turns work from any thread."""

import asyncio
import random
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

from model_pairs import pair
from ranks import c10d, new_group, shm, ucx
from tiny_models import token_ids

ops = torch.ops.flashcomm


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_two_threads_in_a_group_at_once_fail_every_call(tp):
    group, cause = new_group(), "two threads of rank 0 used the group at once"
    if tp.rank == 1:
        dist.barrier()  # until then rank 0's first call cannot end, so its second is sure to overlap
        with pytest.raises(RuntimeError, match=cause):
            ops.all_reduce(torch.ones(1, 1), group)
        return
    with ThreadPoolExecutor(2) as workers:
        calls = [workers.submit(ops.all_reduce, torch.ones(1, 1), group) for _ in range(2)]
        wait(calls, timeout=60, return_when=FIRST_COMPLETED)
        dist.barrier()
    errors = [call.exception() for call in calls]
    assert [type(error) for error in errors] == [RuntimeError] * 2
    assert cause in str(errors)


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_two_threads_with_a_group_each(tp):
    def sums(group, value):
        return {ops.all_reduce(torch.full((4, 4), value), group).unique().item() for _ in range(100)}

    with ThreadPoolExecutor(2) as workers:
        assert list(workers.map(sums, [new_group(), new_group()], [1.0, 100.0])) == [{2}, {200}]


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
@pytest.mark.parametrize("threaded_ranks", [[0], [0, 1]], ids=str)
def test_a_thread_for_each_request(tp, threaded_ranks):
    for _ in range(50):
        with ThreadPoolExecutor(1) as worker:
            call = (lambda *args: worker.submit(tp.op, *args).result()) if tp.rank in threaded_ranks else tp.op
            assert call("all_reduce", torch.ones(1, 1)).item() == call("all_reduce", torch.ones(1, 1)).item() == 2


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_calls_take_turns_on_pooled_threads_in_any_order(tp):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as third:
        rng = random.Random(tp.rank)
        for value in range(30):
            call = rng.choice([first, second, third]).submit(tp.op, "all_reduce", torch.full((1, 1), float(value)))
            assert call.result().item() == 2 * value

    async def serve():
        return [(await asyncio.to_thread(tp.op, "all_reduce", torch.ones(1, 1))).item() for _ in range(30)]

    assert asyncio.run(serve()) == [2] * 30
    assert tp.gather(tp.rank) == [0, 1]


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_generate_calls_that_overlap_take_turns(tp):
    (whole, model), ids = pair("llama", tp), token_ids(1, 4)
    with ThreadPoolExecutor(3) as workers:
        calls = [workers.submit(model.generate, ids, max_new_tokens=4) for _ in range(6)]
    assert [call.result().tolist() for call in calls] == [whole.generate(ids, max_new_tokens=4).tolist()] * 6
