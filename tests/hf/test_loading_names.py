"""Stored tensors become the parameters and buffers that transformers makes of them, through each kind of converter."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Chunk, ConversionOps, Transpose, WeightConverter

from flashcomm.hf import loading
from flashcomm.hf.loading.checkpoint import StoredTensor
from saved_models import assert_reads_like, assert_same_model, edit_config, edit_tensors, load_whole
from tiny_models import tiny, tiny_with_vision

pytestmark = pytest.mark.filterwarnings("error::UserWarning:flashcomm")
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 10, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def random_model(model_type, **settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def assert_loads_like_transformers(folder, kind=transformers.AutoModelForCausalLM, **keywords):
    expected = kind.from_pretrained(folder, **keywords)
    model = assert_reads_like(expected, folder, **keywords)
    assert_same_model(model, expected)
    return model


def elements_read(monkeypatch, folder, name, index):
    model, reader = loading.open_pretrained(folder)
    pieces, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *args: pieces.append(read(*args)) or pieces[-1])
    reader.read(model.get_parameter(name), index)
    return sum(piece.numel() for piece in pieces)


@pytest.mark.versions
def test_experts_are_renamed_stacked_and_joined(tmp_path, monkeypatch):
    random_model("mixtral", **SIZES, num_local_experts=11).save_pretrained(tmp_path)  # 10 sorts before 2 as text
    assert_loads_like_transformers(tmp_path)
    across_gate_and_up = slice(1, 3), slice(8, 13), slice(0, 7)
    assert elements_read(monkeypatch, tmp_path, "model.layers.0.mlp.experts.gate_up_proj", across_gate_and_up) == 70


def test_a_gap_in_the_experts_is_not_closed(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    name = "model.layers.1.mlp.experts.{}.down_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name.format(5): tensors.pop(name.format(2))}))
    with pytest.raises(ValueError, match=f"has no tensor '{name.format(2)}'"):
        load_whole(tmp_path)


class Negate(ConversionOps):
    """An operation that flashcomm knows nothing of."""

    def convert(self, tensors, **_):
        return {name: -tensor.flip(0) for name, tensor in tensors.items()}


@pytest.mark.versions
@pytest.mark.parametrize(("more", "elements"), [([], 3 * 4), ([Negate()], 2 * 10 * 16)], ids=["sliced", "whole"])
def test_transposes_chunks_and_any_other_converter(tmp_path, monkeypatch, more, elements):
    def mapping(*args, **keywords):
        targets = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
        return [WeightConverter("mlp.fused.weight", targets, operations=[Transpose(0, 1), Chunk(dim=0), *more])]

    def fuse(tensors):
        for layer in range(2):
            parts = [tensors.pop(f"model.layers.{layer}.mlp.{name}_proj.weight") for name in ("gate", "up")]
            tensors[f"model.layers.{layer}.mlp.fused.weight"] = torch.cat(parts).T.contiguous()

    random_model("llama", **SIZES | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    edit_tensors(tmp_path, fuse)
    for module in (conversion_mapping, transformers.modeling_utils):
        monkeypatch.setattr(module, "get_model_conversion_mapping", mapping)
    assert_loads_like_transformers(tmp_path)
    index = slice(1, 4), slice(2, 6)
    assert elements_read(monkeypatch, tmp_path, "model.layers.1.mlp.up_proj.weight", index) == elements


@pytest.mark.versions
def test_a_stored_buffer_and_float32_modules(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "first_k_dense_replace": 0}
    saved = random_model("glm4_moe", **SIZES, **experts)
    saved.save_pretrained(tmp_path)
    model = assert_loads_like_transformers(tmp_path, dtype=torch.bfloat16)
    bias = "model.layers.0.mlp.gate.e_score_correction_bias"
    assert torch.equal(model.get_buffer(bias), saved.get_buffer(bias))
    edit_tensors(tmp_path, lambda tensors: tensors.pop(bias))
    with pytest.raises(ValueError, match=f"has no tensor '{bias}'"):
        load_whole(tmp_path)


@pytest.mark.versions
def test_a_computed_buffer_beside_a_weight(tmp_path):
    random_model("gemma3_text", **SIZES, head_dim=8).save_pretrained(tmp_path)
    assert assert_loads_like_transformers(tmp_path).model.embed_tokens.embed_scale == 4


def test_names_without_the_prefix_and_stale_buffers(tmp_path):
    saved = random_model("gpt2", vocab_size=50, n_embd=8, n_head=2, n_layer=1, n_positions=9)
    saved.save_pretrained(tmp_path)
    save_file(saved.transformer.state_dict() | {"h.0.attn.bias": torch.ones(9, 9)}, tmp_path / "model.safetensors")
    model = assert_loads_like_transformers(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_parameter_whose_constructor_ignores_the_meta_device(tmp_path):
    random_model("diffllama", **SIZES).save_pretrained(tmp_path)
    assert_loads_like_transformers(tmp_path)


def test_a_type_that_borrows_the_classes_of_another(tmp_path):
    random_model("internlm3", **SIZES).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["InternLM3ForCausalLM"])
    assert type(assert_loads_like_transformers(tmp_path)) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("head", ["copy", "alone", "one row differs"])
def test_a_tied_head_that_is_stored(tmp_path, head):
    def store(tensors):
        embedding = "model.embed_tokens.weight"
        tensors["lm_head.weight"] = tensors.pop(embedding) if head == "alone" else tensors[embedding].clone()
        tensors["lm_head.weight"][-1] += head == "one row differs"

    random_model("llama", **SIZES | {"vocab_size": 70_000}, tie_word_embeddings=True).save_pretrained(tmp_path)
    edit_tensors(tmp_path, store)
    model = load_whole(tmp_path)
    model.tie_weights()  # must not undo the choice
    assert_same_model(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_unused_tensors_are_named(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, attention_bias=False, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"does not use .*layers\.0\.self_attn\.q_proj\.bias.*layers\.1\.mlp\.up_proj"):
        load_whole(tmp_path)


@pytest.mark.versions
def test_a_checkpoint_without_its_vision_tower(tmp_path):
    whole = tiny_with_vision("qwen3_5_text")
    whole.save_pretrained(tmp_path)
    text = {name: tensor for name, tensor in whole.state_dict().items() if "visual" not in name}
    save_file(text, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"no tensor 'model\.visual.*loaded as Qwen3_5ForCausalLM"):
        assert_same_model(load_whole(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))

    lost = next(name for name in whole.state_dict() if name not in text)
    save_file({name: each for name, each in whole.state_dict().items() if name != lost}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"has no tensor '{lost}'"):
        load_whole(tmp_path)


def test_a_checkpoint_without_its_head(tmp_path):
    tiny("llama").model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    with pytest.warns(UserWarning, match="loaded as LlamaModel"):
        assert_same_model(load_whole(tmp_path), transformers.AutoModel.from_pretrained(tmp_path))

    tiny("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(ValueError, match=r"has no tensor 'lm_head\.weight'"):
        load_whole(tmp_path)
