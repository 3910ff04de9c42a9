"""A prefill that is cut into parts equals transformers' own, which is not."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import flashcomm
from flashcomm import Config
from flashcomm.hf import schedule
from flashcomm.hf.native.caches import CacheInPass
from overlapped import check_chunked_prefill, deferred_sums, pair
from ranks import c10d, on_hosts, shm, ucx
from tiny_models import CACHE, CONFIGS, assert_matches, image_prompt, tiny, tiny_with_vision, token_ids


@pytest.mark.versions
@pytest.mark.on(ucx(3) + c10d(2))
@pytest.mark.parametrize("family", [*CONFIGS, "gemma3_text", "granite"])
def test_batches_padding_caches_and_recurrent_states(tp, family):
    whole, model = pair(family, tp)
    for padding in (0, 7):  # the latter leaves the first part nothing but padding
        check_chunked_prefill(whole, model, padding)
    ids = token_ids(1, 9)
    assert_matches(model(ids, use_cache=False).logits, whole(ids).logits)
    assert deferred_sums(lambda: model(ids)) >= 2


@pytest.mark.on(ucx(3) + c10d(3) + on_hosts("01021"))
@pytest.mark.parametrize("wire", ["exact", "int8"])
def test_four_parts_with_sums_of_two_steps(tp, wire):
    whole, model = pair("llama", tp, {"hidden_size": 576, "initializer_range": 0.02}, wire=wire)
    ids = token_ids(2, 131)
    with mock.patch.object(schedule, "_PART_TOKENS", 8):
        assert deferred_sums(lambda: model(ids)) == 2 * 2 * 4
        got = model(ids).logits
    expected = whole(ids).logits
    error = (got - expected).norm() / expected.norm()
    assert error < 1e-4 if wire == "exact" else 1e-4 < error < 0.1
    assert all(torch.equal(got, theirs) for theirs in map(torch.tensor, tp.gather(got.tolist())))


@pytest.mark.on(ucx(3) + c10d(3))
def test_an_error_with_sums_on_their_way_reaches_all_ranks_and_the_next_pass_is_right(tp):
    whole = tiny("llama", hidden_size=576, initializer_range=0.02)
    model = flashcomm.parallelize(copy.deepcopy(whole), dist.new_group(), Config(overlap="on"))
    ids = token_ids(1, 80)  # enough for sums of two steps
    sound = CacheInPass.for_attention

    def spoil_second_layer(cache, index, heads, mask, cos, sin):
        return sound(cache, index, heads, mask, cos[:, index:], sin)

    failing = mock.patch.object(CacheInPass, "for_attention", spoil_second_layer)
    with (
        failing if tp.rank == 2 else contextlib.nullcontext(),
        pytest.raises(Exception, match="does not fit position embeddings"),
    ):
        model(ids)
    got, expected = model(ids).logits, whole(ids).logits
    assert (got - expected).norm() / expected.norm() < 1e-4


@pytest.mark.on(ucx(2))
def test_what_cannot_be_cut_runs_whole(tp):
    whole, model = pair("llama", tp)
    ids = token_ids(1, 8)
    both_ways = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    assert_matches(model(ids, attention_mask=both_ways).logits, whole(ids, attention_mask=both_ways).logits)
    ours, theirs = (each(ids, **{CACHE: transformers.StaticCache(each.config, 12)}) for each in (model, whole))
    assert_matches(ours.logits, theirs.logits)
    ours, theirs = (each(ids, output_hidden_states=True).hidden_states for each in (model, whole))
    assert_matches(torch.stack(ours), torch.stack(theirs))


@pytest.mark.on(ucx(2) + c10d(2))
def test_a_hook_on_one_rank_sees_whole_results_and_all_ranks_step_aside(tp):
    whole, model = pair("llama", tp)
    seen, ids = [], token_ids(1, 8)
    if tp.rank == 1:
        model.model.layers[0].register_forward_hook(lambda _, inputs, output: seen.append(output))
    assert deferred_sums(lambda: model(ids)) == 0
    for output in seen:
        assert_matches(output, whole(ids, output_hidden_states=True).hidden_states[1])
    assert len(seen) == tp.rank


@pytest.mark.on(ucx(2))
def test_an_image_model_and_generate(tp):
    whole = tiny_with_vision("qwen3_5_text")
    model = flashcomm.parallelize(copy.deepcopy(whole), tp.group, Config(overlap="on"))
    options = image_prompt() | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**options), whole.generate(**options))


@pytest.mark.on(ucx(2) + c10d(2) + shm(2))
def test_auto_cuts_long_prefills_across_links_and_explain_says_so(tp):
    for family, settings, tokens, reason in [
        ("llama", {}, 300, "from 128 tokens"),
        ("llama", {}, 100, "from 128 tokens"),
        ("llama", {"fc1": "on"}, 300, "FC1 has been asked for"),
        ("qwen3_moe", {}, 300, "cannot be cut"),
        ("olmo2", {}, 300, "fast route"),
    ]:
        _, model = pair(family, tp, overlap="auto", **settings)
        is_cut = tp.backend != "shm" and (family, settings, tokens) == ("llama", {}, 300)
        assert bool(deferred_sums(lambda: model(token_ids(1, tokens)))) == is_cut  # noqa: B023
        found = flashcomm.explain(model, (1, tokens))
        assert found.overlap == is_cut
        assert not (found.overlap and found.context.enabled)
        assert tp.backend == "shm" or reason in found.overlap_reason
        assert f"overlap {'on' if is_cut else 'off'}" in str(found)


@pytest.mark.on(shm(2) + c10d(2))
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_a_long_prompt_is_cut_even_where_ranks_share_memory(tp, family):
    whole, model = pair(family, tp, overlap="auto")
    ids = token_ids(1, 61)
    with mock.patch.object(schedule, "_LONG_PART_TOKENS", 10):
        assert "less memory" in flashcomm.explain(model, (1, 61)).overlap_reason
        assert deferred_sums(lambda: model(ids)) >= 6 * model.config.num_hidden_layers
        assert_matches(model(ids).logits, whole(ids).logits)
