"""What must be equal on all ranks is compared: a difference is an error on every rank, and never a wrong answer."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import flashcomm
from faulty_calls import comparing_group
from model_pairs import pair
from ranks import c10d, shm, ucx
from saved_models import edit_tensors
from tiny_models import CACHE, assert_matches, image_prompt, tiny, tiny_with_vision, token_ids

ops = torch.ops.flashcomm
EVERY_BACK_END = shm(3) + ucx(3) + c10d(3)


@pytest.mark.on(EVERY_BACK_END)
def test_generate_compares_inputs_and_options(tp):
    (whole, model), ids, odd = pair("llama", tp), token_ids(1, 9), tp.rank == 2
    usual = {"input_ids": ids, "max_new_tokens": 3}
    for name, value in {
        "input_ids": token_ids(1, 9, seed=1),
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": 4,
        "repetition_penalty": 1.3,
        "bad_words_ids": [[np.int64(5)]],
        CACHE: transformers.DynamicCache(),
    }.items():
        with pytest.raises(ValueError, match=f"differ between the ranks: {name} is .* on rank 0, but .* on rank 2"):
            model.generate(**usual | ({name: value} if odd else {}))
    with pytest.raises(ValueError, match=r"input_ids is \[1, 9\] of int64 .* but \[1, 8\]"):
        model.generate(ids[:, odd:], max_new_tokens=3)
    with pytest.raises(ValueError, match="logits_processor is not given on rank 0"):
        model.generate(**usual, num_beams=2, logits_processor=[lambda _, scores: -scores] if odd else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.generation_config, "eos_token_id", 2 + odd)
        with pytest.raises(ValueError, match="eos_token_id is 2 on rank 0, but 3 on rank 2"):
            model.generate(**usual)
    # One call, written in two ways.
    got = model.generate(ids.repeat(1, 2)[:, :9], max_new_tokens=3) if odd else model.generate(**usual)
    assert torch.equal(got, whole.generate(**usual))


@pytest.mark.on(EVERY_BACK_END)
def test_a_forward_pass_compares_its_inputs(tp):
    whole, ids, odd = tiny("llama"), token_ids(1, 9), tp.rank == 2
    model = flashcomm.parallelize(tiny("llama"), comparing_group(tp))
    cache = model(ids, use_cache=True)[CACHE]
    cache.crop(-1 - odd)
    for inputs in (
        {"input_ids": token_ids(1, 9, seed=odd + 0)},
        {"input_ids": ids, "attention_mask": (torch.arange(9) >= odd).long()[None]},
        {"input_ids": ids, CACHE: cache},
        {"inputs_embeds": torch.full((1, 9, 36), 1.0 + odd)},
        {"input_ids": ids, "logits_to_keep": torch.tensor([3 + odd])},
    ):
        with pytest.raises(RuntimeError, match=r"inputs of rank . and rank 2 differ"):
            model(**inputs)
        assert_matches(model(ids).logits, whole(ids).logits)
    with pytest.raises(RuntimeError, match=r"inputs of rank . and rank 2 differ"):
        model.get_input_embeddings()(ids + odd - 1)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"fc1": "on"}), ("llama", {"overlap": "on"}), ("qwen3_moe", {})]
)
def test_a_compiled_forward_pass_pairs_with_an_eager_one(tp, family, options):
    whole, ids = tiny(family, num_hidden_layers=1), token_ids(1, 4)
    model = flashcomm.parallelize(tiny(family, num_hidden_layers=1), config=flashcomm.Config(**options))
    torch.compiler.reset()
    forward = torch.compile(model, fullgraph=True, backend="eager") if tp.rank else model
    assert_matches(forward(ids, use_cache=False).logits, whole(ids).logits)


@pytest.mark.on(shm(2))
def test_a_compiled_forward_pass_compares_its_inputs(tp):
    whole, ids = tiny("llama", num_hidden_layers=1), token_ids(1, 7)
    model = flashcomm.parallelize(tiny("llama", num_hidden_layers=1), comparing_group(tp))
    torch.compiler.reset()
    compiled, mask = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.ones_like(ids)
    for odd_ids, odd_mask in [(token_ids(1, 7, seed=tp.rank), mask), (ids, (torch.arange(7) >= tp.rank).long()[None])]:
        assert_matches(compiled(ids, attention_mask=mask, use_cache=False).logits, whole(ids).logits)
        with pytest.raises(RuntimeError, match="inputs of rank 0 and rank 1 differ"):
            compiled(odd_ids, attention_mask=odd_mask, use_cache=False)
        assert_matches(model(ids).logits, whole(ids).logits)


@pytest.mark.on(EVERY_BACK_END)
def test_a_norm_that_one_rank_changes_is_found_at_the_next_prompt(tp):
    (whole, model), ids = pair("llama", tp, fc1="off"), token_ids(1, 5)
    weight = model.model.layers[1].post_attention_layernorm.weight.numpy()  # torch counts no write to this
    weight[-1] *= 2 if tp.rank == 1 else 1
    with pytest.raises(RuntimeError, match=r"inputs of rank . and rank . differ"):
        model(ids)
    with pytest.raises(RuntimeError, match="inputs differ between the ranks"):  # as the group starts afresh
        model(ids[:, :1])
    with pytest.raises(ValueError, match=r"the weight of the norms is .* on rank 0, but .* on rank 1"):
        model.generate(ids, max_new_tokens=2)
    weight[-1] /= 2 if tp.rank == 1 else 1
    assert_matches(model(ids).logits, whole(ids).logits)


@pytest.mark.on(EVERY_BACK_END)
def test_parallelize_compares_weights_and_configs(tp):
    model = tiny("llama", transformers.AutoModelForSequenceClassification)
    model.score.weight[-1, -1] += 1e-6 * (tp.rank == 1)
    with pytest.raises(ValueError, match=r"differ between the ranks: score.weight is .* on rank 0, but .* on rank 1"):
        flashcomm.parallelize(model, tp.group)
    assert type(model.model.embed_tokens) is torch.nn.Embedding
    with pytest.raises(ValueError, match=r"config.rms_norm_eps is 0.1 on rank 0, but 0.2 on rank 2"):
        flashcomm.parallelize(tiny("llama", rms_norm_eps=0.2 if tp.rank == 2 else 0.1), tp.group)


@pytest.mark.on(shm(2))
def test_from_pretrained_compares_the_checkpoints(tp, tmp_path):
    model, folder = tiny("llama", seed=tp.rank), tmp_path / str(tp.rank)
    folder.mkdir()
    (folder / "config.json").write_text(model.config.to_json_string())
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="weights or configs differ between the ranks"):
        flashcomm.from_pretrained(folder)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("model.layers.1.self_attn.o_proj.weight", np.s_[:, -10:]),
        ("model.layers.1.mlp.experts.3.up_proj.weight", np.s_[:]),
        ("lm_head.weight", np.s_[70:]),
    ],
)
def test_from_pretrained_compares_a_sample_of_each_sharded_tensor(tp, tmp_path, name, part):
    tiny("qwen3_moe").save_pretrained(tmp_path / "same")  # rank 0 writes
    tp.gather("saved")
    folder = shutil.copytree(tmp_path / "same", tmp_path / str(tp.rank))
    if tp.rank == 2:
        edit_tensors(
            folder, lambda tensors: tensors.update({name: tensors[name].clone()}) or tensors[name][part].mul_(1.01)
        )
    with pytest.raises(ValueError, match=rf"a sample of {name.partition('.3.')[0]}.* on rank 0, but .* on rank 2"):
        flashcomm.from_pretrained(folder)


@pytest.mark.versions
@pytest.mark.on(shm(3))
def test_the_inputs_of_a_vision_tower_are_compared(tp):
    whole, prompt = tiny_with_vision("qwen3_5_text"), image_prompt()
    model = flashcomm.parallelize(tiny_with_vision("qwen3_5_text"), tp.group)
    other_image = prompt | {"pixel_values": prompt["pixel_values"] + (tp.rank == 2)}
    other_embeddings = {"inputs_embeds": torch.full((1, 9, 36), 1.0 + (tp.rank == 2))}
    for module, inputs in [(model, other_image), (model.model, other_image), (model, other_embeddings)]:
        with pytest.raises(RuntimeError, match=r"inputs of rank . and rank 2 differ"):
            module(**inputs)
        assert_matches(model(**prompt).logits, whole(**prompt).logits)


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
@pytest.mark.parametrize("what", ["bias", "bias values", "eps", "residual", "weight"])
def test_an_op_compares_what_all_ranks_hold_whole(tp, what):
    group = comparing_group(tp).group_name
    x, w, own = torch.ones(512, 4), torch.ones(4, 6), torch.full((6,), 1.0 + tp.rank)
    large = torch.ones(64, 4096)  # of which each rank of shm would norm its own rows
    calls = {
        "bias": lambda: ops.mm_all_reduce(x, w, group, bias=None if tp.rank else own),
        "bias values": lambda: ops.mm_reduce_scatter(x, w, group, 2, bias=own),
        "eps": lambda: ops.all_reduce_norm(w, w, w[0], group, eps=1e-5 * (1 + tp.rank)),
        "residual": lambda: ops.all_reduce_norm(large, large * 3 * tp.rank, large[0], group, eps=1e-5),
        "weight": lambda: ops.mm_all_reduce_norm(x, w, x @ w, own, group, eps=1e-5),
    }
    with pytest.raises(RuntimeError, match="rank 0 called .*with a bias" if what == "bias" else "rank 1 differ"):
        calls[what]()


@pytest.mark.on(shm(2))
def test_what_cannot_work_is_refused_by_name(tp):
    whole, model = pair("llama", tp)
    with pytest.raises(RuntimeError, match="call generate_batch on all"):
        model.init_continuous_batching()
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=r"input_ids is \[5\], but must be \[batch, length\]"):
            call(token_ids(5))
    assert_matches(model(token_ids(1, 5)).logits, whole(token_ids(1, 5)).logits)


def test_a_checksum_sees_every_byte_and_no_stride():
    digest = ops._digest
    for size in (1, 63, 64, 65, 200):
        changed = torch.eye(size, dtype=torch.uint8)
        assert len({digest(row) for row in changed} | {digest(torch.zeros(size, dtype=torch.uint8))}) == size + 1
    x = torch.arange(12.0).view(3, 4)
    assert digest(x.t().contiguous().t()) == digest(x) != digest(x.view(4, 3))
