"""Decides whether `ParallelMoE` computes what somebody else's MoE block does: by its structure, then by running it."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from flashcomm import _ops
from flashcomm.layers.base import check_plain, check_unhooked

_ROUTERS = ("gate", "shared_expert_gate")  # taken over as they are, so they may be anything
_INNER = 4  # of the probe's experts: small, yet rows of 16 bytes, which grouped matmuls need
# The sizes of the probe's tokens. Small ones tell activation functions apart, and large ones reach any clamp.
_TOKEN_SCALES = (0.25, 1.0, 4.0, 64.0)
_TOLERANCE = 1e-3  # of each token's result. GELU in place of SiLU is off by 0.1, and float32's rounding by 1e-6.


def check_block(block: Any, name: str, *, probe: bool = True) -> None:
    """Refuses, by `name`, a block that `split_block` would not reproduce. Its weights may be on the meta device."""
    _check_structure(block, name)
    try:
        error = _probe(block) if probe else 0
    except Exception as cause:
        raise ValueError(f"{name} failed on a trial input, so ParallelMoE cannot stand in for it: {cause}") from cause
    if not error <= _TOLERANCE:
        raise ValueError(
            f"{name} computes something else than ParallelMoE would (off by {error:.1%} on a trial input): its experts "
            "must use SiLU with no clamp, and it must return their sum, weighted as the router says"
        )


def _expert_shapes(block: Any, inner: int) -> dict[str, tuple[int, ...]]:
    """The parameters that `split_block` cuts, with their shapes if every expert had `inner` features."""
    count, hidden, _ = block.experts.down_proj.shape
    shapes: dict[str, tuple[int, ...]] = {
        "experts.gate_up_proj": (count, 2 * inner, hidden),
        "experts.down_proj": (count, hidden, inner),
    }
    if getattr(block, "shared_expert", None) is not None:
        shapes["shared_expert.gate_proj.weight"] = shapes["shared_expert.up_proj.weight"] = (inner, hidden)
        shapes["shared_expert.down_proj.weight"] = (hidden, inner)
    return shapes


def _check_structure(block: Any, name: str) -> None:
    experts = getattr(block, "experts", None)
    gate_up, down = (getattr(experts, part, None) for part in ("gate_up_proj", "down_proj"))
    if not (
        isinstance(getattr(block, "gate", None), nn.Module)
        and isinstance(gate_up, Tensor)
        and isinstance(down, Tensor)
        and down.dim() == 3
        and gate_up.shape == _expert_shapes(block, down.shape[2])["experts.gate_up_proj"]
    ):
        raise ValueError(
            f"{name} is a {type(block).__name__}, not the MoE block that ParallelMoE splits, with a router `gate`, "
            "`experts.gate_up_proj` [experts, 2 * inner, hidden] and `experts.down_proj` [experts, hidden, inner]; "
            "merge adapters into the weights first"
        )
    if (shared := getattr(block, "shared_expert", None)) is not None:
        for projection in ("gate_proj", "up_proj", "down_proj"):
            check_plain(getattr(shared, projection, shared), nn.Linear, f"{name}.shared_expert.{projection}")
    for path, module in block.named_modules():
        if not _in_router(path):
            check_unhooked(module, f"{name}.{path}" if path else name)
    known = _expert_shapes(block, 0)
    if extra := [path for path in _tensors(block) if path not in known and not _in_router(path)]:
        raise ValueError(f"{name} has {', '.join(extra)}, which ParallelMoE would drop")


def _in_router(path: str) -> bool:
    return path.partition(".")[0] in _ROUTERS


def _tensors(block: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(block.named_parameters(), block.named_buffers()))


def _probe(block: Any) -> float:
    """The largest relative difference in any token between the block's result and ParallelMoE's.

    Both run on small random float32 weights. The block's own may be unloaded, or too coarse to show a difference.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = _expert_shapes(block, _INNER)

    def random_like(path: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.to("cpu", copy=True)
        shape = shapes.get(path, tensor.shape)
        return torch.randn(shape, generator=generator, dtype=torch.float32) / (shape[-1] if shape else 1) ** 0.5

    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        tensors = {f"block.{path}": random_like(path, tensor) for path, tensor in _tensors(block).items()}
        scales = torch.tensor(_TOKEN_SCALES, dtype=torch.float32).repeat(4)[:, None]
        x = scales * torch.randn(len(scales), block.experts.down_proj.shape[1], generator=generator, dtype=scales.dtype)
        theirs, ours = functional_call(_BothWays(block), tensors, x)
        return float(((theirs - ours).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-6)).max())


class _BothWays(nn.Module):
    """The block's result and ParallelMoE's, in one call, so that both see the substituted weights."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        block = self.block
        theirs = block(x.unflatten(0, (2, -1)).clone())
        if not isinstance(theirs, Tensor):
            raise TypeError(f"it returns a {type(theirs).__name__}, not a tensor")
        *_, weights, choices = block.gate(x)
        gate_up, down = block.experts.gate_up_proj, block.experts.down_proj
        ours = _ops.experts(x, None, choices.long(), weights, gate_up, None, down, None, 0, x.dtype)
        if (mlp := getattr(block, "shared_expert", None)) is not None:
            shared = mlp.down_proj(nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
            gate = getattr(block, "shared_expert_gate", None)
            ours += shared if gate is None else gate(x).sigmoid() * shared
        return theirs.flatten(0, 1), ours
