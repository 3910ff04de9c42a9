"""`generate` on two ranks of one thread, against the memory's limit, one rank of two threads, and llama.cpp.

    python benchmarks/decode.py [--shapes small,1B] [--rows read,threads] [--llama-cpp FOLDER] [--against PYTHON]

The models have random bfloat16 weights, and are written once, to --folder. It ends with a table of ratios and their
targets. A ratio is the median over rounds in which its two sides take turns; a prefill gets a third of the rounds.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import contenders
from rank_peer import generating
from rounds import Measurement
from shapes import SHAPES, SHORT_PROMPT
from table import FIVE_SHAPES, ROWS, Result, table

from checkpoints import write_random_model
from flashcomm.cli import arguments, doctor

__all__ = ["SHAPES", "SHORT_PROMPT", "generating", "parse_options", "write_random_model"]

# The GGUF that each row needs.
FILES = {"f16": "F16", "long": "F16", "q8": "Q8_0", "q4_0": "Q4_0", "q4_0-prefill": "Q4_0"}
FILES |= dict.fromkeys(("q4_k_m", "q4_k_m-prefill", "q4-memory", "start"), "Q4_K_M")
# The option without which a row cannot be measured.
NEEDS = dict.fromkeys(FILES, "llama_cpp") | {"against": "against"}
# The shapes of the rows that are not for all.
ONLY = dict.fromkeys(FILES, ("small", "1B", "MoE", "8B")) | {
    **dict.fromkeys(("f16", "q8"), ("small", "1B", "8B")),
    "start": ("1B",),
    "long": ("small",),
    "flops": ("Gemma", "Qwen3.5"),
}


def names_among(choices: Collection[str]) -> Callable[[str], list[str]]:
    spellings = {choice.lower(): choice for choice in choices}
    return arguments.list_of(lambda text: spellings[arguments.one_of([*spellings])(text)])


def parse_options(parser: argparse.ArgumentParser, rounds: int, shapes: Sequence[str]) -> argparse.Namespace:
    """Adds the options that hosts.py has too, and parses."""
    about = f"among {', '.join(SHAPES)} (default: {','.join(shapes)})"
    parser.add_argument("--shapes", type=names_among(SHAPES), default=shapes, metavar="A,B", help=about)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="default: %(default)s")
    about = "as `make bench` builds it"
    parser.add_argument("--llama-cpp", type=lambda text: Path(text).resolve(), metavar="FOLDER", help=about)
    parser.add_argument("--json", type=arguments.output_file, metavar="FILE")
    parser.set_defaults(plot=None)
    arguments.add_rounds(parser, rounds)
    args = parser.parse_args()
    if args.llama_cpp and not (args.llama_cpp / "built").exists():
        parser.error(f"--llama-cpp is {args.llama_cpp}, which has no build; run `make build/llama.cpp/built`")
    return args


def rows_by_shape(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, set[str]]:
    lacking = {row: option for row, option in NEEDS.items() if not getattr(args, option)}
    for row in lacking.keys() & (args.rows or ()):
        parser.error(f"the row {row} needs --{lacking[row].replace('_', '-')}")
    if args.against and not shutil.which(args.against):
        parser.error(f"--against is {args.against}, but must be the Python of another installation")
    rows = args.rows or ROWS.keys() - lacking.keys() - {"memory-long"}
    plan = {shape: own for shape in args.shapes if (own := {row for row in rows if shape in ONLY.get(row, SHAPES)})}
    if not plan:
        parser.error("; ".join(f"the row {row} is only for {', '.join(ONLY[row])}" for row in rows))
    return plan


def write_models(shape: str, rows: set[str], args: argparse.Namespace) -> None:
    for name in (shape, "1B") if "flops" in rows else (shape,):
        write_random_model(args.folder / name, SHAPES[name].config)
    if kinds := {FILES[row] for row in rows & FILES.keys()}:
        cores = contenders.two_cores()
        with contenders.llama_cpp("llama.cpp", args.llama_cpp, cores, "write", args.folder / shape, *kinds) as writer:
            writer.wait_until_ready()


def main() -> None:
    rows = "\n".join(f"  {key:<17}{row.title}" for key, row in ROWS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"rows:\n{rows}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    about = "default: all that the options allow, but memory-long, which takes minutes on a large shape"
    parser.add_argument("--rows", type=names_among(ROWS), metavar="A,B", help=about)
    parser.add_argument("--against", metavar="PYTHON", help="that of another installation, to compare prefills with")
    parser.add_argument("--write-only", action="store_true", help="write the models, and measure nothing")
    args = parse_options(parser, rounds=9, shapes=FIVE_SHAPES)
    plan = rows_by_shape(parser, args)
    for shape, own in plan.items():
        write_models(shape, own, args)
    results: list[Result] = []
    try:
        for shape, own in () if args.write_only else plan.items():
            for result in Measurement(shape, own, args).results():
                results.append(result)
    finally:  # what was measured before a failure is kept
        if results:
            print("", *table(results), sep="\n")
        if results and args.json:
            record = {"setup": doctor.versions(), "results": [result.as_json() for result in results]}
            args.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
