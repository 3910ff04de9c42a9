"""`from_pretrained(name, tp=2, device="npu")` in a process that no launcher has started."""

import os
import signal

import pytest

import flashcomm
from callers import children, in_new_process, wait_until
from generation_cases import GREEDY, IDS, assert_generates_alike
from tiny_models import VOCAB, tiny

pytestmark = pytest.mark.slow


def serve_requests(folder):
    model, whole, ids = flashcomm.from_pretrained(folder, tp=2, device="npu"), tiny("llama"), IDS.to("npu")
    assert_generates_alike(model, whole)
    with pytest.raises(KeyError):
        model.generate(ids, logits_processor=[lambda *_: {}["key"]], **GREEDY)
    with pytest.raises(IndexError, match="outside the model's vocabulary of 101"):
        model(ids + VOCAB)
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with hook, pytest.raises(KeyboardInterrupt):
        model.generate(ids, **GREEDY)
    assert_generates_alike(model, whole)

    os.kill(children()[-1], signal.SIGKILL)
    wait_until(lambda: not children())
    with pytest.raises(RuntimeError, match="rank 1 died: it was killed by SIGKILL"):
        model.generate(ids, **GREEDY)


def test_it_outlives_bad_requests_and_names_a_dead_rank(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    in_new_process(serve_requests, tmp_path)
