"""Writes tiny models as GGUF, GPTQ, AWQ and compressed-tensors, and says what real weights each file stands for.

Nothing here uses flashcomm's code.
"""

import itertools
import re
import zlib

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from quantized_models import float_tensors
from saved_models import edit_config
from tiny_models import VOCAB, tiny

GGUF_TYPES = ("Q4_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q5_K", "IQ4_NL", "MXFP4")
# Where a block has its float16 scales, and a size for them that gives weights of about 0.05.
_SCALES = {"Q4_K": {0: 2e-4, 2: 15e-4}, "Q5_K": {0: 1e-4, 2: 15e-4}, "Q6_K": {208: 4e-5}, "IQ4_NL": {0: 7e-4}}
LLAMA = {"block_count": 2, "context_length": 64, "embedding_length": 256, "feed_forward_length": 512}
LLAMA |= {"attention.head_count": 16, "attention.head_count_kv": 4, "rope.dimension_count": 16, "vocab_size": VOCAB}
LLAMA |= {"attention.layer_norm_rms_epsilon": 1e-5}


def calm(family, **sizes):
    """A tiny model that does not magnify rounding, as one does whose norms double its queries and keys."""
    model = tiny(family, **{"scale": 0.08, "linear_key_head_dim": 16, "linear_value_head_dim": 16} | sizes)
    for name, module in model.named_modules():
        if type(module).__name__.endswith("RMSNorm") and not hasattr(module, "variance_epsilon"):  # it adds one
            module.weight -= 1
        elif name.endswith("linear_attn"):
            module.dt_bias -= 3  # so that its state holds several tokens
            module.conv1d.weight += 0.3
    return model


def stored_as(kind, rows, cols, seed=0):
    """A random matrix in a GGUF type. Of those that the gguf package cannot write, the bytes themselves are random."""
    random, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    if kind.name not in _SCALES:
        return gguf.quantize(random.normal(0, 0.05, (rows, cols)).astype(np.float32), kind)
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows * cols // width, size), np.uint8)
    for place, scale in _SCALES[kind.name].items():
        blocks[:, place : place + 2] = (
            random.uniform(scale / 2, scale, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        )
    return blocks.reshape(rows, -1)


def write_gguf(file, kinds=GGUF_TYPES, settings=None, extra=None, architecture="llama", tied=False, **options):
    """A Llama whose matrices take these types by turns. A setting or an extra tensor of None is left out."""
    writer, turns = gguf.GGUFWriter(file, architecture, **options), itertools.cycle(kinds)
    for key, value in (LLAMA | (settings or {})).items():
        if value is not None:
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
            add(f"{architecture}.{key}", value)
    shapes = {"token_embd": (VOCAB, 256), "output_norm": None} | ({} if tied else {"output": (VOCAB, 256)})
    of_a_layer = {"attn_q": (256, 256), "attn_k": (64, 256), "attn_v": (64, 256), "attn_output": (256, 256)}
    of_a_layer |= {"ffn_gate": (512, 256), "ffn_up": (512, 256), "ffn_down": (256, 512), "attn_norm": None}
    shapes |= {f"blk.{i}.{name}": shape for i in range(2) for name, shape in (of_a_layer | {"ffn_norm": None}).items()}
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        kind = next(turns) if shape else "F32"
        tensors[f"{name}.weight"] = (
            kind,
            stored_as(kind, *shape, seed) if shape else 1 + 4 * stored_as(kind, 1, 256, seed)[0],
        )
    for name, tensor in (tensors | (extra or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _words(codes, bits, order=None):
    """Packs the last dimension into int32 words, the first code lowest, or as `order` says."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def write_grouped(folder, family, method, bits=4, size=32, scattered=False, dtype=torch.float16, skip="^$", **sizes):
    """Random codes for every projection that `skip` does not match. Returns the model with their real values."""
    model = calm(family, **{"hidden_size": 72, "intermediate_size": 104, "moe_intermediate_size": 40} | sizes)
    tensors, real = float_tensors(model), {}
    for name in [name[:-7] for name in tensors if re.search(r"_proj\w*\.weight", name) and not re.search(skip, name)]:
        rows, cols = tensors.pop(f"{name}.weight").shape
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        groups = torch.arange(cols) // (size if size > 0 else cols)
        if scattered:  # alike for projections of one input, except in layer 1
            seed = zlib.crc32((name if ".1." in name else re.sub(r"\.[qkv]_proj|\.(gate|up)_proj", "", name)).encode())
            groups = groups[torch.randperm(cols, generator=torch.Generator().manual_seed(seed))]
        shape = rows, int(groups.max()) + 1
        codes = torch.randint(1 << bits, (rows, cols), generator=random)
        zeros = torch.randint(-2, 3, shape, generator=random) + (1 << bits - 1)
        zeros[0, 0] = 0  # which GPTQ's first format stores by borrowing from its neighbour
        scales = ((1 + torch.rand(shape, generator=random)) / (6 << bits)).to(dtype)
        real[f"{name}.weight"] = (codes - zeros[:, groups]) * scales[:, groups].float()
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}
        elif method.startswith("gptq"):
            ones = _words(torch.ones(32 // bits), bits) * (method == "gptq")
            own = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - ones, "scales": scales.T}
            own["g_idx"] = groups.int()
        else:
            own = {
                "weight_packed": _words(codes, bits),
                "weight_scale": scales,
                "weight_shape": torch.tensor([rows, cols]),
            }
            own |= {"weight_zero_point": _words(zeros.T, bits).T} | (
                {"weight_g_idx": groups.int()} if scattered else {}
            )
        tensors |= {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in own.items()}

    model.save_pretrained(folder)
    save_file(float_tensors(model) | real, folder / "model.safetensors")
    whole = type(model).from_pretrained(folder, experts_implementation="eager")
    save_file(tensors, folder / "model.safetensors")
    settings = {
        "quant_method": method.removesuffix("_v2"),
        "bits": bits,
        "group_size": size,
        "checkpoint_format": method,
    }
    if method == "awq":
        settings["version"] = "GEMM"
    elif method == "compressed-tensors":
        weights = {
            "num_bits": bits,
            "symmetric": False,
            "strategy": "group" if size > 0 else "channel",
            "group_size": size,
        }
        settings = {
            "quant_method": method,
            "format": "pack-quantized",
            "config_groups": {"group_0": {"weights": weights}},
        }
    edit_config(folder, quantization_config=settings)
    return whole


def assert_near(got, expected, tolerance=0.08):
    """The median token's error. Rounding x gives these models 1 to 4%, and a misread weight tens of percent."""
    assert got.shape == expected.shape
    errors = (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() <= tolerance, errors


def is_packed(model):
    """Whether all but a twentieth of a model's bytes are."""
    sizes = [(tensor.nbytes, tensor.dtype is torch.uint8) for tensor in model.state_dict().values()]
    return sum(size for size, packed in sizes if packed) > 0.95 * sum(size for size, _ in sizes)
