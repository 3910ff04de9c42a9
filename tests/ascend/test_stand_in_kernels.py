"""The stand-in's kernels for a decoder layer, through torch_npu, against torch's own ops in float64."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from npu_ranks import npu
from reference import randn

pytestmark = pytest.mark.on(npu(1))


def on_npu(*tensors):
    return [tensor.npu() for tensor in tensors]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype))


def assert_refused(rule, op, *arguments, **keywords):
    with pytest.raises(RuntimeError, match=rule):
        op(*arguments, **keywords)


def test_norms(tp):
    x, other = (randn(2, 3, 10, seed=seed, dtype=torch.float16) for seed in (0, 1))
    gamma, ops = randn(10, seed=2, dtype=torch.float16), torch.ops.npu
    assert_close(ops.npu_rms_norm(*on_npu(x, gamma), 0.1)[0], rms_norm(x.double(), [10], gamma.double(), 0.1))
    assert_close(ops.npu_gemma_rms_norm(*on_npu(x, gamma), 0.1)[0], rms_norm(x.double(), [10], gamma.double() + 1, 0.1))
    expected = rms_norm((x + other).double(), [10], gamma.double(), 0.1)
    normed, _, total = ops.npu_add_rms_norm(*on_npu(x, other, gamma), 0.1)
    assert_close(normed, expected)
    assert_close(total, x + other)

    options = {"epsilon": 0.1, "output_mask": [True, False]}
    values, _, total, scale, _ = ops.npu_add_rms_norm_dynamic_quant(*on_npu(x, other, gamma), **options)
    assert_close(scale, expected.abs().amax(-1) / 127)
    assert_close(values, (expected / scale.cpu()[..., None]).round())
    assert_close(total, x + other)

    steps, zeros = torch.full([10], 2**-6), torch.arange(10, dtype=torch.int32)
    values = ops.npu_add_rms_norm_quant(*on_npu(x, other, gamma, steps, zeros, gamma), epsilon=0.1)[0]
    assert_close(values, ((expected + gamma) / steps + zeros).round().clamp(-128, 127))
    values = ops.npu_quantize(*on_npu(x.float(), steps, zeros), torch.qint8, 2)
    assert_close(values, (x.double() / steps + zeros).round().clamp(-128, 127))

    assert_refused("fp32 and int32", ops.npu_add_rms_norm_quant, *on_npu(x, other, gamma, steps.half(), zeros))
    assert_refused("all be bf16", ops.npu_quantize, *on_npu(x.bfloat16(), steps.bfloat16(), zeros), torch.qint8, 2)
    assert_refused("gamma must have the type", ops.npu_add_rms_norm, *on_npu(x, other, gamma.float()))
    assert_refused("must not be empty", ops.npu_add_rms_norm, *on_npu(x[:0], other[:0], gamma))
    wide = on_npu(x.float(), other.float(), gamma.float())
    assert_refused("must be fp16 or bf16", ops.npu_add_rms_norm_dynamic_quant, *wide, **options)


def test_rotation_and_swiglu(tp):
    x, angles, ops = randn(2, 3, 5, 8, seed=0), randn(1, 3, 1, 8, seed=1), torch.ops.npu
    low, high = x.double().chunk(2, -1)
    expected = x.double() * angles.cos() + torch.cat([-high, low], -1) * angles.sin()
    assert_close(ops.npu_rotary_mul(*on_npu(x, angles.cos(), angles.sin())), expected)
    assert_close(ops.npu_swiglu(x.npu()), silu(low) * high)

    assert_refused("under 896", ops.npu_rotary_mul, *on_npu(*[torch.zeros(1, 1, 1, 896)] * 3))
    assert_refused(
        "under 1000", ops.npu_rotary_mul, *on_npu(torch.zeros(1000, 2, 3, 2), *[torch.zeros(1, 2, 1, 2)] * 2)
    )
    assert_refused("contiguous", ops.npu_swiglu, x.npu()[..., :4])


def test_what_the_expert_ops_refuse(tp):
    """test_on_device.py checks their results."""
    ops, choices = torch.ops.npu, torch.zeros(3, 2, dtype=torch.int32).npu()
    x, w, scale, counts = on_npu(
        torch.ones(3, 4).char(), torch.ones(2, 4, 5).char(), torch.ones(2, 5), torch.tensor([1, 2])
    )
    routing = {"active_num": 6, "expert_num": 2, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    routing |= {"quant_mode": -1, "active_expert_range": [0, 2]}
    assert_refused("must be int32", ops.npu_moe_init_routing_v2, x, choices.long(), **routing)
    assert_refused("within expert_num", ops.npu_moe_init_routing_v2, x, choices, **routing | {"expert_num": 1})

    grouping = {"split_item": 2, "group_type": 0, "group_list_type": 1, "output_dtype": torch.bfloat16}
    assert_refused("bf16 for a bf16", ops.npu_grouped_matmul, [x], [w], scale=[scale], group_list=counts, **grouping)
    assert_refused("more than one", ops.npu_grouped_matmul, [x], [w[:1]], group_list=counts[:1], **grouping)
    assert_refused("must be int32", ops.npu_moe_token_unpermute, x.float(), counts, scale[:, :1])
