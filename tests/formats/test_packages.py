"""Checkpoints that compressed-tensors, msModelSlim and auto-round write. `make test-formats` installs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashcomm
from packed_models import assert_near
from quantized_models import assert_same_logits, float64_model
from ranks import shm
from write import CASES, IDS, PACKED_CASES

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    paths = [os.environ.get("PYTHONPATH"), str(ROOT / "tests/support"), str(ROOT / "build/formats")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, Path(__file__).with_name("write.py"), folder]
    # msModelSlim leaves a file in its working directory.
    result = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("case", CASES)
def test_against_float64_and_the_packages_own_simulation(tp, case, written):
    folder, (family, has_dynamic_layers, _) = written / case, CASES[case]
    simulated = torch.load(folder / "logits.pt")
    for fc1 in ("off", "on"):
        model = flashcomm.from_pretrained(folder, config=flashcomm.Config(fc1=fc1))
        assert any(parameter.dtype == torch.int8 for parameter in model.parameters())
        got = model(IDS).logits
        assert_same_logits(got, float64_model(folder, family, model, tp.size)(IDS).logits)
        # The simulations choose other dynamic scales than engines do, and keep the bias that `quant_bias` rounds.
        errors = (got - simulated).abs().flatten(1).amax(1) / simulated.abs().max()
        assert errors.median() <= 0.03, errors
        assert has_dynamic_layers or errors.min() <= 1e-4, errors


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("case", PACKED_CASES)
def test_packed_weights_against_the_packages_own_simulation(tp, case, written):
    for fc1 in ("off", "on"):
        model = flashcomm.from_pretrained(written / case, config=flashcomm.Config(fc1=fc1), dtype="float32")
        assert model.model.layers[0].mlp.down_proj.weight.dtype is torch.uint8
        assert_near(model(IDS).logits, torch.load(written / case / "logits.pt"))
