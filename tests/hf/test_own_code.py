"""The user's own code in a model, put there before the split or after: transformers' result, or an error."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import flashcomm
from flashcomm import Config
from ranks import shm
from tiny_models import CACHE, assert_matches, tiny, token_ids

pytestmark = pytest.mark.on(shm(3))
IDS = token_ids(1, 23)


def steer_the_last_token(out):
    out[..., -1, :] += torch.arange(out.shape[-1])
    return out


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return steer_the_last_token(self.inner(*args, **kwargs))


@pytest.mark.parametrize("name", ["0", "0.mlp", "0.input_layernorm"])
def test_a_wrapper_sees_all_tokens(tp, name):
    whole, model = tiny("llama"), flashcomm.parallelize(tiny("llama"), config=Config(fc1="on"))
    for each in (whole, model):
        each.model.layers.set_submodule(name, Steered(each.model.layers.get_submodule(name)))
    assert_matches(model(IDS).logits, whole(IDS).logits)


def test_a_patched_layer_sees_all_tokens(tp):
    kind, config = modeling_llama.LlamaDecoderLayer, Config(fc1="on")
    own, earlier = kind.forward, flashcomm.parallelize(tiny("llama"), config=config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "forward", lambda *args, **kwargs: steer_the_last_token(own(*args, **kwargs)))
        for model in (earlier, flashcomm.parallelize(tiny("llama"), config=config)):
            assert_matches(model(IDS).logits, tiny("llama")(IDS).logits)


def slopes_by_head(patch):
    def attend(module, q, k, v, mask, **kwargs):
        bias = (0.5 ** torch.arange(q.shape[1]))[:, None, None] * torch.arange(k.shape[2])
        return modeling_llama.eager_attention_forward(module, q, k, v, mask + bias, **kwargs)

    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "slopes", attend)
    patch.setitem(masks._global_mapping, "slopes", masks["eager"])
    return "slopes"


def normed_features(patch):
    def forward(self, x):
        return self.down_proj(nn.functional.normalize(self.gate_proj(x) * self.up_proj(x), dim=-1))

    patch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    return "sdpa"


@pytest.mark.parametrize("change", [slopes_by_head, normed_features])
def test_code_that_needs_a_whole_block_gets_one_or_is_refused(tp, change):
    earlier = flashcomm.parallelize(tiny("llama"))
    with pytest.MonkeyPatch.context() as patch:
        whole = tiny("llama", attn_implementation=(name := change(patch)))
        assert_matches(flashcomm.parallelize(copy.deepcopy(whole))(IDS).logits, whole(IDS).logits)
        earlier.set_attn_implementation(name)
        with pytest.raises(RuntimeError, match=r"is split, and .* has come into its code since"):
            earlier(IDS)
    earlier.set_attn_implementation("sdpa")
    assert_matches(earlier(IDS).logits, tiny("llama")(IDS).logits)


def test_a_config_that_one_rank_has_edited(tp):
    model = flashcomm.parallelize(tiny("qwen2"))
    if torch.distributed.get_rank() == 1:
        model.config.layer_types[0] = "sliding_attention"
    with pytest.raises(RuntimeError, match=r"inputs of rank . and rank . differ"):
        model(IDS)
    with pytest.raises(ValueError, match=r"config\.layer_types"):
        model.generate(IDS, max_new_tokens=1)


def test_another_cache_of_the_same_length(tp):
    model = flashcomm.parallelize(tiny("llama"))
    caches = [model(token_ids(1, 7, seed=seed))[CACHE] for seed in (0, 1)]
    with pytest.raises(ValueError, match="the history of"):
        model.generate(IDS, max_new_tokens=1, **{CACHE: caches[torch.distributed.get_rank() == 1]})
    with pytest.raises(RuntimeError, match=r"inputs of rank . and rank . differ"):
        model(IDS[:, :1], **{CACHE: caches[torch.distributed.get_rank() == 1]})


def test_another_ranks_cache(tp):
    model = flashcomm.parallelize(tiny("llama", num_attention_heads=6, num_key_value_heads=3))
    caches = tp.gather(model(inputs_embeds=model.get_input_embeddings()(IDS), return_dict=False)[1])
    model(IDS[:, :1], **{CACHE: copy.deepcopy(caches[tp.rank])})
    with pytest.raises(RuntimeError, match=r"inputs of rank . and rank . differ"):
        model(IDS[:, :1], **{CACHE: caches[tp.rank - 1]})


def test_a_function_in_place_of_an_activation_and_one_for_native_experts(tp):
    model = flashcomm.parallelize(tiny("llama"))
    model.model.layers[1].mlp.act_fn.forward = lambda x: x.softmax(-1)
    with pytest.raises(RuntimeError, match="<lambda> has come into its code"):
        model(IDS)
    with pytest.raises(RuntimeError, match="set act_fn before the model is split"):
        flashcomm.parallelize(tiny("qwen3_moe")).model.layers[1].mlp.experts.act_fn = nn.Tanh()


def test_an_activation_that_is_replaced_after_the_split(tp):
    whole, model = tiny("llama"), flashcomm.parallelize(tiny("llama"))
    for each in (whole, model):
        each.model.layers[1].mlp.act_fn = nn.Tanh()
    assert_matches(model(IDS).logits, whole(IDS).logits)
    model.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp is split, and Softmax has come into its code"):
        model(IDS)


@pytest.mark.slow
def test_a_later_patch_that_only_runs_compiled(tp):
    model = torch.compile(flashcomm.parallelize(tiny("llama")), backend="eager")
    with pytest.MonkeyPatch.context() as patch:
        normed_features(patch)
        with pytest.raises(RuntimeError, match="has come into its code since"):
            model(IDS)
    torch.compiler.reset()
