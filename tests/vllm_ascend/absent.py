"""Makes vllm-ascend importable without the parts of an Ascend machine that the stand-in for CANN does not play."""

import importlib
import os
import sys
from unittest.mock import MagicMock

from torch_npu.op_plugin.atb import _atb_ops

# vllm-ascend imports these at the top of modules that a dense model never runs.
MODULES = ["acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc", "mooncake", "mooncake.engine"]
sys.modules.update({name: MagicMock(name=name) for name in MODULES})

_atb_ops._register_atb_extensions = lambda: None  # it loads NNAL, for the paged attention that is off by default

# vllm-ascend has a wheel for each chip, which differ in this name and in kernels. PyPI has the A2's.
if os.environ.get("STAND_IN_SOC", "").startswith("Ascend910_93"):
    importlib.import_module("vllm_ascend._build_info").__device_type__ = "A3"
