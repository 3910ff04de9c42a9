"""An embedding split by vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.context import FC1Context
from flashcomm.layers.base import ParallelLayer, PlannedCall, frozen, planned_sum


class VocabParallelEmbedding(ParallelLayer):
    """Each rank looks up the tokens in its own `span` of the vocabulary, and the ranks' results are summed."""

    row_of_token: Tensor

    def __init__(self, weight: Tensor, span: range, vocab_size: int, tp: GroupInfo, config: Config) -> None:
        super().__init__(tp, config)
        self.weight = frozen(weight)
        self.num_embeddings, self.embedding_dim = vocab_size, weight.shape[1]
        # -1 for other ranks' tokens. As a table it makes an id outside the vocabulary an error on every rank.
        rows = torch.full((vocab_size, 1), -1, dtype=torch.int32, device="cpu")
        rows[span.start : span.stop, 0] = torch.arange(len(span), device="cpu")
        self.register_buffer("row_of_token", rows.to(weight.device), persistent=False)

    def forward(self, ids: Tensor, ctx: FC1Context | None = None) -> Tensor:
        tp = self._tp
        rows = embedding(ids.reshape(-1), self.row_of_token)
        partial = embedding(rows.view(-1).clamp(min=0), self.weight).masked_fill(rows < 0, 0)
        if self._shards_tokens(ctx):
            return _ops.reduce_scatter(partial, tp.name, tp.size, align=ctx.align)
        return _ops.all_reduce(partial, tp.name, group_size=tp.size).view(*ids.shape, self.embedding_dim)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall:
        return planned_sum(self.weight, self.embedding_dim, ctx)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.num_embeddings} tokens, {self.embedding_dim}"
