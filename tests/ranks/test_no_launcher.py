"""`from_pretrained(name, tp=N)` in a process that no launcher has started."""

import copy
import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

import flashcomm
from callers import LOOPBACK_HOST, children, cpu_seconds, in_new_process, is_running, listening_hosts, wait_until
from flashcomm.ranks import processes
from flashcomm.ranks.caller.worker import Worker
from flashcomm.ranks.channel import Channel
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
    assert flashcomm.explain(model, 20) == model.on_ranks(flashcomm.explain, 20)[0]
    assert list(flashcomm.explain(model.lm_head).routes) == [""]
    assert (model.dtype, model.device, model.num_parameters()) == (whole.dtype, whole.device, whole.num_parameters())
    long = token_ids(8, 150)  # its logits are more than one packet holds
    assert_matches(model(long).logits, whole(long).logits)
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


def test_a_cache_tells_its_shape_and_on_ranks_gets_its_parts(model, whole):
    cache, expected = transformers.DynamicCache(), whole(IDS)[CACHE]
    assert model(IDS, **{CACHE: cache})[CACHE] is cache
    assert (len(cache), cache.get_seq_length(1), cache.get_mask_sizes(1, 0)) == (2, 7, expected.get_mask_sizes(1, 0))
    assert cache.layers[1].keys.shape[2:] == expected.layers[1].keys.shape[2:]

    def halve(_, cache):
        cache.layers[1].values = cache.layers[1].values / 2

    model.on_ranks(halve, cache)
    halve(whole, expected)
    for mine, theirs in [(copy.copy(cache), copy.copy(expected)), (cache, expected)]:  # these share their layers
        assert_matches(model(IDS[:, :1], **{CACHE: mine}).logits, whole(IDS[:, :1], **{CACHE: theirs}).logits)


def test_a_cache_that_the_ranks_do_not_have_is_refused(model, whole):
    cache, shortened = model(IDS)[CACHE], model(IDS)[CACHE]
    del shortened.layers[1]
    for given, why in [(shortened, "its layers were replaced"), (whole(IDS)[CACHE], "this model did not fill it")]:
        with pytest.raises(ValueError, match=why):
            model(IDS[:, :1], **{CACHE: given})
    for mistake in [
        lambda: setattr(cache.layers[1], "keys", None),
        lambda: cache.layers[1].values.zero_(),
        lambda: cache.layers[1].values * 2,
        lambda: copy.copy(cache.layers[1]),
        lambda: pickle.dumps(cache),
    ]:
        with pytest.raises((RuntimeError, TypeError), match="on_ranks"):
            mistake()
    assert_matches(model(IDS[:, :1], **{CACHE: cache}).logits, whole(torch.cat([IDS, IDS[:, :1]], 1)).logits[:, -1:])


def test_a_batch_generates_padded_and_continuously(model, whole):
    prompts, greedy = [[5, 6, 9], [7]], transformers.GenerationConfig(do_sample=False, max_new_tokens=4)
    alone = [whole.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=4)[0, len(ids) :] for ids in prompts]
    results = model.generate_batch(prompts, greedy).values()
    assert [each.generated_tokens for each in results] == [each.tolist() for each in alone]
    assert_generates_alike(model, whole, attention_mask=(torch.arange(7) >= torch.tensor([[0], [3]])).long())


def test_accelerate_prepares_it(model, whole, monkeypatch):
    monkeypatch.setitem(vars(model), "forward", model.forward)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        prepared = accelerator.prepare(model)
        logits = prepared(IDS).logits
        assert_matches(logits, whole(IDS).logits, 0.1)
        assert not torch.allclose(logits, whole(IDS).logits, atol=1e-4)  # autocast has reached the ranks
        assert_generates_alike(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False), whole)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_it_assists_another_model_and_itself(model, whole):
    other = tiny("llama", seed=1)
    assert torch.equal(other.generate(IDS[:1], assistant_model=model, **GREEDY), other.generate(IDS[:1], **GREEDY))
    assert_generates_alike(model, whole, IDS[:1], assistant_early_exit=1)


def test_the_ranks_warnings_reach_the_callers_logger(model, caplog):
    model.on_ranks(lambda _: logging.getLogger("flashcomm").warning("from rank %d", dist.get_rank()))
    assert caplog.messages == ["from rank 0"]


def test_ids_with_no_batch_dimension_are_named(model):
    with pytest.raises(ValueError, match=r"must be \[batch, length\]"):
        model.generate(IDS[0], **GREEDY)


def chain_calls(folder):
    tokens = flashcomm.from_pretrained(folder, tp=2).to("cpu").float().generate(IDS, **GREEDY)
    assert torch.equal(tokens, tiny("llama").generate(IDS, **GREEDY))


def test_calls_chain_on_a_model_that_no_variable_holds(folder):
    in_new_process(chain_calls, folder)


def test_threads_overlap(model, whole):
    prompts, before = [token_ids(1, 3 + seed, seed=seed) for seed in range(8)], torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        got = [tokens.tolist() for tokens in pool.map(partial(model.generate, **GREEDY), prompts)]
    assert got == [whole.generate(prompt, **GREEDY).tolist() for prompt in prompts]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == before


def test_generate_leaves_the_cores_to_the_ranks(model):
    before, during = torch.get_num_threads(), []
    model.generate(IDS, max_new_tokens=1, logits_processor=[lambda _, x: during.append(torch.get_num_threads()) or x])
    assert (during, torch.get_num_threads()) == ([1], before)
    before = time.thread_time()
    model.on_ranks(lambda _: time.sleep(0.3))
    assert time.thread_time() - before < 0.05


def add_traps(model):
    """The shape of the input chooses what the last rank does in the middle of a pass."""

    def trap(module, args):
        length = args[0].shape[1] if dist.get_rank() == dist.get_world_size() - 1 else 0
        if length == 13 or (length == 1 and len(args[0]) == 5):
            raise MemoryError("no room")
        if length == 14:
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.2)
        if length == 15:
            os.kill(os.getpid(), signal.SIGKILL)

    model.model.layers[1].register_forward_pre_hook(trap)


def fail_before_a_barrier(_):
    if dist.get_rank() == 1:
        raise RuntimeError("the function's")
    dist.barrier()


def survive_errors(folder, backend):
    os.environ["FLASHCOMM_BACKEND"] = backend
    model, whole = flashcomm.from_pretrained(folder, tp=3, config=flashcomm.Config(fc1="off")), tiny("llama")
    kept = model(IDS)[CACHE]
    with pytest.raises(KeyError, match="the caller's"):
        model.generate(IDS, logits_processor=[lambda *_: {}["the caller's"]], **GREEDY)
    with pytest.raises(IndexError):
        model(IDS + VOCAB)
    with pytest.raises(RuntimeError, match=r"^rank 1 raised RuntimeError: the function's$"):
        model.on_ranks(fail_before_a_barrier)
    assert_generates_alike(model, whole)

    model.on_ranks(add_traps)
    for length, error, message in [
        (13, RuntimeError, "rank 2 raised MemoryError: no room"),
        (14, KeyboardInterrupt, None),
    ]:
        with pytest.raises(error, match=message):
            model.generate(token_ids(1, length), **GREEDY)
        assert_generates_alike(model, whole)
    assert_matches(model(IDS[:, :1], **{CACHE: kept}).logits, whole(torch.cat([IDS, IDS[:, :1]], 1)).logits[:, -1:])
    with pytest.raises(RuntimeError, match="rank 2 raised MemoryError"):  # in a decode step
        model.generate(token_ids(5, 2), **GREEDY)
    with pytest.raises(RuntimeError, match="no room"):
        model(token_ids(2, 13), **{CACHE: kept})
    with pytest.raises(ValueError, match="a call that was writing to it failed"):
        model(IDS[:, :1], **{CACHE: kept})

    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 2 died: it was killed by SIGKILL"):
            model.generate(token_ids(1, 15), **GREEDY)
    assert children() == []


@pytest.mark.parametrize("backend", ["shm", "c10d"])
def test_errors_and_ctrl_c_leave_it_usable_and_a_dead_rank_is_named(folder, backend):
    in_new_process(survive_errors, folder, backend)


def count_call(model):
    model.calls = getattr(model, "calls", 0) + 1
    return model.calls


def test_a_message_that_ctrl_c_cuts_short_reaches_every_rank_once(model, monkeypatch):
    send = Channel.send

    def send_to_the_first_rank(channel, *message):
        send(channel, *message)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Channel, "send", send_to_the_first_rank)
        with pytest.raises(KeyboardInterrupt):
            model.on_ranks(count_call)
    assert model.on_ranks(count_call) == [2, 2]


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
    ids, results = image.pop("input_ids"), []
    for each in (second, hybrid):  # `forward` leaves the positions' offset on the model, for `generate`
        cache = each(ids, **image)[CACHE]
        more = each.generate(
            torch.cat([ids, IDS[:1]], 1), **GREEDY, **{CACHE: cache}, output_logits=True, return_dict_in_generate=True
        )
        results.append(torch.stack(more.logits))
    assert_matches(*results)
    assert_generates_alike(second, hybrid, ids, **image)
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
    assert len(children()) == 2
    del first
    assert children() == []


def test_two_models_leave_the_process_alone_and_end_when_deleted(folder, tmp_path):
    tiny_with_vision("qwen3_5_text").save_pretrained(tmp_path)
    in_new_process(two_models_beside_a_default_group, folder, tmp_path)


def count_caches(_):
    (worker,) = (each for each in gc.get_objects() if type(each) is Worker)
    return len(worker._caches)


def idle(folder):
    timeout = dist.distributed_c10d.timedelta(seconds=5)
    dist.distributed_c10d._get_default_timeout = lambda backend: timeout
    model, whole = flashcomm.from_pretrained(folder, tp=2), tiny("llama")
    gc.disable()
    assert_generates_alike(model, whole, num_beams=2)
    assert model.on_ranks(count_caches) == [0, 0]
    before = sum(map(cpu_seconds, children()))
    time.sleep(timeout.seconds + 1)
    assert sum(map(cpu_seconds, children())) - before < 0.1
    assert_generates_alike(model, whole)


@pytest.mark.slow
def test_idle_ranks_keep_no_cache_cost_no_cpu_and_outlast_the_timeout(folder):
    in_new_process(idle, folder)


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

    class Dies(processes.Fork):
        def __init__(self, *descriptors):
            super().__init__(*descriptors)
            self.kill()

    processes._spawn = Dies
    with pytest.raises(RuntimeError, match=r"rank \d died"):
        flashcomm.from_pretrained(folder, tp=2)


def test_a_failed_load_leaves_no_rank(folder):
    in_new_process(make_mistakes, folder)


@pytest.mark.on(shm(2))
def test_in_a_world_tp_only_checks_its_size(tp, folder):
    model = flashcomm.from_pretrained(folder, tp=2)
    assert_generates_alike(model, tiny("llama"))
    assert model.on_ranks(lambda own, word: (own is model, word * dist.get_rank()), "ab") == [(True, ""), (True, "ab")]
    with pytest.raises((KeyError, RuntimeError), match="'key'" if dist.get_rank() else "rank 1 raised KeyError"):
        model.on_ranks(lambda _: dist.get_rank() and {}["key"])
    assert not hasattr(tiny("llama"), "on_ranks")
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
            all_three = children(script.pid)
        finally:
            script.kill()
        assert len(all_three) == 3
        wait_until(lambda: sum(map(is_running, all_three)) == 1)  # the fork, until its input is closed
