"""The embedding and the output head, split by vocabulary. Only in a model may they be quantised."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from flashcomm import _ops
from flashcomm._compare import expect_equal
from flashcomm._group import GroupInfo, GroupLike, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.context import FC1Context
from flashcomm.layers.base import PlannedCall, planned_sum
from flashcomm.layers.linear import ColumnLinear, Parts
from flashcomm.layers.loadable import Device, LoadableLayer, check_sizes, meta_tensor
from flashcomm.layers.partition import Partition, Split
from flashcomm.quantization import UNQUANTIZED, Held, Shard


def index_tokens(vocab_size: int, span: range) -> Tensor:
    """The row of each token in `span`, and -1 for the others. A table makes a bad id an error on every rank."""
    rows = torch.full((vocab_size, 1), -1, dtype=torch.int32, device="cpu")
    rows[span.start : span.stop, 0] = torch.arange(len(span), device="cpu")
    return rows


def look_up(ids: Tensor, row_of_token: Tensor, holder: Any, dtype: torch.dtype) -> Tensor:
    """A row for each token: its embedding if this rank holds it, and otherwise zeros. `holder` was given a `Held`."""
    return holder._scheme.look_up(holder, embedding(ids.reshape(-1), row_of_token).view(-1), dtype)


class VocabParallelEmbedding(LoadableLayer):
    """An embedding of which each rank looks up the tokens in its own part of the vocabulary; the results are summed.

    Args:
        num_embeddings: The size of the whole vocabulary.
        embedding_dim: The features of one token.
        group: A process group or 1-D device mesh; the default is the world.
        dtype, device: Those of the activations; the defaults are torch's.
        config: The default is `Config.from_env()`.
    """

    weight: Tensor
    row_of_token: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        group: GroupLike = None,
        *,
        dtype: torch.dtype | None = None,
        device: Device = None,
        config: Config | None = None,
    ) -> None:
        tp = group_info(group)
        span = _split_vocabulary(num_embeddings, embedding_dim, tp, config).own
        weight = meta_tensor(len(span), embedding_dim, dtype=dtype)
        self._init_around(UNQUANTIZED.hold(weight), weight, num_embeddings, tp, config)
        self._allocate({None: Shard((num_embeddings, embedding_dim), span, range(embedding_dim))}, device)
        self._index_tokens(span)

    @classmethod
    def from_shard(
        cls, held: Held, like: Tensor, span: range, vocab_size: int, tp: GroupInfo, config: Config
    ) -> "VocabParallelEmbedding":
        """Internal: an embedding around a weight that holds the tokens in `span` and is not copied."""
        layer = cls.__new__(cls)
        layer._init_around(held, like, vocab_size, tp, config)
        layer._index_tokens(span)
        return layer

    def _init_around(self, held: Held, like: Tensor, vocab_size: int, tp: GroupInfo, config: Config | None) -> None:
        super().__init__(tp, _unquantized(config))
        self._keep_dtype_of(like)
        held.give_to(self)
        self.num_embeddings, self.embedding_dim = vocab_size, held.in_features

    def _index_tokens(self, span: range) -> None:
        table = index_tokens(self.num_embeddings, span).to(self.weight.device)
        self.register_buffer("row_of_token", table, persistent=False)

    def _destination(self, name: str, shard_id: Hashable) -> tuple[Tensor, int]:
        return self.weight, 0

    def forward(self, ids: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`ids` has all tokens. The result is whole, or this rank's `[local_tokens, features]` if `ctx` is enabled."""
        return self._run(ids, ctx)

    def _compute(self, ids: Tensor, ctx: FC1Context | None) -> Tensor:
        tp, partial = self._tp, look_up(ids, self.row_of_token, self, self._like.dtype)
        expect_equal(tp, partial.device, [ids])
        if not self._shards_tokens(ctx):
            return _ops.all_reduce(partial, tp.name, group_size=tp.size).view(*ids.shape, self.embedding_dim)
        if ids.numel() != ctx.num_tokens:
            raise ValueError(f"ids is {list(ids.shape)}, but the FC1 context is for tokens of shape {list(ctx.shape)}")
        return _ops.reduce_scatter(partial, tp.name, tp.size, align=ctx.align)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall:
        return planned_sum(self._like, self.embedding_dim, ctx)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.num_embeddings} tokens, {self.embedding_dim}"


class ParallelLMHead(ColumnLinear):
    """The projection from hidden states to logits, of which each rank computes those of its part of the vocabulary.

    Args:
        num_embeddings: The size of the whole vocabulary.
        embedding_dim: The features of one token.
        group: A process group or 1-D device mesh; the default is the world.
        bias: Whether it has a bias.
        gather_output: Return the logits of the whole vocabulary, not only this rank's.
        dtype, device: Those of the activations; the defaults are torch's.
        config: The default is `Config.from_env()`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        group: GroupLike = None,
        *,
        bias: bool = False,
        gather_output: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        config: Config | None = None,
    ) -> None:
        tp = group_info(group)
        parts: Parts = {None: _split_vocabulary(num_embeddings, embedding_dim, tp, config)}
        self._init_from_parts(embedding_dim, parts, tp, bias, dtype, device, _unquantized(config))
        self.gather_output = gather_output

    def tie_weights(self, embed_tokens: VocabParallelEmbedding) -> "ParallelLMHead":
        """Replaces the head's weight with the embedding's, which may be loaded through either. Returns the head."""
        if not isinstance(embed_tokens, VocabParallelEmbedding):
            raise TypeError(f"tie_weights takes a VocabParallelEmbedding, not {type(embed_tokens).__name__}")
        ours, theirs = (
            _describe(self, self._shards[None].whole[0]),
            _describe(embed_tokens, embed_tokens.num_embeddings),
        )
        if ours != theirs:
            raise ValueError(f"the head is {ours}, but the embedding is {theirs}; tied layers must be alike")
        self.weight = embed_tokens.weight
        embed_tokens._missing |= self._missing - {("weight", None)}
        self._missing = embed_tokens._missing
        return self


def _describe(layer: ParallelLMHead | VocabParallelEmbedding, vocab_size: int) -> str:
    weight = layer.weight
    shares = f" with the shares {layer._config.shares}" if isinstance(layer._config.shares, tuple) else ""
    return f"[{vocab_size}, {weight.shape[1]}] of {weight.dtype} on {weight.device} in group '{layer._tp.name}'{shares}"


def _split_vocabulary(num_embeddings: int, embedding_dim: int, tp: GroupInfo, config: Config | None) -> Split:
    check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
    return Partition.of(tp, config).vocabulary(num_embeddings)


def _unquantized(config: Config | None) -> Config:
    return dataclasses.replace(config_or_default(config), quantization=None)
