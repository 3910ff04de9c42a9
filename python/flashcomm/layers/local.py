"""Modules that one rank computes alone, over weights that a checkpoint stores quantised."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flashcomm.quantization import Held, KeepsScales, Scheme


class LocalLinear(KeepsScales):
    weight: Tensor
    bias: Tensor | None
    _scheme: Scheme

    def __init__(self, held: Held) -> None:
        super().__init__()
        self.bias = None
        held.give_to(self)
        self.out_features, self.in_features = self.weight.shape

    def forward(self, x: Tensor) -> Tensor:
        y = self._scheme.matmul(self, x.reshape(-1, self.in_features), self.weight.t(), self.bias)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, bias={self.bias is not None}, {self._scheme.title}"


class Expert(nn.Module):
    """A SiLU-gated expert, or this rank's part of one."""

    def __init__(self, gate: Held, up: Held, down: Held) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = LocalLinear(gate), LocalLinear(up), LocalLinear(down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class SeparateExperts(nn.Module):
    """Experts that cannot be stacked, as each has its own input scales, bias or scheme. The host reads the choices."""

    def __init__(self, experts: Mapping[int, Expert]) -> None:
        super().__init__()
        for number, expert in experts.items():
            self.add_module(str(number), expert)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        choices, shares = top_k_index.cpu().flatten(), top_k_weights.reshape(-1, 1).float()
        for number in choices.unique().tolist():
            if (expert := self._modules.get(str(number))) is not None:
                slots = torch.nonzero(choices == number)[:, 0]
                slots, tokens = torch.stack([slots, slots // top_k_index.shape[1]]).to(total.device)
                result = expert(hidden_states.index_select(0, tokens))
                total.index_add_(0, tokens, result.float() * shares.index_select(0, slots))
        return total.to(hidden_states.dtype)
