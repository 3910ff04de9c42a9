"""`from_pretrained`: a parallel model straight from a checkpoint."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from flashcomm._group import GroupLike, current_device, member_of
from flashcomm.config import Config, config_or_default
from flashcomm.models.families import family_of
from flashcomm.models.plan import parallelize


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: GroupLike = None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> Any:
    """Loads a transformers language model, sharded over a group. All ranks of the group must call it.

    Args:
        name_or_path: A model on the Hugging Face hub, or a folder.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
        dtype: float32, bfloat16 or float16; the default is the checkpoint's.
        device: The default is the current device of an HCCL or NCCL group, and otherwise the CPU.
    """
    member, config = member_of(group), config_or_default(config)
    hf_config = read_config(name_or_path)
    loader = import_transformers().AutoModelForCausalLM
    model = loader.from_pretrained(download(name_or_path), config=hf_config, dtype=dtype or "auto")
    return parallelize(model, group, config).to(current_device(device or member.device_type))


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("models need transformers: install flashcomm with its [models] extra") from error
    return transformers


def read_config(name_or_path: str | os.PathLike[str]) -> Any:
    """The transformers config of a supported model. Downloads no weights."""
    name = os.path.expanduser(name_or_path)
    transformers = import_transformers()
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"the folder '{name}' has no config.json")
    try:
        hf_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).is_dir():
            raise
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"'{name}' is neither a folder nor a model that the hub serves: {cause}") from error
    family_of(hf_config, f"'{name}'")
    return hf_config


def download(name_or_path: str | os.PathLike[str]) -> Path:
    """The folder that holds the model's weights. The hub's cache is locked, so ranks never fetch a file twice."""
    folder = Path(name_or_path).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(str(name_or_path), allow_patterns=patterns))
