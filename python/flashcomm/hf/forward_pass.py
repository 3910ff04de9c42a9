"""What the modules of one decoder share while a forward pass runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.context import FC1Context


class RanAhead(NamedTuple):
    """Layers that the fast route has run together with an earlier one, before the decoder called them."""

    layers: list[Any]  # the next one last
    result: Tensor
    kwargs: dict[str, Any]

    def pop(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """The result, for a call that is the one that was foreseen."""
        foreseen = self.kwargs
        if (
            self.layers.pop() is not layer
            or args[0] is not self.result
            or any(kwargs[k] is not foreseen[k] for k in kwargs)
        ):
            raise RuntimeError("the decoder no longer calls its layers as it did when the fast route was probed")
        return self.result


class Normed(NamedTuple):
    """The residual stream, with its norm as the next block takes it."""

    x: Tensor
    values: Tensor
    scale: Tensor | None  # of each row, if the values are int8


class ForwardPass:
    """transformers' layers hand their blocks only the arguments that they know, so ours travel here.

    What `clear` names is set and cleared within the pass. So `torch.compile` never guards on a token count, and a
    module that is called by itself is plain tensor parallelism.
    """

    def __init__(self, tp: GroupInfo) -> None:
        self.tp = tp
        self.must_be_fast = False  # in the probe, which would prove nothing if a layer stepped aside
        self.clear()

    def clear(self) -> None:
        self.config: Config | None = None  # set until the first layer has decided on FC1
        self.ctx: FC1Context | None = None  # set while activations are sharded by token
        self.layers: Sequence[Any] = ()  # all of them, if their family is one that the fast route serves
        self.overlap: Any = None  # set while it is
        self.gather_after: tuple[int, ...] = ()  # the layers whose output the decoder needs whole
        self.output_attentions = False
        self.fast = False  # whether layers may take the fast route
        self.may_run_ahead = False  # whether nobody needs the output of each
        self.ran_ahead: RanAhead | None = None
        self.normed_ahead: tuple[Any, Normed] | None = None  # a layer, and its input as the one before has normed it
        self.leave_block()

    def leave_block(self) -> None:
        self.in_block = False
        self.shard: Tensor | None = None  # this rank's rows of a block's input, which its projection will gather
        self.placeholder: Tensor | None = None  # what the block's forward is given in their place
        self.projected: tuple[Tensor, Tensor] | None = None  # the merged projection's last input and output
