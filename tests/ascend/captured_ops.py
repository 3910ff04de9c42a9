"""The fused ops inside a captured graph."""

import pytest
import torch

import flashcomm
from cann import take_calls
from npu_ranks import CHIP, fused_among


def capture(tp):
    x, w, bias = torch.ones(3, 256).half().npu(), torch.ones(8, 256).half().npu().t(), torch.ones(8).half().npu()
    options = {"bias": bias, "fusion": "on"}
    ops = torch.ops.flashcomm

    def calls():
        shard = ops.mm_reduce_scatter(x, w, tp.name, 2, **options)
        return [
            ops.all_gather(shard, tp.name, num_tokens=3),
            ops.mm_all_reduce(x, w, tp.name, **options),
            ops.all_gather_mm(x[:2], w, tp.name, num_tokens=3, **options) * 2 - 1,
        ]

    with pytest.raises(RuntimeError, match=r"call flashcomm.warmup\(group\)"), torch.npu.graph(torch.npu.NPUGraph()):
        calls()
    flashcomm.warmup()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        take_calls()
        results = calls()  # the stand-in refuses to create, synchronise or read back in here
        assert len(fused_among(take_calls())) == (2 if CHIP == "A3" else 3)
    x.fill_(2)
    graph.replay()
    return [result.cpu().unique().tolist() for result in results]
