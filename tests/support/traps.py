"""Errors that strike one rank in the middle of `generate`."""

import contextlib
import signal
import time

import pytest
import torch

from tiny_models import token_ids

LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}


class Trap:
    """A streamer, criterion, processor or hook that raises at its `count`th call."""

    def __init__(self, count=3, error=ConnectionError):
        self.left, self.error, self.sprung_at = count, error, None

    def put(self, *_):
        self.left -= 1
        if self.left == 0:
            self.sprung_at = time.monotonic()
            if self.error is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            else:
                raise self.error("the client hung up")

    def end(self):
        pass

    def criterion(self, ids, scores, **_):
        self.put()
        return ids.new_zeros(len(ids), dtype=torch.bool)

    def processor(self, ids, scores):
        self.put()
        return scores


@contextlib.contextmanager
def trapped(model, where, trap):
    """The options of a `generate` call that meets `trap`."""
    if where == "forward":
        with model.model.layers[1].mlp.register_forward_pre_hook(trap.put):
            yield {}
        return
    if where == "end":
        trap.left, trap.put, trap.end = 1, lambda _: None, trap.put
    options = {
        "criterion": {"stopping_criteria": [trap.criterion]},
        "processor": {"logits_processor": [trap.processor]},
    }
    yield options.get(where, {"streamer": trap})


def check_all_raise_and_go_on(tp, whole, model, where, error, culprit):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ids, trap = token_ids(1, 5), Trap(error=error)
    expected = (error, None) if tp.rank == culprit else (RuntimeError, f"rank {culprit} .*{error.__name__}")
    with (
        trapped(model, where, trap) if tp.rank == culprit else contextlib.nullcontext({}) as options,
        pytest.raises(expected[0], match=expected[1]) as raised,
    ):
        model.generate(ids.to(tp.device), **LENGTH, **options)
    raised_at = time.monotonic()
    assert "create a new one" not in str(raised.value)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    delay = raised_at - tp.gather(trap.sprung_at)[culprit]  # which shows that torch's own calls still work
    assert torch.equal(model.generate(ids.to(tp.device), **LENGTH).cpu(), whole.generate(ids, **LENGTH))
    return delay
