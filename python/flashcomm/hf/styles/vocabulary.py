"""The embedding and the output head, split by vocabulary."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from flashcomm import _faults
from flashcomm._compare import expect_equal
from flashcomm.hf.mixins import extend, is_from_transformers
from flashcomm.hf.prequantized import stored_of
from flashcomm.hf.projections import Sum
from flashcomm.hf.split_weights import Sharder
from flashcomm.hf.styles.base import CannotSplit
from flashcomm.layers.base import check_plain, check_unhooked
from flashcomm.layers.embedding import VocabParallelEmbedding, index_tokens, look_up
from flashcomm.layers.linear import ColumnParallelLinear
from flashcomm.layers.partition import Partition
from flashcomm.quantization.scheme import frozen


class Vocabulary:
    """Both keep their names, and stay tied if they were. Either may be missing. We quantise neither ourselves."""

    description = "split by vocabulary"

    def __init__(self, model: nn.Module, embedding: str | None, head: str | None, partition: Partition) -> None:
        self.model, self.embedding, self.head = model, embedding, head
        weights = []
        for name, kind in [(embedding, nn.Embedding), (head, nn.Linear)]:
            if name is not None:
                weights.append(_check(model.get_submodule(name), name, kind))
                partition.vocabulary(len(weights[-1]))  # which refuses one that is too small
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(parameter is weight for weight in weights) and name.rpartition(".")[0] not in (embedding, head):
                raise CannotSplit(f"its weight is tied to {name}")

    def apply(self, sharder: Sharder) -> None:
        tp, take = sharder.tp, sharder.reader.take
        config = dataclasses.replace(sharder.config, quantization=None, wire="exact")
        whole = share = None
        if self.embedding is not None:
            embedding: Any = self.model.get_submodule(self.embedding)
            whole = embedding.weight
            span = sharder.partition.vocabulary(len(whole)).own
            if type(embedding) is nn.Embedding:
                embedding = VocabParallelEmbedding.from_shard(take(whole, [span]), span, len(whole), tp, config)
                self.model.set_submodule(self.embedding, embedding)
            else:
                extend(embedding, _SplitLookup, below=True).weight = frozen(take(whole, [span]))
                table = index_tokens(len(whole), span).to(embedding.weight.device)
                embedding.register_buffer("row_of_token", table, persistent=False)
                embedding.output_sum = Sum(embedding.weight, whole.shape[1], tp, config)
            share = embedding.weight
        if self.head is not None:
            head: Any = self.model.get_submodule(self.head)
            split = sharder.partition.vocabulary(len(head.weight))
            spans = [split.own]
            options: dict[str, Any] = {"shard_sizes": split.sizes, "gather_output": True, "config": config}
            if stored := stored_of(head):
                held = sharder.stored.local([(stored, split.own)])
                head = ColumnParallelLinear._holding(held, sharder.like, tp, **options)
            else:
                weight = share if share is not None and head.weight is whole else frozen(take(head.weight, spans))
                bias = None if head.bias is None else take(head.bias, spans)
                head = ColumnParallelLinear(weight, bias, tp, **options)
                head.weight = weight
            self.model.set_submodule(self.head, head)


def _check(module: Any, name: str, kind: type[nn.Module]) -> Tensor:
    if not is_from_transformers(module):
        check_plain(module, kind, name)
    elif kind is nn.Embedding and isinstance(module, nn.Embedding):
        check_unhooked(module, name)
    else:
        raise CannotSplit(f"{name} is a {type(module).__name__}, not a plain {kind.__name__}")
    if getattr(module, "max_norm", None) is not None:
        raise ValueError(f"{name} has a max_norm, which flashcomm would skip")
    return module.weight


class _SplitLookup(nn.Embedding):
    """Mixed in below an embedding that scales or norms what `nn.Embedding` looks up, as Gemma's does."""

    row_of_token: Tensor
    output_sum: Sum

    def forward(self, input: Tensor) -> Tensor:
        tp, device = self.output_sum._tp, self.weight.device
        try:
            partial = look_up(input, self.row_of_token, self.weight)
            expect_equal(tp, device, [input])
        except BaseException:
            _faults.skip_call(tp.name, device)
            raise
        return self.output_sum(partial, None).view(*input.shape, self.embedding_dim)
