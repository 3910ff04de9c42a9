import codecs
import json
import re
import sys

import pytest
import torch
import transformers

from commands import TORCHRUN, run, run_forked
from flashcomm.cli import check, launch, main
from flashcomm.cli.prompt import LARGEST_FILE, read_prompt
from generation_cases import SMOLLM
from ranks import World

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    new_ids = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
    return {"token_ids": new_ids, "text": tokenizer.decode(new_ids)}


GENERATE = ["generate", SMOLLM, "--raw", "--dtype", "float32", "--max-new-tokens", "8"]


def test_json_from_its_own_ranks(expected, tmp_path):
    (tmp_path / "prompt.txt").write_text(PROMPT + "\r\n", encoding="utf-16")
    options = ["--tp", "3", "--prompt-file", tmp_path / "prompt.txt", "--fc1", "ON", "--json"]
    result = run_forked("flashcomm", *GENERATE, *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report.items() >= {**expected, "tp": 3, "backend": "shm", "fc1": True}.items()
    assert report["time_to_first_token_seconds"] > 0
    assert report["tokens_per_second"] > 0
    assert "Warning" not in result.stderr


@pytest.mark.slow
def test_streams_under_torchrun(expected):
    result = run(*TORCHRUN, "--nproc-per-node=2", "-m", "flashcomm", *GENERATE, "--prompt", PROMPT)
    assert result.returncode == 0, result.stderr
    assert result.stdout == expected["text"] + "\n"
    assert result.stderr.count("time to first token") == 1


@pytest.mark.slow
def test_under_torchrun_one_rank_reports_a_mistake():
    result = run(*TORCHRUN, "--nproc-per-node=2", "-m", "flashcomm", *GENERATE, "--prompt", PROMPT, "--tp", "3")
    assert result.returncode != 0
    assert result.stderr.count("--tp is 3, but torchrun started 2 ranks") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["/no/such/model", "--prompt", "Hi"], "'/no/such/model' is neither a folder nor a model"),
        (["{folder}", "--prompt", "Hi"], "has no config.json"),
        (["google-t5/t5-small", "--prompt", "Hi"], "does not support 'google-t5/t5-small'"),
        ([SMOLLM, "--prompt", " "], "the prompt is empty"),
        ([SMOLLM, "--prompt", "word " * 9000], "the model's context holds 8192"),
        ([SMOLLM, "--prompt", "word " * 900_000], "far more than the model's context"),
        ([SMOLLM, "--prompt-file", "{folder}/absent"], "No such file"),
        ([SMOLLM], "--prompt"),
        ([SMOLLM, "--prompt", "Hi", "--tp", "0"], "--tp: '0' is not a whole number from 1 to 64"),
        ([SMOLLM, "--prompt", "Hi", "--tp", "100000"], "--tp: '100000'"),
        ([SMOLLM, "--prompt", "Hi", "--tp", "two"], "--tp: 'two'"),
        ([SMOLLM, "--prompt", "Hi", "--fc1", "maybe"], "fc1 is 'maybe'"),
        ([SMOLLM, "--prompt", "Hi", "--device", "npu"], "is torch_npu installed?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line_before_any_rank_starts(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(launch, "run_ranks", lambda *args: pytest.fail("ranks started"))
    assert main(["generate", *(argument.replace("{folder}", str(tmp_path)) for argument in arguments)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert len(err.splitlines()) == 1
    assert message in err


def fail_on_rank_1():
    if torch.distributed.get_rank() == 1:
        raise MemoryError("no room\nfor this")
    torch.distributed.barrier()


@pytest.mark.slow
def test_a_failing_rank_is_one_line(capfd):
    with pytest.raises(launch.CommandError, match=r"^rank 1: no room for this$"):
        launch.run_ranks(2, "cpu", fail_on_rank_1)
    assert "Traceback" not in capfd.readouterr().err


TEXT = "Grüße,\n世界"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode() + b"\n",
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r").encode("utf-32"),
        codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    ],
)
def test_prompt_files_as_people_save_them(saved, tmp_path):
    (tmp_path / "prompt").write_bytes(saved)
    assert read_prompt(None, str(tmp_path / "prompt")) == TEXT


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        (b"\x7fELF\2\1\1\0", "NUL bytes"),
        (bytes(8), "NUL bytes"),
        (codecs.BOM_UTF8, "is empty"),
    ],
)
def test_prompt_files_that_cannot_be_read(saved, message, tmp_path):
    (tmp_path / "prompt").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        read_prompt(None, str(tmp_path / "prompt"))


def test_an_endless_prompt_file():
    with pytest.raises(ValueError, match=f"larger than {LARGEST_FILE >> 20} MiB"):
        read_prompt(None, "/dev/zero")


def test_check():
    result = run_forked("flashcomm", "check", "--tp", "3")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| shm fused") == 12
    assert "36 of 36 cases are right" in result.stdout


def check_with_a_mean_for_a_sum():
    real = torch.ops.flashcomm.all_reduce
    torch.ops.flashcomm.all_reduce = lambda x, group: real(x, group) / 2
    return check._check_all("cpu")


def test_check_catches_a_wrong_result():
    with World(2) as world:
        assert world.run(check_with_a_mean_for_a_sum) == [3, 3]


@pytest.mark.slow
def test_doctor():
    result = run(sys.executable, "-m", "flashcomm", "doctor")
    assert result.returncode == 0, result.stderr
    for expected in (torch.__version__, transformers.__version__, "baseline", "MiB free in /dev/shm", "over gloo"):
        assert expected in result.stdout
    assert "back end ucx      usable" in result.stdout
    without = run_forked("flashcomm", "doctor", FLASHCOMM_UCX="/no/such/libucp.so").stdout
    assert re.search("back end ucx +not usable.*/no/such", without)


@pytest.mark.slow
def test_import_needs_only_torch_and_names_a_mismatch():
    assert run(sys.executable, "-c", "import sys, flashcomm; assert 'transformers' not in sys.modules").returncode == 0
    result = run(sys.executable, "-c", "import torch; torch.__version__ = '2.1.0+cpu'; import flashcomm")
    assert f"built against torch {torch.__version__.partition('+')[0]}, but torch 2.1.0 is installed" in result.stderr
