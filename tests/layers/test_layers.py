import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import flashcomm
from blocks import Block
from flashcomm import ColumnParallelLinear, Config, RowParallelLinear, build_context, shard_sequence
from ranks import c10d, shm, subgroups
from reference import poison_allocator, randn, share_of


@pytest.mark.on(shm(1, 3, 4) + c10d(3) + subgroups("shm")[:1])
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_block_equals_the_unsharded_one(tp, fc1):
    for fusion, align in [("on", 1), ("off", 1), ("auto", 16)]:
        block = Block(tp.group, Config(fc1=fc1, fusion=fusion, align=align))
        for shape in [(0,), (1,), (2,), (3,), (16,), (2, 3), (3, 0), (3, 43)]:
            x = randn(*shape, 24, seed=1)
            poison_allocator(24, 48, 24 * 16)
            assert_close(block(x), block.expected(x))


@pytest.mark.on(shm(3))
def test_fewer_features_than_ranks(tp):
    for fc1 in ("on", "off"):
        block, x = Block(None, Config(fc1=fc1), inner=2), randn(2, 3, 24, seed=1)
        assert_close(block(x), block.expected(x))


@pytest.mark.on(shm(2))
def test_no_context_means_plain_tensor_parallelism(tp):
    block, x = Block(None, Config(fc1="on")), randn(2, 3, 24, seed=1)
    assert_close(x + block.down(block.up(x).relu()), block.expected(x))


@pytest.mark.on(shm(3))
def test_reduce_modes_of_a_layer_built_from_a_shard(tp):
    weight, bias, x = randn(7, 9, seed=0), randn(7, seed=1), randn(2, 4, 9, seed=2)
    expected, sizes = x @ weight.t() + bias, [5, 0, 4]
    my_weight, my_x = weight.split(sizes, 1)[tp.rank], x.split(sizes, 2)[tp.rank]
    ctx = build_context((2, 4), config=Config(fc1="on"))
    for fusion in ("on", "off"):
        layer = RowParallelLinear(my_weight, bias, shard_sizes=sizes, config=Config(fusion=fusion))
        assert_close(layer(my_x), expected)
        assert_close(layer(my_x, ctx), share_of(expected.flatten(0, 1), tp.rank, 3))
        assert flashcomm.explain(layer, ctx).routes[""].fused == (fusion == "on")
    partial = RowParallelLinear(my_weight, bias, reduce=False)(my_x, ctx)
    dist.all_reduce(partial)
    assert_close(partial, expected)


@pytest.mark.on(shm(3))
def test_gather_output(tp):
    torch.manual_seed(0)
    linear, x = nn.Linear(6, 11), randn(2, 4, 6, seed=0)
    layer = ColumnParallelLinear.from_linear(linear, gather_output=True)
    ctx = build_context((2, 4), config=Config(fc1="on"))
    assert_close(layer(x), linear(x))
    assert_close(layer(shard_sequence(x, ctx), ctx), linear(x))


@pytest.mark.on(shm(2))
def test_weights_are_a_real_share_and_never_go_stale(tp):
    torch.manual_seed(0)
    layer = RowParallelLinear.from_linear(nn.Linear(8, 3, bias=False))
    assert layer.weight.untyped_storage().nbytes() == 3 * 4 * 4
    layer(torch.ones(1, 4))
    layer.load_state_dict({"weight": torch.ones(3, 4)})
    assert (copy.deepcopy(layer).bfloat16()(torch.ones(1, 4).bfloat16()) == 8).all()


@pytest.mark.on(shm(2))
def test_mistakes_are_named(tp):
    torch.manual_seed(0)

    class Adapted(nn.Linear):
        pass

    row, column = RowParallelLinear(torch.ones(3, 4)), ColumnParallelLinear(torch.ones(3, 4))
    on = Config(fc1="on")
    mistakes = {
        "from_linear": lambda: RowParallelLinear(nn.Linear(2, 2)),
        "Adapted, not a plain Linear": lambda: RowParallelLinear.from_linear(Adapted(2, 2)),
        "add up to 4": lambda: RowParallelLinear.from_linear(nn.Linear(4, 2), shard_sizes=[1, 1]),
        r"bias must be \[3\]": lambda: RowParallelLinear(torch.ones(3, 4), torch.ones(4)),
        "last dimension must be 4": lambda: row(torch.ones(2, 8)),
        r"tokens of shape \[6\]": lambda: row(torch.ones(2, 4), build_context(6, config=on)),
        "each rank holds 3 rows": lambda: column(torch.ones(6, 4), build_context(6, config=on)),
        "context is for group": lambda: row(torch.ones(6, 4), build_context(6, dist.new_group(), config=on)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


@pytest.mark.on(c10d(2))
def test_auto_fuses_only_where_chunks_can_pay(tp):
    def route(tokens, **keywords):
        call = flashcomm.explain("mm_all_reduce", torch.ones(tokens, 8), torch.ones(8, 1024), tp.group, **keywords)
        assert call.routes["mm_all_reduce"].reason in str(call)
        return call.routes["mm_all_reduce"]

    assert (route(40).fused, route(256).fused) == (False, True)
    assert (route(40, fusion="on").fused, route(256, fusion="off").fused) == (True, False)
    assert "FLASHCOMM_BACKEND is c10d" in route(1).backend_reason


@pytest.mark.on(shm(2))
def test_one_rank_may_ask_explain_alone(tp):
    group = dist.new_group()
    if tp.rank == 0:
        assert "expected" in str(flashcomm.explain("all_gather", torch.ones(2, 2), group=group, num_tokens=3))
    flashcomm.warmup(group)
    assert "back end shm: all ranks share memory" in str(flashcomm.explain("all_reduce", torch.ones(2, 2), group=group))
