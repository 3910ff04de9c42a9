"""What torch_npu asked of the stand-in for CANN. Works only under tests/ascend/python."""

import ctypes
import json

import torch


def take_calls() -> list[dict]:
    """Return and clear this process's calls, oldest first. Recording starts with the first take_calls().

    Every call has `entry`, the name of the C function. HCCL's calls also have `group`. Matmuls and fused ops have
    `group` and `comm_mode` (None where the entry takes none), `x_shape`, `x_strides`, `w_shape`, `w_strides`, `w_data`,
    `w_format`, `x_type` and `has_bias`. Copies have `kind` and `bytes`. A call refused before launch is not recorded.
    """
    if torch.npu.is_initialized():
        # Asking for the raw stream drains torch_npu's task queue, without a synchronisation that would be recorded.
        _ = torch.npu.current_stream().npu_stream
    take = ctypes.CDLL("libascendcl.so").standInTakeCalls
    take.restype = ctypes.c_char_p
    return [json.loads(line) for line in take().splitlines()]
