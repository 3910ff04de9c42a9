"""The ops under npugraph_ex, which is torch_npu's compiler and vllm-ascend's default."""

import pytest
import torch

import flashcomm
from cann import take_calls
from npu_ranks import fused_among, npu

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="older releases of torch_npu lack npugraph_ex")


@pytest.mark.on(npu(2))
@pytest.mark.parametrize(
    "options",
    [{"force_eager": True}, {}, {"force_eager": True, "input_inplace_pass": False}],
    ids=["eager", "captured", "functional"],
)
def test_collectives_compile_and_none_is_dropped_or_merged(tp, options):
    ops, name = torch.ops.flashcomm, tp.name

    def forward(x, w):
        ops.mm_all_reduce(x, w, name, fusion="on")
        y = ops.mm_all_reduce(x, w, name, fusion="on")
        ops.all_reduce_(y, name)
        return y + 1

    flashcomm.warmup(tp.group)
    torch.compiler.reset()
    compiled = torch.compile(forward, backend="npugraph_ex", fullgraph=True, options=options)
    x, w = torch.ones(3, 256).half().npu(), torch.full((256, 8), 1 / 256).half().npu()
    torch._dynamo.mark_static_address(x)
    torch._dynamo.mark_static_address(w)
    take_calls()
    for step in (1, 2, 3):
        assert compiled(x.fill_(step + tp.rank), w).cpu().unique().tolist() == [2 * (2 * step + 1) + 1]
    # A replay launches nothing anew.
    assert len(fused_among(take_calls())) == 2 * (3 if options else 1)
