"""Calls that the ops must refuse, each with the words of its error."""

import torch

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
