"""An MLP, split by intermediate feature."""

import torch
from torch import nn

from flashcomm.hf.projections import BlockColumn
from flashcomm.hf.split_weights import Splitter, in_features, out_features
from flashcomm.hf.styles.base import CannotSplit, Role, Roles, find_row, is_norm, named_with, other_tensors
from flashcomm.layers.partition import features


class MLP:
    """`gate_proj` and `up_proj` become one `gate_up_proj`; other projections keep their names."""

    description = "split by intermediate feature"
    merges = True

    def __init__(self, block: nn.Module, title: str, roles: Roles) -> None:
        self.block, self.columns = block, named_with(roles, Role.COLUMN, Role.PACKED)
        if gathered := named_with(roles, Role.GATHERED):
            raise CannotSplit(f"the plan needs all of {gathered[0]}'s output")
        self.row = find_row(block, title, roles, self.columns)
        self.inner = in_features(getattr(block, self.row))
        for name in self.columns:
            size = out_features(getattr(block, name))
            if size % self.inner if roles[name] is Role.PACKED else size != self.inner:
                raise CannotSplit(f"{name} has {size} output features, but {self.row} takes {self.inner}")
        self._check_the_rest(roles)

    def _check_the_rest(self, roles: Roles) -> None:
        block = self.block
        for name in named_with(roles, Role.WHOLE):
            if self.inner in getattr(getattr(block, name), "weight", torch.empty(0)).shape:
                raise CannotSplit(f"the plan keeps {name} whole, and with it the features")
        for name, _ in other_tensors(block, [*self.columns, self.row, *named_with(roles, Role.WHOLE)]):
            raise CannotSplit(f"the plan does not say how to split {name}")
        if norms := [name for name, child in block.named_children() if is_norm(child) and name not in roles]:
            raise CannotSplit(f"{norms[0]} may need all the features")

    def apply(self, splitter: Splitter) -> None:
        splitter.add_edges(self.block, "summed", gathering=self.split_weights(splitter))

    def split_weights(self, splitter: Splitter, *, reduce: bool = True) -> BlockColumn | None:
        """Returns the column-parallel projection, if that leaves just one."""
        block, spans = self.block, splitter.partition.features(self.inner).spans
        layers: list[BlockColumn | None]
        if self.merges and sorted(self.columns) == ["gate_proj", "up_proj"] and not hasattr(block, "gate_up_proj"):
            shares = [{"gate_proj": [span], "up_proj": [span]} for span in spans]
            layers = [splitter.merge_columns(block, "gate_up_proj", shares)]
        else:
            layers = [
                splitter.split_columns(block, name, [self._packed(name, s) for s in spans]) for name in self.columns
            ]
        splitter.split_rows(block, self.row, spans, reduce=reduce)
        return layers[0] if len(layers) == 1 else None

    def _packed(self, name: str, span: range) -> list[range]:
        """The same span of each projection that `name` holds."""
        starts = range(0, out_features(getattr(self.block, name)), self.inner)
        return [features(span, offset=start) for start in starts]


class LooseMLP(MLP):
    """Projections that a layer calls itself, as OPT's does, with no block around them."""

    merges = False

    def _check_the_rest(self, roles: Roles) -> None:
        """The rest is the layer's."""

    def apply(self, splitter: Splitter) -> None:
        self.split_weights(splitter)
