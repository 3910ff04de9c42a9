"""Reads a model's config and its generation settings, from wherever transformers would."""

import copy
import warnings
from typing import Any

from flashcomm.hf.loading.keywords import Keywords
from flashcomm.hf.loading.repository import Repository, one_line, read_json


def model_config(repository: Repository, given: Keywords) -> Any:
    from transformers import AutoConfig

    folder = repository.require("config.json").parent
    try:
        config, unknown = AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **given.overrides
        )
    except Exception as error:  # the hub's validation errors have no narrower base
        raise ValueError(f"cannot read the config.json of '{repository.name}': {one_line(error)}") from error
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


def generation_config(repository: Repository, given: Keywords) -> Any:
    """The settings in generation_config.json, or if that is absent or unreadable, those in config.json."""
    from transformers import GenerationConfig

    if given.generation_config is not None:
        return copy.deepcopy(given.generation_config)
    known = GenerationConfig()
    overrides = {name: value for name, value in given.overrides.items() if hasattr(known, name)}
    if file := repository.find("generation_config.json"):
        try:
            settings = read_json(file)
        except ValueError as error:
            warnings.warn(f"{error}; the generation settings come from config.json", stacklevel=2)
        else:
            return GenerationConfig.from_dict(settings | overrides)
    return GenerationConfig.from_model_config(read_json(repository.require("config.json")) | overrides)
