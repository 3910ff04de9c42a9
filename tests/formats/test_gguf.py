"""GGUF files that llama.cpp's converter writes, against the models that it was given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import flashcomm
from commands import run_forked
from convert import CASES, original
from flashcomm import Config
from generation_cases import SMOLLM
from packed_models import assert_near
from quantized_models import prefill_and_step
from ranks import shm
from tiny_models import assert_matches, token_ids

ROOT = Path(__file__).parents[2]
TEXT = " ".join((ROOT / "LICENSE").read_text().split())


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("converted"), ROOT / "build/llama.cpp/vendor/llama.cpp"
    paths = [os.environ.get("PYTHONPATH"), ROOT / "tests/support", source, source / "gguf-py", ROOT / "build/formats"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    command = [sys.executable, Path(__file__).with_name("convert.py"), folder]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", CASES)
def test_every_family(tp, family, converted):
    whole, ids = original(family), token_ids(3, 20)
    expected, attention = whole(ids).logits, whole.config._attn_implementation
    exact = flashcomm.from_pretrained(converted / family / "F32.gguf", attn_implementation=attention)
    assert_matches(prefill_and_step(exact, ids), expected)
    for fc1 in ("off", "on"):
        model = flashcomm.from_pretrained(converted / family / "Q8_0.gguf", config=Config(fc1=fc1))
        assert model.lm_head.weight.dtype is torch.uint8
        assert_near(prefill_and_step(model, ids), expected)
        assert all(block.body for layer in model.model._fast.bind(model.model).described for block in layer)


def mean_kl(logits, of):
    return float(
        torch.nn.functional.kl_div(logits.log_softmax(-1), of.log_softmax(-1), log_target=True, reduction="batchmean")
    )


def test_smollm2_is_the_files_model_and_int4_is_a_better_one(converted):
    file, ids = converted / "smollm.gguf", torch.tensor([flashcomm.load_tokenizer(SMOLLM)(TEXT)["input_ids"][:256]])
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        floating = load(SMOLLM, dtype=torch.float32)(ids).logits[0]
        dequantised = load(converted, gguf_file=file.name, dtype=torch.float32)(ids).logits[0]
    from_file = mean_kl(flashcomm.from_pretrained(file, tp=2)(ids).logits[0].float(), dequantised)
    model = flashcomm.from_pretrained(SMOLLM, tp=2, config=Config(quantization="int4"))
    int4, q4_0 = mean_kl(model(ids).logits[0].float(), floating), mean_kl(dequantised, floating)
    size = sum(model.on_ranks(lambda own: sum(weight.nbytes for weight in own.parameters()))) / file.stat().st_size
    print(f"KL from the file {from_file:.4f}; from the float model, int4 {int4:.3f} in {size:.3f} of Q4_0's {q4_0:.3f}")
    assert from_file <= 0.005
    assert int4 < q4_0
    assert size <= 1.05


def test_the_command_uses_the_files_tokenizer_and_chat_template(converted):
    file, chat = converted / "smollm.gguf", [{"role": "user", "content": "What is the capital of France? 12345 é"}]
    ours, theirs = flashcomm.load_tokenizer(file), flashcomm.load_tokenizer(SMOLLM)
    assert ours(TEXT)["input_ids"] == theirs(TEXT)["input_ids"]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    result = run_forked(
        "flashcomm", "generate", file, "--tp", 2, "--prompt", "What is the capital of France?", "--json"
    )
    assert "Paris" in json.loads(result.stdout)["text"], result.stderr


@pytest.mark.parametrize(("name", "bos"), [("llama-bpe", [128000]), ("qwen2", [])])
def test_a_real_vocabulary_gives_llama_cpps_tokens(name, bos):
    file = ROOT / f"build/llama.cpp/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [bos + list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert flashcomm.load_tokenizer(file)(texts)["input_ids"] == expected


def test_added_tokens_that_are_not_ascii_keep_the_files_ids():
    file = ROOT / "build/llama.cpp/vendor/llama.cpp/models/ggml-vocab-deepseek-coder.gguf"
    tokenizer = flashcomm.load_tokenizer(file.parent, gguf_file=file.name)
    ids = tokenizer(f"Hello{tokenizer.eos_token}")["input_ids"]
    assert (ids, len(tokenizer)) == ([32013, 17535, 32014], 32256)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "Hello"
