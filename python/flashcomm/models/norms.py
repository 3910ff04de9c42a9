"""RMSNorm in one native pass on the CPU, where transformers' takes eight ops and as many temporaries."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from flashcomm import _ops

# By class: the attribute that holds epsilon, and what is added to the weight. Any other norm is left as it is.
_NORMS = {
    **dict.fromkeys(["LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm"], ("variance_epsilon", 0.0)),
    **dict.fromkeys(["Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"], ("eps", 1.0)),
}


def speed_up_norms(decoder: nn.Module) -> None:
    for norm in decoder.modules():
        kind = type(norm)
        if kind.__name__ in _NORMS and kind.__module__.startswith("transformers.") and "forward" not in vars(norm):
            norm.forward = partial(_forward, norm, *_NORMS[kind.__name__])


def _forward(norm: Any, epsilon: str, offset: float, x: Tensor) -> Tensor:
    weight = norm.weight
    if x.is_cpu and x.dtype == weight.dtype:
        return _ops.rms_norm(x, weight, getattr(norm, epsilon), offset)
    return type(norm).forward(norm, x)
