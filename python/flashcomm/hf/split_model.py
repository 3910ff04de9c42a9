"""`parallelize`: chooses how to split all of a model, and only then shards it.

`shard_model` is the whole story. `choose_styles` gives each block a style; each of `styles/` cuts its block, as the
`Partition` says, through `split_weights`; and `decoder` connects the blocks into a forward pass.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import nn

from flashcomm import _huge_pages
from flashcomm._compare import check_same, settings_in, summary
from flashcomm._group import GroupInfo, GroupLike, group_info
from flashcomm._ops import share_text
from flashcomm.config import Config, config_or_default
from flashcomm.hf.choose_styles import StyledOutline
from flashcomm.hf.deal_anew import follow_saved_shares
from flashcomm.hf.decoder import connect
from flashcomm.hf.native.route import FastRoute
from flashcomm.hf.plan import Plan
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.shares import Hosts, by_speed, without_weights
from flashcomm.hf.split_weights import ALONE, Splitter
from flashcomm.hf.styles.base import Style
from flashcomm.hf.styles.vocabulary import Vocabulary
from flashcomm.hf.tower_inputs import compare_tower_inputs
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.reader import Reader
from flashcomm.layers.state import bind_state_to_rank

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model, group: GroupLike = None, config: Config | None = None, *, plan: Plan | None = None
) -> _Model:
    """Shards a transformers model over a group, in place, and returns it.

    Every rank must pass a model with the same weights, which is checked, and from then on make the same calls with the
    same inputs. Each gets the whole result. The parameters are frozen: this is for inference.

    Args:
        model: A model that has a tensor-parallel plan, or is given one. One that cannot be split is refused, unchanged.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
        plan: Entries that add to the model's own plan, or override it, such as `{"layers.*.mlp.fc1": "colwise"}`.
    """
    tp, config = group_info(group), config_or_default(config)
    check_ranks_agree(tp, config)
    if not any(isinstance(module, ParallelLayer) for module in model.modules()):  # or it is refused below
        check_same_model(model, tp)
    skeleton = None
    if (
        tp.device_type == "cpu"
        and all(each.is_cpu for each in model.parameters())
        and (hosts := Hosts.of(tp)).deal_by_measure(config)
    ):
        config, skeleton = by_speed(config, tp, hosts), without_weights(model)
    shard_model(model, Splitter(tp, config, Reader()), plan)
    if skeleton is not None:
        follow_saved_shares(model, skeleton, config, partial(shard_model, plan=plan))
    _huge_pages.move(model)  # what stays whole
    return model


def shard_model(model: Any, splitter: Splitter, plan: Plan | None = None) -> None:
    is_pretrained = hasattr(model, "get_decoder")
    if is_pretrained:
        import_transformers()
    outline = StyledOutline(model, plan, splitter)
    if not outline.is_tested and splitter.tp.rank == 0:
        logging.getLogger("flashcomm").warning(
            "flashcomm has not been tested on this %s%s. It has split only the blocks that were right on a small copy; "
            "flashcomm.explain(model) lists them, and this compares the real weights: flashcomm check MODEL --tp %d",
            outline.title,
            " under this plan" if outline.is_tested_type else ", so FC1 is off",
            splitter.tp.size,
        )
    fast = FastRoute.find(outline, _shard_for_probe)
    _apply(outline.styles.values(), model, splitter)
    bind_state_to_rank(model, splitter.partition)
    if is_pretrained:
        connect(outline, splitter, fast)
        compare_tower_inputs(model, outline.decoder, splitter.tp)
        _adapt_methods(model, outline.decoder, splitter.tp)


def _apply(styles: Iterable[Style], model: Any, splitter: Splitter) -> None:
    splitter.like = splitter.reader.empty(next(model.parameters()), [0])
    if hasattr(model, "config"):
        splitter.hidden_size = getattr(model.config.get_text_config(decoder=True), "hidden_size", splitter.hidden_size)
    for style in styles:
        style.apply(splitter)
    splitter.stored.read_whole(model)
    model.requires_grad_(False)
    for module in model.modules():
        module.training = model.training


def _shard_for_probe(decoder: Any, fast: FastRoute) -> None:
    """Splits the layers for a rank that is alone."""
    splitter = Splitter(ALONE, Config(fc1="off"), Reader())
    outline = StyledOutline(decoder, None, splitter)
    _apply([style for style in outline.styles.values() if not isinstance(style, Vocabulary)], decoder, splitter)
    splitter.state.must_be_fast = True
    connect(outline, splitter, fast)


def _adapt_methods(model: Any, decoder: nn.Module, tp: GroupInfo) -> None:
    from flashcomm.hf.batching import offer_batching
    from flashcomm.hf.generation import keep_in_step

    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(inner is decoder for inner in module.modules()):
            module.save_pretrained = partial(_refuse, "save_pretrained")
            module.resize_token_embeddings = partial(_refuse, "resize_token_embeddings")
    if hasattr(model, "generate"):
        keep_in_step(model, tp)
        offer_batching(model.__class__)


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"a parallelized model holds only this rank's shards, so {method} cannot work; call it before parallelize"
    )


def check_ranks_agree(tp: GroupInfo, config: Config) -> None:
    """Collective. It also sets the group up, so that the first forward pass knows of a tuned profile."""
    configs = share_text(repr(config), tp)
    first, *others = (re.split(r", (?=\w+=)", text.removeprefix("Config(").removesuffix(")")) for text in configs)
    for rank, fields in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, fields):
            if ours != theirs:
                raise ValueError(f"all ranks must use one config, but rank 0 has {ours} and rank {rank} has {theirs}")


def check_same_model(model: nn.Module, tp: GroupInfo, values: Mapping[str, Any] | None = None) -> None:
    """Collective. Compares the config and the weights, or in place of the weights these `values`."""
    if tp.size == 1:
        return
    values = dict(model.state_dict() if values is None else values)
    if hasattr(getattr(model, "config", None), "to_dict"):
        values |= settings_in(model.config.to_dict(), "config")  # type: ignore[operator, union-attr]
    advice = "load one checkpoint on all ranks, and seed them alike for any weights that are drawn at random"
    check_same({name: summary(value) for name, value in values.items()}, tp, "the weights or configs", advice)
