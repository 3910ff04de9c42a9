"""The comparison of calls on HCCL: now and then by default, and at each call under FLASHCOMM_CHECK."""

import os

import pytest
import torch
import torch.distributed as dist

import faulty_calls
import flashcomm
from captured_ops import capture
from npu_ranks import npu
from odd_rank import UNLIKE_LAUNCHES, run_trials
from ranks import World
from tiny_models import assert_matches, tiny, token_ids

ops = torch.ops.flashcomm


@pytest.mark.on(npu(2))
def test_ranks_that_disagree_all_see_both_calls(tp):
    odd_call = ("reduce_scatter", (9, 4), torch.float16)
    faulty_calls.check_ranks_that_disagree_all_see_both_calls(tp, odd_call, r"reduce_scatter\(9 rows")


@pytest.mark.on(npu(2))
def test_an_error_on_one_rank_fails_its_peer(tp):
    group, x = faulty_calls.comparing_group(tp).group_name, torch.ones(2, 2).npu()
    if tp.rank == 1:
        with pytest.raises(TypeError, match="int64"):
            ops.all_reduce(x.long(), group)
    with pytest.raises(RuntimeError, match="rank 1 raised an error instead of joining all_reduce"):
        ops.all_reduce(x, group)


def test_graph_capture_goes_unchecked():
    with World(2, "hccl") as world:
        world.run(os.putenv, "FLASHCOMM_CHECK", "1")
        assert world.run(capture, *npu(2)) == [[[1025.0]] * 3] * 2


def warm_group():
    flashcomm.warmup()  # first, so that the AI CPU goes to the group that other tests use
    flashcomm.warmup(group := dist.new_group())
    return group


@pytest.mark.on(npu(2))
def test_bare_calls_that_differ_are_named_within_the_interval(tp):
    group, x = warm_group().group_name, torch.ones(8, 4).npu()
    for _ in range(300):  # past a comparison that finds nothing
        ops.all_reduce_(x.clone(), group)
    ops.all_reduce(x.view(4, 8) if tp.rank else x, group)
    for _ in range(512 - 302):
        ops.all_reduce(x, group)
    with pytest.raises(RuntimeError, match=r"all_reduce\(8 rows.* 301, but rank 1 called all_reduce\(4 rows.* 301"):
        ops.all_reduce(x, group)


@pytest.mark.on(npu(2))
@pytest.mark.parametrize("odd", ["residual", "weight"])
def test_a_bare_norms_residual_and_weight_are_compared(tp, odd):
    group, x = warm_group(), torch.ones(8, 16).half().npu()

    def norm_and_compare(factor):
        residual, weight = (x * factor, x[0]) if odd == "residual" else (x, x[0] * factor)
        ops.all_reduce_norm(x, residual, weight, group.group_name, eps=1e-5)
        flashcomm.warmup(group)

    norm_and_compare(2)
    with pytest.raises(RuntimeError, match="the inputs of rank 0 and rank 1 differ"):
        norm_and_compare(2 + tp.rank)


@pytest.mark.on(npu(2))
def test_warmup_compares_the_captured_calls(tp):
    group, x = warm_group(), torch.ones(8, 4).npu()

    def capture_and_compare(rows):
        with torch.npu.graph(torch.npu.NPUGraph()):
            ops.all_reduce(x.view(rows, -1), group.group_name)
        flashcomm.warmup(group)

    capture_and_compare(8)
    with pytest.raises(RuntimeError, match="rank 0 and rank 1 captured different calls"):
        capture_and_compare(4 + 4 * tp.rank)


@pytest.mark.on(npu(2))
def test_a_forward_pass_compares_its_inputs_and_calls_before_it_returns(tp):
    whole, model, ids = tiny("llama"), flashcomm.parallelize(tiny("llama").npu(), dist.new_group()), token_ids(1, 6)
    for odd in (token_ids(1, 6, seed=1), ids.view(2, 3)):
        with pytest.raises(RuntimeError, match="the inputs of rank 0 and rank 1 differ in calls"):
            model((odd if tp.rank else ids).npu())
        assert_matches(model(ids.npu()).logits, whole(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["0", "1"])
def test_one_odd_rank_gives_the_right_result_or_an_error(check):
    with World(2, "hccl") as world:
        world.run(os.putenv, "FLASHCOMM_CHECK", check)
        outcomes, _ = world.run(run_trials, 0, 24, "npu", UNLIKE_LAUNCHES if check == "0" else set())
    assert outcomes.keys() == {"right", "error"}
