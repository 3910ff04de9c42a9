"""The bias that smoothing adds to a norm whose class has none."""

from typing import Any

from torch import Tensor, nn


class BiasedNorm(nn.Module):
    """Mixed into a norm. The bias has a name of its own, which the norm's forward cannot know."""

    added_bias: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        normed = super().forward(*args, **kwargs)
        return normed + self.added_bias.to(normed.dtype)
