"""`flashcomm explain MODEL` and `flashcomm check MODEL`."""

import json
import re

import pytest
import transformers

from commands import run_forked
from tiny_models import OPT_PLAN, randomize, tiny, tiny_opt


def flashcomm(*arguments):
    return run_forked("flashcomm", *arguments)


def test_explain_needs_no_weights(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 32000}
    transformers.MistralConfig(**sizes, num_hidden_layers=4, dtype="bfloat16").save_pretrained(tmp_path)
    result = flashcomm("explain", tmp_path, "--tp", "4", "--fc1", "on")
    assert (result.returncode, result.stderr) == (0, "")
    whole = 2 * (4 * (3 * 4096 * 14336 + 4096 * 10240 + 2 * 4096) + 2 * 32000 * 4096 + 4096) / 2**30
    for line in [
        "4 x model.layers.*.self_attn: split by head (32 heads, 8 KV heads)",
        "model.embed_tokens, lm_head: split by vocabulary",
        f"unsharded: {whole:.1f} GiB",
        f"rank 3: {whole * 256 + 0.05:.1f} MiB (25%)",
        "1 x all_reduce, 8 x mm_reduce_scatter, 8 x all_gather_mm, 1 x all_gather",
        "4 x model.layers.*: fast route",
    ]:
        assert line in result.stdout


def test_explain_says_what_stays_whole_and_takes_a_plan_as_windows_saves_it(tmp_path):
    tiny_opt().config.save_pretrained(tmp_path)
    refused = flashcomm("explain", tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "no tensor-parallel plan" in refused.stderr
    plan = OPT_PLAN | {"layers.1.self_attn": "replicate"}
    (tmp_path / "plan.json").write_text(json.dumps(plan, indent=1), encoding="utf-16", newline="\r\n")
    report = flashcomm("explain", tmp_path, "--plan", tmp_path / "plan.json").stdout
    assert "self_attn: whole: the plan says so" in report
    assert "run flashcomm check MODEL --tp 2" in report
    assert "cannot read" in flashcomm("explain", tmp_path, "--plan", tmp_path / "none.json").stderr


def test_check_passes_a_right_model(tmp_path):
    tiny("granite").save_pretrained(tmp_path)
    result = flashcomm("check", tmp_path, "--tp", "3")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^\| (o\w+) .*\| (\w+)$", result.stdout, re.MULTILINE) == [("off", "ok"), ("on", "ok")]


@pytest.mark.slow
def test_a_wrong_plan_leaves_its_block_whole_and_the_model_right(tmp_path):
    config = transformers.GPTNeoXConfig(vocab_size=101, hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    config.intermediate_size = 8
    randomize(transformers.GPTNeoXForCausalLM(config)).save_pretrained(tmp_path)
    (tmp_path / "plan.json").write_text('{"query_key_value": "packed_colwise"}')  # but it is packed head by head
    result = flashcomm("check", tmp_path, "--plan", tmp_path / "plan.json")
    assert (result.returncode, result.stdout.count("| ok")) == (0, 2), result.stderr


def test_check_fails_weights_that_quantisation_ruins(tmp_path):
    model = tiny("llama").requires_grad_(False)
    for layer in model.model.layers:  # a feature that is never used sets every scale, so all others round to zero
        layer.input_layernorm.weight[0] = layer.post_attention_layernorm.weight[0] = 0
        layer.self_attn.v_proj.weight[:, 0] = layer.mlp.up_proj.weight[:, 0] = 1e4
    model.save_pretrained(tmp_path)
    result = flashcomm("check", tmp_path, "--quantization", "w8a8_dynamic")
    assert (result.returncode, result.stdout.count("FAILED")) == (1, 2), result.stderr
