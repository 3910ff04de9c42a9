"""What the styles have in common."""

import enum
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from flashcomm.hf.mixins import is_from_transformers
from flashcomm.hf.split_weights import Splitter, is_transposed
from flashcomm.hf.styles.one_route import take_first_ranks_result
from flashcomm.layers.base import check_plain, check_unhooked

_ROUTES = re.compile("moe|expert|router", re.IGNORECASE)  # in the name of a class


class Role(enum.Enum):
    """What a plan says of one module or parameter."""

    COLUMN = enum.auto()  # split by output feature
    PACKED = enum.auto()  # the same, but it holds several projections: q, k and v, or a gate and an up
    GATHERED = enum.auto()  # the same, but something in the block needs all of its output
    ROW = enum.auto()  # split by input feature
    VOCABULARY = enum.auto()
    WHOLE = enum.auto()


Roles = Mapping[str, Role]  # of a block's children and parameters, by name


class CannotSplit(Exception):
    """The block is sound, but stays whole. The message says why."""


class Style(Protocol):
    description: str

    def apply(self, splitter: Splitter) -> None: ...


class Whole:
    """A block that every rank runs in full, on all tokens."""

    def __init__(self, block: nn.Module, reason: str) -> None:
        self.block, self.description = block, f"whole: {reason}"

    def apply(self, splitter: Splitter) -> None:
        if any(holds_experts(each) or _ROUTES.search(type(each).__name__) for each in self.block.modules()):
            take_first_ranks_result(self.block, splitter.tp)
        splitter.add_edges(self.block, "whole")


def named_with(roles: Roles, *wanted: Role) -> list[str]:
    return [name for name, role in roles.items() if role in wanted]


def find_row(block: nn.Module, title: str, roles: Roles, columns: list[str]) -> str:
    """The name of a block's one row-wise projection, once it and the column-wise ones are known to be plain."""
    rows = named_with(roles, Role.ROW)
    if len(rows) != 1 or not columns:
        raise CannotSplit("the plan does not give it column-wise projections and one row-wise projection")
    for name in [*columns, *rows]:
        check_projection(block, title, name)
    return rows[0]


def check_projection(block: nn.Module, title: str, name: str) -> None:
    """Refuses an adapter or a hook, which would be skipped. A model's own kind of layer keeps its block whole."""
    linear = getattr(block, name)
    if is_transposed(linear):
        check_unhooked(linear, f"{title}.{name}")
    elif not isinstance(linear, nn.Module) or is_from_transformers(linear):
        raise CannotSplit(f"{name} is a {type(linear).__name__}, not a plain linear layer")
    else:
        check_plain(linear, nn.Linear, f"{title}.{name}")


def other_tensors(block: nn.Module, known: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """A block's parameters, other than scalars and those of its `known` members."""
    for name, parameter in block.named_parameters():
        if name.partition(".")[0] not in known and parameter.numel() > 1:
            yield name, parameter


def holds_experts(module: nn.Module) -> bool:
    return isinstance(down := getattr(module, "down_proj", None), Tensor) and down.dim() == 3


def is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()
