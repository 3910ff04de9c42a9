"""The model that `generate` or `serve` is to run: its flags, and all that can be checked before a rank starts."""

import argparse
import os

from flashcomm.cli import arguments, hosts
from flashcomm.cli.prompt import Prompter
from flashcomm.hf.loading import download, import_transformers, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fc1", "fusion", "quantization", "ep_size", "wire", "overlap", "graph", "shares")
    parser.add_argument("--revision", type=str.strip, metavar="NAME", help="a branch, tag or commit on the hub")
    arguments.add_plan(parser)
    arguments.add_ranks(parser, fewest=1)
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    hosts.add_arguments(parser)


class Source:
    """It also imports the model's code, once for all the ranks that are forks."""

    def __init__(self, args: argparse.Namespace, raw: bool = False) -> None:
        self.keywords = {"config": arguments.config_of(args), "dtype": args.dtype, "device": args.device}
        self.keywords["plan"] = args.plan
        if args.revision and os.path.exists(args.model):
            kind = "file" if os.path.isfile(args.model) else "folder"
            raise ValueError(f"--revision is for a model on the hub, but '{args.model}' is a {kind}")
        self._name, self._where = args.model, {"revision": args.revision or None, "plan": args.plan}
        self.config = read_config(args.model, **self._where)
        import_transformers().MODEL_MAPPING.get(type(self.config), None)
        self.prompter = Prompter(args.model, self.config, self._where["revision"], args.system, raw)

    def download(self) -> str:
        return str(download(self._name, **self._where))
