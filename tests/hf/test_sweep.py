"""Every causal model type that has a plan, in a tiny size, against its unsharded self.

`python tests/hf/test_sweep.py` writes docs/supported.md from the same models.
"""

import copy
import logging
from pathlib import Path
from unittest import mock

import pytest
import transformers

import flashcomm
from any_model import any_model, types_with_a_plan
from flashcomm import Config
from flashcomm.hf.families import family_of
from flashcomm.hf.sample_run import relative_error, trial
from flashcomm.hf.tested_types import TESTED_TYPES
from ranks import World, shm
from tiny_models import ONLY_WITH_VISION

PAGE = Path(__file__).parents[2] / "docs" / "supported.md"
NEEDS_TIMM = {"gemma3n"}  # for its vision tower. It is not swept, so it loads with a warning.
# test_families.py runs these. transformers gives gpt2 no plan, and the others no causal class.
BY_NAME = {"gpt2", *ONLY_WITH_VISION, *(name.removesuffix("_text") for name in ONLY_WITH_VISION)}
TYPES = sorted(set(types_with_a_plan()) - NEEDS_TIMM)


def refusal(model_type):
    return family_of(transformers.AutoConfig.for_model(model_type)).refused


def weights_in(model, blocks):
    return sum(parameter.numel() for name in blocks for parameter in model.get_submodule(name).parameters())


def summary(model):
    """What stays whole in a model, and whether it takes FC1."""
    explanation = flashcomm.explain(model, (2, 5))
    whole = {name for name, how in explanation.blocks.items() if how.startswith("whole")}
    names = {name.rstrip(".0123456789").rpartition(".")[2] for name in whole}
    return ", ".join(sorted(names)) or "nothing", "yes" if explanation.context.enabled else "no"


def listed():
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in PAGE.read_text().splitlines()]
    return {name.strip(" `"): tuple(row[1:]) for row in rows if len(row) == 3 for name in row[0].split(",")}


@pytest.mark.slow
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("model_type", TYPES)
def test_right_and_really_sharded_or_refused_by_name(tp, model_type):
    whole = any_model(model_type)
    if refusal(model_type):
        with pytest.raises(ValueError, match=f"does not support .*'{model_type}'"):
            flashcomm.parallelize(whole)
        return
    expected = trial(whole)
    with mock.patch.object(logging.getLogger("flashcomm"), "warning") as warning:
        model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"))
    assert relative_error(trial(model), expected) < 2e-4
    split = [name for name, how in flashcomm.explain(model).blocks.items() if "split by" in how and "vocab" not in how]
    assert weights_in(model, split) < 0.75 * weights_in(whole, split)
    if model_type in TESTED_TYPES:
        assert not warning.called
        assert listed()[model_type] == summary(model), "run this file to write the docs' list anew"
    assert relative_error(trial(flashcomm.parallelize(whole, config=Config(fc1="off"))), expected) < 2e-4


def test_the_list_holds_only_what_is_tested():
    assert {model_type for model_type in TYPES if not refusal(model_type)} >= TESTED_TYPES - BY_NAME
    assert listed().keys() >= TESTED_TYPES - BY_NAME
    assert len(TESTED_TYPES - BY_NAME) >= 100


def table():
    groups = {}
    for model_type in sorted(TESTED_TYPES - BY_NAME):
        row = summary(flashcomm.parallelize(any_model(model_type), config=Config(fc1="on")))
        groups.setdefault(row, []).append(f"`{model_type}`")
    rows = sorted(groups.items(), key=lambda row: (-len(row[1]), row[1]))
    return "".join(f"| {', '.join(names)} | {whole} | {fc1} |\n" for (whole, fc1), names in rows)


if __name__ == "__main__":
    import test_sweep

    head = "| `model_type` | What stays whole | FC1 |\n| --- | --- | --- |\n"
    with World(1) as world:
        PAGE.write_text(PAGE.read_text().partition(head)[0] + head + world.run(test_sweep.table)[0])
