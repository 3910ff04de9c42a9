"""Models that are refused, and the advice that comes with the refusal, followed to the end."""

import copy

import peft
import pytest
import torch
import transformers

import flashcomm
from packed_models import write_gguf
from ranks import shm
from tiny_models import assert_matches, tiny, token_ids


@pytest.mark.on(shm(2))
def test_a_peft_model_is_refused_by_its_adapter(tp):
    for kind, name in [(peft.PromptTuningConfig, "PROMPT_TUNING"), (peft.PrefixTuningConfig, "PREFIX_TUNING")]:
        torch.manual_seed(0)
        model = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        with pytest.raises(ValueError, match=rf"adapter 'default' \({name}\).*cannot be merged"):
            flashcomm.parallelize(model)

    settings = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    adapted, ids = peft.get_peft_model(tiny("qwen3_moe"), settings).eval().requires_grad_(False), token_ids(1, 6)
    with pytest.raises(ValueError, match=r"adapter 'default' \(LORA\); parallelize model\.merge_and_unload\(\)"):
        flashcomm.parallelize(adapted)
    expected = adapted(input_ids=ids).logits
    assert_matches(flashcomm.parallelize(adapted.merge_and_unload())(ids).logits, expected)


@pytest.mark.on(shm(2))
def test_a_wrapper_comes_after_the_split(tp):
    model, ids = tiny("llama"), token_ids(1, 4)
    with pytest.raises(ValueError, match="OptimizedModule wraps a transformers model; parallelize that model first"):
        flashcomm.parallelize(torch.compile(model, backend="eager"))
    assert_matches(flashcomm.parallelize(model)(ids).logits, tiny("llama")(ids).logits)


@pytest.mark.on(shm(2))
def test_a_gguf_file_may_go_through_transformers(tp, tmp_path):
    write_gguf(tmp_path / (name := f"{tp.rank}.gguf"))
    whole, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=name), token_ids(2, 5)
    assert_matches(flashcomm.parallelize(copy.deepcopy(whole))(ids).logits, whole(ids).logits)
