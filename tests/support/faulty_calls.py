"""Ranks whose calls disagree, or go on until a peer is lost."""

import time

import pytest
import torch
import torch.distributed as dist

ops = torch.ops.flashcomm


def comparing_group(tp):
    """A new group that compares each call at once: on the CPU all do, and on an accelerator on request."""
    with pytest.MonkeyPatch.context() as patch:
        if tp.device != "cpu":
            patch.setenv("FLASHCOMM_CHECK", "1")
        group = dist.new_group()
        ops.all_reduce(torch.ones(1, 1, device=tp.device), group.group_name)
    return group


def reduce_until_error():
    try:
        while True:
            ops.mm_all_reduce(torch.ones(4, 8), torch.ones(8, 16), dist.group.WORLD.group_name)
    except RuntimeError as error:
        return str(error), time.monotonic()


def check_ranks_that_disagree_all_see_both_calls(tp, odd_call, shown):
    group = comparing_group(tp).group_name
    name, shape, dtype = odd_call if tp.rank == 1 else ("all_reduce", (8, 4), torch.float32)
    x = torch.ones(shape, dtype=dtype, device=tp.device)
    usual = r"called all_reduce\(8 rows, 4 columns, float32"
    or_on_ucx = rf"|rank 1 called {shown}.*rank 2 {usual}" * (tp.backend == "ucx")  # whichever two meet first
    with pytest.raises(RuntimeError, match=rf"rank 0 {usual}.*1 called {shown}{or_on_ucx}"):
        getattr(ops, name)(x, group, *[tp.size][: "scatter" in name])
    one = torch.ones(1, 1, device=tp.device)
    with pytest.raises(RuntimeError, match="group is broken, so create a new one: ranks disagree"):
        ops.all_reduce(one, group)
    assert ops.all_reduce(one, comparing_group(tp).group_name).item() == tp.size
