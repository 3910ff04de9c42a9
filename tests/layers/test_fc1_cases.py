"""One table of cases for the FC1 context, in Python and in C++."""

import math

import pytest
import torch

import cpp_probe
import flashcomm
from ranks import c10d, shm
from reference import randn, share_of

pytestmark = [pytest.mark.usefixtures("built_probe"), pytest.mark.parametrize("language", ["python", "cpp"])]
LANGUAGES = {"python": flashcomm, "cpp": cpp_probe}
ON, CUDA = {"FC1": "on"}, {"device": "cuda"}

CASES = [
    # ranks, tokens, FLASHCOMM_*, options; then the rows that each rank holds (None if FC1 is off), align and reason
    (1, (5,), ON, {}, 5, 1, "fc1 is on"),
    (1, (9999,), {}, {}, None, 1, "one rank has nothing to shard"),
    (2, (9999,), {}, {"is_prefill": False}, None, 1, "auto never shards a decode step"),
    (2, (8192,), {}, CUDA | {"dp_size": 2}, 4096, 16, "the prefill has 8192 tokens or more (the default)"),
    (2, (9999,), {}, {"cp_size": 2}, None, 1, "auto leaves FC1 off under context parallelism"),
    (2, (9999,), {"FC1": "0"}, {}, None, 1, "fc1 is off"),
    (2, (7,), {"FC1_MIN_TOKENS": "8"}, {}, None, 1, "the prefill has fewer than 8 tokens (fc1_min_tokens)"),
    (2, (8,), {"FC1_MIN_TOKENS": "8"}, {"cp_size": 2}, 4, 1, "the prefill has 8 tokens or more (fc1_min_tokens)"),
    (2, (99,), {"FC1_MIN_TOKENS": "8"}, {"is_prefill": False}, None, 1, "auto never shards a decode step"),
    (2, (16,), ON | {"ALIGN": "16"}, {}, 16, 16, "fc1 is on"),
    (2, (2, 3), {"FC1": "\ufeff TRUE\r", "ALIGN": ' "1"', "FC1_MIN_TOKENS": "None"}, {}, 3, 1, "fc1 is on"),
    (3, (2, 19), ON | {"ALIGN": "4"}, {}, 16, 4, "fc1 is on"),
    (3, (3, 7), ON | {"ALIGN": "2"}, {"is_prefill": False}, 8, 2, "fc1 is on"),
    (3, (2, 0), ON, {}, 0, 1, "fc1 is on"),
    (4, (0,), ON, {}, 0, 1, "fc1 is on"),
    (4, (1,), ON, {}, 1, 1, "fc1 is on"),
    (4, (2, 1, 3), ON, {}, 2, 1, "fc1 is on"),
    (4, (5,), ON, CUDA, 16, 16, "fc1 is on"),
    (4, (8192,), {}, CUDA, 2048, 16, "the prefill has 8192 tokens or more (the default)"),
    (8, (8191,), {}, CUDA, None, 16, "the prefill has fewer than 8192 tokens (the default)"),
    (8, (8193,), {}, CUDA, 1040, 16, "the prefill has 8192 tokens or more (the default)"),
]
MISTAKES = [
    ((2, -1), {}, {}, "a count cannot be negative"),
    ((), {}, {}, "tokens must be a count or a leading shape"),
    ((4,), {}, {"dp_size": 0}, "dp_size is 0 and cp_size is 1"),
    ((4,), {"FC1": "maybe"}, {}, "FLASHCOMM_FC1 is 'maybe', but must be one of auto, on, off"),
    ((4,), {"ALIGN": "0"}, {}, "FLASHCOMM_ALIGN is '0', but must be a whole number from 1 to 1048576"),
    ((4,), {"FC1_MIN_TOKENS": "1.5"}, {}, "FLASHCOMM_FC1_MIN_TOKENS is '1.5', but must be a whole number"),
]


def context_of(api, tp, tokens, variables, options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"FLASHCOMM_{name}", value)
        return api.build_context(tokens, tp.group, **options)


@pytest.mark.on(shm(1, 2, 3, 4, 8) + c10d(3))
def test_cases(tp, language):
    api = LANGUAGES[language]
    for _, tokens, variables, options, local, align, reason in (case for case in CASES if case[0] == tp.size):
        ctx, count = context_of(api, tp, tokens, variables, options), math.prod(tokens)
        assert (ctx.enabled, ctx.reason, ctx.align) == (local is not None, reason, align)
        assert (ctx.rank, ctx.size, ctx.shape, ctx.num_tokens) == (tp.rank, tp.size, tokens, count)
        padded = count if local is None else local * tp.size
        assert (ctx.local_tokens, ctx.padded_tokens, ctx.pad_size) == (local or count, padded, padded - count)

        whole = randn(*tokens, 5, seed=0)
        if local is None:
            assert all(f(whole, ctx) is whole for f in (api.pad_sequence, api.shard_sequence, api.gather_sequence))
            continue
        rows = whole.flatten(0, -2)
        shares = [share_of(rows, rank, tp.size, align) for rank in range(tp.size)]
        for x in (whole, rows):
            assert torch.equal(api.pad_sequence(x, ctx), torch.cat(shares))
            assert torch.equal(api.shard_sequence(x, ctx), shares[tp.rank])
        assert torch.equal(api.gather_sequence(shares[tp.rank], ctx), whole)


@pytest.mark.on(shm(2) + c10d(2))
def test_auto_shards_long_prefills_unless_the_ranks_share_memory(tp, language):
    api = LANGUAGES[language]
    api.gather_sequence(torch.ones(1, 1), context_of(api, tp, (2,), ON, {}))  # which sets the group up
    short, long = (context_of(api, tp, tokens, {}, {}) for tokens in [(255,), (2, 128)])
    assert (short.enabled, long.enabled) == (False, tp.backend == "c10d")
    if tp.backend == "c10d":
        assert short.reason == "the prefill has fewer than 256 tokens (the default)"
        assert (long.reason, long.local_tokens) == ("the prefill has 256 tokens or more (the default)", 128)
    else:
        assert long.reason == "it gains nothing where the ranks share memory"


@pytest.mark.on(shm(2))
def test_mistakes(tp, language):
    api = LANGUAGES[language]
    for tokens, variables, options, message in MISTAKES:
        with pytest.raises((TypeError, ValueError), match=message):
            context_of(api, tp, tokens, variables, options)
    x, ctx = torch.ones(3, 2), context_of(api, tp, (8,), ON, {})
    with pytest.raises(ValueError, match=r"x is \[3, 2\].*shape \[8\]"):
        api.shard_sequence(x, ctx)
    with pytest.raises(ValueError, match="each rank holds 4 rows"):
        api.gather_sequence(x, ctx)
