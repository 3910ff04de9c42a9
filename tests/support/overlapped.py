"""Models whose prefill is cut into parts that overlap."""

import copy

import torch

import flashcomm
from flashcomm import Config
from tiny_models import CACHE, assert_matches, tiny, token_ids


def pair(family, tp, overrides=None, **settings):
    whole, config = tiny(family, **overrides or {}), Config(**{"overlap": "on"} | settings)
    return whole, flashcomm.parallelize(copy.deepcopy(whole).to(tp.device), tp.group, config)


def deferred_sums(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "flashcomm::_finish_sum" for event in profile.events())


def check_chunked_prefill(whole, model, padding, tolerance=2e-4):
    """A padded batch in two prefills and a decode step, so that the second meets a cache or a recurrent state."""
    ids, mask = token_ids(3, 17), torch.ones(3, 17, dtype=torch.long)
    mask[1, :padding] = 0
    caches = {whole: {}, model: {}}
    for begin, end in [(0, 11), (11, 16), (16, 17)]:
        logits = {}
        for each, cache in caches.items():
            step, seen = ids[:, begin:end].to(each.device), mask[:, :end].to(each.device)
            out = each(step, attention_mask=seen, use_cache=True, **cache)
            cache[CACHE], logits[each] = out[CACHE], out.logits.cpu()[mask[:, begin:end].bool()]
        assert_matches(logits[model], logits[whole], tolerance)
