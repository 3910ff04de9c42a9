"""What the modules of one decoder share during a forward pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from flashcomm._group import GroupInfo
from flashcomm.context import FC1Context

if TYPE_CHECKING:
    from flashcomm.hf.native.run import NativeRun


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
        self.decoder: Any = None  # set until the first layer has chosen the schedule
        self.ctx: FC1Context | None = None  # set while activations are sharded by token
        self.run: NativeRun | None = None  # set while layers may take the fast route
        self.gather_after: tuple[int, ...] = ()  # the layers whose output the decoder needs whole
        self.output_attentions = False
        self.caches: Sequence[Any] = ()  # one for each sequence, if they share a decode step on the fast route
        self.leave_block()

    def leave_block(self) -> None:
        self.in_block = False
        self.shard: Tensor | None = None  # this rank's rows of a block's input, which its projection will gather
        self.placeholder: Tensor | None = None  # what the block's forward is given in their place
        self.projected: tuple[Tensor, Tensor] | None = None  # the merged projection's last input and output
