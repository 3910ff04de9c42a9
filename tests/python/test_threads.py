"""A group serves one thread at a time."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

from ranks import c10d, new_group, shm

ops = torch.ops.flashcomm


@pytest.mark.on(shm(2) + c10d(2))
def test_two_threads_in_a_group_at_once_fail_every_call(tp):
    group, cause = new_group(), "two threads of rank 0 used the group at once"
    if tp.rank == 1:
        dist.barrier()  # until then rank 0's first call cannot end, so its second is sure to overlap
        with pytest.raises(RuntimeError, match=cause if tp.backend == "shm" else "gloo"):
            ops.all_reduce(torch.ones(1, 1), group)
        return
    with ThreadPoolExecutor(2) as workers:
        calls = [workers.submit(ops.all_reduce, torch.ones(1, 1), group) for _ in range(2)]
        wait(calls, timeout=60, return_when=FIRST_COMPLETED)
        dist.barrier()
    errors = [call.exception() for call in calls]
    assert [type(error) for error in errors] == [RuntimeError] * 2
    assert cause in str(errors)


@pytest.mark.on(shm(2) + c10d(2))
def test_two_threads_with_a_group_each(tp):
    def sums(group, value):
        return {ops.all_reduce(torch.full((4, 4), value), group).unique().item() for _ in range(100)}

    with ThreadPoolExecutor(2) as workers:
        assert list(workers.map(sums, [new_group(), new_group()], [1.0, 100.0])) == [{2}, {200}]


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
