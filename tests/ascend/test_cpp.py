"""The C++ interface on HCCL."""

import pytest
import torch

import cpp_probe
from cann import take_calls
from cpp_probe import ThroughCpp, check_contract
from npu_ranks import fused_among, npu
from ranks import World


def use_from_cpp(tp, bare):
    cpp = ThroughCpp.on(tp, bare)
    check_contract(cpp)
    take_calls()
    assert cpp.op("mm_reduce_scatter", torch.ones(4, 256).half(), torch.ones(256, 8).half(), fusion="on").eq(512).all()
    assert [call["group"] for call in fused_among(take_calls())] == [tp.hcom]
    assert cpp_probe.build_context((5,), tp.group).align == 16


@pytest.mark.slow
@pytest.mark.usefixtures("built_probe")
@pytest.mark.parametrize("bare", [False, True], ids=["ProcessGroup", "Backend"])
def test_ops_fuse_under_the_groups_own_name(bare):
    with World(2, "hccl") as world:
        world.run(use_from_cpp, *npu(2), bare)
