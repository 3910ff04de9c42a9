"""The embedding and the output head, split by vocabulary."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from flashcomm import _faults
from flashcomm._compare import expect_equal
from flashcomm.hf.mixins import is_from_transformers, mix_in
from flashcomm.hf.prequantized import StoredLinear, StoredReader, stored_of
from flashcomm.hf.projections import Sum
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import CannotSplit
from flashcomm.layers.base import check_plain, check_unhooked
from flashcomm.layers.embedding import VocabParallelEmbedding, index_tokens, look_up
from flashcomm.layers.linear import ColumnParallelLinear
from flashcomm.layers.partition import Partition
from flashcomm.quantization import UNQUANTIZED, Held, Packed, scheme_of
from flashcomm.quantization.scheme import frozen


class Vocabulary:
    """Both keep their names, and stay tied if they were. Either may be missing.

    `may_pack` says that the model is known to read neither weight itself, so that they may be packed.
    """

    description = "split by vocabulary"

    def __init__(
        self, model: Any, embedding: str | None, head: str | None, partition: Partition, *, may_pack: bool
    ) -> None:
        self.model, self.embedding, self.head, self.may_pack = model, embedding, head, may_pack
        weights = []
        for name, kind in [(embedding, nn.Embedding), (head, nn.Linear)]:
            if name is not None:
                weights.append(_check(model.get_submodule(name), name, kind))
                partition.vocabulary(len(weights[-1]))  # which refuses one that is too small
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(parameter is weight for weight in weights) and name.rpartition(".")[0] not in (embedding, head):
                raise CannotSplit(f"its weight is tied to {name}")

    def apply(self, splitter: Splitter) -> None:
        config = dataclasses.replace(splitter.config, quantization=None, wire="exact")
        whole = held = None
        if self.embedding is not None:
            embedding: Any = self.model.get_submodule(self.embedding)
            whole, split = embedding.weight, splitter.partition.vocabulary(len(embedding.weight))
            held = self._share_of(embedding, split.own, splitter, stored_of(embedding) if self.may_pack else None)
            like = splitter.like.to(whole.dtype)
            if type(embedding) is nn.Embedding:
                embedding = VocabParallelEmbedding.from_shard(held, like, split.own, len(whole), splitter.tp, config)
                self.model.set_submodule(self.embedding, embedding)
            else:
                embedding = mix_in(embedding, _SplitLookup, below=True)
                embedding.hold(held, like)
                table = index_tokens(len(whole), split.own).to(like.device)
                embedding.register_buffer("row_of_token", table, persistent=False)
                embedding.output_sum = Sum(like, whole.shape[1], splitter.tp, config)
                if held.scheme is not UNQUANTIZED:  # tying them again would give the head the empty `weight`
                    self.model._tied_weights_keys, self.model.all_tied_weights_keys = {}, {}
        if self.head is not None:
            head: Any = self.model.get_submodule(self.head)
            split = splitter.partition.vocabulary(len(head.weight))
            if held is None or head.weight is not whole:
                held = self._share_of(head, split.own, splitter, stored_of(head))
            if head.bias is not None and "bias" not in held.tensors:
                held = held._replace(
                    tensors={**held.tensors, "bias": frozen(splitter.reader.take(head.bias, [split.own]))}
                )
            options: dict[str, Any] = {"shard_sizes": split.sizes, "gather_output": True, "config": config}
            like = splitter.like.to(head.weight.dtype)
            self.model.set_submodule(self.head, ColumnParallelLinear._holding(held, like, splitter.tp, **options))

    def _share_of(self, module: Any, tokens: range, splitter: Splitter, stored: StoredLinear | None) -> Held:
        if stored:
            return StoredReader(splitter.reader, splitter.like, is_vocabulary=True).local([(stored, tokens)])
        if self.may_pack and isinstance(scheme := scheme_of(splitter.config, splitter.tp.device_type), Packed):
            return scheme.hold_vocabulary(splitter.reader.for_layer(splitter.config).take(module.weight, [tokens]))
        return UNQUANTIZED.hold(splitter.reader.take(module.weight, [tokens]))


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

    def hold(self, held: Held, like: Tensor) -> None:
        """The embedding's own code casts to the type of `weight`. So a packed one is held apart, and that is empty."""
        if held.scheme is not UNQUANTIZED:
            self.packed, self.weight = nn.Module(), frozen(like.new_empty(0, self.embedding_dim))
        held.give_to(getattr(self, "packed", self))

    def forward(self, input: Tensor) -> Tensor:
        tp, device = self.output_sum._tp, self.weight.device
        try:
            partial = look_up(input, self.row_of_token, getattr(self, "packed", self), self.weight.dtype)
            expect_equal(tp, device, [input])
        except BaseException:
            _faults.skip_call(tp.name, device)
            raise
        return self.output_sum(partial, None).view(*input.shape, self.embedding_dim)
