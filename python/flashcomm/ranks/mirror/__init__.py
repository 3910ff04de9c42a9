"""A model that needs no launcher. The caller's process is rank 0, and the other ranks repeat its forward passes.

Nothing else is repeated. So `generate` runs once, and its streamers, criteria, processors and random numbers are the
caller's own.
"""

from collections.abc import Callable
from typing import Any

import torch

from flashcomm.ranks import devices
from flashcomm.ranks.mirror.install import install
from flashcomm.ranks.mirror.leader import Leader


def load_on_new_ranks(load: Callable[..., Any], check: Callable[[], Any], tp: Any, device: torch.device | str) -> Any:
    """Every rank calls `load(group=, device=)`. Rank 0 calls `check` first, while the others are starting."""
    leader = Leader(devices.devices_for(devices.count_ranks(tp, device), device), load)
    try:
        check()
        model = leader.load()
        install(model, leader)
    except BaseException:
        leader.close()
        raise
    return model
