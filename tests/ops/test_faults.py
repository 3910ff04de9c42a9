"""When a rank dies, lags or disagrees, every other rank gets an error that says so."""

import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import flashcomm
from faulty_calls import check_ranks_that_disagree_all_see_both_calls, comparing_group, reduce_until_error
from namespaces import link_traffic
from ranks import World, c10d, new_group, shm, ucx
from soak import Requests, error_at_call, soak
from tiny_models import tiny

ops = torch.ops.flashcomm


def test_a_killed_peer_is_named_within_a_second():
    with World(3) as world:
        world.run(flashcomm.warmup)
        world.start(reduce_until_error)
        time.sleep(0.2)
        world.processes[1].kill()
        killed = time.monotonic()
        for message, raised in world.results([0, 2], timeout=30):
            assert "rank 1 died" in message
            assert raised - killed < 1


def reduce_unless_rank_2():
    return None if dist.get_rank() == 2 else reduce_until_error()


def test_a_peer_that_dies_while_both_wait_for_a_third():
    with World(3) as world:
        world.run(flashcomm.warmup)
        world.start(reduce_unless_rank_2)
        time.sleep(0.3)
        world.processes[1].kill()
        assert "rank 1 died or exited during mm_all_reduce" in world.results([0], timeout=30)[0][0]


@pytest.mark.parametrize("check", ["0", "1"])
def test_on_c10d_a_killed_peer_is_the_transports_error(check):
    with World(4) as world:
        world.run(os.putenv, "FLASHCOMM_BACKEND", "c10d")
        world.run(os.putenv, "FLASHCOMM_CHECK", check)
        world.run(flashcomm.warmup)
        world.start(reduce_until_error)
        time.sleep(0.2)
        world.processes[1].kill()
        assert all("gloo" in message for message, _ in world.results([0, 2, 3], timeout=30))


def set_up_group(backend, members):
    os.environ["FLASHCOMM_BACKEND"] = backend
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    flashcomm.warmup(group)
    return group.group_name


def sum_ones(groups):
    """In the group that `groups` names for this rank. Returns the sum or the error, and the time."""
    try:
        outcome = ops.all_reduce(torch.ones(1, 1), groups[dist.get_rank()]).item()
    except RuntimeError as error:
        outcome = str(error)
    return outcome, time.monotonic()


@pytest.mark.parametrize("backend", ["c10d", "shm"])
def test_a_death_reaches_a_rank_that_waits_in_another_group(backend):
    """In gloo's ring, rank 2 waits only for ranks 1 and 3, which have raised elsewhere and never come."""
    with World(4) as world:
        first = world.run(set_up_group, backend, [0, 1, 2, 3])[1]
        second = world.run(set_up_group, "c10d", [0, 1, 2, 3])[1]
        spare = world.run(set_up_group, "c10d", [1, 2, 3])
        world.processes[0].kill()
        killed = time.monotonic()
        outcomes = world.run_on([1, 2, 3], sum_ones, [None, first, second, first])
        assert "gloo lost its connection to rank 0" in outcomes[1][0]
        assert all(isinstance(error, str) and raised - killed < 1 for error, raised in outcomes), outcomes
        assert [total for total, _ in world.run_on([1, 2, 3], sum_ones, spare)] == [3, 3, 3]


_requests = []


def fail_a_request(backend):
    os.environ["FLASHCOMM_BACKEND"] = backend
    _requests.append(Requests(seed=0))
    with pytest.raises((MemoryError, RuntimeError)), error_at_call(5 if dist.get_rank() == 1 else -1, MemoryError):
        _requests[0].call()


def generate_unless_rank_2(groups):
    if dist.get_rank() == 2:
        return sum_ones(groups)[0]
    with pytest.raises(RuntimeError, match="rank 0"):
        _requests[0].call()


@pytest.mark.parametrize("backend", ["c10d", "shm"])
def test_a_death_is_passed_on_by_a_model_that_was_to_start_afresh(backend):
    with World(4) as world:
        groups = world.run(set_up_group, "c10d", [0, 1, 2, 3])
        world.run(fail_a_request, backend)
        time.sleep(0.5)  # until that fault has been looked into
        world.processes[0].kill()
        assert "connection to rank 0" in world.run_on([1, 2, 3], generate_unless_rank_2, groups)[1]


def outlast_rank_0(groups):
    """Rank 0 has little to multiply, so it exits while rank 1, which has just met a fault elsewhere, is in the call."""
    rank = dist.get_rank()
    x, w = torch.ones(1024, 2048), torch.ones(2048, 8192 if rank else 8)
    fail_a_request("c10d")
    product = ops.all_gather_mm(x, w, groups[rank], num_tokens=2048)
    if rank == 0:
        os._exit(0)
    return product.unique().tolist()


def test_a_peer_that_finishes_and_exits_does_not_fail_the_call():
    with World(2) as world:
        world.start(outlast_rank_0, world.run(set_up_group, "c10d", [0, 1]))
        assert world.results([1], timeout=60) == [[2048]]


def reduce_scatter_while_rank_1_is_stopped(group):
    """Rank 0 gets its sum and exits. Rank 2 comes late, and so has to wait until rank 1 runs again."""
    rank = dist.get_rank()
    if rank == 1:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGSTOP]).start()
    time.sleep(1 if rank == 2 else 0)
    total = ops.reduce_scatter(torch.ones(96, 64), group, 3)
    if rank == 0:
        os._exit(0)
    return total.unique().tolist()


@pytest.mark.slow
def test_a_stopped_peer_is_waited_for_after_another_has_finished_and_exited():
    with World(3) as world:
        world.start(reduce_scatter_while_rank_1_is_stopped, world.run(set_up_group, "c10d", [0, 1, 2])[1])
        world.processes[0].join(30)
        time.sleep(2)
        os.kill(world.processes[1].pid, signal.SIGCONT)
        assert world.results([1, 2], timeout=30) == [[3], [3]]


def await_megabytes(process, megabytes):
    """Until the host of `process` has received that many."""
    while link_traffic(process.pid).received < megabytes << 20:
        time.sleep(0.01)


def gather_megabytes(group, megabytes, then_exit=False):
    """Returns the sum of the gathered ones or the error, and the time."""
    x = torch.ones(megabytes, 1 << 18)
    time.sleep(0.3 * dist.get_rank())  # so that rank 0 asks for the others' data before its own fills the link
    try:
        outcome = ops.all_gather(x, group, num_tokens=megabytes * dist.get_world_size()).sum().item()
    except RuntimeError as error:
        outcome = str(error)
    if then_exit and dist.get_rank() == 0:
        os._exit(0)
    return outcome, time.monotonic()


def replace_group(name):
    dist.destroy_process_group(dist.distributed_c10d._resolve_process_group(name))
    time.sleep(0.3)  # until the destroyed group has been released
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    return ops.all_reduce(torch.ones(1, 1), alone.group_name).item()


@pytest.mark.slow
def test_a_death_in_the_middle_of_a_message_is_seen_and_the_survivor_goes_on():
    """gloo itself waits for such a message until its timeout."""
    with World(2, hosts="01") as world:
        group = world.run(set_up_group, "c10d", [0, 1])[1]
        world.network.slow_down_link_to(1, rate="40mbit", latency="50ms")
        world.start(gather_megabytes, group, 16)
        await_megabytes(world.processes[1], 10)  # gloo sends two halves, and only misses a death in the last
        world.processes[0].kill()
        killed = time.monotonic()
        [(error, raised)] = world.results([1], timeout=30)
        assert "gloo lost its connection to rank 0" in error
        assert raised - killed < 1
        assert world.run_on([1], replace_group, group) == [1]


@pytest.mark.slow
def test_the_last_rank_left_in_the_middle_of_a_message_does_not_wait_for_a_slow_link():
    with World(3, hosts="001") as world:
        group = world.run(set_up_group, "c10d", [0, 1, 2])[1]
        world.network.slow_down_link_to(1, rate="40mbit", latency="50ms")
        world.start(gather_megabytes, group, 16)
        await_megabytes(world.processes[2], 26)
        for process in world.processes[:2]:
            process.kill()
        killed = time.monotonic()
        [(error, raised)] = world.results([2], timeout=30)
        assert "gloo lost its connection to rank" in error
        assert raised - killed < 2


@pytest.mark.slow
def test_a_peer_that_finishes_and_exits_does_not_fail_a_rank_behind_a_slow_link():
    with World(3, hosts="001") as world:
        group = world.run(set_up_group, "c10d", [0, 1, 2])[1]
        world.network.slow_down_link_to(1, rate="40mbit", latency="50ms")
        world.start(gather_megabytes, group, 4, then_exit=True)
        assert [total for total, _ in world.results([1, 2], timeout=30)] == [12 << 18] * 2


def test_c10d_works_when_gloo_connects_lazily():
    with World(4) as world:
        world.run(os.putenv, "TORCH_GLOO_LAZY_INIT", "1")
        groups = world.run(set_up_group, "c10d", [0, 1, 2, 3])
        assert [total for total, _ in world.run_on([0, 1, 2, 3], sum_ones, groups)] == [4] * 4
        world.processes[0].kill()
        assert all("gloo" in error for error, _ in world.run_on([1, 2, 3], sum_ones, groups))


@pytest.mark.on(shm(3) + ucx(3) + c10d(3))
@pytest.mark.parametrize(
    ("odd_call", "shown"),
    [
        (("all_reduce", (9, 4), torch.float32), r"all_reduce\(9 rows"),
        (("all_reduce", (0, 4), torch.float32), r"all_reduce\(0 rows"),
        (("all_reduce", (4, 8), torch.float32), r"all_reduce\(4 rows, 8 columns"),
        (("all_reduce", (999, 999), torch.float32), r"all_reduce\(999 rows"),
        (("all_reduce", (8, 5), torch.float32), r"all_reduce\(8 rows, 5 columns"),
        (("all_reduce", (8, 4), torch.float16), r"all_reduce\(8 rows, 4 columns, float16"),
        (("reduce_scatter", (8, 4), torch.float32), r"reduce_scatter\(8 rows"),
    ],
)
def test_ranks_that_disagree_all_see_both_calls(tp, odd_call, shown):
    check_ranks_that_disagree_all_see_both_calls(tp, odd_call, shown)


def disagree_without_a_fault_board():
    """Where gloo connects lazily, the back end shares the program's connections."""
    os.environ["FLASHCOMM_BACKEND"] = "c10d"
    rank, first, second = dist.get_rank(), new_group(), new_group()
    with pytest.raises(RuntimeError, match=r"rank 0 called all_reduce\(4 rows.*rank 1 called all_reduce\(8 rows"):
        ops.all_reduce(torch.ones(4 + 4 * rank, 4), first)
    if rank == 1:
        with pytest.raises(TypeError, match="int64"):
            bare_op(dist.distributed_c10d._resolve_process_group(second))(wrong=True)
    with pytest.raises(RuntimeError, match=r"as call 1, but rank 1 called .* as call 2"):
        ops.all_reduce(torch.ones(2, 2), second)


def test_calls_are_compared_on_the_programs_own_connections_too():
    with World(2) as world:
        world.run(os.putenv, "TORCH_GLOO_LAZY_INIT", "1")
        world.run(disagree_without_a_fault_board)


def bare_op(group):
    return lambda wrong: ops.all_reduce(torch.ones(2, 2).to(torch.long if wrong else torch.float), group.group_name)


def layer(group):
    torch.manual_seed(0)
    row = flashcomm.RowParallelLinear.from_linear(nn.Linear(4, 2), group)
    return lambda wrong: row(torch.ones(2, 5 if wrong else 2))


def compiled_layer(group):
    torch.manual_seed(0)
    row = torch.compile(
        flashcomm.RowParallelLinear.from_linear(nn.Linear(4, 2), group), fullgraph=True, backend="eager"
    )
    return lambda wrong: row(torch.ones(2, 5 if wrong else 2))


def gather(group):
    ctx = flashcomm.build_context(4, group, config=flashcomm.Config(fc1="on"))
    return lambda wrong: flashcomm.gather_sequence(None if wrong else torch.ones(2), ctx)


def embedding(group, family="llama"):
    look_up = flashcomm.parallelize(tiny(family), group).get_input_embeddings()
    return lambda wrong: look_up(torch.tensor([[1, 10**6 if wrong else 2]]))


def scaled_embedding(group):
    return embedding(group, "gemma2")


def fail_on_rank_1(call, calls_again):
    if dist.get_rank() == 1:
        with pytest.raises(Exception, match=r"int64|last dimension|does not fit|NoneType|out of range"):
            call(wrong=True)
    if dist.get_rank() == 0 or calls_again:
        with pytest.raises(RuntimeError, match=r"rank 1 raised an error|ranks disagree"):
            call(wrong=False)
    dist.barrier()


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
@pytest.mark.parametrize("calls_again", [False, True])
@pytest.mark.parametrize("make", [bare_op, layer, compiled_layer, gather, embedding, scaled_embedding])
def test_an_error_on_one_rank_fails_its_peers(tp, make, calls_again):
    torch.compiler.reset()
    call = make(comparing_group(tp))
    with pytest.raises(Exception, match=r"int64|last dimension|does not fit|NoneType|out of range"):
        call(wrong=True)  # the same mistake on all ranks breaks nothing
    call(wrong=False)
    fail_on_rank_1(call, calls_again)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("make", [bare_op, layer])
def test_an_error_in_one_ranks_very_first_call(tp, make):
    fail_on_rank_1(make(dist.new_group()), calls_again=False)


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_an_error_in_a_local_layer_waits_for_nobody_and_puts_its_rank_a_call_ahead(tp):
    group = dist.new_group()
    if tp.rank == 1:
        with pytest.raises(ValueError, match="last dimension"):
            flashcomm.ColumnParallelLinear(torch.ones(2, 2), group=group)(torch.ones(1, 3))
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"as call 1, but rank 1 called .* as call 2"):
        ops.all_reduce(torch.ones(2, 2), group.group_name)


@pytest.mark.on(shm(2))
def test_a_peer_that_destroys_the_group_and_lives_on(tp):
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    flashcomm.warmup(group)
    if tp.rank == 1:
        dist.destroy_process_group(group)
        del group
    else:
        with pytest.raises(RuntimeError, match="rank 1 left the group"):
            ops.all_reduce(torch.ones(1, 1), group.group_name)
    dist.barrier()


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_a_slow_peer_is_waited_for_until_the_groups_timeout(tp):
    dist.barrier()
    group = new_group(timeout=datetime.timedelta(seconds=3))
    time.sleep(0.5 * tp.rank)
    assert ops.all_reduce(torch.ones(1, 1), group).item() == 2
    if tp.rank == 0:
        with pytest.raises(RuntimeError, match="timed out after 3000 ms waiting for rank 1"):
            ops.all_reduce(torch.ones(1, 1), group)
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"broken.*timed out"):
        ops.all_reduce(torch.ones(1, 1), group)


def sum_of_ones():
    return ops.all_reduce(torch.ones(1, 1), dist.group.WORLD.group_name).item()


@pytest.mark.slow
def test_a_stopped_peer_is_waited_for_in_set_up_and_in_an_op():
    with World(3) as world:
        world.run(dist.barrier)
        for _ in range(2):
            os.kill(world.processes[1].pid, signal.SIGSTOP)
            world.start(sum_of_ones)
            time.sleep(1.2)
            os.kill(world.processes[1].pid, signal.SIGCONT)
            assert world.results() == [3] * 3


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("is_set_up", [False, True])
def test_ctrl_c_ends_a_wait(tp, is_set_up):
    group = new_group() if is_set_up else dist.new_group().group_name
    if tp.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ops.all_reduce(torch.ones(1, 1), group)
    dist.barrier()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"rank 0 failed.*KeyboardInterrupt"):
            ops.all_reduce(torch.ones(1, 1), group)


@pytest.mark.slow
def test_a_short_soak():
    soak(calls=6_000, requests=18, changes=36, kills=3, sizes=(2, 3, 5))
