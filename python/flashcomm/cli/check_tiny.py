"""`flashcomm check` on an NPU: random models on each route, against their unsharded selves on the CPU."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import flashcomm
from flashcomm import Config, _ops
from flashcomm.bench.model import prompt_for, with_settings
from flashcomm.bench.timing import Variant
from flashcomm.hf.graphs.generate import why_eager
from flashcomm.hf.loading import load_unsharded
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.sample_run import trial

_LENGTH = 21
_QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
_PREFILLS = (512, 2048, 8192)


def errors_by_route(
    family: str, scheme: str, dtype: torch.dtype, group: Any, device: str
) -> tuple[dict[str, float], str]:
    """Each route's error, and what `explain` says of the layers."""
    config = partial(Config, quantization="int4" if scheme == "int4" else None)
    routes = {
        "plain": config(fc1="off", fusion="off", overlap="off"),
        "FC1 fused": config(fc1="on", fusion="on", ep_size=group.size() if "moe" in family else 1),
        "overlap": config(fc1="off", overlap="on"),
    }
    with tempfile.TemporaryDirectory(prefix="flashcomm-") as folder:
        _save(_random_model(family, **_tiny_sizes(family, group.size())), scheme, Path(folder))
        whole = load_unsharded(folder, torch.float32)
        load, expected = (
            partial(flashcomm.from_pretrained, folder, group, dtype=dtype, device=device),
            trial(whole, _LENGTH),
        )
        errors = {name: _median_error(trial(load(route), _LENGTH), expected) for name, route in routes.items()}
        model = load(config(fc1="on", graph="on"))
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):  # a hook brings the general route
            errors["general"] = _median_error(trial(model, _LENGTH), expected)
        errors["graph"] = _error_of_captured_steps(model, whole)
        return errors, "; ".join(sorted(set(flashcomm.explain(model).layers.values())))


def prefills(int8: bool, group: Any, device: str) -> Iterator[tuple[int, dict[str, Variant]]]:
    """Two layers of Qwen3-8B's size, with FC1 and without, for each number of tokens."""
    config = Config(quantization="w8a8_dynamic" if int8 else None, overlap="off")
    model = flashcomm.parallelize(_random_model("qwen3", **_QWEN3_8B).bfloat16(), group, config).to(device)
    for tokens in _PREFILLS:
        run = torch.no_grad()(partial(model.model, prompt_for(model, 1, tokens), use_cache=False))
        yield tokens, {f"FC1 {fc1}": Variant(run, with_settings(model, fc1=fc1).setting) for fc1 in ("on", "off")}


def _error_of_captured_steps(model: Any, whole: Any) -> float:
    ids = prompt_for(model, 2, 5)
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    if reason := why_eager(model):
        raise RuntimeError(f"the decode step was not captured: {reason}")
    with torch.no_grad():
        expected = whole(out.sequences[:, :-1].cpu()).logits[:, ids.shape[1] - 1 :]
    return _median_error(torch.stack(out.logits, 1).cpu(), expected)


def _median_error(got: Tensor, expected: Tensor) -> float:
    """Over the tokens, since rounding alone sends a few to other experts."""
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.median()) if errors.isfinite().all() else float("inf")


def _tiny_sizes(family: str, ranks: int) -> dict[str, Any]:
    """The least that the fused ops take."""
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 256 * ranks, "head_dim": 64}
    sizes |= {"num_attention_heads": 4 * ranks, "num_key_value_heads": ranks}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 2 * ranks, "num_experts_per_tok": 2, "moe_intermediate_size": 32 * ranks}
    if family == "qwen3_5_text":
        sizes |= {"linear_num_key_heads": ranks, "linear_num_value_heads": 2 * ranks, "linear_key_head_dim": 32}
        sizes |= {"linear_value_head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    return sizes


def _random_model(family: str, **sizes: Any) -> Any:
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=256, num_hidden_layers=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _save(model: Any, scheme: str, folder: Path) -> None:
    """In msModelSlim's format, which has the experts one by one, and may give the norms a bias."""
    tensors, types = dict(model.state_dict()), {}
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        stem = name.removesuffix("down_proj")
        stacks = *tensors.pop(f"{stem}gate_up_proj").chunk(2, 1), tensors.pop(name)
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{stem}{number}.{part}_proj.weight": one.clone() for number, one in enumerate(stack)}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and scheme != "float"]:
        if scheme == "int4":  # it is quantised as it loads, and four bits hold these three levels closely
            step = tensors[f"{name}.weight"].abs().mean()
            tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] / step).round().clamp(-1, 1) * step
        elif name.endswith("layernorm"):
            tensors[f"{name}.bias"] = torch.randn_like(tensors[f"{name}.weight"]) / 4
        elif "_proj" in name:
            stored = _quantized(tensors[f"{name}.weight"], name, scheme)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
            types[f"{name}.weight"] = "W8A8" if scheme == "static" else "W8A8_DYNAMIC"
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(folder / "config.json")
    (folder / "quant_model_description.json").write_text(json.dumps(types))
    save_file(tensors, folder / "quant_model_weights.safetensors")


def _quantized(weight: Tensor, name: str, scheme: str) -> dict[str, Tensor]:
    values, scales = _ops.quantize(weight)
    if scheme == "dynamic":
        return {"weight": values, "weight_scale": scales}
    # A norm's result is far larger than what the last projection of a block takes.
    step, zero = torch.tensor([[2**-8 if name.endswith(("o_proj", "out_proj", "down_proj")) else 2**-5], [-3]])
    static = {"input_scale": step.clone(), "input_offset": zero.clone(), "quant_bias": (-zero * values.sum(1)).int()}
    return {"weight": values, "deq_scale": step * scales, **static}
