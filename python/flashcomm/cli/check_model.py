"""`flashcomm check MODEL`: the split model against its unsharded self, as transformers loads and runs it."""

import argparse
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import flashcomm
from flashcomm.cli import arguments, launch
from flashcomm.hf.loading import download, is_quantized, load_unsharded
from flashcomm.hf.report import decoder_in
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.sample_run import relative_error, trial

_LENGTH, _STEPS = 25, 4
# In float32 the largest error counts. With coarser numbers rounding alone sends a few tokens far apart, so the median
# token's error counts, and only a gross fault shows.
_FLOAT32_LIMIT, _16_BIT_LIMIT, _INT8_LIMIT = 1e-3, 0.1, 0.2
_ROW = "| {:<3} | {:<13} | {:<12} | {:<7} | {:<14} | {}"


def run(args: argparse.Namespace) -> int:
    config, ranks = arguments.config_of(args), launch.count_ranks(args)
    folder = str(download(args.model, plan=args.plan))
    job = folder, config, args.dtype or "float32", args.device, args.plan
    return 1 if launch.run_ranks(ranks, args.device, _check, *job) else 0


def _check(folder: str, config: flashcomm.Config, dtype: str, device: str, plan: Any) -> int:
    """Returns how many rows failed. Rank 0 runs the unsharded model on the CPU, once the split one is gone."""
    import_transformers().logging.set_verbosity_error()
    import_transformers().logging.disable_progress_bar()
    results, no_fc1 = {}, ""
    for fc1 in ("off", "on"):
        if not no_fc1:
            options: dict[str, Any] = {"dtype": dtype, "device": device, "plan": plan}
            model = flashcomm.from_pretrained(folder, config=dataclasses.replace(config, fc1=fc1), **options)
            results[fc1] = trial(model, _LENGTH, _STEPS)
            no_fc1, name = decoder_in(model)._report.no_fc1, type(model).__name__
            del model
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, results, group=dist.new_group(backend="gloo"))
    if dist.get_rank() != 0:
        return 0

    if is_stored_int8 := is_quantized(folder, plan=plan):
        whole = load_unsharded(folder, dtype, plan=plan)
    else:
        whole = getattr(import_transformers(), name).from_pretrained(folder, dtype=getattr(torch, dtype))
    expected = trial(whole, _LENGTH, _STEPS)
    print(f"{name} in {dtype} on {len(of_ranks)} ranks, against its unsharded self, over {len(expected)} tokens")
    print("of prefill, a padded batch and cached steps. Errors are relative.\n")
    print(_ROW.format("FC1", "largest error", "median error", "KL", "same top token", "result"))
    print(_ROW.format(*["---"] * 6))
    is_int8 = is_stored_int8 or config.quantization is not None or config.wire == "int8"
    failures = [_row(fc1, [each[fc1] for each in of_ranks], expected, dtype, is_int8) for fc1 in results]
    if is_stored_int8:
        print("\nThe checkpoint is quantised, so flashcomm read the unsharded model too, and ran its quantised layers.")
    if no_fc1:
        print(f"\nFC1 stays off: {no_fc1}.")
    return sum(failures)


def _row(fc1: str, of_ranks: list[Tensor], expected: Tensor, dtype: str, is_int8: bool) -> bool:
    got = of_ranks[0]
    largest = max(relative_error(each, expected) for each in of_ranks)
    median = max(float(((each - expected).norm(dim=-1) / expected.norm(dim=-1)).median()) for each in of_ranks)
    kl = torch.nn.functional.kl_div(
        got.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True
    )
    same = (got.argmax(-1) == expected.argmax(-1)).float().mean()
    error, limit = (largest, _FLOAT32_LIMIT) if dtype == "float32" else (median, _16_BIT_LIMIT)
    if is_int8:
        error, limit = median, _INT8_LIMIT
    failed = not error <= limit
    result = f"FAILED: above {limit:g}" if failed else "ok"
    print(
        _ROW.format(fc1, f"{largest:.1e}", f"{median:.1e}", f"{kl.clamp(min=0):.1e}", f"{same:.0%}", result), flush=True
    )
    return failed
