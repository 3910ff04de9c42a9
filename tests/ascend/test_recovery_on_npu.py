"""HCCL's collectives cannot be called off, so an error waits for the end of its step."""

import pytest
import torch

import flashcomm
from npu_ranks import npu
from tiny_models import assert_matches, tiny, token_ids
from traps import Trap, check_all_raise_and_go_on, trapped


@pytest.mark.on(npu(2))
def test_errors_leave_the_model_usable(tp):
    whole, model, ids = tiny("llama"), flashcomm.parallelize(tiny("llama").npu(), tp.group), token_ids(1, 4)
    cases = [("streamer", ConnectionError), ("processor", ConnectionError), ("forward", KeyboardInterrupt)]
    for turn, (where, error) in enumerate(cases):
        check_all_raise_and_go_on(tp, whole, model, where, error, turn % 2)
    with pytest.raises(ValueError, match="differ between the ranks: input_ids"):
        model.generate(token_ids(1, 4, seed=tp.rank).npu(), max_new_tokens=2)
    with trapped(model, "forward", Trap(1, torch.OutOfMemoryError)), pytest.raises(torch.OutOfMemoryError):
        model(ids.npu())
    assert_matches(model(ids.npu()).logits, whole(ids).logits)
