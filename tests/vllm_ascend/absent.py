"""Makes vllm-ascend importable without the parts of an Ascend machine that the stand-in for CANN does not play."""

import importlib
import os
import sys
from unittest.mock import MagicMock

import torch_npu
from torch_npu.op_plugin.atb import _atb_ops

# vllm-ascend imports these at the top of modules that a dense model never runs.
MODULES = ["acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc", "mooncake", "mooncake.engine"]
sys.modules.update({name: MagicMock(name=name) for name in MODULES})

_atb_ops._register_atb_extensions = lambda: None  # it loads NNAL, for the paged attention that is off by default


def _rotate(positions, query, key, head_size, table, is_neox_style):
    mode = "half" if is_neox_style else "interleave"
    rotated = torch_npu.npu_mrope(positions, query, key, table, head_size, mrope_section=[0, 0, 0], rotary_mode=mode)
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def _store(key, value, key_cache, value_cache, slot_indices):
    key, value = key.contiguous(), value.contiguous()
    torch_npu.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices, cache_mode="Norm")


# 0.23 calls these two of NNAL's ops, where later releases call CANN's.
torch_npu._npu_rotary_embedding, torch_npu._npu_reshape_and_cache = _rotate, _store

# vllm-ascend has a wheel for each chip, which differ in this name and in kernels. PyPI has the A2's.
if os.environ.get("STAND_IN_SOC", "").startswith("Ascend910_93"):
    importlib.import_module("vllm_ascend._build_info").__device_type__ = "A3"
