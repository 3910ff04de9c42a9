"""`flashcomm generate`: sampling, the chat, and how it ends when its surroundings fail."""

import json
import os
import pty
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

from callers import children, free_port, is_running, wait_until
from chat_model import save_chat_model, text_of, words_after
from commands import Command, read_from, run_forked, type_into
from flashcomm.cli import main
from flashcomm.ranks import cores

ENDLESS = ["--max-new-tokens", "50000"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat_model(folder)


def test_sampling_a_system_prompt_and_a_revision(tmp_path):
    repository, commits = tmp_path / "models--some--model", {"main": "a" * 40, "v2": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for seed, (name, commit) in enumerate(commits.items()):
        (repository / "refs" / name).write_text(commit)
        model = save_chat_model(repository / "snapshots" / commit, seed)
    options = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    flags = [part for name, value in options.items() for part in ("--" + name.replace("_", "-"), value)]
    prompt = ["--prompt", "w7 w8", "--system", "w9", "--max-new-tokens", 8, "--seed", 5, "--json"]

    result = Command("generate", "some/model", "--revision", "v2", *prompt, *flags, folder=tmp_path, hub=tmp_path)
    assert result.finish() == 0, result.errors
    assert json.loads(result.output)["tp"] == cores.count_nodes()
    torch.manual_seed(5)
    assert json.loads(result.output)["token_ids"] == words_after(
        model, [3, 9, 4, 7, 8, 5], 8, do_sample=True, **options
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature", "-1"], "--temperature: '-1' is not 0, or"),
        (["--temperature", "nan"], "--temperature: 'nan'"),
        (["--top-p", "1.5"], "--top-p: '1.5' is not a number from 0 to 1"),
        (["--system", "w9", "--raw"], "--system needs a chat template"),
        (["--revision", "v2"], "is a folder"),
    ],
)
def test_mistakes(arguments, message, saved, capsys):
    assert main(["generate", str(saved[0]), "--prompt", "w7", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_an_unsupported_model_is_told_what_to_do(tmp_path):
    transformers.OPTConfig().save_pretrained(tmp_path)
    assert "--plan FILE" in run_forked("flashcomm", "generate", tmp_path, "--prompt", "Hi").stderr


def test_a_chat_remembers_and_survives_ctrl_c(saved, tmp_path):
    (folder, model), (keyboard, terminal) = saved, pty.openpty()
    arguments = "generate", folder, "--tp", 2, "--max-new-tokens", 5
    chat = Command(*arguments, folder=tmp_path, prepare=(read_from, os.ttyname(terminal)))
    say = partial(type_into, chat, keyboard)

    try:
        wait_until(lambda: "> " in chat.output or not chat.process.is_alive())
        ranks = children(chat.process.pid)
        first = words_after(model, [4, 7, 5], 5)
        assert say("w7") == text_of(first)
        assert say("w8 w9") == text_of(words_after(model, [4, 7, 5, *first, 4, 8, 9, 5], 5))
        assert say(" /Clear") == say("") == ""

        say("w20")
        assert "Stopped" in chat.errors
        assert say("w7") == text_of(first)
        os.write(keyboard, b"\x04")
        assert chat.finish() == 0, chat.errors
    finally:
        chat.process.kill()
        os.close(keyboard)
        os.close(terminal)
    assert [is_running(rank) for rank in ranks] == [False, False]
    assert chat.errors.count("Loading") == 1


def test_sigterm_is_one_line_and_leaves_nothing(saved, tmp_path):
    command = Command("generate", saved[0], "--tp", 2, "--prompt", "w7", *ENDLESS, folder=tmp_path)
    wait_until(lambda: command.output)
    ranks = children(command.process.pid)
    command.process.terminate()
    assert (command.finish(), command.complaints) == (128 + signal.SIGTERM, ["flashcomm: stopped by SIGTERM"])
    assert [is_running(rank) for rank in ranks] == [False, False]
    assert not list(tmp_path.glob("flashcomm*"))


@pytest.mark.parametrize(("culprit", "missing"), [(1, "model"), (2, "prompt"), (0, "prompt")])
def test_one_ranks_mistake_under_a_launcher_ends_all_and_is_named(culprit, missing, saved, tmp_path):
    (tmp_path / "prompt").write_text("w7")
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def task(rank):
        paths = {"model": saved[0], "prompt": tmp_path / "prompt"}
        paths |= {missing: tmp_path / "absent"} if rank == culprit else {}
        return run_forked(
            "flashcomm", "generate", paths["model"], "--prompt-file", paths["prompt"], RANK=str(rank), **job
        )

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(task, range(3)))
    cause = results[culprit].stderr.splitlines()[-1].removeprefix("flashcomm: error: ")
    assert "absent" in cause
    for rank, result in enumerate(results):
        where = "" if rank == culprit else f"rank {culprit}: "
        assert (result.returncode, result.stderr.splitlines()[-1]) == (2, f"flashcomm: error: {where}{cause}")


def close_the_reader():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    sys.stdout = open(1, "w")  # noqa: SIM115


def close_stream(descriptor):
    """As Python starts without it."""
    os.close(descriptor)
    setattr(sys, ("stdin", "stdout", "stderr")[descriptor], None)


def limit_files(spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + spare,) * 2)


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        ((close_the_reader,), ["--prompt", "w7", *ENDLESS], "standard output was closed before the end"),
        ((close_the_reader,), ["--prompt", "w7", "--max-new-tokens", 1, "--json"], "standard output was closed before"),
        ((close_stream, 1), ["--prompt", "w7"], "standard output is closed"),
        ((close_stream, 0), ["--prompt-file", "-"], "standard input is closed"),
        ((close_stream, 0), [], "a chat needs a terminal"),
        ((limit_files, 8), ["--prompt", "w7"], "raise ulimit -n"),
    ],
    ids=["| head", "--json | head", ">&-", "<&-", "<&- with no prompt", "ulimit -n"],
)
def test_a_closed_stream_or_a_low_limit_is_one_line(prepare, arguments, message, saved, tmp_path):
    command = Command("generate", saved[0], *arguments, folder=tmp_path, prepare=prepare)
    assert command.finish() == 2
    (line,) = command.complaints
    assert message in line


def test_it_answers_with_standard_error_closed(saved, tmp_path):
    arguments = "generate", saved[0], "--prompt", "w7", "--max-new-tokens", 3
    command = Command(*arguments, folder=tmp_path, prepare=(close_stream, 2))
    assert (command.finish(), command.output) == (0, text_of(words_after(saved[1], [4, 7, 5], 3)) + "\n")
