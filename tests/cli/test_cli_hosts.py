"""One command on each of two hosts, with flags and no variables; drafts; and the prediction of what hosts buy."""

import json
import os
import pty
import re
from functools import partial

import pytest

from callers import wait_until
from chat_model import save_chat_model, text_of, words_after
from commands import Command, on_host, read_from, run_forked, type_into
from flashcomm.cli import main
from flashcomm.cli.answer import Answerer
from namespaces import Network

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat_model(folder)


@pytest.fixture(scope="module")
def network():
    yield (hosts := Network("01"))
    hosts.close()


def start(network, host, tmp_path, *arguments, then=()):
    job = "--nnodes", 2, "--node-rank", host, "--master-addr", "10.77.0.1"
    return Command(
        *arguments[:2], *job, *arguments[2:], folder=tmp_path / str(host), prepare=on_host(network, host, *then)
    )


def test_a_chat_across_hosts_survives_ctrl_c(saved, network, tmp_path):
    (folder, model), (keyboard, terminal) = saved, pty.openpty()
    chat = start(
        network, 0, tmp_path, "generate", folder, "--max-new-tokens", 5, then=(read_from, os.ttyname(terminal))
    )
    second = start(network, 1, tmp_path, "generate", folder)
    say = partial(type_into, chat, keyboard)

    try:
        wait_until(lambda: "> " in chat.output or not chat.process.is_alive())
        say("w20")
        assert "Stopped" in chat.errors
        first = words_after(model, [4, 7, 5], 5)
        assert say("w7") == text_of(first)
        assert say("w8 w9") == text_of(words_after(model, [4, 7, 5, *first, 4, 8, 9, 5], 5))
        os.write(keyboard, b"\x04")
        assert (chat.finish(), second.finish()) == (0, 0), chat.errors + second.errors
    finally:
        for command in (chat, second):
            command.process.kill()
        os.close(keyboard)
        os.close(terminal)


def test_a_draft_and_given_shares_across_hosts(saved, network, tmp_path):
    save_chat_model(tmp_path / "draft", seed=1)
    both = "generate", saved[0], "--draft", tmp_path / "draft", "--shares", "3,1"
    first = start(network, 0, tmp_path, *both, "--prompt", "w7", "--max-new-tokens", 9, "--json")
    assert (start(network, 1, tmp_path, *both).finish(), first.finish()) == (0, 0), first.errors
    report = json.loads(first.output)
    assert (report["token_ids"], report["backend"], report["shares"]) == (
        words_after(saved[1], [4, 7, 5], 9),
        "ucx",
        [3, 1],
    )


def test_prompt_lookup_changes_no_token(saved):
    ids = [7, 8, 9, *words_after(saved[1], [7, 8, 9], 30), 7, 8]
    flags = "--tp", 2, "--raw", "--prompt", text_of(ids), "--max-new-tokens", 20, "--json"
    result = run_forked("flashcomm", "generate", saved[0], *flags, "--prompt-lookup")
    assert json.loads(result.stdout)["token_ids"] == words_after(saved[1], ids, 20)


def test_a_second_turn_with_prompt_lookup(saved):
    model, first = saved[1], [4, 7, 8, 7, 5]
    answerer, options = Answerer(model), {"max_new_tokens": 5, "prompt_lookup_num_tokens": 3}
    second = [*first, *answerer.answer(first, options).token_ids, 4, 8, 9, 5]
    assert answerer.answer(second, options).token_ids == words_after(model, second, 5)


def as_another_version():
    import transformers

    transformers.__version__ = "5.99.0"


MISTAKES = {  # of the second host: its arguments, what runs before them, and the error on both
    "no such interface": (["--interface", "eth9"], (), r"no network interface 'eth9', but only lo \(127.0.0.1\)"),
    "the wrong interface": (["--interface", "spare"], (), "cannot reach rank 1 on its interface spare"),
    "another count": (["--nnodes", 3], (), "one of [23] ranks, but another as one of [23]"),
    "another version": ([], (as_another_version,), "transformers' version is 5.* on rank 0, but 5.99.0 on rank 1"),
    "a missing draft": (["--draft", "/absent/draft"], (), "absent"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_on_one_host_is_named_on_both(name, saved, network, tmp_path):
    arguments, then, message = MISTAKES[name]
    first = start(network, 0, tmp_path, "generate", saved[0], "--prompt", "w7")
    for command in (start(network, 1, tmp_path, "generate", saved[0], *arguments, then=then), first):
        assert command.finish() == 2
        assert re.search(message, command.errors.splitlines()[-1]), command.errors


@pytest.mark.parametrize(
    ("host", "arguments", "message"),
    [
        (1, ["--wait", 1], "cannot reach the first host at 10.77.0.1 port 29500: Connection refused"),
        (0, ["--master-addr", "10.77.0.2:1234"], "listen at 10.77.0.2 port 1234: it is not an address of this host"),
    ],
)
def test_a_closed_port_and_a_wrong_address(host, arguments, message, saved, network, tmp_path):
    command = start(network, host, tmp_path, "generate", saved[0], "--prompt", "w7", *arguments)
    assert command.finish() == 2
    assert message in command.errors.splitlines()[-1]


def test_half_of_the_flags_are_refused(saved, capsys):
    assert main(["generate", str(saved[0]), "--prompt", "w7", "--nnodes", "2"]) == 2
    assert "--node-rank must be given too" in capsys.readouterr().err


def test_explain_predicts_for_a_given_link_and_a_measured_one(saved, network, tmp_path):
    given = run_forked("flashcomm", "explain", saved[0], "--tp", 3, "--link", "10 Mbit/s,2.5G", "--latency", 500).stdout
    slow, fast = map(float, re.findall(r"at (?:10|2,500) Mbit/s and 500 us: a token in ([\d.]+) ms", given))
    assert slow > fast > 5 * 0.5  # its five sums
    first = start(network, 0, tmp_path, "explain", saved[0])
    assert (start(network, 1, tmp_path, "explain", saved[0]).finish(), first.finish()) == (0, 0), first.errors
    assert re.search(r"Prediction for 2 hosts.*\n.*\n.*\n  at [\d,]+ Mbit/s", first.output)
