"""Compare a split model with its unsharded self; or, with no model, every op, type and mode with float64."""

import argparse
import faulthandler
import itertools
import json
import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import flashcomm
from flashcomm.cli import arguments, check_model, doctor, launch
from flashcomm.cli.check_cases import Case, Verdict, all_cases, judge
from flashcomm.ranks.external import find_job

_ROW = "| {:<17} | {:<8} | {:<9} | {:<6} | {:<14} | {:<7} | {}"
_HANG_SECONDS = 600
_NPU_REPORT = Path("flashcomm-check.md")


class _Progress(NamedTuple):
    done: int = 0
    failed: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fusion", "quantization", "ep_size", "wire", optional=True, dtype="float32")
    arguments.add_ranks(parser)
    arguments.add_plan(parser)
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="with no MODEL: the rows with this op, type, mode or case"
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help=f"with no MODEL: also write the table here; on npu, to {_NPU_REPORT}",
    )


def run(args: argparse.Namespace) -> int:
    if args.model is not None:
        if args.only:
            raise launch.CommandError("--only selects among the checks of the ops, so it takes no MODEL")
        if args.report:
            raise launch.CommandError("--report is of the checks of the ops, so it takes no MODEL")
        return check_model.run(args)
    of_a_model = args.dtype, args.fusion, args.quantization, args.ep_size, args.wire, args.plan
    if any(value is not None for value in of_a_model):
        raise launch.CommandError(
            "--dtype, --fusion, --quantization, --ep-size, --wire and --plan need a MODEL to check"
        )
    flashcomm.Config.from_env()
    cases = [case for case in all_cases(args.device) if {word.lower() for word in args.only} <= set(case.labels)]
    if not cases:
        raise launch.CommandError(f"no case on {args.device} has all of: {' '.join(args.only)}")
    ranks = launch.count_ranks(args)
    report = args.report or (_NPU_REPORT if args.device == "npu" else None)
    if report and launch.is_first_rank():
        (report := report.absolute()).write_text("")
    if find_job():
        failed = launch.run_ranks(ranks, args.device, _check_all, args.device, cases, report)
    else:
        failed = _check_with_restarts(ranks, args.device, cases, report)
    if launch.is_first_rank():
        right = len(cases) - failed
        _say(f"\n{right} of {len(cases)} cases are right. The error is relative to the largest value.", report)
        if report:
            print(f"The report is {report}; attach it to any bug report.")
    return 1 if failed else 0


def _check_with_restarts(ranks: int, device: str, cases: Sequence[Case], report: Path | None) -> int:
    """An error can leave a device unusable, so after one, or a crash or a hang, new processes take the next case."""
    progress = _Progress()
    with tempfile.TemporaryDirectory(prefix="flashcomm-") as folder:
        note = Path(folder, "progress")
        while progress.done < len(cases):
            try:
                return launch.run_ranks(ranks, device, _check_all, device, cases, report, progress, note)
            except launch.CommandError as error:
                if not note.exists():  # no case is to blame
                    raise
                done, failed = json.loads(note.read_text())
                note.unlink()
                _say(_row(cases[done], _verdict_on(error)), report)
                progress = _Progress(done + 1, failed + 1)
    return progress.failed


def _check_all(
    device: str,
    cases: Sequence[Case] | None = None,
    report: Path | None = None,
    start: _Progress | None = None,
    note: Path | None = None,
) -> int:
    """Prints a row as each case ends, and returns the number that failed.

    With a `note`, in which rank 0 keeps the progress, an error ends the ranks. Without, they go on with a new group.
    """
    done, failed = start or _Progress()
    leads = dist.get_rank() == 0
    if leads and done == 0:
        _say(_heading(device), report)
    logging.getLogger("flashcomm").disabled = not leads
    side = dist.new_group(backend="gloo")  # verdicts travel by a route that is not under test
    # An A5 communicator keeps one comm_mode, whereas an A2 fuses on one communicator only.
    group_per_mode = device == "npu" and torch.get_device_module(device).get_device_name().startswith("Ascend950")
    remaining = (cases or all_cases(device))[done:]
    for _, alike in itertools.groupby(remaining, lambda case: group_per_mode and case.mode):
        group = dist.new_group()
        for case in alike:
            if note and leads:
                note.write_text(json.dumps([done, failed]))
            dist.barrier(side)
            verdicts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(verdicts, _try(case, group, device, raises=note is not None), group=side)
            verdict = max(verdicts)
            if leads:
                _say(_row(case, verdict), report)
            done, failed = done + 1, failed + bool(verdict.failure)
            if verdict.failure:
                dist.destroy_process_group(group)
                group = dist.new_group()
        dist.destroy_process_group(group)
    if note and leads:
        note.unlink()
    return failed


def _try(case: Case, group: Any, device: str, raises: bool) -> Verdict:
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        return judge(case, group, device)
    except RuntimeError as error:
        if raises:
            raise
        return _verdict_on(error)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _verdict_on(error: Exception) -> Verdict:
    return Verdict(f"FAILED: {launch.one_line(error)[:600]}", float("inf"), "-")


def _say(text: str, report: Path | None) -> None:
    """The file grows with each row, so it outlives a crash."""
    print(text, flush=True)
    if report:
        with report.open("a") as file:
            print(text, file=file)


def _heading(device: str) -> str:
    facts = {**doctor.versions(), "ranks": f"{dist.get_world_size()} on {device}"}
    table = _ROW.format("op", "type", "mode", "case", "route", "error", "result"), _ROW.format(*["---"] * 7)
    return "\n".join([*(f"- {name}: {value}" for name, value in facts.items()), "", *table])


def _row(case: Case, verdict: Verdict) -> str:
    result = (verdict.failure or "ok") + (f" ({verdict.note})" if verdict.note else "")
    return _ROW.format(
        *case.labels, verdict.route, "-" if math.isnan(verdict.error) else f"{verdict.error:.1e}", result
    )
