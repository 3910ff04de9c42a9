"""The real openai client against `flashcomm serve`. Expected answers come from the unsharded model."""

import http.client
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from callers import LOOPBACK_HOST, children, cpu_seconds, free_port, is_running, listening_hosts, wait_until
from chat_model import save_chat_model, text_of, words_after
from commands import Command
from flashcomm.cli import main
from servers import serving, user

pytestmark = pytest.mark.slow
KEY, QUEUE, ENDLESS = "s3cret", 10, 50000
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat_model(folder)


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    flags = "--tp", 2, "--api-key", KEY, "--name", "tiny", "--max-queue", QUEUE
    with serving(saved[0], *flags, folder=tmp_path_factory.mktemp("server"), key=KEY) as running:
        yield running


def chat(server, text="w7", **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": user(text), "max_tokens": 6} | options)


def send(server, path, body=None, key=KEY):
    link = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    link.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"})
    return link


def ask(*args, **kwargs):
    response = (link := send(*args, **kwargs)).getresponse()
    try:
        return response.status, json.loads(response.read())
    finally:
        link.close()


def test_a_chat_whole_and_streamed(server, saved):
    expected, answer = text_of(words_after(saved[1], [4, 7, 5], 6)), chat(server)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (3, 6, 9)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], 9)
    for reply in (answer, *chunks, last):
        type(reply).model_validate(reply.to_dict())


def test_completions_of_several_prompts_with_logprobs(server, saved):
    answer = server.client.completions.create(model="tiny", prompt=[[7, 8], [9]], max_tokens=3, logprobs=2)
    tokens = [words_after(saved[1], ids, 3) for ids in ([7, 8], [9])]
    assert [choice.text for choice in answer.choices] == [f" {text_of(each)}" for each in tokens]
    expected = saved[1](torch.tensor([[9, *tokens[1]]])).logits[0, :-1].log_softmax(-1).topk(2).values
    logprobs = answer.choices[1].logprobs
    torch.testing.assert_close(torch.tensor(logprobs.token_logprobs), expected[:, 0], atol=1e-3, rtol=0)
    best = torch.tensor([sorted(each.values(), reverse=True) for each in logprobs.top_logprobs])
    torch.testing.assert_close(best, expected, atol=1e-3, rtol=0)
    pieces = server.client.completions.create(model="tiny", prompt="w9", max_tokens=3, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == answer.choices[1].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_is_left_out(server, saved, stream):
    text = text_of(words_after(saved[1], [4, 7, 5], 12))
    stop = " ".join(text.split()[4:6])[1:]
    reply = chat(server, max_tokens=ENDLESS, stop=["never", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    got = "".join((choice.delta if stream else choice.message).content for choice in choices)
    assert (got, choices[-1].finish_reason) == (text[: text.index(stop)], "stop")


def test_a_seed_gives_transformers_sample_among_other_clients(server, saved):
    options = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda seed: chat(server, seed=seed, temperature=1.5, top_p=0.9, extra_body=options), range(4))
        )
    for seed, reply in enumerate(replies):
        torch.manual_seed(seed)
        expected = words_after(saved[1], [4, 7, 5], 6, do_sample=True, temperature=1.5, top_p=0.9, **options)
        assert reply.choices[0].message.content == text_of(expected)


def test_bias_penalties_and_several_choices(server):
    assert chat(server, logit_bias={"9": 100}).choices[0].message.content == text_of([9] * 6)
    biased = {"logit_bias": dict.fromkeys(("8", "9"), 100), "max_tokens": 40}
    words = chat(server, **biased, frequency_penalty=2).choices[0].message.content.split()
    assert abs(words.count("w8") - words.count("w9")) <= 4
    reply = chat(server, n=3, temperature=2, seed=1, logprobs=True, top_logprobs=1)
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert [len(choice.logprobs.content) for choice in reply.choices] == [6] * 3


def test_eight_clients_each_get_what_they_would_alone(server, saved):
    prompts = [list(range(10, 11 + 7 * client)) for client in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda ids: chat(server, text_of(ids), max_tokens=20), prompts))
    expected = [text_of(words_after(saved[1], [4, *ids, 5], 20)) for ids in prompts]
    assert [reply.choices[0].message.content for reply in replies] == expected


def test_a_follow_up_reads_only_the_new_turn(server, saved):
    first = chat(server, "w90 w91").choices[0].message
    chat(server, "w92")
    second = chat(server, messages=[*user("w90 w91"), first, *user("w93")])
    ids = [4, 90, 91, 5, *words_after(saved[1], [4, 90, 91, 5], 6), 4, 93, 5]
    assert second.choices[0].message.content == text_of(words_after(saved[1], ids, 6))
    assert second.usage.prompt_tokens_details.cached_tokens == 4 + 5  # the answer's last token was never fed


def body(**fields):
    return json.dumps({"model": "tiny", "messages": user("w7"), "max_tokens": 2} | fields).encode()


REFUSED = {
    "not JSON": (b"{", 400, "Invalid JSON"),
    "deep JSON": (b"[" * 100_000, 400, "Invalid JSON"),
    "not an object": (b"[]", 400, "the body"),
    "a lone surrogate": (body(messages=user("\ud800")), 400, "Invalid JSON"),
    "past the context": (body(messages=user("w7 " * 60000)), 400, "the model's context holds"),
    "a large body": (b" " * (5 << 20), 413, "4 MiB"),
    "another model": (body(model="/etc"), 404, "only the model 'tiny'"),
    "an image": (body(messages=user([{"type": "image_url", "image_url": {"url": "x"}}])), 400, "messages.0.content"),
    "a schema": (body(response_format={"type": "json_object"}), 400, "response_format.type"),
    "an unknown field": (body(chat_template="{{ 1 }}"), 400, "chat_template: this server does not support it"),
    "tools": (body(tools=[{"type": "function", "function": {"name": "f"}}]), 400, "no tool calls"),
    "a forced call": (body(tool_choice="required"), 400, "tool_choice"),
    "a wrong token": (body(logit_bias={"101": 1}), 400, "101 is not one of"),
    "NaN": (body(temperature=float("nan")), 400, "temperature"),
    "no messages": (body(messages=[]), 400, "messages"),
}


def test_bad_requests_get_openais_errors_and_disturb_no_other(server, saved):
    running = chat(server, max_tokens=300, stream=True)
    for name, (data, status, words) in REFUSED.items():
        got, reply = ask(server, CHAT, data)
        assert (got, {*reply["error"]}) == (status, {"message", "type", "param", "code"}), name
        assert words in reply["error"]["message"], name
    assert ask(server, "/v1/nothing")[0] == 404
    assert ask(server, CHAT, b"\xef\xbb\xbf" + body(stop=None))[0] == 200
    assert "".join(each.choices[0].delta.content for each in running) == text_of(words_after(saved[1], [4, 7, 5], 300))


def test_the_key_the_list_and_the_address(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert [ask(server, *each, key="wrong")[0] for each in (["/v1/models"], [CHAT, body()], ["/health"])] == [
        401,
        401,
        200,
    ]
    assert listening_hosts(server.process.pid) == {LOOPBACK_HOST}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_hang_up(server, stream):
    link = send(server, CHAT, body(max_tokens=ENDLESS, n=QUEUE, stream=stream))
    wait_until(lambda: time.sleep(0.2) or ask(server, CHAT, body())[0] == 429)
    link.close()
    wait_until(lambda: ask(server, CHAT, body(n=QUEUE))[0] == 200, 10)
    rank = children(server.process.pid)[0]
    before = cpu_seconds(rank)
    time.sleep(1)
    assert cpu_seconds(rank) - before < 0.3


@pytest.mark.parametrize("end", ["a rank dies", "SIGTERM"])
def test_open_requests_get_an_error_and_nothing_is_left(saved, tmp_path, end):
    with serving(saved[0], "--tp", 2, folder=tmp_path) as server:
        ranks, stream = children(server.process.pid), chat(server, model="", max_tokens=ENDLESS, stream=True)
        os.kill(*((server.process.pid, signal.SIGTERM) if end == "SIGTERM" else (ranks[1], signal.SIGKILL)))
        with pytest.raises(openai.APIError, match="stopping" if end == "SIGTERM" else "rank 1 died"):
            list(stream)
        if end == "a rank dies":
            assert ask(server, "/health")[0] == 503
        assert server.finish() == (128 + signal.SIGTERM if end == "SIGTERM" else 2)
    assert not any(map(is_running, ranks))
    assert "Traceback" not in server.errors


def test_it_leads_ranks_that_were_started_by_hand_and_finds_one_lost_while_idle(saved, tmp_path):
    job = saved[0], "--nnodes", 2, "--master-addr", f"127.0.0.1:{free_port()}", "--wait", 60, "--node-rank"
    second = Command("serve", *job, 1, folder=tmp_path / "second")
    with serving(*job, 0, folder=tmp_path) as server:
        assert chat(server, model="").choices[0].message.content == text_of(words_after(saved[1], [4, 7, 5], 6))
        second.process.kill()
        assert server.finish() == 2
    assert "rank 1 died" in server.errors.splitlines()[-1]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_open_address_needs_a_key(host, saved, capsys):
    assert main(["serve", str(saved[0]), "--host", host]) == 2
    assert "give --api-key KEY, or --no-api-key" in capsys.readouterr().err
