"""Quantises tiny models with the formats' own packages: `write.py FOLDER`.

Each case's folder gets the checkpoint, and `logits.pt`: what the package's own simulation computes for `IDS`. It runs
in a process of its own, since msModelSlim patches torch.
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models

from packed_models import calm
from tiny_models import heads, tiny, token_ids

IDS, CALIBRATION = token_ids(7, 4), token_ids(4, 16, seed=1)


def compressed_tensors(folder, scheme, model=None):
    """What llm-compressor does with this package: observe ranges, set each layer's scales, compress and save."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, ranges = model or tiny("llama"), {}
    linears = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [each.register_forward_pre_hook(lambda m, x: ranges.update({m: x[0].aminmax()})) for each in linears]
    model(CALIBRATION)
    for hook in hooks:
        hook.remove()
    apply_quantization_config(model, QuantizationConfig(config_groups=scheme, ignore=["lm_head"]))
    for linear in linears:
        weights, inputs = linear.quantization_scheme.weights, linear.quantization_scheme.input_activations
        groups = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1))
        scale, zero_point = calculate_qparams(*groups.aminmax(dim=2), weights)
        linear.weight_scale.copy_(scale)
        linear.weight_zero_point.copy_(zero_point)
        if inputs and not inputs.dynamic:
            scale, zero_point = calculate_qparams(*ranges[linear], inputs)
            linear.input_scale.copy_(scale)
            linear.input_zero_point.copy_(zero_point)
    logits = model(IDS).logits
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return logits


def static_group(symmetric):
    inputs = {"strategy": "tensor", "symmetric": symmetric}
    return {"group_0": {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": inputs}}


class LinearExperts(torch.nn.ModuleList):
    """The tools quantise only `nn.Linear`, so they first take transformers' stacked experts apart like this."""

    def __init__(self, stacked):
        super().__init__(torch.nn.Module() for _ in stacked.down_proj)
        for expert, gate_up, down in zip(self, stacked.gate_up_proj, stacked.down_proj, strict=True):
            for name, weight in zip(["gate_proj", "up_proj", "down_proj"], [*gate_up.chunk(2), down], strict=True):
                expert.add_module(name, torch.nn.Linear(*reversed(weight.shape), bias=False))
                getattr(expert, name).weight.copy_(weight)

    def forward(self, x, choices, weights):
        results = torch.stack([e.down_proj(torch.nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1)
        return (results[torch.arange(len(x))[:, None], choices] * weights[..., None]).sum(1)


def modelslim(folder, family, processes, model=None):
    """The current tool's processors and saver."""
    from msmodelslim.core.const import DeviceType
    from msmodelslim.core.context import ContextFactory, ContextManager
    from msmodelslim.core.quant_service.modelslim_v1.quant_config import ModelslimV1ServiceConfig
    from msmodelslim.core.quant_service.modelslim_v1.save import AscendV1Config
    from msmodelslim.core.runner.pipeline_parallel_runner import PPRunner
    from msmodelslim.model.qwen3.model_adapter import Qwen3ModelAdapter

    model = model or tiny(family)
    model.save_pretrained(source := folder.with_name(folder.name + "-float"))
    for block in [module for module in model.modules() if hasattr(module, "experts")]:
        block.experts = LinearExperts(block.experts)

    class Adapter(Qwen3ModelAdapter):
        def init_model(self, device=None):
            return model

        def handle_dataset(self, dataset, device=None):
            return dataset

    folder.mkdir(mode=0o750)
    with ContextManager(ContextFactory().create(is_distributed=False)):
        runner = PPRunner(adapter=Adapter("Qwen3-8B", source))
        for step in [*ModelslimV1ServiceConfig(process=processes).process, AscendV1Config(save_directory=str(folder))]:
            runner.add_processor(processor_cfg=step)
        runner.run(calib_data=[[CALIBRATION]], device=DeviceType.CPU)
    shutil.rmtree(source)
    return model(IDS).logits


def linear_quant(static, *include, dtype="int8", method="minmax"):
    int8 = {"dtype": "int8", "method": "minmax"}
    inputs = {"scope": "per_tensor" if static else "per_token", "symmetric": not static}
    weights = {"scope": "per_channel", "symmetric": True, "dtype": dtype, "method": method}
    return {
        "type": "linear_quant",
        "qconfig": {"act": int8 | inputs, "weight": int8 | weights},
        "include": list(include),
    }


def first_modelslim(folder, save_type, **options):
    """The first tool, which the current package still has."""
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    model, data = tiny("llama"), [[CALIBRATION]]
    model.config.dtype, model.config.architectures = torch.float32, [type(model).__name__]
    AntiOutlier(model, calib_data=data, cfg=AntiOutlierConfig(anti_method="m2", dev_type="cpu")).process()
    settings = QuantConfig(dev_type="cpu", mm_tensor=False, disable_names=["model.layers.0.mlp.down_proj"], **options)
    calibrator = Calibrator(model, settings, calib_data=data)
    calibrator.run()
    logits = model(IDS).logits
    calibrator.save(str(folder), save_type=[save_type])
    model.config.save_pretrained(folder)
    return logits


def auto_round(folder, format, **options):
    """Rounding to the nearest needs no data. Its simulation leaves the real values in the model's own weights."""
    sys.modules.setdefault("datasets", mock.MagicMock(__spec__=mock.Mock()))
    from auto_round import AutoRound

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    simulated, saved = (
        AutoRound(wide("llama"), tokenizer, group_size=32, iters=0, disable_opt_rtn=True, amp=False, **options)
        for _ in range(2)
    )
    Path(saved.quantize_and_save(str(folder.with_suffix(".out")), format=format)[1]).rename(folder)
    return simulated.quantize()[0].float()(IDS).logits


def wide(family):
    """Its rows are whole groups."""
    sizes = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 32, "head_dim": 16}
    return calm(family, **sizes, **heads(6, 3))


def weights_alone(bits, **arguments):
    return {"group_0": {"targets": ["Linear"], "weights": {"num_bits": bits} | arguments}}


SMOOTH = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}
MOE_RECIPE = [linear_quant(True, "*attn*"), linear_quant(False, "*experts*")]
# The family, whether any layer is dynamic, and the writer.
CASES = {
    "ct-dynamic": ("llama", True, lambda to: compressed_tensors(to, {"W8A8": ["Linear"]})),
    "ct-static": ("llama", False, lambda to: compressed_tensors(to, static_group(symmetric=True))),
    "ct-asymmetric": ("llama", False, lambda to: compressed_tensors(to, static_group(symmetric=False))),
    "ms-static": ("qwen3", False, lambda to: modelslim(to, "qwen3", [SMOOTH, linear_quant(True, "*_proj")])),
    "ms-moe": ("qwen3_moe", True, lambda to: modelslim(to, "qwen3_moe", MOE_RECIPE)),
    "ms-static-moe": ("qwen3_moe", False, lambda to: modelslim(to, "qwen3_moe", [linear_quant(True, "*_proj")])),
    "first-static": ("llama", False, lambda to: first_modelslim(to, "safe_tensor")),
    "first-dynamic": ("llama", True, lambda to: first_modelslim(to, "ascendV1", is_dynamic=True)),
}
GROUPS = {"strategy": "group", "group_size": 32, "symmetric": False}
W4A8 = [linear_quant(False, "*attn*"), linear_quant(False, "*mlp*_proj", dtype="int4", method="ssz")]
PACKED_CASES = {
    "w4a16": lambda to: compressed_tensors(to, weights_alone(4, **GROUPS), wide("llama")),
    "w8a16": lambda to: compressed_tensors(to, weights_alone(8, strategy="channel"), wide("llama")),
    "w4a8": lambda to: modelslim(to, "qwen3_moe", W4A8, wide("qwen3_moe")),
    "gptq": lambda to: auto_round(to, "auto_gptq", bits=4, sym=False),
    "gptq-8": lambda to: auto_round(to, "auto_gptq", bits=8, sym=True),
    "awq": lambda to: auto_round(to, "auto_awq", bits=4, sym=False),
}

if __name__ == "__main__":
    with torch.no_grad():
        for case, write in (PACKED_CASES | {case: write for case, (*_, write) in CASES.items()}).items():
            torch.save(write(Path(sys.argv[1], case)), Path(sys.argv[1], case, "logits.pt"))
