"""The ops through the C++ interface."""

import pytest
import torch
import torch.distributed as dist

import norm_contract
from cpp_probe import ThroughCpp, check_contract, communicator, probe
from ranks import c10d, shm, subgroups
from wrong_arguments import WRONG

pytestmark = pytest.mark.usefixtures("built_probe")


@pytest.mark.on(shm(3) + c10d(2) + subgroups("shm")[:1])
@pytest.mark.parametrize("bare", [False, True], ids=["ProcessGroup", "Backend"])
def test_contract(tp, bare):
    check_contract(ThroughCpp.on(tp, bare))


@pytest.mark.on(shm(3))
def test_sums_in_place_and_with_a_norm(tp):
    cpp = ThroughCpp.on(tp, bare=False)
    norm_contract.check_norm_ops_match_float64(cpp)
    norm_contract.check_all_reduce_in_place(cpp)


@pytest.mark.on(shm(2))
def test_mistakes_are_named_and_leave_the_group_working(tp):
    cpp, x = ThroughCpp.on(tp, bare=True), torch.ones(2, 2)
    needs_gradient = x.clone().requires_grad_()
    only_here = [("mm_all_reduce", [x], {}, "w is undefined"), ("mm_all_reduce", [x, needs_gradient], {}, "inference")]
    for name, tensors, keywords, message in WRONG + only_here:
        with pytest.raises((ValueError, TypeError), match=message):
            cpp.call(name, tensors, keywords)
    with torch.no_grad():
        assert cpp.op("mm_all_reduce", x, needs_gradient).eq(4).all()


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("bare", [None, "cpu"])
def test_a_tensor_on_a_wrong_device_fails_the_peer(tp, bare):
    group = dist.new_group()
    handle = communicator(group.group_name, bare)
    if tp.rank == 1:
        with pytest.raises(ValueError, match=r"on meta, which this .*group does not serve"):
            probe().call(handle, "all_reduce", torch.ones(1, 1, device="meta"))
    with pytest.raises(RuntimeError, match=r"rank 1 raised an error|ranks disagree"):
        probe().call(handle, "all_reduce", torch.ones(1, 1))
