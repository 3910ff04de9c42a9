"""Partial results that float16 cannot hold, and whose sum it can."""

import pytest
import torch

from ranks import c10d, on_hosts, shm, ucx
from reference import share_of

GROUPS = shm(2, 3) + c10d(2, 3) + ucx(2, 3) + on_hosts("011")


def cancelling_operands(ranks, tokens, n):
    """Every rank's x and w. Rank 0's product is about -79,200 for each other rank, and theirs are 80,000."""
    steps = torch.arange(tokens)[:, None] % 3 + torch.zeros(5)
    xs = [(200 + steps).half()] * ranks
    ws = [torch.full((n, 5), 80.0 if rank else 0.8 - 80.0 * (ranks - 1)).half().t() for rank in range(ranks)]
    return xs, ws


@pytest.mark.on(GROUPS)
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_products_that_cancel(tp, fusion):
    for tokens, n, is_linear in [(1, 7, True), (301, 131, True), (37, 19, False)]:
        xs, ws = cancelling_operands(tp.size, tokens, n)
        bias, w = torch.arange(n).half(), ws[tp.rank] if is_linear else ws[tp.rank].contiguous()
        expected = (sum(x.double() @ w.double() for x, w in zip(xs, ws, strict=True)) + bias).half()
        assert 700 < expected[0, 0] < 900
        options = {"bias": bias, "fusion": fusion}
        assert torch.equal(tp.op("mm_all_reduce", xs[tp.rank], w, **options), expected)
        assert torch.equal(tp.op("mm_reduce_scatter", xs[tp.rank], w, **options), share_of(expected, tp.rank, tp.size))
        norm = torch.zeros_like(expected), torch.ones(n).half()
        assert torch.equal(tp.call("mm_all_reduce_norm", [xs[tp.rank], w, *norm], options | {"eps": 0.1})[1], expected)


@pytest.mark.on(GROUPS)
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_int8_products_that_cancel(tp, fusion):
    x, w = torch.full((5, 8), 100).char(), torch.full((3, 8), 100 if tp.rank else -99).char().t()
    scales = {"x_scale": torch.full((5,), 1.0 if tp.rank else tp.size - 1.0), "w_scale": torch.ones(3)}
    got = tp.op("mm_all_reduce", x, w, **scales, out_dtype=torch.float16, fusion=fusion)
    assert got.tolist() == [[800 * (tp.size - 1)] * 3] * 5


@pytest.mark.on(shm(3) + c10d(3) + ucx(3) + on_hosts("011"))
def test_the_sum_of_some_ranks_may_overflow(tp):
    for tokens in (1, 301):
        x = torch.full((tokens, 131), 40_000 if tp.rank else -60_000).half()
        assert tp.op("all_reduce", x).eq(20_000).all()
        assert tp.op("reduce_scatter", x)[: tokens // 4].eq(20_000).all()
