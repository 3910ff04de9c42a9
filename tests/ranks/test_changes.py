"""With no launcher, a change to the model reaches every rank, or is an error that points to `on_ranks`.

The ranks are new interpreters, as a user's are: a fork would inherit a patch. The right values are transformers'.
"""

import contextlib
import copy
import functools
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2 import modeling_qwen2

import flashcomm
from commands import run
from generation_cases import GREEDY, IDS, assert_generates_alike
from tiny_models import CACHE, assert_matches, rope, tiny

SETTINGS = {"hidden_act": "gelu", "max_position_embeddings": 4} | rope(1e4, "dynamic", factor=2.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen2")
    tiny("qwen2", **SETTINGS).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return flashcomm.from_pretrained(folder, tp=3)


@pytest.fixture
def whole():
    return tiny("qwen2", **SETTINGS)


def assert_alike(model, whole):
    """A short input comes first, which puts a dynamic rotary table back."""
    for ids in (IDS[:, :3], IDS):
        assert_matches(model(ids).logits, whole(ids).logits)


def points_to_on_ranks(what=""):
    return pytest.raises((RuntimeError, TypeError), match=f"{what}.*on_ranks")


def layer(model):
    return model.model.layers[1]


REFUSED = {
    "a hook": lambda m: layer(m).self_attn.register_forward_hook(print),
    "a hook before": lambda m: m.model.register_forward_pre_hook(print, with_kwargs=True, prepend=True),
    "a function": lambda m: setattr(layer(m).mlp.act_fn, "act", torch.tanh),
    "a number": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 2.0),
    "a forward, behind setattr": lambda m: vars(m.model.norm).update(forward=abs),
    "a module": lambda m: setattr(layer(m), "mlp", nn.Identity()),
    "the head": lambda m: m.set_output_embeddings(nn.Identity()),
    "a layer": lambda m: m.model.layers.pop(1),
    "a buffer": lambda m: setattr(m.model.rotary_emb, "inv_freq", torch.ones(4)),
    "a weight": lambda m: setattr(m.model.norm, "weight", nn.Parameter(torch.ones(36))),
    "a write": lambda m: m.lm_head.weight.data.mul_(2),
    "a weight's data": lambda m: setattr(m.lm_head.weight, "data", torch.ones(101, 36)),
    "a write through NumPy": lambda m: m.model.norm.weight.detach().numpy().fill(0),
    "a read": lambda m: m.get_input_embeddings().weight[3],
    "one module's type": lambda m: layer(m).half(),
    "one module's mode": lambda m: layer(m).train(),
    "a state": lambda m: m.load_state_dict(m.state_dict()),
    "a call of a block": lambda m: layer(m).mlp.up_proj(torch.ones(1, 36)),
    "a copy": copy.deepcopy,
    "saving": lambda m: m.save_pretrained("unused"),
}


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED)
def test_a_change_to_the_callers_model_is_refused_and_harmless(change, model, whole):
    with points_to_on_ranks():
        change(model)
    assert_alike(model, whole)


def test_what_changes_nothing_is_allowed(model, whole):
    assert_alike(model, whole)
    assert model.get_input_embeddings().weight.shape == (101, 36)
    model.tie_weights()
    assert model.train().eval().requires_grad_(False).cpu().float() is model
    with pytest.raises(RuntimeError, match="cannot move"):
        model.to("meta")
    double_norms = nn.modules.module.register_module_forward_hook(
        lambda module, args, out: 2 * out if "Norm" in type(module).__name__ else None
    )
    with double_norms:
        logits = model(IDS).logits
    assert_matches(logits, whole(IDS).logits)
    with model.register_forward_hook(lambda module, args, out: out.logits):
        assert torch.equal(model(IDS), logits)


@contextlib.contextmanager
def everywhere(model, whole, change):
    """`change` takes a model and a `MonkeyPatch`. It must matter."""

    def apply(model):
        model.patch = pytest.MonkeyPatch()
        change(model, model.patch)

    before = whole(IDS).logits
    model.on_ranks(apply)
    try:
        apply(whole)
        assert (whole(IDS).logits - before).abs().max() > 0.01
        yield
    finally:
        whole.patch.undo()
        model.on_ranks(lambda model: model.patch.undo())


def steer(model, patch):
    patch.setitem(layer(model)._forward_hooks, -1, lambda module, args, out: out.flip(-1))


def zero_half_of_the_keys(model, patch):
    def hook(module, args, kwargs, out):
        kwargs[CACHE].layers[0].keys[..., :4] = 0
        return 2 * out[0], out[1]

    attention = model.model.layers[0].self_attn
    patch.setitem(attention._forward_hooks, -1, hook)
    patch.setitem(attention._forward_hooks_with_kwargs, -1, True)


CHANGES = {
    "a hook": steer,
    "a hook on the cache": zero_half_of_the_keys,
    "a function": lambda model, patch: patch.setattr(layer(model).mlp.act_fn, "act", torch.tanh),
    "a number": lambda model, patch: patch.setattr(layer(model).self_attn, "scaling", 2.0),
    "a weight": lambda model, patch: patch.setitem(layer(model).input_layernorm._parameters, "weight", torch.ones(36)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_on_ranks_changes_every_rank(change, model, whole):
    with everywhere(model, whole, change):
        assert_alike(model, whole)
        assert_generates_alike(model, whole)
    assert_alike(model, whole)


def test_on_ranks_returns_the_results_by_rank(model, whole):
    shares = model.on_ranks(lambda model, name: model.get_parameter(name), "model.embed_tokens.weight")
    assert torch.equal(torch.cat(shares), whole.model.embed_tokens.weight)
    assert model.on_ranks(lambda _: flashcomm.ops.all_reduce(torch.ones(1, 1)).item() + dist.get_rank()) == [3, 4, 5]
    assert len(set(model.on_ranks(lambda _: torch.rand(()).item()))) == 1
    with pytest.raises(TypeError, match="takes a function"):
        model.on_ranks("eval")


def test_tensors_of_any_layout_make_the_round_trip(model):
    x = torch.arange(12.0).view(3, 4)
    given = [x[1:], x.T, x[:0], x[1, 1], x[0].expand(2, 4), x.bfloat16(), x > 3, x.short(), (x * 1j).conj()]
    for got in model.on_ranks(lambda _, tensors: tensors, given):
        torch.testing.assert_close(got, given, rtol=0, atol=0)
        got[0].zero_()  # it owns its memory


def slower_rotary(patch):
    own = modeling_qwen2.Qwen2RotaryEmbedding.forward
    slower = functools.wraps(own)(lambda self, x, position_ids: own(self, x, position_ids / 4))
    patch.setattr(modeling_qwen2.Qwen2RotaryEmbedding, "forward", slower)


def halved(own):
    return lambda *args, **kwargs: (own(*args, **kwargs)[0] / 2, None)


PATCHES = {
    "Qwen2RotaryEmbedding.forward": slower_rotary,
    "Qwen2MLP.forward": lambda patch: patch.setattr(
        modeling_qwen2.Qwen2MLP, "forward", lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x))
    ),
    "apply_rotary_pos_emb": lambda patch: patch.setattr(
        modeling_qwen2, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    ),
    "sdpa": lambda patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_refused_until_the_ranks_have_it_too(name, model, whole, monkeypatch):
    with monkeypatch.context() as patch, points_to_on_ranks(name):
        model.generate(IDS, **GREEDY, logits_processor=[lambda ids, scores: PATCHES[name](patch) or scores])
    with monkeypatch.context() as patch:
        PATCHES[name](patch)
        with points_to_on_ranks(name):
            model(IDS)
    with everywhere(model, whole, lambda _, patch, apply=PATCHES[name]: apply(patch)):
        assert_alike(model, whole)
    assert_alike(model, whole)


UNSENT = {
    "Qwen2MLP.forward": lambda m, patch: patch.setattr(type(layer(m).mlp), "forward", lambda self, x: x),
    "scaling": lambda m, patch: patch.setattr(modeling_qwen2.Qwen2Attention, "scaling", property(id), raising=False),
    "rotate_half": lambda m, patch: patch.setattr(modeling_qwen2.rotate_half, "__code__", (lambda x: x).__code__),
    "gelu": lambda m, patch: patch.setattr(nn.functional, "gelu", lambda x: x),
}


@pytest.mark.parametrize("name", UNSENT)
def test_a_patch_by_a_side_door_is_refused(name, model, whole, monkeypatch):
    with monkeypatch.context() as patch:
        UNSENT[name](model, patch)
        with points_to_on_ranks(name):
            model(IDS)
    assert_alike(model, whole)


def test_the_same_patch_with_another_number_is_refused(model, whole, monkeypatch):
    def stretch(factor, _, patch):
        own = modeling_qwen2.Qwen2RotaryEmbedding.forward
        patch.setattr(modeling_qwen2.Qwen2RotaryEmbedding, "forward", lambda self, x, at: own(self, x, at / factor))

    with everywhere(model, whole, functools.partial(stretch, 4)), monkeypatch.context() as patch:
        assert_alike(model, whole)
        stretch(16, whole, patch)
        with points_to_on_ranks("Qwen2RotaryEmbedding.forward"):
            model(IDS)


def test_a_hooks_handle_stays_on_its_rank(model):
    def hook_briefly(model):
        with layer(model).register_forward_hook(print) as handle:
            return handle

    assert model.on_ranks(hook_briefly) == [None] * 3


def test_an_attention_function_under_a_new_name_is_sent(model, whole, monkeypatch):
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "halved", halved(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    monkeypatch.setitem(masks._global_mapping, "halved", masks["sdpa"])
    for name in ("halved", "eager", "sdpa"):
        for each in (model, whole):
            each.set_attn_implementation(name)
        assert_alike(model, whole)


def test_the_config_is_one_on_both_sides(model, whole, monkeypatch):
    for kind in ("sliding_attention", "full_attention"):
        for each in (model, whole):
            each.config.layer_types[0] = kind
        assert_alike(model, whole)
    model.on_ranks(lambda model: setattr(model.config, "output_hidden_states", True))
    assert model.config.output_hidden_states
    model.config.output_hidden_states = False
    assert model(IDS).hidden_states is None
    with monkeypatch.context() as patch:
        patch.setattr(model, "config", transformers.Qwen2Config())
        with points_to_on_ranks("not replaced"):
            model(IDS)
    for each in (model, whole):
        each.loss_function = lambda logits, **_: logits.sum()
    assert_matches(model(IDS, labels=IDS).loss, whole(IDS, labels=IDS).loss)


SCRIPT = """
import sys, pytest, torch, transformers, flashcomm
from transformers.models.qwen2 import modeling_qwen2
from tiny_models import CACHE, assert_matches, token_ids

SCALE, SHIFT = 2, [0]

def shifted(x):
    return x + SHIFT[0]

class MyConfig(transformers.Qwen2Config):
    model_type = "mine"

class MyModel(transformers.Qwen2ForCausalLM):
    config_class, sign = MyConfig, -1
    def __init__(self, config):
        super().__init__(config)
        self._scale, self.banned = 1.0, set()
    def forward(self, *args, **kwargs):
        out = super().forward(*args, **kwargs)
        out.logits = SCALE * self.sign * self._scale * shifted(out.logits)
        out.logits[..., list(self.banned)] = 0
        return out

class MyCache(transformers.DynamicCache):
    scale = 1.0
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, self.scale * values, *args, **kwargs)

transformers.AutoConfig.register("mine", MyConfig)
transformers.AutoModelForCausalLM.register(MyConfig, MyModel)
whole = MyModel.from_pretrained(sys.argv[1], config=MyConfig.from_pretrained(sys.argv[1]))
whole.save_pretrained(sys.argv[2])
model, results = flashcomm.from_pretrained(sys.argv[2], tp=2), []
assert type(model) is MyModel
for each in (model, whole):
    cache = MyCache()
    each(token_ids(1, 3), **{CACHE: cache})
    cache.scale = 3.0
    results.append(each(token_ids(1, 1), **{CACHE: cache}).logits)
assert_matches(*results)

def sharper(module, q, *args, **kwargs):
    return modeling_qwen2.ALL_ATTENTION_FUNCTIONS["sdpa"](module, SHARPNESS * q, *args, **kwargs)

transformers.AttentionInterface.register("sharper", sharper)
transformers.AttentionMaskInterface.register("sharper", transformers.masking_utils.sdpa_mask)
for MyModel.sign, SHARPNESS in ((1, 2), (-1, 5)):
    for each in (model, whole):
        each.set_attn_implementation("sharper")
        each._scale = SHARPNESS / 4
        each.banned.add(SHARPNESS)
    assert_matches(model(token_ids(1, 3)).logits, whole(token_ids(1, 3)).logits)

for SCALE, SHIFT[0] in ((3, 0), (3, 1)):
    assert_matches(model(token_ids(1, 3)).logits, whole(token_ids(1, 3)).logits)

modeling_qwen2.Qwen2MLP.forward = lambda self, x: x
with pytest.raises(RuntimeError, match="Qwen2MLP.forward is patched.*on_ranks"):
    flashcomm.from_pretrained(sys.argv[1], tp=1)
"""


@pytest.mark.slow
def test_a_scripts_classes_reach_the_ranks_and_a_patch_before_loading_is_refused(folder, tmp_path):
    result = run(sys.executable, "-c", f"import sys; sys.path += {sys.path}{SCRIPT}", folder, tmp_path)
    assert result.returncode == 0, result.stderr
