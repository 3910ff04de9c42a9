"""`from_pretrained`: every layout of a checkpoint, every way that one can be broken, and the memory that it takes."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import flashcomm
from callers import status_bytes
from flashcomm import Config
from ranks import World, shm
from saved_models import edit_config, edit_tensors
from tiny_models import PLAIN_EXPERTS, assert_matches, image_prompt, tiny, tiny_with_vision, token_ids


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen3_moe"):
        tiny(family).save_pretrained(root / family)
    tiny("qwen3_moe").save_pretrained(root / "qwen3_moe-indexed", max_shard_size="20KB")
    tiny_with_vision("qwen3_5_moe_text").save_pretrained(root / "vision")
    # As Qwen3.5-MoE is published: stacked experts, and a multi-token-prediction head that transformers leaves out.
    published = shutil.copytree(root / "vision", root / "published")
    tensors = tiny_with_vision("qwen3_5_moe_text").state_dict() | {"mtp.fc.weight": torch.ones(2, 2)}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors, published / "model.safetensors")
    tiny("llama").bfloat16().save_pretrained(root / "bfloat16")
    edit_config(shutil.copytree(root / "published", root / "text-only"), architectures=["Qwen3_5MoeForCausalLM"])
    retrained = tiny("qwen2", vocab_size=3000, tie_word_embeddings=False)
    retrained.lm_head.weight.copy_(retrained.model.embed_tokens.weight)[1500] *= 9
    retrained.save_pretrained(root / "one-row-untied")
    edit_config(root / "one-row-untied", tie_word_embeddings=True)
    return root


@pytest.mark.versions
@pytest.mark.on(shm(3))
def test_single_and_indexed_checkpoints(tp, saved):
    ids, whole = token_ids(2, 6), tiny("qwen3_moe")
    for folder, config in [("qwen3_moe", Config(fc1="on")), ("qwen3_moe-indexed", Config(ep_size=tp.size))]:
        model = flashcomm.from_pretrained(saved / folder, config=config)
        assert type(model) is type(whole)
        assert not model.training
        assert_matches(model(ids).logits, whole(ids).logits)


@pytest.mark.slow
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("folder", ["vision", "published"])
def test_checkpoints_with_a_vision_tower(tp, folder, saved):
    whole = transformers.AutoModelForImageTextToText.from_pretrained(saved / folder, **PLAIN_EXPERTS)
    model = flashcomm.from_pretrained(saved / folder, config=Config(fc1="on"))
    assert_matches(model(**image_prompt()).logits, whole(**image_prompt()).logits)


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_types_ties_and_quantisation(tp, saved):
    assert flashcomm.from_pretrained(saved / "bfloat16").dtype == torch.bfloat16
    assert flashcomm.from_pretrained(saved / "bfloat16", dtype="Float16").dtype == torch.float16
    with pytest.raises(ValueError, match=r"dtype is torch\.int8"):
        flashcomm.from_pretrained(saved / "llama", dtype=torch.int8)
    ids, config = token_ids(1, 5), Config(quantization="w8a8_dynamic")
    for folder in ("one-row-untied", "text-only"):
        whole = transformers.AutoModelForCausalLM.from_pretrained(saved / folder, **PLAIN_EXPERTS)
        assert_matches(flashcomm.from_pretrained(saved / folder)(ids).logits, whole(ids).logits)
    with pytest.raises(ValueError, match=r"rank 0 has ep_size=1 and rank 1 has ep_size=2$"):
        flashcomm.from_pretrained(saved / "qwen3_moe", config=Config(ep_size=1 + tp.rank))
    loaded = flashcomm.from_pretrained(saved / "qwen3_moe", config=config)
    assert torch.equal(loaded(ids).logits, flashcomm.parallelize(tiny("qwen3_moe"), config=config)(ids).logits)


SHARD, EXPERT = "model-00002-of-*.safetensors", "model.layers.1.mlp.experts.4.up_proj.weight"
DAMAGE = {
    r"model-00002-of-\d+.safetensors' is missing": lambda folder: next(folder.glob(SHARD)).unlink(),
    r"model-00002-of-\d+.safetensors' is truncated": lambda folder: (file := next(folder.glob(SHARD))).write_bytes(
        file.read_bytes()[:-9]
    ),
    "model.safetensors.index.json' is damaged": lambda folder: (folder / "model.safetensors.index.json").write_text(
        "{"
    ),
    "has neither model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "has no tensor 'model.norm.weight'": lambda folder: edit_tensors(folder, lambda t: t.pop("model.norm.weight")),
    f"has no tensor '{EXPERT}'": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(EXPERT)),
    "already quantised, as I8": lambda folder: edit_tensors(folder, lambda t: t.update({EXPERT: t[EXPERT].char()})),
    r"is \[101, 36\], but config.json makes it \[99, 36\]": lambda folder: edit_config(folder, vocab_size=99),
    "already quantised with fp8": lambda folder: edit_config(folder, quantization_config={"quant_method": "fp8"}),
    "already quantised with w8a8s": lambda folder: edit_config(folder, quantize="w8a8s"),
    "cannot read the config.json.*hidden_size": lambda folder: edit_config(folder, hidden_size="36"),
    "num_hidden_layers=1000000, but": lambda folder: edit_config(folder, num_hidden_layers=10**6),
    "num_key_value_heads=0, but": lambda folder: edit_config(folder, num_key_value_heads=0),
    "hidden_size=-36, but": lambda folder: edit_config(folder, hidden_size=-36),
    "cannot build a Qwen3MoeForCausalLM.*swish2": lambda folder: edit_config(folder, hidden_act="swish2"),
}


@pytest.mark.on(shm(2))
def test_damage_on_one_ranks_disk_is_named_on_every_rank(tp, saved, tmp_path):
    for number, (message, damage) in enumerate(DAMAGE.items()):
        source = saved / ("qwen3_moe-indexed" if message.startswith("model") else "qwen3_moe")
        folder = shutil.copytree(source, tmp_path / f"{tp.rank}-{number}")
        if tp.rank == 1:
            damage(folder)
        with pytest.raises((OSError, ValueError, RuntimeError), match=message):
            flashcomm.from_pretrained(folder)


def load_and_measure(folder, small_folder, quantization):
    """How far the peak of resident memory rose, file pages included, and what the model then holds."""
    config = Config(quantization=quantization)
    flashcomm.from_pretrained(small_folder, config=config)  # imports and set-up
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    model = flashcomm.from_pretrained(folder, config=config)
    return status_bytes("VmHWM") - before, sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=16, vocab_size=16384, architectures=["LlamaForCausalLM"]
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    tensors = {name: torch.full(like.shape, 0.01, dtype=torch.bfloat16) for name, like in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)
    assert (folder / "model.safetensors").stat().st_size > 5e8
    largest = max(tensor.nbytes for tensor in tensors.values())
    del tensors
    yield folder, largest
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "quantization"), [(4, None), (2, "w8a8_dynamic")])
def test_peak_memory_is_a_ranks_share(large, saved, ranks, quantization):
    folder, largest = large
    with World(ranks) as world:
        for peak, share in world.run(load_and_measure, folder, saved / "llama", quantization):
            print(f"peak {peak >> 20} MiB for a share of {share >> 20} MiB; the largest tensor is {largest >> 20} MiB")
            assert share < 1.01 * (folder / "model.safetensors").stat().st_size / ranks
            assert peak <= 1.2 * share + largest
