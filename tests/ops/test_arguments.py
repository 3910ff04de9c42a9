"""Every argument is checked, with a message that names it, by the real and the meta kernels alike."""

import pytest
import torch

from ranks import shm

ops = torch.ops.flashcomm
ones = torch.ones

INT8, SCALES = [ones(2, 4).char(), ones(4, 5).char()], {"x_scale": ones(2), "w_scale": ones(5)}

# op, tensors, keywords, message
WRONG = [
    ("mm_all_reduce", [ones(2, 3, 4), ones(4, 5)], {}, r"x is \[2, 3, 4\] but must be 2-D"),
    ("mm_all_reduce", [ones(2, 4), ones(5, 4)], {}, r"x is \[2, 4\] but w is \[5, 4\]"),
    ("mm_all_reduce", [ones(2, 4), ones(4)], {}, r"w is \[4\]"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5).half()], {}, "x is float32 and w is float16"),
    ("mm_all_reduce", [ones(2, 4).double(), ones(4, 5).double()], {}, "x is float64"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"bias": ones(4)}, r"bias is \[4\] but must be \[5\]"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"bias": ones(1, 5)}, r"bias is \[1, 5\]"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"bias": ones(5).half()}, "bias is float16"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"x_scale": ones(2)}, "x_scale and w_scale are for int8"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"out_dtype": torch.half}, "out_dtype is float16"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"fusion": "maybe"}, "fusion is 'maybe'.*auto, on, off"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"comm_mode": "fast"}, "comm_mode is 'fast'.*aiv"),
    ("mm_all_reduce", INT8, {}, "need both x_scale and w_scale"),
    ("mm_all_reduce", INT8, {**SCALES, "x_scale": ones(2, 1)}, r"x_scale is \[2, 1\] but must be \[2\]"),
    ("mm_all_reduce", INT8, {**SCALES, "w_scale": ones(5).half()}, "w_scale must be float32"),
    ("mm_all_reduce", INT8, {**SCALES, "bias": ones(5)}, "bias must be bfloat16"),
    ("mm_all_reduce", INT8, {**SCALES, "out_dtype": torch.int32}, "out_dtype is int32"),
    ("mm_all_reduce", [ones(2, 1 << 17).char(), ones(1 << 17, 5).char()], SCALES, "int8 allows at most 131071"),
    ("mm_reduce_scatter", [ones(2, 4), ones(4, 5)], {"align": 0}, "align is 0"),
    ("mm_reduce_scatter", [ones(2, 4), ones(4, 5)], {"align": 1 << 62}, "align is 4611686018427387904"),
    ("all_gather_mm", [ones(2, 4), ones(4, 5)], {"num_tokens": -1}, "num_tokens is -1"),
    ("reduce_scatter", [ones(2, 3, 4)], {}, "must be 2-D"),
    ("reduce_scatter", [ones(2, 3)], {"align": -1}, "align is -1"),
    ("all_reduce", [ones(2, 3).long()], {}, "x is int64"),
    ("all_gather", [ones(())], {"num_tokens": 1}, "x is a scalar"),
]
WRONG_FOR_THE_GROUP = [
    ("all_gather", [ones(2, 3)], {"num_tokens": 5}, "num_tokens is 5, but 2 ranks of 2 rows hold only 4"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"shard_sizes": [4]}, "K for each of the 2 ranks"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"shard_sizes": [3, 3]}, "K is 4 on rank"),
    ("all_gather_mm", [ones(2, 4), ones(4, 5)], {"num_tokens": 4, "shard_sizes": [4, 4]}, "N is 5 on rank"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5, device="meta")], {}, "x is on cpu but w is on meta"),
]


def to_meta(value):
    return value.to("meta") if isinstance(value, torch.Tensor) else value


@pytest.mark.on(shm(2))
def test_wrong_arguments(tp):
    for name, tensors, keywords, message in WRONG + WRONG_FOR_THE_GROUP:
        with pytest.raises((ValueError, TypeError), match=message):
            tp.call(name, tensors, keywords)
    for name, tensors, keywords, message in WRONG:
        with pytest.raises((ValueError, TypeError), match=message):
            tp.call(name, map(to_meta, tensors), {key: to_meta(value) for key, value in keywords.items()})
    with pytest.raises(ValueError, match="group_size is 3, but the group has 2 ranks"):
        ops.reduce_scatter(ones(2, 3), tp.name, 3)
    for name in ("all_reduce", "all_gather", "mm_all_reduce", "all_gather_mm"):
        keywords = {"group_size": 0} | ({"num_tokens": 1} if "gather" in name else {})
        with pytest.raises(ValueError, match="group_size is 0, but the group has 2 ranks"):
            tp.call(name, [ones(2, 2)] * (1 + ("mm" in name)), keywords)
    with pytest.raises(ValueError, match="no process group is named 'nobody'"):
        ops.all_reduce(ones(2, 3), "nobody")
    assert (tp.op("mm_all_reduce", ones(2, 4), ones(4, 5), fusion=" ON ", comm_mode="AIV") == 8).all()


def test_meta_kernels_need_no_group():
    x, w = torch.empty(37, 8, device="meta").half(), torch.empty(8, 5, device="meta").half()
    results = {
        (16, 5): ops.mm_reduce_scatter(x, w, "any", 3, align=4),
        (37, 5): ops.mm_all_reduce(x, w, "any"),
        (100, 5): ops.all_gather_mm(x, w, "any", num_tokens=100),
        (13, 8): ops.reduce_scatter(x, "any", 3),
        (100, 2, 4): ops.all_gather(x.view(37, 2, 4), "any", num_tokens=100),
        (37, 8): ops.all_reduce(x, "any"),
    }
    for shape, result in results.items():
        assert (result.shape, result.dtype, result.device.type) == (shape, torch.half, "meta")


@pytest.mark.on(shm(2))
def test_a_gradient_is_an_error(tp):
    y = tp.op("mm_all_reduce", ones(2, 4), ones(4, 5, requires_grad=True))
    with pytest.raises(RuntimeError, match="derivative for flashcomm::mm_all_reduce is not implemented"):
        y.sum().backward()
