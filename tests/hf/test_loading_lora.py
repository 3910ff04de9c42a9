"""LoRA adapters that PEFT saved, merged as they load, against PEFT's own forward."""

import shutil

import peft
import pytest
import torch
import transformers

import flashcomm
from ranks import shm
from saved_models import assert_reads_like, edit_config, edit_tensors, load_whole
from tiny_models import assert_matches, tiny, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = token_ids(2, 7)


def adapt(base, root, **settings):
    """Saves a model and a random adapter for it. Returns the adapted model."""
    base.save_pretrained(root / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(root / "adapter")
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    patterns = {"rank_pattern": {r"1\.mlp\.up_proj": 2}, "alpha_pattern": {"k_proj": 11, "proj": 99}}
    model = adapt(tiny("llama"), root, target_modules="all-linear", use_rslora=True, bias="all", **patterns)
    return root, model(IDS).logits


@pytest.mark.on(shm(3))
def test_each_rank_merges_its_share(tp, adapted):
    root, logits = adapted
    assert_matches(flashcomm.from_pretrained(root / "base", adapter=root / "adapter")(IDS).logits, logits)


def test_an_adapter_alone_and_beside_the_weights(adapted, tmp_path):
    root, logits = adapted
    assert_matches(load_whole(root / "adapter")(IDS).logits, logits)
    for part in ("base", "adapter"):
        shutil.copytree(root / part, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, "adapter_config.json", base_model_name_or_path=None)
    assert_matches(load_whole(tmp_path)(IDS).logits, logits)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="names no base model"):
        load_whole(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=str,
)
def test_a_tied_embedding_or_head_is_changed_alone(tmp_path, settings):
    expected = adapt(tiny("qwen2"), tmp_path, **settings)
    assert_matches(load_whole(tmp_path / "adapter")(IDS).logits, expected(IDS).logits)


def test_slices_of_weights_that_are_stored_as_in_by_out(tmp_path):
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=1))
    model = adapt(base, tmp_path, target_modules=["c_attn", "c_proj", "wpe"], fan_in_fan_out=True)
    assert_reads_like(model.merge_and_unload(), tmp_path / "adapter", tolerance=1e-6)


FACTOR = "base_model.model.model.layers.{}.mlp.up_proj.lora_B.weight"
SETTINGS = {
    "sets use_dora": {"use_dora": True},
    "sets a_new_variant": {"a_new_variant": {"on": 1}},
    "init_lora_weights='pissa'": {"init_lora_weights": "pissa"},
    "of the type IA3": {"peft_type": "IA3"},
    r"as \[3, \d+\], where \[4, \d+\] would fit": {"r": 4},
}
TENSORS = {
    "only one of lora_A and lora_B": lambda tensors: tensors.pop(FACTOR.format(0)),
    FACTOR.format(2): lambda tensors: tensors.update({FACTOR.format(2): torch.ones(70, 3)}),
}


def test_what_cannot_be_merged_is_refused_by_name(adapted, tmp_path):
    for message in SETTINGS | TENSORS:
        shutil.copytree(adapted[0] / "adapter", tmp_path, dirs_exist_ok=True)
        edit_config(tmp_path, "adapter_config.json", **SETTINGS.get(message, {}))
        edit_tensors(tmp_path, TENSORS.get(message, len), "adapter_model.safetensors")
        with pytest.raises(ValueError, match=f"cannot merge the adapter '{tmp_path}'.*{message}"):
            load_whole(tmp_path)
