"""Chooses a model's class, and builds it on the meta device, with no memory behind its weights."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from flashcomm.hf.loading.checkpoint import Checkpoint
from flashcomm.hf.loading.conversion import Weights

_NAMES_IN_A_WARNING = 20


def fitting_skeleton(hf_config: Any, dtype: torch.dtype | None, checkpoint: Checkpoint) -> tuple[Any, Weights]:
    """The class that the config names, or if the checkpoint holds only a part of it, the class of that part."""
    candidates = skeletons(hf_config, dtype, checkpoint.dtype)
    model = next(candidates)
    weights = Weights(checkpoint, model)
    if weights.missing:
        error = checkpoint.lacks(weights.missing[0])
        if not (fitting := _part_that_fits(model, weights, candidates, checkpoint)):
            raise error
        warnings.warn(f"{error}, so it is loaded as {_title(fitting[0])}, not {_title(model)}", stacklevel=2)
        model, weights = fitting
    return model, weights


def warn_of_unused(model: Any, weights: Weights, checkpoint: Checkpoint) -> None:
    if unused := weights.unexpected:
        more = f" and {len(unused) - _NAMES_IN_A_WARNING} more" if len(unused) > _NAMES_IN_A_WARNING else ""
        warnings.warn(
            f"{_title(model)}, as {checkpoint.described_by} describes it, does not use these tensors in "
            f"'{checkpoint.folder}': {', '.join(unused[:_NAMES_IN_A_WARNING])}{more}",
            stacklevel=2,
        )


def _part_that_fits(
    named: Any, found: Weights, candidates: Iterator[Any], checkpoint: Checkpoint
) -> tuple[Any, Weights] | None:
    """A model that lacks nothing and uses all that `named` would. So a damaged vision tower is not just dropped."""
    saved_with_head = any(name.startswith(f"{named.base_model_prefix}.") for name in checkpoint.tensors)
    with contextlib.suppress(ValueError):  # what the named class lacks is the more useful error
        for model in candidates:
            if saved_with_head and model.base_model is model:
                continue  # the head was lost, not left out
            weights = Weights(checkpoint, model)
            if not weights.missing and weights.unmatched <= found.unmatched:
                return model, weights
    return None


def skeletons(hf_config: Any, dtype: torch.dtype | None, default_dtype: torch.dtype) -> Iterator[Any]:
    """The models that a config may describe, the likeliest first."""
    configs = hf_config, hf_config.get_text_config()
    dtype = dtype or configs[0].dtype or configs[1].dtype or default_dtype
    # Published configs set this at either level. A head that is stored apart is untied again by the reader.
    tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    for kind, config in _classes(hf_config).items():
        own = copy.deepcopy(config)
        own.dtype, own.name_or_path = dtype, hf_config.name_or_path
        if tied:
            own.tie_word_embeddings = own.get_text_config().tie_word_embeddings = True
        yield _build(kind, own)


def _classes(hf_config: Any) -> dict[Any, Any]:
    """The class that a config names and then those of transformers' Auto classes, each with the config it takes."""
    import transformers

    text_config = hf_config.get_text_config()
    tables: list[Any] = [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_MAPPING,
    ]
    kinds = [table[type(each)] for table in tables for each in (hf_config, text_config) if type(each) in table]
    named: Any = getattr(transformers, next(iter(hf_config.architectures or []), ""), None)
    if named in kinds or getattr(named, "config_class", None) in (type(hf_config), type(text_config)):
        kinds.insert(0, named)
    if not kinds:
        raise ValueError(f"transformers has no model class for '{hf_config.name_or_path}' ({hf_config.model_type})")
    return {kind: text_config if kind.config_class is type(text_config) else hf_config for kind in kinds}


def _build(kind: Any, config: Any) -> Any:
    from transformers.core_model_loading import build_glob_alternation
    from transformers.initialization import meta_device_safe_creation_ops

    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = kind._from_config(config, dtype=config.dtype)
    except (ArithmeticError, LookupError, RuntimeError) as error:
        raise ValueError(
            f"transformers cannot build a {kind.__name__} from the config of '{config.name_or_path}': {error!r}; "
            "check the sizes and names in its config.json"
        ) from error
    for tensor in model.state_dict(keep_vars=True).values():
        if not tensor.is_meta:  # a few of torch's constructors ignore the default device
            empty = torch.empty_like(tensor, device="meta")
            torch.utils.swap_tensors(tensor, nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty)
    if dtypes := model._get_dtype_plan(config.dtype):  # from _keep_in_fp32_modules and its strict form
        patterns, pattern_of_group, _ = build_glob_alternation(list(dtypes))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and (match := patterns.search(name)):
                tensor.data = tensor.data.to(dtypes[pattern_of_group[str(match.lastgroup)]])
    return model.eval()


def _title(model: Any) -> str:
    return type(model).__name__
