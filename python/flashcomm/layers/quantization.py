"""W8A8: int8 weights with a scale for each output channel, and int8 activations with one for each token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm.config import Config


def prepare_weight(weight: Tensor, config: Config) -> tuple[nn.Parameter, Tensor | None]:
    """A `[..., out, in]` weight as a layer holds it, and its `[..., out]` scales if the config quantises."""
    if not weight.is_floating_point():
        raise TypeError(f"a weight is {weight.dtype}, but must be floating point; Config.quantization makes it int8")
    weight, scale = weight.detach(), None
    if config.quantization:
        values, scales = _ops.quantize(weight.flatten(0, -2))
        weight, scale = values.view(weight.shape), scales.view(weight.shape[:-1])
    return nn.Parameter(weight, requires_grad=False), scale


class KeepsScales(nn.Module):
    """A module whose `*_scale` buffers stay float32 when it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, cast in list(self.named_buffers(recurse=False)):
            if name.endswith("_scale") and cast.dtype != torch.float32:
                setattr(self, name, scales[name].to(cast.device))
        return self
