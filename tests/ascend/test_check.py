"""FLASHCOMM_CHECK on HCCL."""

import os

import pytest
import torch

import faulty_calls
from captured_ops import capture
from npu_ranks import npu
from ranks import World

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
