"""Reads a model's config and its generation settings, from wherever transformers would."""

import copy
import warnings
from functools import partial
from typing import Any

from flashcomm.hf.loading.keywords import Keywords
from flashcomm.hf.loading.repository import Repository, one_line, read_json

_ANY_SIZE = 1 << 31
# The least and the most that a setting can be. transformers builds whatever it is told, however long that takes.
_LIMITS = {
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"], (0, 2048)),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head"], (1, 1 << 16)),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], (1, 1 << 16)),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], (0, 1 << 16)),
    **dict.fromkeys(["hidden_size", "n_embd", "vocab_size"], (1, _ANY_SIZE)),
    **dict.fromkeys(["head_dim", "intermediate_size", "moe_intermediate_size"], (0, _ANY_SIZE)),
}


def model_config(repository: Repository, given: Keywords, settings: dict[str, Any] | None = None) -> Any:
    """From config.json, or in its place from `settings`."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if settings is None:
        file = repository.require("config.json")
        read, what = partial(AutoConfig.from_pretrained, file.parent, trust_remote_code=False), "config.json"
    else:
        read, what = partial(CONFIG_MAPPING[settings["model_type"]].from_dict, copy.deepcopy(settings)), "metadata"
    _check_sizes((settings or read_json(file)) | given.overrides, f"the config of '{repository.name}' has ")
    try:
        config, unknown = read(return_unused_kwargs=True, **given.overrides)
    except Exception as error:  # the hub's validation errors have no narrower base
        raise ValueError(f"cannot read the {what} of '{repository.name}': {one_line(error)}") from error
    if names := [name for name in given.overrides if name in unknown]:
        raise TypeError(
            f"{', '.join(names)} is neither a keyword of flashcomm.from_pretrained "
            f"nor a setting of {type(config).__name__}"
        )
    if given.trust_remote_code and getattr(config, "auto_map", None):
        raise ValueError(
            f"'{repository.name}' brings code of its own, which flashcomm does not run; "
            "leave out trust_remote_code to get transformers' classes"
        )
    config.name_or_path = repository.name
    return config


def _check_sizes(settings: dict[str, Any], where: str, is_text: bool = True) -> None:
    """Of a tower's sizes only the upper limits are checked, since a part that is unused may have any."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _check_sizes(value, f"{where}{name}.", name == "text_config")
        elif name in _LIMITS and isinstance(value, int):
            least, most = _LIMITS[name]
            if value > most or (is_text and value < least):
                raise ValueError(f"{where}{name}={value}, but that must be from {least} to {most}; correct it")


def generation_config(repository: Repository, given: Keywords, settings: dict[str, Any] | None = None) -> Any:
    """From `settings`, or generation_config.json, or if that is absent or unreadable, config.json."""
    from transformers import GenerationConfig

    if given.generation_config is not None:
        return copy.deepcopy(given.generation_config)
    known = GenerationConfig()
    overrides = {name: value for name, value in given.overrides.items() if hasattr(known, name)}
    if settings is not None:
        return GenerationConfig.from_model_config(settings | overrides)
    if file := repository.find("generation_config.json"):
        try:
            settings = read_json(file)
        except ValueError as error:
            warnings.warn(f"{error}; the generation settings come from config.json", stacklevel=2)
        else:
            return GenerationConfig.from_dict(settings | overrides)
    return GenerationConfig.from_model_config(read_json(repository.require("config.json")) | overrides)
