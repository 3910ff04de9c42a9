"""Time the ops, or a model, against their baselines."""

import argparse
import importlib.util
from collections.abc import Callable

import torch.distributed as dist

from flashcomm.bench import model, ops
from flashcomm.bench.report import Report
from flashcomm.bench.workload import FUSED_OPS
from flashcomm.cli import arguments, doctor, launch
from flashcomm.cli.arguments import count, list_of, one_of
from flashcomm.cli.prompt import context_of
from flashcomm.hf.loading import download, read_config

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _shape(text: str) -> tuple[int, int]:
    k, separator, n = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"'{text}' is not a shape such as 288x576")
    return count(1 << 20)(k), count(1 << 20)(n)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="ops|model")
    of_ops = kinds.add_parser("ops", help="the all-reduce alone, and the fused ops", allow_abbrev=False)
    of_model = kinds.add_parser("model", help="time to first token and per token", allow_abbrev=False)
    lists = [
        (of_ops, "--ops", one_of(("all_reduce", *FUSED_OPS)), "all_reduce,mm_all_reduce", "ops"),
        (of_ops, "--sizes", count(1 << 32), "2K,14K,1M,16M", "bytes of the all-reduce alone"),
        (of_ops, "--shapes", _shape, "288x576,768x576,1792x3584", "each rank's KxN"),
        (of_ops, "--tokens", count(1 << 20), "1,8,32,512", "token counts"),
        (of_ops, "--dtypes", one_of((*arguments.DTYPES, "int8")), "float32,bfloat16", "types"),
        (of_model, "--prompts", count(1 << 24), "16,512", "prompt lengths, such as 8K,16K,32K"),
        (of_model, "--batches", count(1 << 16), "1", "batch sizes"),
    ]
    for kind, flag, item, default, what in lists:
        kind.add_argument(flag, type=list_of(item), default=default, metavar="A,B", help=f"{what} (default: {default})")
    arguments.add_model(of_model, "quantization", "ep_size", "wire", "overlap")
    new_tokens = arguments.whole_number(2, 1 << 20)
    of_model.add_argument("--new-tokens", type=new_tokens, default=16, metavar="N", help="default: 16")
    for kind, rounds in ((of_ops, 9), (of_model, 5)):
        arguments.add_ranks(kind)
        arguments.add_rounds(kind, rounds)
        kind.add_argument("--no-peers", action="store_true", help="time only flashcomm")
        kind.add_argument("--json", type=arguments.output_file, metavar="FILE", help="write the results")
        kind.add_argument("--plot", type=arguments.output_file, metavar="FILE", help="draw them: .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    launch.run_ranks(prepare(args), args.device, record, args, (ops if args.kind == "ops" else model).measure)
    return 0


def prepare(args: argparse.Namespace) -> int:
    """Checks and completes the arguments before a rank starts. Returns the number of ranks."""
    ranks, args.config = launch.count_ranks(args), arguments.config_of(args)
    if args.plot and args.plot.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot is '{args.plot}', but must end in {', '.join(_PLOT_FORMATS)}")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: install flashcomm with its [bench] extra")
    if args.kind == "model":
        limit, longest = context_of(read_config(args.model)), max(args.prompts)
        if longest + args.new_tokens > limit:
            raise ValueError(f"{longest} + {args.new_tokens} tokens do not fit the model's context of {limit}")
        args.model = str(download(args.model))
    return ranks


def record(args: argparse.Namespace, measure: Callable[[argparse.Namespace, Report], None]) -> None:
    """Measures on this rank, and writes the files that were asked for."""
    report = Report()
    try:
        measure(args, report)
    finally:  # a late case may run out of memory; the earlier ones are kept
        if dist.get_rank() == 0 and report.rows and args.json:
            report.save(args.json, doctor.versions())
        if dist.get_rank() == 0 and report.rows and args.plot:
            report.plot(args.plot)
