"""The int8 wire through HCCL's all-to-all and gather, and a prefill cut into parts."""

import pytest
import torch

import flashcomm
from cann import take_calls
from npu_ranks import CHIP, fused_among, npu
from overlapped import check_chunked_prefill, deferred_sums, pair
from ranks import GroupSpec
from reference import randn
from tiny_models import token_ids
from wire_contract import check_matmul_ops, check_special_values, check_sums


def untraced(*sizes):
    """`npu` groups expect a fused route to be the vendor's op."""
    return [GroupSpec("ascend", size, device="npu") for size in sizes]


@pytest.mark.on(untraced(2, 3))
def test_sums_on_the_int8_wire(tp):
    check_sums(tp, 67, 515, torch.bfloat16)
    check_special_values(tp, 120)


@pytest.mark.on(untraced(3))
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_matmul_ops_on_the_int8_wire(tp, fusion):
    check_matmul_ops(tp, torch.float16, fusion)


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_only_an_a2_quantises_and_only_a_large_sum(tp):
    for rows in (4, 128):
        x, w = randn(rows, 256, seed=tp.rank).half().npu(), randn(256, 512, seed=1).half().npu()
        flashcomm.warmup()  # so that no comparison of calls falls due
        take_calls()
        torch.ops.flashcomm.mm_reduce_scatter(x, w, tp.name, tp.size, wire="int8")
        calls = take_calls()
        route = flashcomm.explain("mm_reduce_scatter", x, w, tp.group, wire="int8").routes["mm_reduce_scatter"]
        entries = {call["entry"] for call in calls}
        if CHIP == "A2" and rows == 128:
            assert route.wire == "int8"
            assert {"HcclAlltoAll", "aclnnDynamicQuantV2"} <= entries
            assert not fused_among(calls)
            assert not [entry for entry in entries if "Synchronize" in entry]
        else:
            assert route.wire == "exact"
            assert ("so small" if CHIP == "A2" else "only an A2") in route.wire_reason
            assert "HcclAlltoAll" not in entries


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prefill_in_parts_needs_no_fused_op(tp, family):
    whole, model = pair(family, tp)
    check_chunked_prefill(whole, model, padding=7, tolerance=1e-3)
    ids = token_ids(2, 9).npu()
    take_calls()
    assert deferred_sums(lambda: model(ids)) >= 8
    assert not fused_among(take_calls())
