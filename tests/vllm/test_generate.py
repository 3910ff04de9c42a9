"""Whole engines give the same greedy tokens with and without the plug-in, and the profiler shows whose ops ran."""

import pytest
from checkpoints import LAYERS, save_adapter, save_qwen2_with_int8_down_proj
from engines import GPT2, NEW_TOKENS, fresh_ranks, generate, ours

ROW_LAYERS = {"gpt2": 24, "qwen2": 2 * LAYERS}


def compare(without, within, ops, line):
    assert all(len(set(tokens)) > 2 for tokens in without[0].tokens), "tokens that repeat would prove little"
    for run in without + within:
        assert run.tokens == without[0].tokens
        assert not run.replayed
    for run in without:
        assert run.ops["c10d::allreduce_"] >= NEW_TOKENS
        assert not [name for name in run.ops if name.startswith("flashcomm")]
        assert run.log == []
    assert [run.ops for run in within] == [ops, ops]
    assert [run.log for run in within] == [[line], []]


@pytest.mark.parametrize(("name", "mode"), [("gpt2", "eager"), ("qwen2", "eager"), ("qwen2", "compiled")])
def test_same_tokens(stock, plugged, qwen2, name, mode):
    # The plug-in compiles after stock vLLM has left its graph in the cache.
    model = GPT2 if name == "gpt2" else qwen2
    runs = {ranks: ranks.run(generate, model, enforce_eager=mode == "eager") for ranks in (stock, plugged)}
    count = ROW_LAYERS[name]
    compare(runs[stock], runs[plugged], ours(count), f"flashcomm took {count} of {count} row-parallel layers, on shm")


def test_a_new_process_replays_the_cached_graph(stock_tokens, qwen2):
    for _ in range(2):  # the first turn compiles, unless another test has
        with fresh_ranks("1") as ranks:
            runs = ranks.run(generate, qwen2, enforce_eager=False)
        if runs[0].replayed:
            break
    assert [(run.replayed, run.tokens, run.ops) for run in runs] == [(True, stock_tokens, ours(4))] * 2


def test_quantised_layers_are_left(stock, plugged, tmp_path):
    model = save_qwen2_with_int8_down_proj(tmp_path)
    runs = [ranks.run(generate, model, enforce_eager=True) for ranks in (stock, plugged)]
    line = "flashcomm took 2 of 4 row-parallel layers, on shm; left 2: quantised by CompressedTensorsLinearMethod"
    compare(*runs, ours(2, summed=2), line)


def test_lora_layers_are_left(stock, plugged, qwen2, tmp_path):
    adapter = save_adapter(tmp_path)
    runs = [ranks.run(generate, qwen2, adapter, enforce_eager=True, dtype="bfloat16") for ranks in (stock, plugged)]
    compare(*runs, ours(0, summed=4), "flashcomm took 0 of 4 row-parallel layers; left 4: LoRA is enabled")
