"""Small random checkpoints, and the logits that transformers computes for them on the CPU."""

import json

import torch
import transformers
from safetensors.torch import save_file

# The fused ops take no K below 256. On each of two ranks, these layers have 272, 256 and 288.
LAYERS, HIDDEN, VOCABULARY = 2, 272, 256
SIZES = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 576}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    # Its linear attention and its rotation by three positions need kernels that the stand-in does not have.
    "qwen3_5_text": {"layer_types": ["full_attention"] * LAYERS},
}
# The next tokens of three sequences: a prefill of 41 tokens, a decode step, and a step that mixes the two.
BATCHES = [[list(range(5, 42)), [7, 9, 200, 31], []], [[3], [8], []], [[4], [99], list(range(110, 141))]]


def random_model(family):
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": VOCABULARY} | SIZES
    config = transformers.AutoConfig.for_model(family, **sizes, **SETTINGS.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            values = 0.3 * noise + parameter  # about the value with which a norm or a bias changes nothing
        else:
            values = noise if "embed" in name else noise / parameter.shape[1] ** 0.5
        parameter.copy_(values.half())
    return model


def save(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file({name: tensor.half() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    return folder


def save_w8a8(model, folder):
    """As msModelSlim's W8A8_DYNAMIC, and a Qwen2 with the bias that its smoothing gives to a norm."""
    tensors, types = {}, {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            scale = tensor.abs().amax(1, keepdim=True) / 127
            parts = {name: (tensor / scale).round().to(torch.int8), f"{name}_scale": scale, f"{name}_offset": 0 * scale}
        elif name.endswith("norm.weight") and model.config.model_type == "qwen2":
            parts = {name: tensor.half(), name.replace("weight", "bias"): (tensor.flip(0) - 1).half()}
        else:
            parts = {name: tensor.half()}
        tensors |= parts
        types |= dict.fromkeys(parts, "W8A8_DYNAMIC" if len(parts) == 3 else "FLOAT")
    save_file(tensors, save(model, folder) / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(types))
    return folder


def logits(model):
    """For each batch, the logits of its tokens, cut from one pass over each whole sequence."""
    sequences = []
    for parts in zip(*BATCHES, strict=True):
        whole = model(torch.tensor([[token for part in parts for token in part]])).logits[0]
        sequences.append(whole.split([len(part) for part in parts]))
    return [torch.cat(parts).numpy() for parts in zip(*sequences, strict=True)]
