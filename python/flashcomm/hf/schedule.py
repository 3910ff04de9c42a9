"""The order in which a forward pass takes its steps: plain, sharded by token (FC1), or cut into parts that overlap."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm._native import is_capturing
from flashcomm.config import Config
from flashcomm.context import build_context, thresholds_for
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.hooks import is_watched
from flashcomm.hf.native.binding import Binding

# Each part reads all the weights again, so it needs enough tokens to keep the matmuls at their full speed. With only
# two parts, a sum must often hide behind one attention, which is the shorter block.
CPU_MIN_TOKENS, _CPU_PART_TOKENS, _PART_TOKENS, _MAX_PARTS = 128, 64, 256, 4
# A prompt of two such parts or more is always cut on the CPU, so that a layer's scratch does not grow with it.
_LONG_PART_TOKENS = 2048
HOOKED = "a layer has a hook, which must see all tokens"


def choose_schedule(state: ForwardPass, x: Tensor, decoder: Any) -> None:
    """Sets the pass's FC1 context or its parts, when its first layer is called.

    FC1, overlap and the native decoder's experts each change the collective calls, and a hook that rules them out may
    be on one rank alone. So where one of them is wanted, the ranks vote. So does a compiled rank, whose peer may have
    fallen back to eager.
    """
    tp, run, report, shape = state.tp, state.run, decoder._report, x.shape[:2]
    config = decoder._first_parallel[0]._config
    ctx = None if report.no_fc1 else build_context(shape, tp, is_prefill=shape[1] > 1, config=config, device=x.device)
    shards = ctx is not None and ctx.enabled
    cuts = report.is_native and not report.no_fc1 and wants_overlap(shape, tp, config, x.device.type)[0]
    routes = report.is_native and report.has_experts and x.is_cpu and tp.size > 1
    if not (shards or cuts or routes):
        return
    votes = [
        shards and not is_watched(decoder.stack()),
        cuts and run is not None and not overlap_obstacle(run.binding, run.joins, config),
        run is not None and run.binding.routes_experts and not any(run.binding.obstacles),
    ]
    if tp.size > 1 and (x.is_cpu or shape[1] > 1):  # an accelerator's decode step must not wait for the answer
        votes = _unanimous(votes, x, tp)
    if routes and not votes[2]:
        state.run = None
    if votes[1] and state.run is not None:
        tokens = math.prod(shape)
        parts = min(tokens // (_CPU_PART_TOKENS if x.is_cpu else _PART_TOKENS), _MAX_PARTS)
        state.run.parts = min(max(parts, 2, tokens // _LONG_PART_TOKENS if x.is_cpu else 0), shape[1])
    elif votes[0]:
        state.ctx = ctx


def _unanimous(votes: list[bool], like: Tensor, tp: GroupInfo) -> list[bool]:
    """Collective. A graph cannot read the answer, and goes by its own votes; if it is outvoted, the calls disagree."""
    mine = sum(int(vote) << place for place, vote in enumerate(votes))  # a copy from the host could not be captured
    ballots = _ops.stack_ranks(like.new_full((1,), mine, dtype=torch.int32), tp)
    if torch.compiler.is_compiling() or (not like.is_cpu and is_capturing(like.device)):
        return votes
    everyones = ballots.tolist()
    return [all(ballot >> place & 1 for (ballot,) in everyones) for place in range(len(votes))]


def wants_overlap(shape: tuple[int, ...], tp: GroupInfo, config: Config, device_type: str) -> tuple[bool, str]:
    """Whether a pass over `(batch, length)` tokens should be cut, and why. All ranks get the same answer."""
    tokens = math.prod(shape)
    if shape[-1] < 2 or tokens == 0:
        return False, "a decode step cannot be cut"
    if config.overlap != "auto":
        return config.overlap == "on", f"overlap is {config.overlap}"
    if config.fc1 == "on" or (config.fc1 == "auto" and config.fc1_min_tokens is not None):
        return False, "FC1 has been asked for"
    if device_type == "cpu" and tokens >= 2 * _LONG_PART_TOKENS:
        return True, "a long prompt takes less memory in parts"
    if tp.size == 1:
        return False, "one rank has nothing to send"
    known = thresholds_for(tp.name, device_type)
    if known.overlap >= 0 and tokens <= known.reach:
        return tokens >= known.overlap, "the tuned profile decides"
    if not known.crosses_links:
        return False, "it gains nothing where the ranks share memory"
    if device_type != "cpu":
        return False, "on an accelerator, auto takes it only from a tuned profile"
    return tokens >= CPU_MIN_TOKENS, f"auto takes it from {CPU_MIN_TOKENS} tokens"


def overlap_obstacle(binding: Binding, joins: Sequence[bool], config: Config) -> str:
    """Why this rank's layers keep a pass from being cut; or nothing."""
    if any(binding.obstacles):
        return "a layer is not on the fast route"
    if not all(joins):
        return HOOKED
    if config.overlap == "auto" and not binding.cuts_every_block:
        return "some of its blocks cannot be cut, so auto leaves it to FC1"
    return ""
