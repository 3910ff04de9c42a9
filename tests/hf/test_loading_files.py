"""Which files and settings `from_pretrained` uses, in a folder and from the hub, and which keywords it takes."""

import codecs
import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from flashcomm.hf.loading import download, import_transformers, skeleton
from saved_models import assert_same_model, edit_config, load_whole
from tiny_models import tiny, token_ids

COMMIT = "c0" * 20


@pytest.fixture
def folder(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def store_with_stale_copies(folder):
    """Files of unusual names, of which the first and the last hold a stale norm."""
    tensors, norm = tiny("llama").state_dict(), "model.norm.weight"
    stale = {norm: torch.zeros_like(tensors[norm])}
    (folder / "model.safetensors").unlink()
    save_file(stale | {"lm_head.weight": tensors.pop("lm_head.weight")}, folder / "a.safetensors")
    save_file({norm: tensors.pop(norm)}, folder / "b.safetensors")
    save_file(stale | tensors, folder / "c.safetensors")
    save_file(stale, folder / "model-unlisted.safetensors")
    index = dict.fromkeys(tensors, "c.safetensors") | {"lm_head.weight": "a.safetensors", norm: "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_the_index_is_the_authority(folder):
    store_with_stale_copies(folder)
    assert_same_model(load_whole(folder), tiny("llama"))


def test_the_index_decides_what_is_downloaded(folder, tmp_path, monkeypatch):
    snapshot, revisions = tmp_path / "snapshots" / COMMIT, []

    def serve(path_or_repo_id, filenames, revision=None, **_):
        revisions.append(revision)
        snapshot.mkdir(parents=True, exist_ok=True)
        return [str(shutil.copy(folder / file, snapshot)) for file in filenames if (folder / file).exists()] or None

    store_with_stale_copies(folder)
    monkeypatch.setattr(transformers.utils.hub, "cached_files", serve)
    assert all(parameter.is_meta for parameter in skeleton("owner/model").parameters())
    assert [file.name for file in snapshot.iterdir()] == ["config.json"]
    assert download("owner/model") == snapshot
    assert sorted(file.stem for file in snapshot.glob("*.safetensors")) == ["a", "b", "c"]
    assert revisions[-1] == COMMIT
    assert_same_model(load_whole(snapshot), tiny("llama"))


@pytest.mark.versions
def test_the_hubs_keywords(folder, tmp_path):
    cached = tmp_path / "cache" / "models--owner--model"
    shutil.copytree(folder, cached / "snapshots" / COMMIT / "inner")
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text(COMMIT)
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True, "subfolder": "inner", "token": False}
    model = load_whole("owner/model", revision="v2", **hub)
    assert_same_model(model, tiny("llama"))
    assert model.name_or_path == "owner/model"
    with pytest.raises(FileNotFoundError, match="'owner/model' is neither a folder nor a model"):
        load_whole("owner/model", revision="v1", **hub)
    assert_same_model(load_whole(tmp_path, subfolder="model"), tiny("llama"))


@pytest.mark.versions
def test_keywords_that_change_the_model(folder):
    keywords = {"torch_dtype": torch.float16, "attn_implementation": "eager", "rms_norm_eps": 0.5, "eos_token_id": 7}
    keywords |= {"low_cpu_mem_usage": True, "device_map": None, "trust_remote_code": True}
    model, expected = load_whole(folder, **keywords), transformers.LlamaForCausalLM.from_pretrained(folder, **keywords)
    assert torch.equal(model(token_ids(1, 5)).logits, expected(token_ids(1, 5)).logits)
    assert model.config._attn_implementation == "eager"
    assert model.generation_config.eos_token_id == expected.generation_config.eos_token_id == 7
    assert skeleton(folder, "bfloat16", num_hidden_layers=1).model.layers[-1].self_attn.layer_idx == 0


def test_other_keywords_are_refused_by_name(folder):
    for name, value in {"device_map": "auto", "use_safetensors": False, "num_hiden_layers": 1, "tp_size": 2}.items():
        with pytest.raises(TypeError, match=name):
            skeleton(folder, **{name: value})
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        skeleton(folder, trust_remote_code=True)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:.*generation_config.json' is damaged")
@pytest.mark.parametrize("content", [None, "", "{}"])
def test_generation_settings_in_config_json(folder, content):
    edit_config(folder, repetition_penalty=0.2)
    (folder / "generation_config.json").unlink()
    if content is not None:
        (folder / "generation_config.json").write_text(content)
    models = load_whole(folder), transformers.AutoModelForCausalLM.from_pretrained(folder), tiny("llama")
    got, expected, plain = (model.generate(token_ids(1, 5), max_new_tokens=6).tolist() for model in models)
    assert got == expected
    assert (got == plain) == (content == "{}")


def test_generation_settings_with_a_byte_order_mark(folder):
    (folder / "generation_config.json").write_bytes(codecs.BOM_UTF8 + b'{"repetition_penalty": 1.5}\r\n')
    assert load_whole(folder).generation_config.repetition_penalty == 1.5


def test_config_json_may_name_the_weights(folder):
    save_file(tiny("llama", seed=1).state_dict(), folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_same_model(load_whole(folder), tiny("llama", seed=1))
    edit_config(folder, transformers_weights=str(Path("..", "model", "tuned.safetensors")))
    with pytest.raises(ValueError, match="inside the model's folder"):
        load_whole(folder)


def test_an_old_transformers_is_refused(folder, monkeypatch):
    monkeypatch.setattr(import_transformers(), "__version__", "4.57.6")
    with pytest.raises(ImportError, match=r"transformers 4\.57\.6 is installed.*5\.5 or later"):
        load_whole(folder)


def test_loading_keeps_no_weight_alive(folder):
    gc.disable()
    try:
        model = load_whole(folder)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert [weight() for weight in weights] == [None] * len(tiny("llama").state_dict())
    finally:
        gc.enable()
