"""On a release that the tests have not run on, each part must first give what vLLM's own gives, on the loaded model."""

import contextlib
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform

from flashcomm import _ops
from flashcomm._group import group_info
from flashcomm.integrations.vllm._deferred import Sharded, whole

# vLLM, with its device or with vllm-ascend.
_TESTED = {("0.32.0", "cpu"), ("0.36.0", "cpu"), ("0.23.0", "0.23.0"), ("0.35.0", "0.35.0rc1")}
_TOKENS = 5


def is_needed() -> bool:
    beside = metadata.version("vllm-ascend") if current_platform.device_type == "npu" else current_platform.device_type
    return (vllm.__version__.partition("+")[0], beside) not in _TESTED


def noise(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(like.dtype).to(like.device)


def objection(theirs: Callable[[], Any], ours: Callable[[], Any], group: Any = None) -> str | None:
    """Why `ours` cannot stand for `theirs`, on this rank, or on any rank of the group."""
    try:
        with torch.no_grad():
            expected = theirs()
            why = "" if _agree(whole(ours()), expected) else "results differ"
    except Exception as error:
        why = repr(error)
    why = max(_ops.share_text(why, group_info(group))) if group else why
    return f"unproven on vLLM {vllm.__version__}: {why}" if why else None


def module_objection(module: nn.Module, take: Callable[[], Any], run: Callable[[], Any], group: Any) -> str | None:
    """Compares `run` before and after `take`, and then undoes what that did to the module and its children."""
    saved = [(child, type(child), dict(vars(child))) for child in module.modules()]
    why = objection(run, lambda: take() or run(), group)
    for child, kind, attributes in saved:
        child.__class__ = kind
        vars(child).update(attributes, flashcomm=None)
    return why


def run_part(part: Any, like: Tensor, rank: int) -> Any:
    """Calls a norm or a linear layer. One that is ours gets the input that takes our route."""
    comm = getattr(part, "flashcomm", None)
    if hasattr(part, "reduce_results"):
        width, seed = (part.input_size_per_partition, rank) if part.input_is_parallel else (part.input_size, 0)
        return part(noise(_TOKENS, width, like=like, seed=seed))
    if hasattr(part, "input_size"):
        x = noise(_TOKENS, part.input_size, like=like)
        return part(Sharded(x, comm) if comm else x)
    scales = torch.logspace(-3, 0, _TOKENS)[:, None].to(like)  # in a small row, the epsilon counts
    x, residual = (scales * noise(_TOKENS, len(part.weight), like=like, seed=seed) for seed in (0, 1))
    return part(x, Sharded(residual, comm) if comm else residual)


def run_model(model: nn.Module, rows: list[Any], experts: list[Any], vllm_config: Any, like: Tensor, rank: int) -> Any:
    """One eager step. There is no cache yet, and rounding must not grow with depth, so each block ends on noise."""
    positions, received = torch.arange(_TOKENS).to(like.device), None
    if not get_pp_group().is_first_rank:
        received = model.make_empty_intermediate_tensors(_TOKENS, like.dtype, like.device)  # type: ignore[operator]
    across_dp = torch.full([vllm_config.parallel_config.data_parallel_size], _TOKENS)

    def on_noise(row: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return noise(*args[0].shape, like=like, seed=rank * row.input_is_parallel), *args[1:]

    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(vllm_config))
        stack.enter_context(set_forward_context(None, vllm_config, _TOKENS, across_dp, skip_compiled=True))
        for row in rows:
            stack.enter_context(row.register_forward_pre_hook(on_noise))
        for block in experts:
            block.forward = lambda x, *_, **__: noise(*x.shape, like=like)
            stack.callback(delattr, block, "forward")
        output = model(input_ids=positions, positions=positions, intermediate_tensors=received)
    return list(output.tensors.values()) if hasattr(output, "tensors") else output


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, tuple | list):
        return all(_agree(*pair) for pair in zip(ours, theirs, strict=True))
    if not isinstance(theirs, Tensor):
        return ours is theirs
    tolerance, a, b = max(4 * torch.finfo(theirs.dtype).eps, 1e-4), ours.cpu().float(), theirs.cpu().float()
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and bool(((a - b).norm(dim=-1) <= tolerance * b.norm(dim=-1)).all())
