"""An error that all ranks survive ends the request on all of them, and leaves the model usable."""

import contextlib
import gc
import os
import pickle
import resource
import signal
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import flashcomm
from model_pairs import pair
from ranks import World, c10d, new_group, on_hosts, shm, ucx
from tiny_models import assert_matches, tiny, token_ids
from traps import LENGTH, Trap, check_all_raise_and_go_on, trapped

ops = torch.ops.flashcomm
EVERY_BACK_END = shm(3) + ucx(3) + c10d(3) + on_hosts("011")
PAIRS = shm(2) + ucx(2) + c10d(2)


@pytest.mark.on(EVERY_BACK_END)
@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_an_error_on_one_rank_ends_generate_on_all_within_a_second(tp, error):
    whole, model = pair("llama", tp)
    for turn, where in enumerate(["streamer", "forward", "criterion", "processor", "end"]):
        assert check_all_raise_and_go_on(tp, whole, model, where, error, turn % tp.size) < 1


@pytest.mark.on(PAIRS)
@pytest.mark.parametrize("peer_is_in", ["forward", "its own code"])
def test_ctrl_c_while_generate_waits_for_a_peer(tp, peer_is_in):
    (whole, model), ids = pair("llama", tp), token_ids(1, 5)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.barrier()
    if tp.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(ids, **LENGTH)
        dist.barrier()
    else:
        stall = [dist.barrier]  # until rank 0 has raised
        if peer_is_in != "forward":
            stall.pop()()
        with (
            model.model.layers[1].register_forward_pre_hook(lambda *_: stall.pop()() if stall else None),
            pytest.raises(RuntimeError, match=r"rank 0 .*KeyboardInterrupt"),
        ):
            model.generate(ids, **LENGTH)
    assert torch.equal(model.generate(ids, **LENGTH), whole.generate(ids, **LENGTH))


@pytest.mark.on(EVERY_BACK_END)
def test_an_error_in_one_ranks_forward_pass(tp):
    (whole, model), ids = pair("llama", tp), token_ids(1, 4)
    for culprit in range(tp.size):
        positions = torch.arange(3 if tp.rank == culprit else 4)[None]
        with pytest.raises((RuntimeError, ValueError), match=r"differ|does not fit"):
            model(ids, position_ids=positions)
        assert_matches(model(ids).logits, whole(ids).logits)
        trap = Trap(1 if tp.rank == culprit else 0)
        with trapped(model, "forward", trap), pytest.raises(Exception, match="the client hung up"):
            model(ids)
        assert_matches(model(ids).logits, whole(ids).logits)


@pytest.mark.on(PAIRS)
def test_a_rank_that_tries_again_alone_is_not_paired_with_the_next_request(tp):
    whole, model = pair("llama", tp)
    with trapped(model, "forward", Trap(tp.rank)), pytest.raises(Exception, match="the client hung up"):
        model(token_ids(1, 4))
    with pytest.raises(RuntimeError, match="inputs differ between the ranks"):
        model(token_ids(1, 4, seed=tp.rank))
    assert_matches(model(token_ids(1, 4)).logits, whole(token_ids(1, 4)).logits)


@contextlib.contextmanager
def address_space(spare):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.on(PAIRS)
def test_a_batch_too_large_for_memory_and_then_a_small_one(tp):
    (whole, model), ids = pair("llama", tp, "off", vocab_size=300_000, hidden_size=9), token_ids(1, 4)
    expected, row = whole(ids).logits, torch.ones(1, 1 << 12)
    with address_space(spare=1 << 30):
        with pytest.raises((RuntimeError, MemoryError), match="alloc"):
            model(token_ids(8, 256))
        assert_matches(model(ids).logits, expected)
        with pytest.raises((RuntimeError, MemoryError), match="alloc"):
            ops.mm_all_reduce(row.t().repeat(32, 1), row, tp.name)
        assert ops.all_reduce(row, tp.name).unique().item() == tp.size


@pytest.mark.on(shm(2))
def test_a_failed_generate_keeps_no_weight_alive(tp):
    gc.disable()
    try:
        for where in ("streamer", "criterion"):
            model = pair("llama", tp)[1]
            weight = weakref.ref(model.lm_head.weight)
            with trapped(model, where, Trap(3 * tp.rank)) as options, pytest.raises(Exception, match="client hung up"):
                model.generate(token_ids(1, 3), **LENGTH, **options)
            del model
            assert weight() is None, where
    finally:
        gc.enable()


def break_group(group):
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        ops.all_reduce(torch.ones(1, 1, dtype=torch.long if dist.get_rank() else torch.float), group.group_name)
    for _ in range(2):  # later errors name the first cause too
        with pytest.raises(RuntimeError, match=r"rank 1 (raised an error|had failed).*int64"):
            ops.all_reduce(torch.ones(1, 1), group.group_name)


@pytest.mark.on(PAIRS)
@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen3_5_moe_text"])
def test_rebind_moves_a_model_off_a_destroyed_group(tp, family):
    old, whole, ids = dist.new_group(), tiny(family), token_ids(1, 5)
    model = flashcomm.parallelize(tiny(family), old, flashcomm.Config(fc1="on"))
    model.generate(ids, **LENGTH)
    break_group(old)
    dist.barrier()
    dist.destroy_process_group(old)
    del old
    assert flashcomm.rebind(model, tp.group) is model
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert torch.equal(each.generate(ids, **LENGTH), whole.generate(ids, **LENGTH))


@pytest.mark.on(PAIRS)
def test_rebind_moves_layers_off_a_broken_group(tp):
    torch.manual_seed(0)
    old, up, down, x = dist.new_group(), nn.Linear(5, 7), nn.Linear(7, 3), torch.randn(4, 5)
    column, row = (
        flashcomm.ColumnParallelLinear.from_linear(up, old),
        flashcomm.RowParallelLinear.from_linear(down, old),
    )
    block = torch.compile(nn.Sequential(column, row), fullgraph=True, backend="eager")
    assert_matches(block(x), down(up(x)))
    break_group(old)
    with pytest.raises(RuntimeError, match="broken"):
        block(x)
    flashcomm.rebind(row, tp.group)
    with pytest.raises(ValueError, match="rebind each part by itself"):
        flashcomm.rebind(block, tp.group)
    flashcomm.rebind(column, tp.group)
    assert_matches(block(x), down(up(x)))


@pytest.mark.on(shm(2))
def test_rebind_refuses_other_ranks_and_changes_nothing(tp):
    layer = flashcomm.RowParallelLinear(torch.ones(1, 1))
    alone = [dist.new_group([rank]) for rank in range(2)][tp.rank]
    with pytest.raises(ValueError, match=f"shards of rank {tp.rank} of 2, but in the new group it is rank 0 of 1"):
        flashcomm.rebind(layer, alone)
    with pytest.raises(ValueError, match="holds no parallel layer"):
        flashcomm.rebind(nn.Linear(1, 1))
    assert layer(torch.ones(1, 1)).item() == 2


_models = []


def load_model(backend):
    os.environ["FLASHCOMM_BACKEND"] = backend
    _models.append(flashcomm.parallelize(tiny("llama")))


def errors_of_generate():
    errors = []
    for _ in range(3):
        with pytest.raises(RuntimeError) as raised:
            _models[0].generate(token_ids(1, 3), **LENGTH)
        errors.append(str(raised.value))
    return errors


def test_later_requests_name_the_rank_that_died():
    with World(2) as world:
        world.run(load_model, "shm")
        world.processes[1].kill()
        world.pipes[0].send((errors_of_generate, (), {}))
        assert all("rank 1 died" in error for error in world.results([0], timeout=60)[0])


@pytest.mark.on(PAIRS)
def test_a_forked_child_is_refused_and_disturbs_nothing(tp):
    group = new_group()
    if (child := os.fork()) == 0:
        try:
            ops.all_reduce(torch.full((1, 1), 100.0), group)
        except RuntimeError as error:
            os._exit(0 if "is a fork of rank" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert ops.all_reduce(torch.full((1, 1), 2.0), group).item() == 4


def set_up_without(what):
    os.environ["FLASHCOMM_BACKEND"] = "shm"
    dist.barrier()
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1 and what == "threads":
            stack.enter_context(address_space(spare=1 << 20))
        elif dist.get_rank() == 1:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        try:
            flashcomm.warmup()
        except RuntimeError as error:
            return str(error)


@pytest.mark.parametrize(
    ("what", "cause"), [("files", "rank 1 has no free file"), ("threads", "cannot start a thread")]
)
def test_set_up_names_the_resource_that_ran_out(what, cause):
    with World(2) as world:
        for message in world.run(set_up_without, what):
            assert cause in message
