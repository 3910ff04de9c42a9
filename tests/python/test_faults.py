"""When a rank dies, lags or disagrees, every other rank gets an error that says so."""

import datetime
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import flashcomm
from ranks import World, c10d, shm

ops = torch.ops.flashcomm


def new_group(**options):
    group = dist.new_group(**options)
    flashcomm.warmup(group)
    return group.group_name


def reduce_until_error():
    try:
        while True:
            ops.mm_all_reduce(torch.ones(4, 8), torch.ones(8, 16), dist.group.WORLD.group_name)
    except RuntimeError as error:
        return str(error)


def test_a_killed_peer_is_named():
    with World(3) as world:
        world.run(flashcomm.warmup)
        world.start(reduce_until_error)
        time.sleep(0.2)
        world.processes[1].kill()
        assert all("rank 1 died" in message for message in world.results([0, 2], timeout=30))


@pytest.mark.on(shm(3))
@pytest.mark.parametrize(
    ("odd_call", "shown"),
    [
        (("all_reduce", (9, 4), torch.float32), r"all_reduce\(9 rows"),
        (("all_reduce", (0, 4), torch.float32), r"all_reduce\(0 rows"),
        (("all_reduce", (8, 5), torch.float32), r"all_reduce\(8 rows, 5 columns"),
        (("all_reduce", (8, 4), torch.float16), r"all_reduce\(8 rows, 4 columns, float16"),
        (("reduce_scatter", (8, 4), torch.float32), r"reduce_scatter\(8 rows"),
    ],
)
def test_ranks_that_disagree_all_see_both_calls(place, odd_call, shown):
    group = new_group()
    name, shape, dtype = odd_call if place.rank == 1 else ("all_reduce", (8, 4), torch.float32)
    with pytest.raises(RuntimeError, match=rf"rank 0 called all_reduce\(8 rows, 4 columns, float32.*1 called {shown}"):
        getattr(ops, name)(torch.ones(shape, dtype=dtype), group, *[3][: "scatter" in name])
    dist.barrier()
    with pytest.raises(RuntimeError, match="group is broken"):
        ops.all_reduce(torch.ones(1, 1), group)
    assert ops.all_reduce(torch.ones(1, 1), new_group()).item() == 3


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("calls_again", [False, True])
def test_an_error_on_one_rank_fails_its_peers(place, calls_again):
    group = new_group()
    if place.rank == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 raised an error|as call 1, but rank 1 .* as call 2"):
            ops.all_reduce(torch.ones(2, 2), group)
    else:
        with pytest.raises(TypeError, match="int64"):
            ops.all_reduce(torch.ones(2, 2).long(), group)
        if calls_again:
            with pytest.raises(RuntimeError, match=r"disagree|broken"):
                ops.all_reduce(torch.ones(2, 2), group)
    dist.barrier()


@pytest.mark.on(shm(2))
def test_a_slow_peer_is_waited_for_until_the_groups_timeout(place):
    dist.barrier()
    group = new_group(timeout=datetime.timedelta(seconds=3))
    time.sleep(0.5 * place.rank)
    assert ops.all_reduce(torch.ones(1, 1), group).item() == 2
    if place.rank == 0:
        with pytest.raises(RuntimeError, match="timed out after 3000 ms waiting for rank 1"):
            ops.all_reduce(torch.ones(1, 1), group)
    dist.barrier()


@pytest.mark.on(shm(2))
def test_ctrl_c_ends_a_wait(place):
    group = new_group()
    if place.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ops.all_reduce(torch.ones(1, 1), group)
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"broken.*rank 0 failed.*KeyboardInterrupt"):
        ops.all_reduce(torch.ones(1, 1), group)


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
def test_a_thread_for_each_request(place, threaded_ranks):
    for _ in range(50):
        with ThreadPoolExecutor(1) as worker:
            call = (lambda *args: worker.submit(place.op, *args).result()) if place.rank in threaded_ranks else place.op
            assert call("all_reduce", torch.ones(1, 1)).item() == call("all_reduce", torch.ones(1, 1)).item() == 2


@pytest.mark.on(c10d(2))
def test_c10d_refuses_a_second_live_worker(place):
    group = new_group()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(ops.all_reduce, torch.ones(1, 1), group).result()
        with pytest.raises(RuntimeError, match="a second worker thread"):
            second.submit(ops.all_reduce, torch.ones(1, 1), group).result()


@pytest.mark.on(shm(2))
def test_threads_that_take_turns_in_different_orders(place):
    group, workers = new_group(), [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
    for worker in workers:
        worker.submit(ops.all_reduce, torch.ones(1, 1), group).result()
    with pytest.raises(RuntimeError, match=r"from the thread of call 1, but .* from the thread of call 2"):
        workers[place.rank].submit(ops.all_reduce, torch.ones(1, 1), group).result()


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    ("settings", "message"), [(["shm", "c10d"], "'shm' on rank 0 but 'c10d' on rank 1"), (["mpi", "MPI"], "must be one of")]
)
def test_a_wrong_back_end_setting_is_an_error_on_all_ranks(place, settings, message):
    os.environ["FLASHCOMM_BACKEND"] = settings[place.rank]
    with pytest.raises((RuntimeError, ValueError), match=message):
        new_group()


def reuse_the_default_name(folder):
    rank = dist.get_rank()
    assert ops.all_reduce(torch.ones(1, 1), "0").item() == 3
    dist.destroy_process_group()
    if rank < 2:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
        assert ops.all_reduce(torch.ones(1, 1), "0").item() == 2


def test_a_new_group_under_an_old_name(tmp_path):
    with World(3) as world:
        world.run(reuse_the_default_name, tmp_path)
