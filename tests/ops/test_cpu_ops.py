"""What holds on the CPU back ends beyond the contract: exact sums, any size, and threads."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from contract import check_all_gather_mm, check_reducing_ops, layouts, reducing_operands
from ranks import World, c10d, shm
from reference import DTYPES, Product, randn, share_of

ops = torch.ops.flashcomm


@pytest.mark.on(shm(2, 3, 8) + c10d(2, 3))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_are_fp32_in_rank_order_and_rounded_once(tp, dtype):
    parts = [randn(700, 333, seed=rank, dtype=dtype) * 3**rank for rank in range(tp.size)]
    total = functools.reduce(torch.add, [part.float() for part in parts]).to(dtype)
    for tokens in (1, 5, 700):
        mine = parts[tp.rank][:tokens]
        assert torch.equal(tp.op("all_reduce", mine), total[:tokens])
        assert torch.equal(tp.op("reduce_scatter", mine), share_of(total[:tokens], tp.rank, tp.size))


@pytest.mark.on(shm(2))
def test_fused_partial_results_are_not_rounded(tp):
    x = torch.full((1, 2), 60000.0 if tp.rank == 0 else -59968.0).half()  # each partial overflows float16
    assert tp.op("mm_all_reduce", x, torch.ones(1, 2).half().t()).item() == 64


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("rows", [1, 32, 300])
def test_a_gathers_bias_is_added_before_the_rounding(tp, rows):
    x = torch.tensor([256, 1], dtype=torch.bfloat16).repeat(rows, 1)
    weight, bias = x.new_ones(4, 2), x.new_full([4], -256)
    for w in (weight.t(), weight.t().contiguous()):
        assert (tp.op("all_gather_mm", x, w, num_tokens=2 * rows, bias=bias) == 1).all()


LARGE_GROUPS = shm(2, 3) + c10d(3)
LARGE_SHAPES = [(2101, 9, 1531), (3, 5, 1_200_001), (1_200_001, 2, 3)]
LARGE_ROUTES = [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.float32, "off")]


@pytest.mark.slow
@pytest.mark.on(LARGE_GROUPS)
@pytest.mark.parametrize(("tokens", "k", "n"), LARGE_SHAPES)
def test_tensors_larger_than_the_segment(tp, tokens, k, n):
    # A Latin square: each group and each shape meets each route once.
    dtype, fusion = LARGE_ROUTES[(LARGE_GROUPS.index(tp) + LARGE_SHAPES.index((tokens, k, n))) % 3]
    x, w, bias, expected = reducing_operands(tp, tokens, [k] * tp.size, n, dtype)
    check_reducing_ops(tp, x, w, expected, align=16 if tokens > 3 else 1, bias=bias, fusion=fusion)
    whole, w = randn(tokens, n, seed=0).round(), randn(k, n, seed=tp.rank).round().t()  # exact in fp32
    mine = share_of(whole, tp.rank, tp.size)
    assert torch.equal(tp.op("all_gather", mine, num_tokens=tokens), whole)
    assert torch.equal(tp.op("all_gather_mm", mine, w, num_tokens=tokens), whole @ w)


def sum_more_than_2_gib():
    rows, cols = (1 << 16) + 3, (1 << 13) + 1
    row, col = torch.arange(rows).float()[:, None], torch.arange(cols).float() / 4  # all sums are exact
    x = row * (dist.get_rank() + 1) + col
    assert x.nbytes > 1 << 31
    total = ops.all_reduce(x, "0")
    return all(torch.equal(got, 3 * r + 2 * col) for got, r in zip(total.split(512), row.split(512), strict=True))


@pytest.mark.slow
def test_a_tensor_of_more_than_2_gib():
    with World(2) as world:
        assert world.run(sum_more_than_2_gib) == [True, True]


@pytest.mark.on(shm(1, 2, 3, 4, 8) + c10d(2, 3))
def test_property_any_shape_stride_type_and_alignment(tp):
    # Derandomized, so that all ranks draw the same examples; shrinking would take them out of step.
    @settings(
        max_examples=60,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        tokens=st.integers(0, 140),
        ks=st.lists(st.integers(0, 100), min_size=tp.size, max_size=tp.size),
        n=st.integers(0, 130),
        dtype=st.sampled_from(DTYPES),
        align=st.sampled_from([1, 2, 3, 16]),
        strides=st.tuples(st.integers(0, 4), st.integers(0, 4)),
        fusion=st.sampled_from(["on", "off"]),
    )
    def check(tokens, ks, n, dtype, align, strides, fusion):
        x, w, bias, expected = reducing_operands(tp, tokens, ks, n, dtype)
        x, w = layouts(x)[strides[0]], layouts(w)[strides[1]]
        check_reducing_ops(tp, x, w, expected, align, bias=bias, shard_sizes=ks, fusion=fusion)
        check_all_gather_mm(tp, tokens, n, ks[tp.rank], dtype, align, fusion=fusion)

    check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 7, 48, 97, 1100])
def test_local_matmul_on_each_of_its_paths(rows, dtype):
    x, w = randn(rows, 131, seed=0, dtype=dtype), randn(601, 131, seed=1, dtype=dtype).t()
    bias = randn(601, seed=2, dtype=dtype)
    Product([x], [w], bias).check(ops._local_mm(x, w, bias))


def cpu_ticks_by_thread():
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in Path("/proc/self/task").iterdir()}


@pytest.mark.on(shm(1))
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_set_num_threads_is_honoured(tp, threads):
    x, w = randn(8, 2048, seed=0), randn(4096, 2048, seed=1).t()
    expected = tp.op("mm_all_reduce", x, w)
    torch.set_num_threads(threads)
    try:
        before = cpu_ticks_by_thread()
        for _ in range(30):
            assert torch.equal(tp.op("mm_all_reduce", x, w), expected)
        spent = [ticks - before.get(task, 0) for task, ticks in cpu_ticks_by_thread().items()]
    finally:
        torch.set_num_threads(1)
    assert sum(ticks > max(spent) / 5 for ticks in spent) == threads


def check_footprints(dtype):
    (tp,), outputs = shm(2), []  # the outputs are kept, because the profiler does not see a block that is recycled

    def footprint(name, tokens, fusion="on"):
        """The largest allocation besides the output, and the mappings of shared memory."""
        keywords = {"fusion": fusion} | ({"num_tokens": 2 * tokens} if "gather" in name else {})
        x, w = torch.ones(tokens, 128, dtype=dtype), torch.ones(256, 128, dtype=dtype).t()
        with torch.profiler.profile(profile_memory=True) as trace:
            outputs.append(tp.call(name, [x, w], keywords))
        allocations = [event.nbytes() for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        assert outputs[-1].nbytes in allocations
        allocations.remove(outputs[-1].nbytes)
        mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line]
        return max([0, *allocations]), mapped

    limit = 40960 * 128 * dtype.itemsize // 2  # above a tile, and below any copy of the larger x or of its product
    for name in ("mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"):
        (small, mapped), (large, mapped_later) = footprint(name, 4096), footprint(name, 40960)
        assert mapped
        assert mapped_later == mapped
        assert max(small, large) < limit
    assert footprint("mm_all_reduce", 40960, fusion="off")[0] > limit  # the unfused route holds a whole product


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ten_times_the_tokens_take_no_more_shared_memory_or_scratch(dtype):
    with World(2) as world:
        world.run(check_footprints, dtype)


@pytest.mark.on(shm(1))
def test_a_recycled_block_is_never_one_in_use(tp):
    kept = [tp.op("all_reduce", torch.full((64, 1024), float(value))) for value in range(40)][::2]
    later = [tp.op("all_reduce", torch.full((64, 1024), -1.0)) for _ in range(40)]
    assert [out.unique().item() for out in kept] == list(range(0, 40, 2))
    assert len({out.data_ptr() for out in kept + later}) == 60
    assert kept[0].resize_(128, 1024)[:64].eq(0).all()
