"""One rank does one thing differently, at random. Either every rank then raises, or every rank's result is right.

A rank's right result is that of its own arguments: by float64 for an op, and by unsharded transformers for a model.
"""

import collections
import copy
import dataclasses
import functools
import random

import torch
import torch.distributed as dist

import flashcomm
from reference import share_of
from tiny_models import CACHE, assert_matches, tiny, token_ids

OPS = ["all_reduce", "reduce_scatter", "all_gather", "mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"]
OPS += ["all_reduce_norm", "mm_all_reduce_norm"]
TYPES = [torch.float32, torch.bfloat16, torch.float16]
CACHED = 3  # tokens
# These make the ranks launch unlike collectives. Without FLASHCOMM_CHECK an accelerator then waits for its timeout.
UNLIKE_LAUNCHES = {"op", "tokens", "columns", "shape", "type", "fusion", "align"}
UNLIKE_LAUNCHES |= {"the length", "the batch's shape", "fewer logits", "hidden states"}


def signs(seed, *shape):
    """So small that sums are exact in any type."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).double()


@dataclasses.dataclass(frozen=True)
class OpCall:
    op: str
    tokens: int
    cols: int  # of the rows that travel
    dtype: torch.dtype
    align: int
    fusion: str
    shard: int = 256  # the least that Ascend fuses
    is_strided: bool = False
    eps: float = 0.5
    # The seeds of values.
    bias: int | None = 1
    residual: int = 2
    weight: int = 3

    def operands(self, rank, size):
        """x and w. Only a few of the products in a sum are not zero."""
        if "gather" in self.op:
            x = share_of(signs(0, self.tokens, self.cols), rank, size, self.align)
            return x * (torch.arange(self.cols) < 9), signs(10 + rank, self.cols, self.shard)
        x = signs(20 + rank, self.tokens, self.shard if "mm" in self.op else self.cols)
        return x, signs(10 + rank, self.shard, self.cols) * (torch.arange(self.shard) < 9)[:, None]

    def bias_values(self):
        return None if self.bias is None else signs(self.bias, self.shard if "gather" in self.op else self.cols)

    def norm_operands(self):
        return signs(self.residual, self.tokens, self.cols), signs(self.weight, self.cols)

    def run(self, group, device):
        def moved(tensor):
            return None if tensor is None else tensor.to(self.dtype).to(device)

        x, w = map(moved, self.operands(group.rank(), group.size()))
        if self.is_strided:
            x, w = (torch.cat([each, each], 1)[:, : each.shape[1]] for each in (x, w))
        tensors, keywords = [x], {"group_size": group.size()}
        if "mm" in self.op:
            tensors, keywords = [x, w], keywords | {"bias": moved(self.bias_values()), "fusion": self.fusion}
        if "norm" in self.op:
            tensors, keywords["eps"] = [*tensors, *map(moved, self.norm_operands())], self.eps
        if "scatter" in self.op:
            keywords["align"] = self.align
        if "gather" in self.op:
            keywords["num_tokens"] = self.tokens
        return getattr(torch.ops.flashcomm, self.op)(*tensors, group.group_name, **keywords)

    def check(self, got, calls, rank):
        assert len({(call.op, call.tokens, call.cols, call.dtype) for call in calls}) == 1, "these have no result"
        parts = [call.operands(each, len(calls)) for each, call in enumerate(calls)]
        if "gather" in self.op:
            expected = torch.cat([x for x, _ in parts])[: self.tokens]
            expected = expected @ parts[rank][1] if "mm" in self.op else expected
        else:
            expected = sum(x @ w if "mm" in self.op else x for x, w in parts)
        if "mm" in self.op and self.bias is not None:
            expected = expected + self.bias_values()
        if "scatter" in self.op:
            expected = share_of(expected, rank, len(calls), self.align)
        if "norm" in self.op:
            (normed, got), (residual, weight) = got, self.norm_operands()
            expected = expected + residual
            wanted = expected * (expected.square().mean(1, keepdim=True) + self.eps).rsqrt() * weight
            assert torch.allclose(normed.cpu().double(), wanted, rtol=4 * torch.finfo(self.dtype).eps)
        assert torch.equal(got.cpu().double(), expected)


def draw_op_calls(rng, left_out):
    """The usual call, the odd one, and the name of what differs."""
    tokens, cols = rng.choice(
        [(rng.randint(0, 40), rng.randint(1, 96)), (rng.randint(65, 300), 256 * rng.randint(1, 4))]
    )
    usual = OpCall(rng.choice(OPS), tokens, cols, rng.choice(TYPES), rng.choice([1, 2, 16]), rng.choice(["on", "off"]))
    changes = {
        "op": {"op": rng.choice([op for op in OPS if op != usual.op])},
        "tokens": {"tokens": rng.choice([tokens + 1, 2 * tokens + 300, 0 if tokens else 7])},
        "columns": {"cols": cols + rng.choice([1, 300])},
        "shape": {"tokens": cols, "cols": tokens or 1},
        "type": {"dtype": rng.choice([dtype for dtype in TYPES if dtype != usual.dtype])},
        "strides": {"is_strided": True},
    }
    if "mm" in usual.op:
        changes["fusion"] = {"fusion": "off" if usual.fusion == "on" else "on"}
        changes["shard"] = {"shard": rng.choice([1, 100, 512])}
        changes["bias"] = {"bias": rng.choice([None, 4])}
    if "scatter" in usual.op:
        changes["align"] = {"align": 5}
    if "norm" in usual.op:
        changes |= {"eps": {"eps": 2.0}, "residual": {"residual": 5}, "norm weight": {"weight": 6}}
    name = rng.choice(sorted(changes.keys() - left_out))
    return usual, dataclasses.replace(usual, **changes[name]), name


def op_trial(rng, group, device, odd_rank, left_out):
    usual, odd, name = draw_op_calls(rng, left_out)
    calls = [odd if rank == odd_rank else usual for rank in range(group.size())]
    mine = calls[group.rank()]
    return name, lambda: mine.run(group, device), lambda got: mine.check(got, calls, group.rank())


def _ignore(*_):
    pass


def _hide_first_token(ids):
    return (torch.arange(CACHED + ids.shape[1]) > 0).long().repeat(len(ids), 1).to(ids.device)


# Each changes a model or the keywords of its call.
MODEL_CHANGES = {
    "a token": lambda model, call: call["input_ids"][-1, -1].add_(-1),
    "the length": lambda model, call: call.update(input_ids=call["input_ids"].repeat(1, 2)),
    "the batch's shape": lambda model, call: call.update(input_ids=call["input_ids"].t().contiguous()),
    "the mask": lambda model, call: call.update(attention_mask=_hide_first_token(call["input_ids"])),
    "the positions": lambda model, call: call.update(position_ids=2 * (call["input_ids"] > 0).cumsum(1)),
    "the cache's length": lambda model, call: call[CACHE].crop(-1),
    "no cache": lambda model, call: call.pop(CACHE),
    "fewer logits": lambda model, call: call.update(logits_to_keep=1),
    "other logits": lambda model, call: call.update(logits_to_keep=call["logits_to_keep"] - 1),
    "hidden states": lambda model, call: call.update(output_hidden_states=True),
    "a norm's weight": lambda model, call: model.model.layers[1].input_layernorm.weight.data.mul_(2),
    "the last norm's weight": lambda model, call: model.model.norm.weight.data.mul_(2),
    "a hook on a layer": lambda model, call: model.model.layers[0].register_forward_hook(_ignore),
    "a hook on a block": lambda model, call: model.model.layers[1].mlp.register_forward_pre_hook(_ignore),
    "eager attention": lambda model, call: model.set_attn_implementation("eager"),
}


def model_trial(rng, group, device, odd_rank, left_out):
    name, whole = rng.choice(sorted(MODEL_CHANGES.keys() - left_out)), tiny(rng.choice(["llama", "qwen3_moe"]))
    config = flashcomm.Config(**rng.choice([{"fc1": "on"}, {"fc1": "off"}, {"overlap": "on"}]))
    model = flashcomm.parallelize(copy.deepcopy(whole).to(device), group, config)
    ids, calls = token_ids(rng.choice([1, 3]), CACHED + rng.choice([2, 7]), seed=rng.getrandbits(32)), []
    for each in (model, whole):
        before, now = ids.to(each.device, copy=True).split([CACHED, ids.shape[1] - CACHED], 1)
        call = {"input_ids": now.contiguous(), CACHE: each(before, use_cache=True)[CACHE]}
        if name == "other logits":
            call["logits_to_keep"] = torch.tensor([1]).to(each.device)
        if group.rank() == odd_rank:
            MODEL_CHANGES[name](each, call)
        calls.append(functools.partial(each, **call))
    return name, calls[0], lambda got: assert_matches(got.logits, calls[1]().logits)


def run_trials(seed, count, device="cpu", left_out=frozenset()):
    """On every rank of the world. Returns how many trials ended in each way."""
    outcomes, everyone = collections.Counter(), dist.new_group(backend="gloo")
    for number in range(count):
        rng, group = random.Random(f"{seed} {number}"), dist.new_group()
        trial = model_trial if number % 3 == 2 else op_trial
        name, run, check = trial(rng, group, device, rng.randrange(group.size()), left_out)
        try:
            got = run()
            flashcomm.warmup(group)  # an accelerator's bare calls are compared here
        except (RuntimeError, ValueError) as error:
            outcome = "error" if device != "cpu" or "ranks disagree" in str(error) else f"poor error: {error}"
        else:
            try:
                check(got)
                outcome = "right"
            except AssertionError as error:
                outcome = f"wrong: {error}"
        seen = [None] * group.size()
        dist.all_gather_object(seen, outcome, group=everyone)
        assert set(seen) in ({"right"}, {"error"}), f"seed {seed}, trial {number}, which changes {name}: {seen}"
        outcomes[outcome] += 1
        dist.destroy_process_group(group)
    return outcomes
