"""A model that needs no launcher. The caller's process is not a rank, and holds only the model's outline.

A forward pass is sent to the ranks, and its result comes back. So `generate` runs once, and its streamers, criteria,
processors and random numbers are the caller's own. All ranks get the same messages, so nothing can change one alone.
"""

from collections.abc import Callable
from typing import Any

import torch

from flashcomm.ranks import devices
from flashcomm.ranks.caller.link import Link
from flashcomm.ranks.caller.model import RemoteModel


def load_on_new_ranks(load: Callable[..., Any], outline: Callable[[], Any], tp: Any, device: torch.device | str) -> Any:
    """Every rank calls `load(group=, device=)`. While they start, `outline` builds the model with no weights."""
    link = Link(devices.devices_for(devices.count_ranks(tp, device), device))
    try:
        model = outline()
        RemoteModel(model, link, load)
    except BaseException:
        link.close()
        raise
    return model
