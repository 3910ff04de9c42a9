"""GPTQ, AWQ and W4A16 checkpoints against the real weights that they stand for. tests/formats has the tools' own."""

import pytest
import torch
from safetensors.torch import load_file

import flashcomm
from flashcomm import Config, _ops
from flashcomm.hf.loading import load_unsharded, open_pretrained
from flashcomm.layers.local import LocalLinear
from packed_models import assert_near, write_grouped
from quantized_models import prefill_and_step
from ranks import shm
from saved_models import edit_config, edit_tensors
from tiny_models import token_ids

CT = "compressed-tensors"
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
CASES = {
    "gptq": ("llama", "gptq", {}),
    "gptq, activation order": ("qwen2", "gptq", {"scattered": True}),
    "gptq 2, 8 bits, by channel": ("qwen3", "gptq_v2", {"bits": 8, "size": -1}),
    "gptq, experts in activation order": ("qwen3_moe", "gptq", {"scattered": True, "size": 16, "mlp_only_layers": []}),
    "awq": ("gemma3_text", "awq", {"size": 64}),
    "awq, partly floating": ("qwen3_5_moe_text", "awq", {"skip": "in_proj_[ab]|shared", **TWO_LAYERS}),
    "w4a16": ("phi3", CT, {"dtype": torch.bfloat16, "scattered": True, "intermediate_size": 101}),
    "w8a16, experts": ("qwen3_5_moe_text", CT, {"bits": 8, "dtype": torch.float32, "size": -1, **TWO_LAYERS}),
}
IDS = token_ids(3, 9)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each case's folder, and its real weights and logits."""
    cases = {}
    for case, (family, method, options) in CASES.items():
        whole = write_grouped(folder := tmp_path_factory.mktemp("grouped"), family, method, **options)
        cases[case] = folder, whole(IDS).logits.detach()
        torch.save(whole.state_dict(), folder / "real.pt")
    return cases


@pytest.mark.parametrize("case", CASES)
def test_the_packed_weights_are_the_files_own_numbers(case, written):
    real = torch.load(written[case][0] / "real.pt")
    layers = {name: each for name, each in load_unsharded(written[case][0]).named_modules() if f"{name}.weight" in real}
    packed = {name: layer for name, layer in layers.items() if isinstance(layer, LocalLinear)}
    in_file = [name.rpartition(".") for name in load_file(written[case][0] / "model.safetensors")]
    assert packed.keys() == {name for name, _, end in in_file if end in ("qweight", "weight_packed")} & layers.keys()
    assert packed
    for name, layer in packed.items():
        rows = torch.arange(layer.out_features, dtype=torch.int32)
        assert torch.equal(
            _ops.unpack_rows(layer.weight, rows, layer.in_features, torch.float32), real[f"{name}.weight"]
        )


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("case", CASES)
def test_split_over_three_ranks(tp, case, written):
    folder, expected = written[case]
    for config in (Config(fc1="off"), Config(fc1="on", ep_size=3)):
        assert_near(prefill_and_step(flashcomm.from_pretrained(folder, config=config), IDS), expected)


def configured(**settings):
    return lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4} | settings)


def stored(suffix, change):
    name = f"model.layers.0.mlp.down_proj.{suffix}"
    return lambda folder: edit_tensors(
        folder, lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})
    )


def reordered_without_its_index(folder):
    configured(desc_act=True, group_size=32)(folder)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.mlp.down_proj.g_idx"))


REFUSED = {
    r"down_proj\.g_idx": reordered_without_its_index,
    "GPTQ's 3 bits": configured(bits=3),
    "GPTQ's format marlin": configured(checkpoint_format="marlin"),
    "AWQ's format gemv": configured(quant_method="awq", version="gemv"),
    r"qweight.* is I32 \[13, 71\], but must be I32 \[any, 72\]": stored("qweight", lambda tensor: tensor[:, 1:]),
    "fits neither 4 bits nor 8": stored("qzeros", lambda tensor: tensor[:, 1:]),
    "g_idx.* must name groups from 0 to 3": stored("g_idx", lambda tensor: tensor + 1),
    "are not all finite": stored("scales", lambda tensor: tensor / 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_lacking_or_damaged_is_refused_by_name(message, tmp_path):
    write_grouped(tmp_path, "llama", "gptq")
    REFUSED[message](tmp_path)
    with pytest.raises(ValueError, match=message):
        (open_pretrained if "'s " in message else load_unsharded)(tmp_path)
