"""A small model beside its sharded copy, and the collectives that the copy calls."""

import collections
import copy

import torch

import flashcomm
from flashcomm import Config
from tiny_models import (
    tiny,
)


def pair(family, tp, fc1="on", **overrides):
    whole = tiny(family, **overrides)
    return whole, flashcomm.parallelize(copy.deepcopy(whole), tp.group, Config(fc1=fc1))


def count_collectives(function):
    with torch.profiler.profile() as profile:
        function()
    names = (event.name.removeprefix("flashcomm::") for event in profile.events() if "flashcomm::" in event.name)
    return collections.Counter(name for name in names if not name.startswith("_"))
