"""What the host asks of the stand-in for each token that `generate` makes."""

import math
from collections import Counter
from typing import NamedTuple

from cann import take_calls

REPLAY = "aclmdlRIExecuteAsync"
_LAUNCHES = ("aclnn", "aclop", "Hccl", "aclrtMemcpyAsync", "aclrtMemsetAsync", REPLAY)
_TYPE_BYTES = {"int8": 1, "fp16": 2, "bf16": 2, "fp32": 4}


class Counts(NamedTuple):
    launches: Counter  # by entry point: ops, collectives, copies on a stream and replays
    synchronizations: int
    bytes_to_device: int
    bytes_to_ranks: int  # by a ring, with those that a replayed graph sends


class Recorder:
    """A logits processor that cuts the record of calls at each token's logits. Make it just before `generate`."""

    def __init__(self, ranks):
        self.ranks, self.segments = ranks, []
        take_calls()

    def restart(self):
        """Before another `generate`, which may replay the graph of the last."""
        take_calls()

    def __call__(self, input_ids, scores):
        self.segments.append(take_calls())
        return scores

    @property
    def graph(self):
        """The calls of the last capture."""
        calls = [call for segment in self.segments for call in segment]
        edges = [index for index, call in enumerate(calls) if call["entry"].startswith("aclmdlRICapture")]
        return calls[edges[-2] + 1 : edges[-1]] if edges else []

    def counts(self, index):
        """For a first token, of the prefill. For any other, of sampling, stopping and a decode step."""
        calls = self.segments[index]
        entries = [call["entry"] for call in calls]
        launches = Counter(entry for entry in entries if entry.startswith(_LAUNCHES))
        # A blocking copy waits too, unless it follows a synchronisation.
        waits = [
            "Synchronize" in entry or (entry == "aclrtMemcpy" and "Synchronize" not in before)
            for before, entry in zip(["", *entries], entries, strict=False)
        ]
        assert self.graph or not launches[REPLAY], "a graph was captured before recording began"
        to_device = sum(call["bytes"] for call in calls if call.get("kind") == "host_to_device")
        to_ranks = sum(_ring_bytes(call, self.ranks) for call in calls + self.graph * launches[REPLAY])
        return Counts(launches, sum(waits), to_device, round(to_ranks))


def _ring_bytes(call, ranks):
    if not call.get("group") or "CommInit" in call["entry"]:
        return 0
    entry, size = call["entry"], call.get("bytes")
    if "Matmul" in entry and "AllGather" in entry:
        size = math.prod(call["x_shape"]) * _TYPE_BYTES[call["x_type"]]
    elif "Matmul" in entry:
        size = call["x_shape"][0] * call["w_shape"][1] * 2  # a fused op's result has 16 bits
    shares = {"AllGather": ranks, "ReduceScatter": 1, "AllReduce": 2}
    return size * (ranks - 1) / ranks * next(count for name, count in shares.items() if name in entry)
