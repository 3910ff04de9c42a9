"""`parallelize`: checks a whole model, and only then shards it."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from flashcomm._group import GroupLike, GroupInfo, group_info
from flashcomm._ops import share_text
from flashcomm.config import Config, config_or_default
from flashcomm.layers.base import check_plain, span_of, split_evenly
from flashcomm.layers.embedding import VocabParallelEmbedding
from flashcomm.layers.linear import ColumnParallelLinear
from flashcomm.layers.shares import Reader
from flashcomm.layers.state import bind_state_to_rank
from flashcomm.models.decoder import connect
from flashcomm.models.families import family_of
from flashcomm.models.norms import speed_up_norms
from flashcomm.models.sharder import Block, Sharder

_Model = TypeVar("_Model", bound=nn.Module)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def parallelize(model: _Model, group: GroupLike = None, config: Config | None = None) -> _Model:
    """Shards a transformers model over a group, in place, and returns it.

    Every rank must pass a model with the same weights, and from then on make the same calls with the same inputs.
    Each gets the whole result. The parameters are frozen: this is for inference.

    Args:
        model: A model of a supported family. Any other is refused, unchanged.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
    """
    tp, config = group_info(group), config_or_default(config)
    check_ranks_agree(tp, config)
    shard_model(model, Sharder(tp, config, Reader()))
    return model


def check_ranks_agree(tp: GroupInfo, config: Config) -> None:
    """Collective. It also sets the group up, so that the first forward pass knows of a tuned profile."""
    configs = share_text(repr(config), tp)
    for rank, theirs in enumerate(configs):
        if theirs != configs[0]:
            raise ValueError(f"all ranks must use one config, but rank 0 has {configs[0]} and rank {rank} has {theirs}")


def shard_model(model: Any, sharder: Sharder) -> None:
    decoder, blocks = _check(model, sharder)
    _split_vocabulary(model, decoder, sharder)
    for layer, name, block in blocks:
        setattr(layer, name, block.split(getattr(layer, name), sharder))
    speed_up_norms(decoder)
    connect(decoder)
    bind_state_to_rank(model, sharder.tp)
    model.requires_grad_(False)
    for module in model.modules():
        module.training = model.training
        if hasattr(module, "save_pretrained") and any(inner is decoder for inner in module.modules()):
            module.save_pretrained = partial(_refuse, "save_pretrained")
            module.resize_token_embeddings = partial(_refuse, "resize_token_embeddings")
    if hasattr(model, "generate"):
        from flashcomm.models.generation import keep_in_step

        keep_in_step(model, sharder.tp)


def _check(model: Any, sharder: Sharder) -> tuple[Any, list[tuple[nn.Module, str, Block]]]:
    """The model's decoder and the blocks to split, or an error that names what stands in the way."""
    title = type(model).__name__
    decoder_class, block_kinds = family_of(getattr(model, "config", None), title)
    names = {module: name or title for name, module in model.named_modules()}
    decoder = next((module for module in names if _class_name(module) == decoder_class), None)
    if decoder is None:
        raise ValueError(f"flashcomm does not support {title}: it holds no {decoder_class} of transformers' own")
    if isinstance(decoder.embed_tokens, VocabParallelEmbedding):
        raise ValueError(f"this {title} is parallelized already")

    if "forward" in vars(decoder) or "generate" in vars(model):
        raise ValueError(f"this {title} has a patched forward or generate, which flashcomm would replace")

    blocks = [block for layer in decoder.layers for block in _check_layer(layer, names[layer], block_kinds, sharder)]
    if len({getattr(layer, name) for layer, name, _ in blocks}) < len(blocks):
        raise ValueError(f"this {title} uses one block in several layers; give each layer a copy of its own")
    if hasattr(model, "lm_head"):
        check_plain(model.lm_head, nn.Linear, "lm_head")
    _check_embedding(decoder.embed_tokens, names[decoder.embed_tokens], sharder.tp.size)
    for name, parameter in model.named_parameters():
        if parameter.dtype not in DTYPES or type(parameter) is not nn.Parameter:
            kind = parameter.dtype if type(parameter) is nn.Parameter else f"a {type(parameter).__name__}"
            raise ValueError(f"{name} is {kind}, but flashcomm needs plain float32, bfloat16 or float16 weights")
    return decoder, blocks


def _check_layer(
    layer: nn.Module, title: str, block_kinds: dict[str, Block], sharder: Sharder
) -> Iterator[tuple[nn.Module, str, Block]]:
    if _class_name(layer) is None or "forward" in vars(layer):
        raise ValueError(f"flashcomm does not support {title}: it is not transformers' own, or its forward is patched")
    for name, module in layer.named_children():
        if name.endswith("layernorm"):
            continue
        block = block_kinds.get(_class_name(module) or "")
        if block is None or "forward" in vars(module):
            raise ValueError(
                f"flashcomm does not support {title}.{name}: it is a {type(module).__name__}, or is patched"
            )
        block.check(module, f"{title}.{name}", sharder)
        yield layer, name, block


def _check_embedding(embedding: nn.Embedding, name: str, ranks: int) -> None:
    check_plain(embedding, nn.Embedding, name)
    if embedding.max_norm is not None:
        raise ValueError(f"{name} has a max_norm, which flashcomm would skip")
    if embedding.num_embeddings < ranks:
        raise ValueError(f"a vocabulary of {embedding.num_embeddings} cannot be split over {ranks} ranks")


def _class_name(module: nn.Module) -> str | None:
    """None for a class from outside transformers, which may compute anything under a familiar name."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.models.") else None


def _split_vocabulary(model: Any, decoder: Any, sharder: Sharder) -> None:
    tp, take = sharder.tp, sharder.reader.take
    config = dataclasses.replace(sharder.config, quantization=None)
    whole = decoder.embed_tokens.weight
    span = span_of(split_evenly(len(whole), tp.size), tp.rank)
    decoder.embed_tokens = VocabParallelEmbedding.from_shard(take(whole, [span]), span, len(whole), tp, config)
    if hasattr(model, "lm_head"):
        head, tied = model.lm_head, model.lm_head.weight is whole
        sizes = split_evenly(head.out_features, tp.size)
        spans = [span_of(sizes, tp.rank)]
        weight = decoder.embed_tokens.weight if tied else take(head.weight, spans)
        bias = None if head.bias is None else take(head.bias, spans)
        model.lm_head = ColumnParallelLinear(weight, bias, tp, shard_sizes=sizes, gather_output=True, config=config)
        if tied:
            model.lm_head.weight = weight


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"a parallelized model holds only this rank's shards, so {method} cannot work; call it before parallelize"
    )
