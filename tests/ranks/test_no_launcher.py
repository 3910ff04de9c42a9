"""`from_pretrained(name, tp=N)` in a process that no launcher has started."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import flashcomm
from callers import LOOPBACK_HOST, children, cpu_seconds, in_new_process, is_running, listening_hosts, wait_until
from commands import ForkedRank
from flashcomm.ranks import cores, processes
from flashcomm.ranks.mirror.follower import Follower
from flashcomm.ranks.mirror.messages import Here
from generation_cases import GREEDY, IDS, OPTIONS, SMOLLM, assert_generates_alike
from ranks import shm
from tiny_models import CACHE, VOCAB, assert_matches, image_prompt, tiny, tiny_with_vision, token_ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny("llama").save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def whole():
    return tiny("llama")


@pytest.fixture(scope="module")
def model(folder):
    return flashcomm.from_pretrained(folder, tp=2, config=flashcomm.Config(fc1_min_tokens=10))


def test_it_is_an_ordinary_model(model, whole):
    assert type(model) is type(whole)
    assert not dist.is_initialized()
    keywords = {"labels": IDS, "output_hidden_states": True}
    got, expected = model(IDS, **keywords), whole(IDS, **keywords)
    for name in ("logits", "loss"):
        assert_matches(got[name], expected[name])
    assert_matches(torch.stack(got.hidden_states), torch.stack(expected.hidden_states))
    assert_matches(model.forward(IDS[:, ::2], return_dict=False)[0], whole(IDS[:, ::2]).logits)
    hidden = model.model(inputs_embeds=model.get_input_embeddings()(IDS)).last_hidden_state
    assert_matches(model.lm_head(hidden), expected.logits)
    learned = torch.nn.Parameter(whole.get_input_embeddings()(IDS))
    assert_matches(model(inputs_embeds=learned).logits, expected.logits)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_matches(model(IDS).logits, expected.logits, 0.1)
    assert flashcomm.explain(model).layers["model.layers.0"] == "fast route"
    assert model.to("cpu") is model
    assert_matches(torch.compile(model, backend="eager")(IDS).logits, expected.logits)


@pytest.mark.parametrize("options", [*OPTIONS.values(), {"prompt_lookup_num_tokens": 2}], ids=[*OPTIONS, "lookup"])
def test_generate_gives_the_unsharded_tokens_for_the_callers_seed(model, whole, options):
    assert_generates_alike(
        model, whole, IDS[:1].repeat(1, 2) if "prompt_lookup_num_tokens" in options else IDS, **options
    )


def test_the_callers_objects_need_no_pickling(model, whole):
    unpicklable, seen = threading.Lock(), []

    class Streamer:
        put, end = staticmethod(lambda tokens: seen.append(tokens.tolist())), staticmethod(lambda: seen.append("end"))

    def noise(ids, scores):
        with unpicklable:
            return scores + 3 * torch.rand_like(scores)

    stop = [lambda ids, scores: torch.full([len(ids)], ids.shape[1] == 11)]
    assert_generates_alike(model, whole, streamer=Streamer(), logits_processor=[noise], stopping_criteria=stop)
    assert seen[:6] == seen[6:]
    assert seen[5] == "end"
    assert_generates_alike(model, whole, logits_processor=[noise], num_beams=3)
    assert_generates_alike(model, whole, IDS[:1], assistant_model=tiny("llama", seed=1))


def test_a_cache_is_carried_between_calls(model, whole):
    results = []
    for each in (model, whole):
        cache = each(IDS[:, :4])[CACHE]
        copied = copy.deepcopy(cache)
        cache.crop(-1)
        cache.batch_select_indices(torch.tensor([1]))
        logits = [each(IDS[1:, 3:5], **{CACHE: cache}).logits, each(IDS[:, 4:5], **{CACHE: copied}).logits]
        first = each.generate(IDS, **GREEDY, return_dict_in_generate=True, **{CACHE: copied})
        second = each.generate(torch.cat([first.sequences, IDS], 1), **GREEDY, **{CACHE: first[CACHE]})
        results.append((*logits, second))
    for got, expected in zip(*results, strict=True):
        assert_matches(got, expected)


def test_what_would_leave_the_other_ranks_behind_is_refused(model, whole):
    edited = model(IDS)[CACHE]
    edited.layers[1].keys = edited.layers[1].keys * 2
    written = model(IDS)[CACHE]
    written.layers[1].values[:, :, 2] = 0
    for cache, why in [
        (edited, "was edited"),
        (written, "was edited"),
        (copy.deepcopy(edited), "edited by hand"),
        (whole(IDS)[CACHE], "this model did not fill it"),
        (copy.copy(model(IDS)[CACHE]), "shallow copy"),
    ]:
        with pytest.raises(ValueError, match=why):
            model(IDS[:, :1], **{CACHE: cache})
    for mistake, why in [
        (lambda: pickle.dumps(model(IDS)[CACHE]), "cannot be saved"),
        (lambda: copy.deepcopy(model), "cannot be copied"),
        (lambda: model.to("meta"), "cannot move"),
        (lambda: model.load_state_dict(model.state_dict()), "rank 0 alone"),
        (lambda: model.model.layers[0].mlp(torch.ones(1, 2, 36)), "cannot be called by itself"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=why):
            mistake()
    assert_generates_alike(model, whole)


def test_a_replaced_part_is_refused_until_it_is_put_back(model, whole, monkeypatch):
    layer = model.model.layers[1]
    norm = layer.input_layernorm
    for holder, name, value in [
        (layer, "mlp", whole.model.layers[1].mlp),
        (norm, "weight", torch.nn.Parameter(norm.weight * 2)),
        (model, "lm_head", whole.lm_head),
        (layer.self_attn, "scaling", 2.0),
        (norm, "variance_epsilon", torch.ones(2)),
        (model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq / 4),
    ]:
        own = getattr(holder, name)
        setattr(holder, name, value)
        with pytest.raises(RuntimeError, match=f"{name} was replaced"):
            model.generate(IDS, **GREEDY)
        setattr(holder, name, own)
    with monkeypatch.context() as patch:
        patch_midway = [lambda ids, scores: patch.setitem(vars(norm), "forward", lambda x: x) or scores]
        with pytest.raises(RuntimeError, match="forward was replaced"):
            model.generate(IDS, max_new_tokens=1, logits_processor=patch_midway)
        with pytest.raises(RuntimeError, match=r"model\.layers\.1\.input_layernorm\.forward was replaced"):
            model.model(IDS)
    assert_generates_alike(model.cpu(), whole)


def scale_the_embedding(folder):
    model = flashcomm.from_pretrained(folder, tp=2)
    model.model.embed_tokens.embed_scale = 4 * model.model.embed_tokens.embed_scale
    with pytest.raises(RuntimeError, match="embed_scale was replaced"):
        model(IDS)


def test_a_transient_buffer_beside_a_weight_is_watched_too(tmp_path):
    tiny("gemma3_text").save_pretrained(tmp_path)
    in_new_process(scale_the_embedding, tmp_path)


def test_a_method_that_fails_on_another_rank_alone_names_it(model, whole, monkeypatch):
    known = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(known, "only_here", known["sdpa"])
    with pytest.raises(RuntimeError, match=r"rank 1.*only_here"):
        model.set_attn_implementation("only_here")
    model.set_attn_implementation("sdpa")
    assert_generates_alike(model, whole)


def test_ids_with_no_batch_dimension_are_named(model):
    with pytest.raises(ValueError, match=r"must be \[batch, length\]"):
        model.generate(IDS[0], **GREEDY)


def write_into_weights(folder):
    with torch.inference_mode():
        model = flashcomm.from_pretrained(folder, tp=2)
    attention = model.model.layers[1].self_attn
    # Each comes before the last in the model, since the error names the first.
    for write, name in [
        (lambda: model.lm_head.weight.data.mul_(2), "lm_head.weight"),
        (lambda: setattr(model.model.norm.weight, "data", torch.zeros(36)), "model.norm.weight"),
        (lambda: attention.k_proj.weight[0].zero_(), "model.layers.1.self_attn.qkv_proj.weight"),
    ]:
        write()
        with pytest.raises(RuntimeError, match="was written to on rank 0 alone"):
            model.bfloat16()
        with pytest.raises(RuntimeError, match=f"^{name} was"):
            model(IDS)


def test_a_write_into_a_weight_is_refused(folder):
    in_new_process(write_into_weights, folder)


def chain_calls(folder):
    tokens = flashcomm.from_pretrained(folder, tp=2).to("cpu").float().generate(IDS, **GREEDY)
    assert torch.equal(tokens, tiny("llama").generate(IDS, **GREEDY))


def test_calls_chain_on_a_model_that_no_variable_holds(folder):
    in_new_process(chain_calls, folder)


def test_a_hook_may_look_but_not_change(model, whole):
    layer, seen = model.model.layers[1], []
    with layer.register_forward_hook(lambda module, args, out: seen.append(out.shape)):
        assert_matches(model(IDS[:1]).logits, whole(IDS[:1]).logits)
    assert seen == [(1, 7, 36)]
    for change in (lambda module, args, out: out * 2, lambda module, args, out: out.mul_(2)):
        with layer.register_forward_hook(change), pytest.raises(RuntimeError, match=r"hook on model\.layers\.1"):
            model(IDS[:1])
    assert_generates_alike(model, whole)


def test_a_change_to_the_config_reaches_all_ranks(model, whole, monkeypatch):
    monkeypatch.setattr(model.config, "output_hidden_states", True)  # under FC1 it adds gathers
    assert_matches(model(IDS).hidden_states[1], whole(IDS, output_hidden_states=True).hidden_states[1])


def test_threads_overlap(model, whole):
    prompts, before = [token_ids(1, 3 + seed, seed=seed) for seed in range(8)], torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        got = [tokens.tolist() for tokens in pool.map(partial(model.generate, **GREEDY), prompts)]
    assert got == [whole.generate(prompt, **GREEDY).tolist() for prompt in prompts]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == before


def test_rank_0_takes_its_share_of_the_threads_only_during_a_call(model):
    before, during = torch.get_num_threads(), []
    model.generate(IDS, max_new_tokens=1, logits_processor=[lambda _, x: during.append(torch.get_num_threads()) or x])
    assert (during, torch.get_num_threads()) == ([min(before, cores.threads_for(2))], before)


def survive_errors(folder, backend):
    os.environ["FLASHCOMM_BACKEND"] = backend
    model, whole, ids = flashcomm.from_pretrained(folder, tp=3), tiny("llama"), IDS
    kept = model(ids)[CACHE]

    def fail(*_):
        raise KeyError("the caller's")

    def press_ctrl_c(times, *_):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyError, match="the caller's"):
        model.generate(ids, logits_processor=[fail], **GREEDY)
    with pytest.raises(IndexError):
        model(ids + VOCAB)
    for hook, error in [(fail, KeyError), *((partial(press_ctrl_c, times), KeyboardInterrupt) for times in (1, 2))]:
        with model.model.layers[1].register_forward_pre_hook(hook), pytest.raises(error):
            model.generate(ids, **GREEDY)
        assert_generates_alike(model, whole)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_matches(model(ids[:, :1], **{CACHE: kept}).logits, whole(torch.cat([IDS, IDS[:, :1]], 1)).logits[:, -1:])

    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(KeyError):
        model(ids[:, :1], **{CACHE: kept})
    with pytest.raises(ValueError, match="a call that was writing to it failed"):
        model(ids[:, :1], **{CACHE: kept})

    others = children()
    with model.model.layers[1].register_forward_pre_hook(lambda *_: os.kill(others[-1], signal.SIGKILL)):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="rank 2 died: it was killed by SIGKILL"):
                model.generate(ids, **GREEDY)
    assert children() == []


@pytest.mark.parametrize("backend", ["shm", "c10d"])
def test_errors_and_ctrl_c_leave_it_usable_and_a_dead_rank_is_named(folder, backend):
    in_new_process(survive_errors, folder, backend)


def fail_on_one_rank(folder, backend):
    os.environ["FLASHCOMM_BACKEND"] = backend
    load = Follower.load

    def out_of_memory(module, args):
        if args[0].shape[1] == 13:
            raise MemoryError("no room")

    def load_with_a_fault(follower):
        load(follower)
        if follower._member.rank == 2:
            follower._model.model.layers[1].register_forward_pre_hook(out_of_memory)

    Follower.load = load_with_a_fault
    model = flashcomm.from_pretrained(folder, tp=3)
    with pytest.raises(RuntimeError, match="rank 2 raised MemoryError: no room"):
        model(token_ids(1, 13))
    assert_generates_alike(model, tiny("llama"))


@pytest.mark.parametrize("backend", ["shm", "c10d"])
def test_an_error_of_another_rank_is_named(folder, backend):
    in_new_process(fail_on_one_rank, folder, backend)


def two_models_beside_a_default_group(folder, other_folder):
    gc.disable()
    environment = dict(os.environ)
    first, second = flashcomm.from_pretrained(folder, tp=2), flashcomm.from_pretrained(other_folder, tp=3)
    assert dict(os.environ) == environment
    assert {host for pid in [os.getpid(), *children()] for host in listening_hosts(pid)} == {LOOPBACK_HOST}
    whole, hybrid = tiny("llama"), tiny_with_vision("qwen3_5_text")
    with pytest.raises(ValueError, match="this model did not fill it"):
        second(IDS, **{CACHE: first(IDS)[CACHE]})
    image = image_prompt()
    assert_generates_alike(second, hybrid, image.pop("input_ids"), **image)
    assert_generates_alike(second, hybrid, num_beams=2)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert_generates_alike(first, whole)
    dist.destroy_process_group()
    assert_generates_alike(first, whole)
    assert_matches(first.to(torch.bfloat16)(IDS).logits, whole(IDS).logits, 0.1)

    if (fork := os.fork()) == 0:
        try:
            first(IDS)
        except RuntimeError as error:
            os._exit(0 if "load it after the fork" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(fork, 0)[1] == 0
    assert first(IDS).logits.dtype == torch.bfloat16

    del second
    gc.collect()  # the traceback above
    assert len(children()) == 1
    del first
    assert children() == []


def test_two_models_leave_the_process_alone_and_end_when_deleted(folder, tmp_path):
    tiny_with_vision("qwen3_5_text").save_pretrained(tmp_path)
    in_new_process(two_models_beside_a_default_group, folder, tmp_path)


def idle(folder, counts):
    timeout = dist.distributed_c10d.timedelta(seconds=5)
    dist.distributed_c10d._get_default_timeout = lambda backend: timeout
    drop = Follower.drop_cache
    Follower.drop_cache = lambda self, number: (drop(self, number), counts.write_text(str(len(Here.caches))))
    model, whole = flashcomm.from_pretrained(folder, tp=2), tiny("llama")
    assert_generates_alike(model, whole, num_beams=2)
    wait_until(lambda: counts.exists() and counts.read_text() == "0")
    (other,) = children()
    before = cpu_seconds(other)
    time.sleep(timeout.seconds + 1)
    assert cpu_seconds(other) - before < 0.1
    assert_generates_alike(model, whole)


@pytest.mark.slow
def test_idle_ranks_keep_no_cache_cost_no_cpu_and_outlast_the_timeout(folder, tmp_path):
    in_new_process(idle, folder, tmp_path / "caches")


def make_mistakes(folder):
    for keywords, error, message in [
        ({}, RuntimeError, "pass tp=2"),
        ({"tp": 0}, ValueError, "tp is 0, but must be"),
        ({"tp": "2"}, ValueError, "tp is '2', but must be"),
        ({"tp": 2, "device": "cuda:63"}, ValueError, "need 65 devices"),
        ({"tp": 2, "dtype": "int3"}, ValueError, "dtype is 'int3'"),
        ({"tp": 2, "num_hidden_layers": 3}, ValueError, r"layers\.2"),
    ]:
        with pytest.raises(error, match=message):
            flashcomm.from_pretrained(folder, **keywords)
        assert children() == []
    assert_generates_alike(flashcomm.from_pretrained(folder, tp=1), tiny("llama"))

    class Dies(ForkedRank):
        def __init__(self, *descriptors):
            super().__init__(*descriptors)
            self.kill()

    processes._spawn = Dies
    with pytest.raises(RuntimeError, match="rank 1 died"):
        flashcomm.from_pretrained(folder, tp=2)


def test_a_failed_load_leaves_no_rank(folder):
    in_new_process(make_mistakes, folder)


@pytest.mark.on(shm(2))
def test_in_a_world_tp_only_checks_its_size(tp, folder):
    assert_generates_alike(flashcomm.from_pretrained(folder, tp=2), tiny("llama"))
    assert children() == []
    with pytest.raises(ValueError, match="tp is 3, but the default process group has 2 ranks"):
        flashcomm.from_pretrained(folder, tp=3)


SCRIPT = """
import os, sys, threading, time, transformers, flashcomm
models = []
loader = threading.Thread(target=lambda: models.append(flashcomm.from_pretrained(sys.argv[1], tp=2, dtype="float32")))
loader.start()
loader.join()
ask = transformers.pipeline("text-generation", model=models[0], tokenizer=sys.argv[1])
print(ask("The capital of France is", max_new_tokens=1, do_sample=False)[0]["generated_text"], flush=True)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print("forked", flush=True)
time.sleep(300)
"""


@pytest.mark.slow
def test_a_script_with_no_guard_runs_a_pipeline_and_its_ranks_end_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, pipe = [sys.executable, tmp_path / "script.py", SMOLLM], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as script:
        try:
            assert script.stdout.readline() == "The capital of France is Paris\n"
            assert script.stdout.readline() == "forked\n"
            both = children(script.pid)
        finally:
            script.kill()
        assert len(both) == 2
        wait_until(lambda: sum(map(is_running, both)) == 1)  # the fork, until its input is closed
