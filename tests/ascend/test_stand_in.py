"""torch_npu's own fused ops over the stand-in for CANN: right results, and refusals where the vendor documents them."""

import pytest
import torch
import torch.distributed as dist
import torch_npu

from cann import take_calls
from npu_ranks import CHIP
from ranks import World

RANKS = 2


def comm_name(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def whole_numbers(*shape):
    """Small enough that every sum in these tests is exact in fp16. Each rank draws the same."""
    return torch.randint(-2, 3, shape).half()


def operands(rows=4, k=256):
    return whole_numbers(rows, k).npu(), whole_numbers(k, 24).npu()


def reduce_scatter(x, w, group=None, **options):
    return torch.ops.npu.npu_mm_reduce_scatter_base(x, w, group or comm_name(dist.group.WORLD), RANKS, **options)


def all_gather(x, w, **options):
    return torch.ops.npu.npu_all_gather_base_mm(x, w, comm_name(dist.group.WORLD), RANKS, **options)[0]


def all_reduce(x, w, **options):
    return torch.ops.npu.npu_mm_all_reduce_base(x, w, comm_name(dist.group.WORLD), **options)


def refused(rule, op, *args, **options):
    with pytest.raises(RuntimeError, match=rule):
        op(*args, **options)


def check_results():
    rank = dist.get_rank()
    xs, weights, bias = whole_numbers(RANKS, 4, 256), whole_numbers(RANKS, 24, 256), whole_numbers(24)
    x, w = xs[rank].npu(), weights[rank].npu().t()
    total = (xs @ weights.mT).sum(0)
    for mode in ["ai_cpu", "ccu" if CHIP == "A5" else "aiv"]:
        take_calls()
        assert torch.equal(reduce_scatter(x, w, comm_mode=mode).cpu(), total.chunk(RANKS)[rank])
        assert torch.equal(all_gather(x, w, comm_mode=mode).cpu(), xs.flatten(0, 1) @ weights[rank].t())
        calls = [call for call in take_calls() if "w_data" in call]
        version = "" if mode == "ai_cpu" and (CHIP != "A5" or torch.__version__ < "2.13") else "V2"
        entries = [f"aclnnMatmulReduceScatter{version}", f"aclnnAllGatherMatmul{version}"]
        assert [call["entry"] for call in calls] == entries
        for call in calls:
            assert call["group"] == comm_name(dist.group.WORLD)
            assert (call["w_data"], call["w_strides"]) == (w.data_ptr(), [1, 256])
    if CHIP != "A3":
        assert torch.equal(all_reduce(x, w, bias=bias.npu()).cpu(), total + RANKS * bias)
    if CHIP == "A5":
        assert torch.equal(reduce_scatter(x, w, bias=bias.npu()).cpu(), total.chunk(RANKS)[rank] + RANKS * bias)


def check_refusals():
    x, w = operands()
    refused("K is 255", reduce_scatter, *operands(k=255))
    refused("fp16 or bf16", all_gather, x.float(), w.float())
    refused("not transposed", reduce_scatter, x.t().contiguous().t(), w)
    refused("w must be contiguous", reduce_scatter, x, w[:, :8])
    refused("no communicator is named", reduce_scatter, x, w, group="0")
    refused("comm_mode must be", reduce_scatter, x, w, comm_mode="aiv" if CHIP == "A5" else "ccu")
    if CHIP != "A5":
        refused("must not be empty", reduce_scatter, *operands(rows=0), comm_mode="aiv")
        refused("gather_output", all_gather, x, w, comm_mode="aiv", gather_output=False)
    if CHIP == "A2":
        refused("one communicator", reduce_scatter, x, w, group=comm_name(dist.new_group(range(RANKS))))
    if CHIP == "A3":
        refused("no fused all-reduce", all_reduce, x, w)


def check_dynamic_quant():
    x = torch.tensor([[254.0, -5, 7], [0, 0, 0]]).half().npu()
    values, scale = torch.ops.npu.npu_dynamic_quant(x)
    assert (values.tolist(), scale.tolist()) == ([[127, -2, 4], [-128] * 3], [2, 0])
    refused("fp16 or bf16", torch.ops.npu.npu_dynamic_quant, x.float())


def check_int8():
    rank = dist.get_rank()
    xs, weight = whole_numbers(RANKS, 4, 256), whole_numbers(24, 256)
    x_scales, w_scale = 2 ** whole_numbers(RANKS, 4).float(), 2 ** whole_numbers(24).float()
    products = (xs @ weight.t()) * x_scales[..., None] * w_scale
    x, w = xs[rank].char().npu(), weight.char().npu().t()
    x_scale, w_scale = x_scales[rank].npu(), w_scale.npu()
    aiv = {"x1_scale": x_scale[:, None], "x2_scale": w_scale[None], "output_dtype": torch.half, "comm_mode": "aiv"}

    def check(entry, y, expected):
        assert torch.equal(y.cpu(), expected.to(y.dtype))
        calls = [(call["entry"], call["x_type"], call["w_strides"]) for call in take_calls() if "w_data" in call]
        assert calls == [(entry, "int8", [1, 256])]

    take_calls()
    for dtype in [torch.half, torch.bfloat16]:
        y = torch_npu.npu_quant_matmul(x, w, w_scale, pertoken_scale=x_scale, output_dtype=dtype)
        check("aclnnQuantMatmulV5", y, products[rank])
    if CHIP == "A5":
        refused("int8", reduce_scatter, x, w, **aiv)
    else:
        check("aclnnMatmulReduceScatterV2", reduce_scatter(x, w, **aiv), products.sum(0).chunk(RANKS)[rank])
        check("aclnnAllGatherMatmulV2", all_gather(x, w, **aiv), products.flatten(0, 1))
        refused("x1_scale must be", all_gather, x, w, **{**aiv, "x1_scale": x_scale})
    if CHIP != "A3":
        y = all_reduce(x, w, dequant_scale=w_scale, pertoken_scale=x_scale)
        check("aclnnQuantMatmulAllReduceV2", y, products.sum(0))


def check_graph_capture():
    x, w = operands()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = reduce_scatter(x, w)
        dist.all_reduce(y)
        with pytest.raises(RuntimeError, match="during graph capture"):
            y.cpu()
    x.copy_(whole_numbers(*x.shape))
    graph.replay()
    assert torch.equal(y.cpu(), sum((RANKS * x.cpu() @ w.cpu()).chunk(RANKS)))


def seed():
    torch.manual_seed(0)


@pytest.mark.each_chip
def test_fused_ops():
    with World(RANKS, "hccl") as world:
        world.run(seed)
        for check in (check_results, check_refusals, check_dynamic_quant, check_int8, check_graph_capture):
            world.run(check)
