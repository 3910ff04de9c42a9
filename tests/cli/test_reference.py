"""docs/reference.md lists all that is public, as it is."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import flashcomm
from flashcomm.config import shared_settings

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


@pytest.mark.parametrize("name", flashcomm.__all__)
def test_a_public_name_has_a_docstring_and_its_true_parameters(name):
    value, listed = getattr(flashcomm, name), re.search(rf"`{name}(?:\((.*?)\))?`", REFERENCE)
    assert listed
    if callable(value):
        assert value.__doc__
        assert not value.__doc__.startswith(f"{name}(")  # what a dataclass makes up
    if listed[1] and "..." not in listed[1]:
        assert listed[1].replace("*, ", "").split(", ") == list(inspect.signature(value).parameters)


def test_every_op_and_variable_is_listed():
    ops = {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("flashcomm::")}
    sources = "".join(path.read_text() for path in [*ROOT.glob("python/**/*.py"), *ROOT.glob("csrc/**/*.cpp")])
    variables = {*re.findall(r'"(FLASHCOMM_\w+)"', sources), *dict(shared_settings())}
    assert variables == set(re.findall(r"FLASHCOMM_\w+", REFERENCE))
    public = [op for op in ops if not op.startswith("_")]
    assert len(public) == 10
    assert all(f"`{op}`" in REFERENCE for op in public)
