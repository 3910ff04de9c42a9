"""Writes tiny models in the quantised formats, and computes in float64 what the formats say that their files mean.

Nothing here uses flashcomm's code.
"""

import json
import re
import types
import zlib

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from reference import randn
from tiny_models import CACHE, tiny

FLOAT, STATIC, DYNAMIC, MIX = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX"
_PROJECTION = re.compile(r".*(_proj\w*|lm_head|mlp\.gate|shared_expert_gate)\.weight")
_NORM = re.compile(r".*(input_layernorm|post_attention_layernorm)\.weight")


def float_tensors(model):
    """The state, with the experts one by one, as both formats have them."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            tensors[name] = tensor.clone()
            continue
        for number, matrix in enumerate(tensor):
            parts = {"down": matrix} if last == "down_proj" else dict(zip(["gate", "up"], matrix.chunk(2), strict=True))
            tensors |= {f"{stem}.{number}.{part}_proj.weight": value.clone() for part, value in parts.items()}
    return tensors


def layers_of(tensors, rules):
    """Each projection's name and type. The first rule whose pattern occurs in the name gives the type."""
    for name in [name.removesuffix(".weight") for name in tensors if _PROJECTION.fullmatch(name)]:
        yield name, next((kind for pattern, kind in rules.items() if re.search(pattern, name)), FLOAT)


def _seed(name):
    return zlib.crc32(name.encode())


def _input_range(name, apart):
    """Narrow enough to clip some values. Projections of one input share theirs, unless they are `apart`."""
    seed = _seed(name if apart else re.sub(r"\.([qkv]_proj|gate_proj|up_proj|in_proj_\w+)$", "", name))
    return torch.tensor([0.02 + seed % 97 / 4000]), torch.tensor([float(seed % 61 - 40)])


def _int8(weight, per_tensor=False):
    scale = (weight.abs().amax().reshape(1) if per_tensor else weight.abs().amax(1, keepdim=True)) / 127
    return (weight / scale).round().char(), scale


def write_modelslim(folder, model, rules, *, smoothed=False, apart=False, old=False, int64=True):
    """`smoothed` gives the norms a bias, and the layers after them too. `old` is the first tool's layout."""
    tensors, kinds = float_tensors(model), {}
    for name in list(tensors) if smoothed else ():
        if _NORM.fullmatch(name) or re.search(r"\.([qkv]|gate|up)_proj\.weight", name):
            bias = name.removesuffix("weight") + "bias"
            tensors.setdefault(bias, 0.2 * randn(len(tensors[name]), seed=_seed(name)))
            if old and _NORM.fullmatch(name):
                norm = name.removesuffix(".weight")
                tensors[f"{norm}.module.weight"], tensors[f"{norm}.module.bias"] = tensors[name], tensors.pop(bias)
                tensors[name] = torch.ones_like(tensors[name])
    for name, kind in layers_of(tensors, rules):
        if kind == FLOAT:
            continue
        weight, scale = _int8(tensors[f"{name}.weight"])
        own = {"weight": weight}
        if kind != STATIC or old:
            own |= {"weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
        if kind != DYNAMIC:
            input_scale, offset = (value.half() if old else value for value in _input_range(name, apart))
            deq_scale = input_scale.float() * scale[:, 0]
            quant_bias = tensors.get(f"{name}.bias", 0) / deq_scale - weight.sum(1) * offset.float()
            own |= {"input_scale": input_scale, "input_offset": offset, "quant_bias": quant_bias.round().int()}
            own["deq_scale"] = deq_scale.view(torch.int32).long() if int64 else deq_scale
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in own.items()}
        kinds |= {f"{name}.{suffix}": kind for suffix in own}
    description = dict.fromkeys(tensors, FLOAT) | kinds | {"model_quant_type": STATIC}
    _write_config(folder, model, {"quantize": "w8a8"} if old else {})
    if old:
        (folder / "quant_model_description_w8a8.json").write_text(json.dumps(description))
        save_file(tensors, folder / "quant_model_weight_w8a8.safetensors")
        return folder
    description |= {"version": "1.0.0", "group_size": 0, "metadata": {}, "optional": {}, "kv_cache_type": None}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    files = {name: f"quant_model_weights-0000{1 + _seed(name) % 2}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def compressed_group(kind, symmetric=True, per_tensor=False):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    inputs = (
        {"strategy": "tensor", "symmetric": symmetric} if kind == STATIC else {"strategy": "token", "dynamic": True}
    )
    weights = int8 | {"strategy": "tensor" if per_tensor else "channel"}
    return {"targets": ["Linear"], "weights": weights, "input_activations": int8 | inputs}


def write_compressed(folder, model, rules, *, symmetric=True, per_tensor=False):
    tensors, groups, ignored = float_tensors(model), {}, []
    for name, kind in layers_of(tensors, rules):
        if kind == FLOAT:
            ignored.append(name)
            continue
        groups.setdefault(kind, compressed_group(kind, symmetric, per_tensor) | {"targets": []})["targets"].append(name)
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"] = _int8(tensors[f"{name}.weight"], per_tensor)
        if kind == STATIC:
            tensors[f"{name}.input_scale"], offset = _input_range(name, apart=False)
            if not symmetric:
                tensors[f"{name}.input_zero_point"] = offset.char()
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    _write_config(folder, model, {"quantization_config": settings | {"config_groups": groups, "ignore": ignored}})
    save_file(tensors, folder / "model.safetensors")
    return folder


def _write_config(folder, model, extra):
    folder.mkdir(exist_ok=True)
    settings = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(settings | extra))


def _linear(tensors, name, x, slices=None):
    """One layer, by its format's formula. A dynamic one quantises each of `slices` of its input alone, as ranks do."""
    own = {key.removeprefix(name + "."): value for key, value in tensors.items() if key.startswith(name + ".")}
    weight, bias = own["weight"].double(), own["bias"].double() if "bias" in own else 0
    if own["weight"].is_floating_point():
        return x @ weight.T + bias
    if "deq_scale" in own:
        scale = own["deq_scale"]
        scale = scale if scale.is_floating_point() else scale.view(torch.float32)[::2]
        steps = (x / own["input_scale"].double() + own["input_offset"].double()).round().clamp(-128, 127)
        return (steps @ weight.T + own["quant_bias"]) * scale.double()
    weight = weight * own["weight_scale"].double().reshape(-1, 1)
    if "input_scale" in own:
        scale, zero = own["input_scale"].double(), own.get("input_zero_point", torch.zeros(1)).double()
        return ((x / scale + zero).round().clamp(-128, 127) - zero) * scale @ weight.T + bias
    pieces = [piece for piece in x.split(slices or x.shape[-1], -1) if piece.shape[-1]]
    scales = [piece.abs().amax(-1, keepdim=True).clamp(min=1e-300) / 127 for piece in pieces]
    return torch.cat([(p / s).round() * s for p, s in zip(pieces, scales, strict=True)], -1) @ weight.T + bias


def _even(total, parts):
    return [(part + 1) * total // parts - part * total // parts for part in range(parts)]


def float64_model(folder, family, sharded=None, ranks=1, ep_size=1, **overrides):
    """transformers' unsharded model over a folder's tensors. `sharded` only tells where ranks cut a layer's input."""
    tensors = {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
    if (file := folder / "quant_model_description.json").exists():  # a layer that may be either is dynamic
        mixed = [name for name, kind in json.loads(file.read_text()).items() if kind == MIX]
        for name in [name for name in mixed if name.endswith((".deq_scale", ".input_scale"))]:
            del tensors[name]
    tensors |= {name.replace(".module.", "."): value for name, value in tensors.items() if ".module." in name}
    model, cut = tiny(family, **overrides).double(), dict(sharded.named_modules()) if sharded else {}

    def linear(name, module):
        slices = getattr(cut.get(name), "shard_sizes", None) if name.endswith(("o_proj", "out_proj")) else None
        slices = _even(module.in_features, ranks) if name.endswith("down_proj") else slices
        return lambda x: _linear(tensors, name, x, slices)

    def experts(name, module):
        def forward(x, choices, weights):
            total = torch.zeros_like(x)
            for number in choices.unique().tolist():
                gate, up = (_linear(tensors, f"{name}.{number}.{part}_proj", x) for part in ("gate", "up"))
                slices = _even(gate.shape[-1], ranks // ep_size)
                result = _linear(tensors, f"{name}.{number}.down_proj", nn.functional.silu(gate) * up, slices)
                total += result * (weights * (choices == number)).sum(-1, keepdim=True)
            return total

        return forward

    def biased(name, module):
        plain = types.MethodType(type(module).forward, module)
        return lambda x: plain(x) + tensors[f"{name}.bias"].double()

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and f"{name}.weight" in tensors:
            module.forward = linear(name, module)
        elif name.endswith(".experts"):
            module.forward = experts(name, module)
        else:
            for key, parameter in module.named_parameters(name, recurse=False):
                stored = tensors.get(key, parameter)  # a tied head may be left out
                parameter.copy_(stored if stored.is_floating_point() else stored * tensors[f"{key}_scale"].double())
            if "norm" in name and f"{name}.bias" in tensors:
                module.forward = biased(name, module)
    return model


def assert_same_logits(got, expected):
    """For float32. A value on the edge between two int8 steps may round either way, which moves its sequence a little.

    That is rare, so most sequences must agree closely.
    """
    assert got.shape == expected.shape
    errors = (got.cpu().double() - expected).abs().flatten(1).amax(1) / expected.abs().max()
    assert errors.median() <= 1e-4, errors
    assert errors.max() <= 0.1, errors


def prefill_and_step(model, ids):
    first = model(ids[:, :-1], use_cache=True)
    return torch.cat([first.logits, model(ids[:, -1:], **{CACHE: first[CACHE]}).logits], 1)
