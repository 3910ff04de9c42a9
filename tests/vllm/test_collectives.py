"""The other collectives of vLLM's groups, with the plug-in on."""

import pytest
import torch

from engines import collectives, start_eager
from reference import DTYPES, randn


@pytest.fixture(scope="module")
def ranks(plugged, qwen2):
    plugged.run(start_eager, qwen2)
    return plugged


def _group():
    from vllm.distributed import get_tp_group

    return get_tp_group()


def _parts(shape, dtype):
    return [(100 * randn(*shape, seed=rank)).to(dtype) for rank in range(2)]


def _check_all_reduce(dtype, op):
    tp = _group()
    for shape in [(), (7,), (0, 4), (5, 6), (2, 3, 4)]:
        parts = _parts(shape, dtype)
        expected = (parts[0].double() + parts[1].double()).to(dtype)
        with collectives() as ops:
            total = tp.all_reduce(parts[tp.rank_in_group])
        assert ops == [op]
        torch.testing.assert_close(total, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64], ids=str)
def test_all_reduce(ranks, dtype):
    ranks.run(_check_all_reduce, dtype, "flashcomm::all_reduce" if dtype in DTYPES else "c10d::allreduce_")


def _check_reduce_scatter(dtype):
    tp = _group()
    for shape, dim in [((6,), 0), ((0, 4), 0), ((4, 3), 0), ((3, 6), -1), ((3, 4, 5), 1)]:
        parts = _parts(shape, dtype)
        expected = (parts[0].double() + parts[1].double()).to(dtype).tensor_split(2, dim)[tp.rank_in_group]
        with collectives() as ops:
            share = tp.reduce_scatter(parts[tp.rank_in_group], dim)
        assert ops == ["flashcomm::reduce_scatter"]
        torch.testing.assert_close(share, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="2 ranks cannot share 5 entries evenly"):
        tp.reduce_scatter(torch.ones(5, 2), 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reduce_scatter(ranks, dtype):
    ranks.run(_check_reduce_scatter, dtype)


def _check_gathers(dtype, dim):
    tp = _group()
    parts = [part.transpose(0, 1) for part in _parts((3, 2, 5), dtype)]
    with collectives() as ops:
        everywhere = tp.all_gather(parts[tp.rank_in_group], dim)
        on_last = tp.gather(parts[tp.rank_in_group], 1, dim)
    assert ops == ["flashcomm::all_gather"] * 2
    torch.testing.assert_close(everywhere, torch.cat(parts, dim), rtol=0, atol=0)
    torch.testing.assert_close(on_last, everywhere if tp.rank_in_group == 1 else None, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [0, 1, -1, -3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_gathers(ranks, dtype, dim):
    ranks.run(_check_gathers, dtype, dim)


def _use_another_group():
    from vllm.distributed import init_model_parallel_group

    group = init_model_parallel_group([[0, 1]], _group().local_rank, "gloo", group_name="dp")
    x = torch.full([1], group.rank_in_group + 1.0)
    with collectives() as ops:
        results = [group.all_gather(x), group.gather(x), group.all_reduce(x)]
    return [result if result is None else result.tolist() for result in results], ops


def test_other_groups_are_left_alone(ranks):
    results, ops = ranks.run(_use_another_group)[0]
    assert results == [[1, 2], [1, 2], [3]]
    assert ops == ["c10d::_allgather_base_", "c10d::gather_", "c10d::allreduce_"]


def _compile_independent_collectives():
    tp = _group()

    def function(large, small):
        first = tp.all_reduce(large)
        second = tp.all_gather(small, 0)
        tp.all_reduce(large)  # a repeat, and unused
        return first @ first.t(), second @ second.t()

    # Left alone, inductor takes the small one first. It would on both ranks, so nothing hangs.
    inputs = torch.ones(4, 900), torch.ones(4, 100)
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    compiled(*inputs)
    with collectives() as ops:
        compiled(*inputs)
    return ops


def test_inductor_keeps_collectives_and_their_order(ranks):
    expected = ["flashcomm::all_reduce", "flashcomm::all_gather", "flashcomm::all_reduce"]
    assert ranks.run(_compile_independent_collectives) == [expected, expected]
