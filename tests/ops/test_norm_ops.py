"""What `all_reduce_` and the ops with a norm promise. A test with no `on` marker runs on every back end."""

import zlib

import pytest
import torch

import flashcomm
from flashcomm import _ops
from norm_contract import (
    EPS,
    call,
    check,
    check_all_reduce_in_place,
    check_norm_ops_match_float64,
    residual_and_weight,
    whole_numbers,
)
from ranks import c10d, new_group, shm
from reference import Product, randn

ops = torch.ops.flashcomm


def test_norm_ops_match_float64(tp):
    check_norm_ops_match_float64(tp)


def test_int8_and_any_strides(tp):
    residual, weight = residual_and_weight(5, 21, torch.float16)
    weight = weight.repeat_interleave(2)[::2]
    xs = [(randn(5, 256, seed=rank) * 30).char() for rank in range(tp.size)]
    w = (randn(21, 256, seed=50) * 30).char().t()
    scales = {"x_scale": torch.full((5,), 1 / 64), "w_scale": torch.full((21,), 1 / 128), "out_dtype": torch.float16}
    product = Product([x.double() / 64 for x in xs], [w.double() / 128] * tp.size, dtype=torch.float16)
    x, total = whole_numbers(tp, 5, 24, dtype=torch.float16)
    for other in (residual.t().contiguous().t(), torch.cat([residual, residual], 1)[:, 21:]):
        got = call(tp, "mm_all_reduce_norm", xs[tp.rank], w, other, weight, **scales)
        check(got, product.value, product.slack, residual, weight)
        check(call(tp, "all_reduce_norm", x[:, 3:], other, weight), total[:, 3:], 0, residual, weight)
        check(call(tp, "add_rms_norm", x[:, 3:], other, weight), x[:, 3:].double(), 0, residual, weight)


def test_all_reduce_in_place(tp):
    check_all_reduce_in_place(tp)


@pytest.mark.on(shm(2, 3) + c10d(3))
def test_large_calls_give_the_bits_of_the_separate_ops(tp):
    # Two steps with whole rows; with rows that a matmul's tiles cut; and a row that is longer than a tile.
    for tokens, cols, dtype in [(301, 1031, torch.bfloat16), (1030, 1031, torch.float32), (2, 270001, torch.float32)]:
        residual, weight = residual_and_weight(tokens, cols, dtype)
        x, w = randn(tokens, 3, seed=tp.rank, dtype=dtype), randn(cols, 3, seed=9 + tp.rank, dtype=dtype).t()
        partial = x @ w
        for name, tensors in [("mm_all_reduce", (x, w)), ("all_reduce", (partial,))]:
            total = tp.op(name, *tensors)
            got = call(tp, name + "_norm", *tensors, residual, weight)
            assert all(map(torch.equal, got, ops.add_rms_norm(total, residual, weight, eps=EPS))), (name, tokens)
            assert torch.equal(got[1], residual + total)
            assert len(set(tp.gather(zlib.crc32(got[0].view(torch.uint8).numpy())))) == 1
        ops.all_reduce_(partial, tp.name)
        assert torch.equal(partial, total)


@pytest.mark.on(shm(2))
def test_threads_share_a_sum_and_its_bias(tp):
    x, w, bias = torch.ones(1, 2), torch.ones(2, 70001), randn(70001, seed=0).round()
    residual, weight = residual_and_weight(70, 1001, torch.float32)
    part, total = whole_numbers(tp, 70, 1001, dtype=torch.float32)
    torch.set_num_threads(2)
    try:
        assert torch.equal(ops.mm_all_reduce(x, w, tp.name, bias=bias)[0], bias + 4)
        check(call(tp, "all_reduce_norm", part, residual, weight), total, 0, residual, weight)
        ops.all_reduce_(part, tp.name)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(part.double(), total)


@pytest.mark.on(shm(2))
def test_mistakes_are_named_and_leave_the_group_working(tp):
    x, weight = torch.ones(2, 3), torch.ones(3)
    for name, tensors, keywords, message in [
        ("all_reduce_norm", [x, x[:1], weight], {"eps": 0}, r"residual is \[1, 3\] but must be \[2, 3\]"),
        ("all_reduce_norm", [x, x.half(), weight], {"eps": 0}, "residual must be float32"),
        ("all_reduce_norm", [x, x, weight[:2]], {"eps": 0}, r"weight is \[2\] but must be \[3\]"),
        ("all_reduce_norm", [x, x, weight], {"eps": -1}, "eps is -1"),
        ("all_reduce_norm", [x, x, weight], {"eps": 0, "group_size": 3}, "the group has 2 ranks"),
        ("mm_all_reduce_norm", [x, x.t(), x, weight], {"eps": 0}, r"residual is \[2, 3\] but must be \[2, 2\]"),
        ("all_reduce_", [x.long()], {}, "x is int64"),
        ("all_reduce_", [weight.expand(2, 3)], {}, "share memory"),
        ("all_reduce_", [x.clone().requires_grad_()], {}, "for inference"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            tp.call(name, tensors, keywords)
    with pytest.raises(ValueError, match=r"add_rms_norm: weight is \[2, 3\]"):
        ops.add_rms_norm(x, x, x, eps=0)
    ops.all_reduce_(x, tp.name)
    assert x.eq(2).all()


@pytest.mark.on(shm(2))
def test_ranks_that_differ_in_the_norm_are_told(tp):
    x, group = torch.ones(1, 3), new_group()
    with pytest.raises(RuntimeError, match=r"rank 0 called all_reduce\(.*rank 1 called all_reduce_norm\("):
        ops.all_reduce_norm(x, x, x[0], group, eps=0) if tp.rank else ops.all_reduce(x, group)


@pytest.mark.on(shm(2))
def test_autograd_is_never_silently_wrong(tp):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(2, 3)
    for normed, _ in (ops.all_reduce_norm(x, x, weight, tp.name, eps=0), ops.add_rms_norm(x, x, weight, eps=0)):
        with pytest.raises(RuntimeError, match="not implemented"):
            normed.sum().backward()
    product = x * weight
    ops.all_reduce_(x, tp.name)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with torch.inference_mode():
        ops.all_reduce_(x := torch.ones(2), tp.name)
    assert x.eq(2).all()


def test_explain(tp):
    flashcomm.warmup(tp.group, device=tp.device)
    x, w = tp.move(torch.ones(1, 256).half()), tp.move(torch.ones(256, 256).half())
    norm = {"residual": x, "weight": x[0], "eps": EPS}

    def route(name, *tensors, **keywords):
        return flashcomm.explain(name, *tensors, group=tp.group, **keywords).routes[name]

    assert (route("all_reduce_", x[0]).backend, route("all_reduce_", x).fused) == (tp.backend, False)
    assert route("all_reduce_norm", x, **norm).fused == (tp.backend == "shm")
    assert route("add_rms_norm", x, **norm).backend == "local"
    for fusion in ("on", "off", "auto"):
        with_norm, without = (
            route("mm_all_reduce_norm", x, w, fusion=fusion, **norm),
            route("mm_all_reduce", x, w, fusion=fusion),
        )
        assert (with_norm.fused, with_norm.reason) == (without.fused, without.reason)


def block(namespace, x, w, weight, group):
    """Each call depends on the one before it, since inductor may reorder bare calls that do not."""
    namespace.all_reduce_(x, group)
    normed, residual = namespace.mm_all_reduce_norm(x, w, x[:, :4], weight, group, eps=EPS)
    namespace.all_reduce_(normed[:, :2], group)
    normed, residual = namespace.add_rms_norm(normed, residual, weight, eps=EPS)
    unused, _ = namespace.all_reduce_norm(normed, residual, weight, group, eps=EPS)
    for _ in range(2):  # equal calls whose results go unused
        namespace.all_reduce_(unused.clone(), group)
    return normed, residual


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_rank_keeps_in_step_with_an_eager_one(tp, backend):
    from torch._functorch import config as aot_config
    from torch._inductor import config as inductor_config

    w, weight = randn(5, 4, seed=tp.rank), randn(4, seed=2)
    # A graph cached by an earlier build must not stand in for the compiler.
    with aot_config.patch(enable_autograd_cache=False), inductor_config.patch(fx_graph_cache=False):
        for namespace in (ops, _ops):
            torch.compiler.reset()
            run = block if tp.rank else torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
            for tokens in (3, 7):
                x, again = (randn(tokens, 5, seed=tp.rank) for _ in range(2))
                got, expected = run(namespace, x, w, weight, tp.name), block(ops, again, w, weight, tp.name)
                assert all(map(torch.equal, [x, *got], [again, *expected]))
