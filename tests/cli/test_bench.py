"""`flashcomm bench` and `flashcomm tune` run, check and report. No test here asserts a speed."""

import json

import pytest
import torch

from commands import TORCHRUN, run, run_forked
from flashcomm import profile
from flashcomm._native import device_name
from flashcomm.bench.timing import Timer, Variant
from flashcomm.bench.workload import FUSED_OPS, Workload
from flashcomm.cli import main
from ranks import shm
from tiny_models import tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny("llama", scale=0.05).save_pretrained(folder)
    return folder


def results(result, file):
    assert result.returncode == 0, result.stderr
    rows = json.loads(file.read_text())["results"]
    for row in rows:
        low, high = row["quartiles_seconds"]
        assert 0 < low <= row["median_seconds"] <= high
        assert row["contender"] in result.stdout
        assert f"time over '{row['reference']}' (below 1 is faster)" in result.stdout
    return rows


@pytest.mark.slow
def test_ops_under_torchrun(tmp_path):
    sizes = ["--sizes", "2K", "--shapes", "40x24", "--tokens", "33", "--dtypes", "float32,INT8", "--rounds", "2"]
    files = ["--json", tmp_path / "ops.json", "--plot", tmp_path / "ops.png"]
    bench = ["-m", "flashcomm", "bench", "ops", "--ops", ",".join(["all_reduce", *FUSED_OPS]), *sizes, *files]
    rows = results(run(*TORCHRUN, "--nproc-per-node=2", *bench), tmp_path / "ops.json")
    assert len({row["section"] for row in rows}) == 4
    assert {"gloo under chrt -b 0", "fp32 F.linear + gloo", "flashcomm int8, fusion on"} <= {
        r["contender"] for r in rows
    }
    assert (tmp_path / "ops.png").read_bytes().startswith(b"\x89PNG")


def test_model(model, tmp_path):
    sweep = ["--prompts", "5,9", "--batches", "1,2", "--new-tokens", "2", "--rounds", "1"]
    bench = ["bench", "model", model, *sweep, "--quantization", "w8a8_dynamic", "--json", tmp_path / "model.json"]
    rows = results(run_forked("flashcomm", *bench), tmp_path / "model.json")
    assert {row["case"] for row in rows} == {"1 x 5", "1 x 9", "2 x 5", "2 x 9"}
    assert {row["section"] for row in rows} == {"time to first token", "time per token"}
    assert {"transformers, 1 thread", "FC1 on, fusion off", "W8A8, FC1 on, fusion on"} <= {r["contender"] for r in rows}


@pytest.mark.slow
def test_tune_saves_where_auto_looks(model, tmp_path, monkeypatch):
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "FLASHCOMM_BACKEND": "c10d", "FLASHCOMM_PROFILE": ""}
    result = run_forked("flashcomm", "tune", model, "--tokens", "40", "--rounds", "1", **variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert result.returncode == 0, result.stderr
    assert "fused, 16 chunks" in result.stdout
    routes = profile.read(profile.followed_path(device_name("cpu"), "c10d", 2)).routes
    assert {(route.op, route.k, route.n) for route in routes} >= {("mm_all_reduce", 70, 36), ("all_gather_mm", 36, 140)}


@pytest.mark.on(shm(3))
def test_a_wrong_result_on_one_rank_stops_the_benchmark(tp):
    load, timer = Workload("mm_all_reduce", 40, 8, 4, "float32", torch.device("cpu")), Timer(torch.device("cpu"), 1)
    result = load.caller()()
    timer.require("ours", load.is_right(result))
    with pytest.raises(RuntimeError, match="theirs gave a wrong result"):
        timer.require("theirs", load.is_right(result * (1.01 if tp.rank == 1 else 1)))


@pytest.mark.on(shm(2))
def test_variants_take_turns_and_the_slowest_rank_counts(tp):
    order, variants = [], dict.fromkeys("ab", Variant(None))

    def measure(name, _):
        order.append(name)
        return (len(order) + 10 * tp.rank,)

    timings = Timer(torch.device("cpu"), 3).interleave("", variants, measure)
    assert "".join(order) == "abbaab"
    assert (timings["a"][0].median, timings["b"][0].median) == (14, 13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "ops", "--shapes", "288"], "not a shape such as"),
        (["bench", "ops", "--tokens", "1,x"], "'x' is not a whole number"),
        (["bench", "ops", "--json", "/no/such/folder/out.json"], "cannot write"),
        (["bench", "ops", "--plot", "out.doc"], "must end in .png"),
        (["bench", "model", "{model}", "--prompts", "8K"], "do not fit the model's context"),
        (["tune", "{model}", "--tp", "1"], "nothing to tune"),
        (["tune", "{model}", "--tokens", "8,8K"], "--tokens has 8192, which does not fit the model's context"),
    ],
)
def test_mistakes(arguments, message, model, capsys):
    assert main([argument.format(model=model) for argument in arguments]) == 2
    assert message in capsys.readouterr().err
