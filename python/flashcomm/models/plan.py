"""`parallelize`: checks a whole model, and only then shards it."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from flashcomm._group import GroupLike, member_of
from flashcomm.config import Config, config_or_default
from flashcomm.layers.base import check_plain, span_of, split_evenly
from flashcomm.layers.embedding import VocabParallelEmbedding
from flashcomm.layers.linear import ColumnParallelLinear
from flashcomm.models.decoder import connect
from flashcomm.models.families import family_of
from flashcomm.models.sharder import Block, Sharder

_Model = TypeVar("_Model", bound=nn.Module)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def parallelize(model: _Model, group: GroupLike = None, config: Config | None = None) -> _Model:
    """Shards a transformers model over a group, in place, and returns it.

    Every rank must pass a model with the same weights, and from then on make the same calls with the same inputs.
    Each gets the whole result. The parameters are frozen: this is for inference.

    Args:
        model: A model of a supported family. Any other is refused, unchanged.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
    """
    shard_model(model, Sharder(member_of(group), config_or_default(config)))
    return model


def shard_model(model: Any, sharder: Sharder) -> None:
    decoder, blocks = _check(model, sharder.member.size)
    _split_vocabulary(model, decoder, sharder)
    for layer, name, block in blocks:
        setattr(layer, name, block.split(getattr(layer, name), sharder))
    connect(decoder, sharder.member, sharder.config)
    model.requires_grad_(False)
    for module in model.modules():
        module.training = model.training
        if hasattr(module, "save_pretrained") and any(inner is decoder for inner in module.modules()):
            module.save_pretrained = _refuse_to_save
    if hasattr(model, "generate"):
        from flashcomm.models.generation import keep_in_step

        keep_in_step(model, sharder.member)


def _check(model: Any, ranks: int) -> tuple[Any, list[tuple[nn.Module, str, Block]]]:
    """The model's decoder and the blocks to split, or an error that names what stands in the way."""
    title = type(model).__name__
    decoder_class, block_kinds = family_of(getattr(model, "config", None), title)
    names = {module: name or title for name, module in model.named_modules()}
    decoder = next((module for module in names if _class_name(module) == decoder_class), None)
    if decoder is None:
        raise ValueError(f"flashcomm does not support {title}: it holds no {decoder_class} of transformers' own")
    if hasattr(decoder, "_flashcomm"):
        raise ValueError(f"this {title} is parallelized already")

    replaced: list[nn.Module] = [model.lm_head] if hasattr(model, "lm_head") else []
    blocks = []
    for layer in decoder.layers:
        if _class_name(layer) is None or "forward" in vars(layer):
            raise ValueError(f"flashcomm does not support {names[layer]}: it is not transformers' own, or is patched")
        for name, module in layer.named_children():
            if name.endswith("layernorm"):
                continue
            block = block_kinds.get(_class_name(module) or "")
            if block is None or "forward" in vars(module):
                raise ValueError(f"flashcomm does not support {names[module]}, a {type(module).__name__}, or its patch")
            replaced += [module.get_submodule(inner) for inner in block.replaced(module)]
            blocks.append((layer, name, block))
    for module in replaced:
        check_plain(module, nn.Linear, names[module])
    check_plain(decoder.embed_tokens, nn.Embedding, names[decoder.embed_tokens])

    for name, parameter in model.named_parameters():
        if parameter.dtype not in _DTYPES or type(parameter) is not nn.Parameter:
            kind = parameter.dtype if type(parameter) is nn.Parameter else f"a {type(parameter).__name__}"
            raise ValueError(f"{name} is {kind}, but flashcomm needs plain float32, bfloat16 or float16 weights")
    if decoder.embed_tokens.num_embeddings < ranks:
        raise ValueError(f"a vocabulary of {decoder.embed_tokens.num_embeddings} cannot be split over {ranks} ranks")
    return decoder, blocks


def _class_name(module: nn.Module) -> str | None:
    """None for a class from outside transformers, which may compute anything under a familiar name."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.models.") else None


def _split_vocabulary(model: Any, decoder: Any, sharder: Sharder) -> None:
    member, config = sharder.member, sharder.config
    whole = decoder.embed_tokens.weight
    span = span_of(split_evenly(len(whole), member.size), member.rank)
    decoder.embed_tokens = VocabParallelEmbedding(sharder.take(whole, [span]), span, len(whole), member, config)
    if hasattr(model, "lm_head"):
        head, tied = model.lm_head, model.lm_head.weight is whole
        sizes = split_evenly(head.out_features, member.size)
        spans = [span_of(sizes, member.rank)]
        weight = decoder.embed_tokens.weight if tied else sharder.take(head.weight, spans)
        bias = None if head.bias is None else sharder.take(head.bias, spans)
        model.lm_head = ColumnParallelLinear(weight, bias, member, shard_sizes=sizes, gather_output=True, config=config)
        if tied:
            model.lm_head.weight = weight


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "a parallelized model holds only this rank's shards, so save_pretrained would write a broken checkpoint; "
        "save the model before parallelize, or torch.save each rank's state_dict()"
    )
