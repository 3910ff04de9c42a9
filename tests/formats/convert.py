"""Converts tiny models of every family to GGUF with llama.cpp's own converter: `convert.py FOLDER`.

Each case's folder gets the checkpoint, `F32.gguf` and `Q8_0.gguf`. SmolLM2 becomes `smollm.gguf`, in Q4_0 with a Q8_0
embedding, and with its tokenizer. The converter brings a gguf package of its own, so it runs in its own process.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download

from generation_cases import SMOLLM
from packed_models import calm
from tiny_models import heads, rope

# Rows of whole blocks, and only what a GGUF can say: Gemma's scale of the scores, and its layers that slide.
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "max_position_embeddings": 256}
_EXPERTS = {"moe_intermediate_size": 96}
_DELTA = {"head_dim": 32, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_GEMMA = {"query_pre_attn_scalar": 16, "layer_types": None}
_LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_FACTORS = {"short_factor": [1 + n / 10 for n in range(6)], "long_factor": [1.0 + n for n in range(6)]}
CASES = {
    "llama": heads(6, 3, head_dim=32) | rope(500.0, "llama3", **_LLAMA3),
    "mistral": {"sliding_window": None} | rope(1e4, "linear", factor=4.0),
    "mixtral": {},
    "qwen2": heads(6, 2, use_sliding_window=False) | rope(1e3, "yarn", factor=4.0, original_max_position_embeddings=64),
    "qwen3": heads(4, 1, head_dim=32),
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": []},
    "phi3": heads(6, 3, sliding_window=5) | rope(1e4, "longrope", partial_rotary_factor=0.75, **_FACTORS),
    "granite": heads(6, 3),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"num_hidden_layers": 7},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 64},
}


def original(family):
    return calm(family, **_SIZES | CASES[family])


def convert(folder, file, kind, change=None, **options):
    """`change` is mixed into the converter's class."""
    from conversion import get_model_class

    hparams = json.loads((folder / "config.json").read_text())
    converter = get_model_class(hparams["architectures"][0])
    type("Converter", (converter,), {"model_arch": converter.model_arch} | (change or {}))(
        folder, kind, file, **options
    ).write()


def main(out):
    no_vocabulary = {"set_vocab": lambda self: self._set_vocab_none(), "no_mtp": True}
    for family in CASES:
        original(family).save_pretrained(folder := out / family)
        (folder / "tokenizer.json").write_text(f'{{"model": {{"vocab": {[*range(101)]}}}, "added_tokens": []}}')
        convert(folder, folder / "F32.gguf", gguf.LlamaFileType.ALL_F32, no_vocabulary)
        fused = {"fuse_gate_up_exps": family == "qwen3_5_moe_text"}
        convert(folder, folder / "Q8_0.gguf", gguf.LlamaFileType.MOSTLY_Q8_0, no_vocabulary, **fused)

    def four_bits(self, name, new_name, layer, dimensions):
        return gguf.GGMLQuantizationType.Q4_0 if dimensions == 2 and layer is not None else False

    folder = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    convert(folder, out / "smollm.gguf", gguf.LlamaFileType.MOSTLY_Q8_0, {"tensor_force_quant": four_bits})


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
