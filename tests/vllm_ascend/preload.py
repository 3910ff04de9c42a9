"""What the fork server imports for the ranks, because that takes far longer than all else that they do."""

import importlib
from importlib.metadata import version

import torch

import absent  # noqa: F401

importlib.import_module("vllm.engine.arg_utils")
# vllm-ascend patches vLLM before its worker is imported, as it does when vLLM loads the plug-ins.
importlib.import_module("vllm_ascend")._ensure_global_patch()
names = ["vllm_ascend.worker.worker", "vllm_ascend.patch.worker", "vllm.model_executor.models.qwen3"]
if version("vllm-ascend") != "0.23.0":
    names = ["vllm_ascend.triton_kernel_overrides", *names, "vllm_ascend.worker.v2.model_runner"]
    names += ["vllm.model_executor.models.transformers", "transformers.models.qwen2.modeling_qwen2"]
for name in names:
    importlib.import_module(name)

# vllm-ascend's own kernels do not load. It falls back to torch_npu's by itself, except for this one.
torch.ops._C_ascend.npu_gemma_rms_norm = torch.ops.npu.npu_gemma_rms_norm
