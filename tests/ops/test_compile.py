"""The ops, layers and models under torch.compile and torch.export."""

import copy
import operator
import os

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

import flashcomm
from blocks import Block
from flashcomm import Config, RowParallelLinear
from ranks import World, shm
from reference import randn, share_of
from tiny_models import assert_matches, tiny, token_ids

ops = torch.ops.flashcomm


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A graph cached by an earlier build must not stand in for the compiler."""
    return str(tmp_path_factory.mktemp("inductor"))


def compile_afresh(function, cache, backend="inductor"):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, backend=counter), counter


def ops_run_by(function):
    with torch.profiler.profile() as profile:
        function()
    names = [event.name.removeprefix("flashcomm::") for event in profile.events() if "flashcomm::" in event.name]
    return [name for name in names if not name.startswith("_")]


@pytest.mark.slow
@pytest.mark.on(shm(3))
def test_opcheck(tp):
    x, w, bias = randn(7, 5, seed=tp.rank), randn(9, 5, seed=1).t(), randn(9, seed=2)
    int8 = {"x_scale": torch.ones(7), "w_scale": torch.ones(9), "out_dtype": torch.float16}
    for name, tensors, keywords in [
        ("mm_reduce_scatter", (x, w), {"bias": bias, "align": 2}),
        ("mm_all_reduce", (x, w), {"bias": bias, "shard_sizes": [5] * tp.size}),
        ("mm_all_reduce", (x.char(), w.char()), int8),
        ("all_gather_mm", (x, w), {"bias": bias, "num_tokens": 13}),
        ("reduce_scatter", (x,), {}),
        ("all_gather", (x,), {"num_tokens": 13}),
        ("all_reduce", (x,), {}),
    ]:
        arguments = (*tensors, tp.name, *[tp.size][: "scatter" in name])
        torch.library.opcheck(getattr(ops, name).default, arguments, keywords)


def check_two_graphs_a_side(check, counter, threshold, ranks):
    for lengths in (range(ranks + 1, threshold), [*range(threshold, threshold + 2 * ranks), 64, 65, 131]):
        before = counter.frame_count
        for length in lengths:
            check(length)
        assert 1 <= counter.frame_count - before <= 2


@pytest.mark.slow
@pytest.mark.on(shm(3))
def test_a_block_compiles_from_its_first_call_and_the_route_follows_the_length(tp, cache):
    block = Block(dist.new_group(), Config(fc1_min_tokens=8, align=4))  # rank 2 has only padding, then some, then none
    compiled, counter = compile_afresh(block, cache)

    def check(tokens):
        x = randn(tokens, 24, seed=tokens)
        assert_close(compiled(x), block.expected(x))

    check_two_graphs_a_side(check, counter, 8, tp.size)
    for tokens in (16, 3, 9, 16):
        check(tokens)
        expected = ["all_gather_mm", "mm_reduce_scatter", "all_gather"] if tokens >= 8 else ["mm_all_reduce"]
        assert ops_run_by(lambda: compiled(torch.ones(tokens, 24))) == expected  # noqa: B023


@pytest.mark.slow
@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    ("family", "backend", "overrides"),
    [
        ("llama", "inductor", {"num_hidden_layers": 1}),  # 9 heads on 2 ranks
        (
            "qwen3_5_moe_text",
            "aot_eager",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        ),
    ],
    ids=["llama", "qwen3_5_moe"],
)
def test_a_model_takes_two_graphs_on_each_side_of_the_threshold(tp, cache, family, backend, overrides):
    whole = tiny(family, **overrides)
    compiled, counter = compile_afresh(
        flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1_min_tokens=8)), cache, backend
    )

    def check(length):
        assert_matches(compiled(token_ids(1, length)).logits, whole(token_ids(1, length)).logits)

    check_two_graphs_a_side(check, counter, 8, tp.size)


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_independent_layers_keep_their_order_whatever_their_sizes(tp, cache):
    # Ordered by peak memory, each rank would start with the branch in which its own share is the larger.
    shares = [[2000, 2], [2, 2000]]
    rows = [RowParallelLinear(torch.ones(3, k[tp.rank]), shard_sizes=k) for k in shares]

    def branches(x):
        inner = [x @ torch.full((4, k[tp.rank]), value) for k, value in zip(shares, (1.0, 10.0), strict=True)]
        first, second = rows[0](inner[0].sin()), rows[1](inner[1].sin())
        rows[0](inner[0].sin())  # the same again, and unused
        return (first, second) if tp.rank == 0 else (first, second + 0)

    compiled, _ = compile_afresh(branches, cache)
    x = torch.ones(64, 4)
    with torch.inference_mode():
        assert_close(compiled(x), branches(x), rtol=1e-4, atol=0)
        assert ops_run_by(lambda: compiled(x)) == ["mm_all_reduce"] * 3


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_bare_ops_are_neither_dropped_nor_merged(tp, cache):
    def thrice(x):
        ops.all_reduce(x, "0")
        return ops.all_reduce(x, "0"), ops.all_reduce(x, "0")

    compiled, _ = compile_afresh(thrice, cache)
    assert all(result.eq(2).all() for result in compiled(torch.ones(2, 2)))
    assert ops_run_by(lambda: compiled(torch.ones(2, 2))) == ["all_reduce"] * 3


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_independent_bare_ops_keep_their_order_whatever_their_sizes(tp, cache):
    depths = [(2000, 2, 30), (2, 2000, 30)]

    def operands(x, rank):
        return [((x @ torch.full((4, k), 1.0 + i)).sin(), torch.ones(k, 3)) for i, k in enumerate(depths[rank])]

    def branches(x):
        sums = [ops.mm_all_reduce(inner, w, "0") for inner, w in operands(x, tp.rank)]
        return sums[0] + 0, sums[1].clone(), sums[2]

    x = torch.ones(64, 4)
    products = [[inner.double() @ w.double() for inner, w in operands(x, rank)] for rank in range(2)]
    expected = [(first + second).float() for first, second in zip(*products, strict=True)]
    assert_close(list(compile_afresh(branches, cache)[0](x)), expected, rtol=1e-4, atol=0)


@pytest.mark.on(shm(2))
def test_each_traced_call_depends_on_the_one_before(tp, cache):
    def calls(x):
        ops.all_reduce(x, "0").zero_()
        normed, _ = ops.all_reduce_norm(x, x, x[0], "0", eps=0.1)
        ops.all_reduce_(y := x.clone(), "0")
        return normed, y, ops.all_gather(x, "0", num_tokens=4)

    def check(graph, _inputs):
        before = None
        for node in (node for node in graph.graph.nodes if "flashcomm" in f"{node.target} {node.args[1:2]}"):
            after = node.kwargs.get("after")
            assert before is None or (after.args[0] if after.target is operator.getitem else after) is before
            traced.append(before := node)
        return make_boxed_func(graph)

    traced = []
    assert compile_afresh(calls, cache, aot_autograd(fw_compiler=check))[0](torch.ones(2, 3))[1].eq(2).all()
    assert len(traced) == 4


@pytest.mark.on(shm(2))
def test_a_context_traces_with_settings_that_the_compiler_has_made_symbols(tp):
    def rows(x, config, cp_size):
        return x.new_ones(flashcomm.build_context(len(x), cp_size=cp_size, config=config).local_tokens)

    torch.compiler.reset()
    compiled = torch.compile(rows, fullgraph=True, dynamic=True, backend="eager")
    cases = [(12, 8, 2), (12, 13, 2), (14, 13, 3)]
    got = [len(compiled(torch.ones(tokens), Config(fc1_min_tokens=least), cp)) for tokens, least, cp in cases]
    assert got == [6, 12, 7]


def scatter_compiled(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    layer = RowParallelLinear(torch.ones(3, 4))

    def forward(x):
        return layer(x, flashcomm.build_context(12, config=Config(fc1="on")))

    size = dist.get_world_size()
    assert_close(torch.compile(forward, fullgraph=True)(torch.ones(12, 4)), torch.full((12 // size, 3), 4.0 * size))
    return counters["inductor"]["fxgraph_cache_hit"] > 0


@pytest.mark.slow
def test_a_cached_graph_is_replayed_only_on_its_own_group_size(cache):
    hits = []
    for size in (1, 2, 1):
        with World(size) as world:
            hits.append(world.run(scatter_compiled, cache))
    assert hits[2] == [True]  # so the cache was in use


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("strict", [False, True])
def test_export(tp, strict):
    torch.manual_seed(0)
    linear = nn.Linear(12, 5).requires_grad_(False)
    layer = RowParallelLinear.from_linear(linear)
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(layer, (torch.ones(6, 4),), dynamic_shapes=(tokens,), strict=strict)
    assert ops.mm_all_reduce.default in [node.target for node in program.graph.nodes]
    x = randn(11, 12, seed=0)
    assert_close(program.module()(share_of(x.t(), tp.rank, 3).t()), linear(x))


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_an_error(tp, cache, fc1, compiled):
    block = Block(dist.new_group(), Config(fc1=fc1))
    forward = compile_afresh(block, cache, "aot_eager")[0] if compiled else block
    with pytest.raises(RuntimeError, match=r"derivative for flashcomm::\w+ is not implemented"):
        forward(torch.ones(4, 24, requires_grad=True)).sum().backward()
