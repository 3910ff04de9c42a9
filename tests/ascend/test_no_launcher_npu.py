"""`from_pretrained(name, tp=2, device="npu")` in a process that no launcher has started."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import transformers

import flashcomm
from callers import children, in_new_process
from flashcomm.ranks.caller import link
from generation_cases import GREEDY, IDS, assert_generates_alike
from tiny_models import VOCAB, tiny

pytestmark = pytest.mark.slow


def interrupt_the_next_pass(model):
    def press_ctrl_c(*_):
        hook.remove()
        os.kill(os.getppid(), signal.SIGINT)

    if dist.get_rank() == 0:
        hook = model.register_forward_pre_hook(press_ctrl_c)


def hccl_settings(_):
    return [
        os.getenv(name) for name in ("RANK_TABLE_FILE", "HCCL_NPU_SOCKET_PORT_RANGE", "HCCL_HOST_SOCKET_PORT_RANGE")
    ]


def serve_requests(folder):
    os.environ.update(RANK_TABLE_FILE=str(folder / "config.json"), HCCL_HOST_SOCKET_PORT_RANGE="60000-60050")
    model, whole, ids = flashcomm.from_pretrained(folder, tp=2, device="npu"), tiny("llama"), IDS.to("npu")
    assert_generates_alike(model, whole)
    assert model.on_ranks(hccl_settings) == [[None, "auto", "60000-60050"]] * 2
    prompts, options = [[5, 6, 9], [7]], {"do_sample": False, "max_new_tokens": 3}
    results = model.generate_batch(prompts, transformers.GenerationConfig(**options)).values()
    alone = [whole.generate(torch.tensor([each]), **options)[0, len(each) :].tolist() for each in prompts]
    assert [each.generated_tokens for each in results] == alone
    with pytest.raises(KeyError):
        model.generate(ids, logits_processor=[lambda *_: {}["key"]], **GREEDY)
    with pytest.raises(IndexError, match="outside the model's vocabulary of 101"):
        model(ids + VOCAB)
    model.on_ranks(interrupt_the_next_pass)
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, **GREEDY)
    with pytest.raises(KeyError):
        model.on_ranks(lambda _: {}["key"])
    assert_generates_alike(model, whole)

    os.kill(children()[-1], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1 died: it was killed by SIGKILL"):
        model.generate(ids, **GREEDY)


def test_it_outlives_bad_requests_and_names_a_dead_rank(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    in_new_process(serve_requests, tmp_path)


def fail_before_a_sum(_):
    if dist.get_rank() == 1:
        raise MemoryError("no room")
    dist.all_reduce(x := torch.ones(1, device="npu"))
    return x.item()


def leave_a_rank_waiting(folder):
    model = flashcomm.from_pretrained(folder, tp=2, device="npu")
    link._GRACE_SECONDS = link._ABORT_SECONDS = 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^rank 1 raised MemoryError: no room.*load the model again"):
            model.on_ranks(fail_before_a_sum)
    assert children() == []


def test_ranks_that_an_abort_does_not_free_are_ended(tmp_path):
    """Destroying one of the stand-in's communicators does not end its wait."""
    tiny("llama").save_pretrained(tmp_path)
    in_new_process(leave_a_rank_waiting, tmp_path)
