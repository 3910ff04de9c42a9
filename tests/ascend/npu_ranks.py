"""Groups on the NPU, where every op call is checked against what reached CANN."""

import os

import torch

import flashcomm
from cann import take_calls
from ranks import GroupSpec

CHIP = {"Ascend910B3": "A2", "Ascend910_9391": "A3", "Ascend950PR_9599": "A5"}.get(
    os.environ.get("STAND_IN_SOC", "Ascend910B3")
)
ENTRIES = {
    "mm_reduce_scatter": "aclnnMatmulReduceScatter",
    "all_gather_mm": "aclnnAllGatherMatmul",
    "mm_all_reduce": "aclnnMatmulAllReduce",
}


def entry_for(op, mode, dtype):
    """The ACLNN entry to which torch_npu sends a fused op, and the mode that it passes."""
    if op == "mm_all_reduce" and dtype == torch.int8:
        return "aclnnQuantMatmulAllReduceV2", None
    if op == "mm_all_reduce":
        return ENTRIES[op] + ("V3" if mode else ""), mode
    if mode in ("aiv", "ccu") or CHIP == "A5":
        return ENTRIES[op] + "V2", mode or "ai_cpu"
    return ENTRIES[op], None


def fused_among(calls):
    return [call for call in calls if "Matmul" in call["entry"] and call.get("group")]


class NpuGroupSpec(GroupSpec):
    @property
    def hcom(self):
        return self.group._get_backend(torch.device("npu")).get_hccl_comm_name(torch.npu.current_device())

    def call(self, name, tensors, keywords):
        return self.traced_call(name, tensors, keywords)[0]

    def traced_call(self, name, tensors, keywords):
        """The result, the route that `explain` gives, and the calls that reached CANN, which must agree with it."""
        take_calls()
        out = super().call(name, tensors, keywords)
        calls = take_calls()
        route = flashcomm.explain(name, *tensors, group=self.group, **keywords).routes[name]
        if not route.fused:
            assert not fused_among(calls), (route, calls)
            travels = tensors[0] if "gather" in name else out
            assert travels.numel() == 0 or any(call["entry"].startswith("Hccl") for call in calls), calls
            return out, route, calls

        (fused,), (x, w) = fused_among(calls), tensors
        assert (fused["entry"], fused["comm_mode"]) == entry_for(name, route.comm_mode, x.dtype), fused
        assert fused["group"] == self.hcom
        assert not fused["has_bias"]
        assert fused["x_shape"] == [self.size * len(out) if "scatter" in name else len(x), x.shape[1]]
        if w.numel():
            assert (fused["w_data"], tuple(fused["w_strides"])) == (w.data_ptr(), w.stride()), "w was copied"
        return out, route, calls


def npu(*sizes):
    return [NpuGroupSpec("ascend", size, device="npu") for size in sizes]


def npu_subgroups():
    return [NpuGroupSpec("ascend", 4, (1, 3), "npu"), NpuGroupSpec("ascend", 8, (1, 4, 6), "npu")]
