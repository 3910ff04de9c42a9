"""`from_pretrained`: a parallel model straight from a checkpoint, of which each rank reads only its share."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from flashcomm import _ops
from flashcomm._group import GroupLike, GroupInfo, current_device, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.layers.base import frozen
from flashcomm.models.families import family_of
from flashcomm.models.plan import DTYPES, check_ranks_agree, shard_model
from flashcomm.models.sharder import Sharder

if TYPE_CHECKING:
    from flashcomm.models.checkpoint import Checkpoint


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: GroupLike = None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> Any:
    """Loads a transformers model from safetensors, sharded over a group. All ranks of the group must call it.

    The model is of the class that the checkpoint names. If one rank cannot load it, all raise.

    Args:
        name_or_path: A model on the Hugging Face hub, or a folder.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
        dtype: float32, bfloat16 or float16; the default is the checkpoint's.
        device: The default is the current device of an HCCL or NCCL group, and otherwise the CPU.
    """
    tp, config = group_info(group), config_or_default(config)
    target, wanted = current_device(device or tp.device_type), _parse_dtype(dtype)
    check_ranks_agree(tp, config)
    return _on_all_ranks_or_none(lambda: _load(name_or_path, tp, config, wanted, target), tp)


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name in ("none", "auto"):
        return None
    if getattr(torch, name, None) not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be float32, bfloat16 or float16")
    return getattr(torch, name)


def _on_all_ranks_or_none(work: Callable[[], Any], tp: GroupInfo) -> Any:
    try:
        result = work()
    except Exception as error:
        _ops.share_text(str(error).strip() or type(error).__name__, tp)
        raise
    for rank, message in enumerate(_ops.share_text("", tp)):
        if message:
            raise RuntimeError(f"rank {rank} could not load the model: {message}")
    return result


def _load(
    name_or_path: str | os.PathLike[str],
    tp: GroupInfo,
    config: Config,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Any:
    hf_config = read_config(name_or_path)
    from flashcomm.models.checkpoint import Checkpoint, CheckpointReader

    checkpoint = Checkpoint(download(name_or_path))
    model = _skeleton(hf_config, checkpoint, dtype)
    reader = CheckpointReader(checkpoint, model, device)
    shard_model(model, Sharder(tp, config, reader))
    for module in model.modules():
        for name, whole in list(module.named_parameters(recurse=False)):
            if whole.is_meta:
                setattr(module, name, frozen(reader.take(whole)))
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):  # rotary frequencies, which are not stored
            model._init_weights(module.to_empty(device="cpu", recurse=False))
            module.to(device)
    return model


def _skeleton(hf_config: Any, checkpoint: "Checkpoint", dtype: torch.dtype | None) -> Any:
    """The model, with no memory behind its weights."""
    transformers = import_transformers()
    dtype = dtype or hf_config.dtype or hf_config.get_text_config().dtype or checkpoint.dtype()
    named = getattr(transformers, next(iter(hf_config.architectures or []), ""), None)
    if not isinstance(hf_config, getattr(named, "config_class", None) or ()):
        named, hf_config = None, hf_config.get_text_config()
    configs = hf_config, hf_config.get_text_config()
    tied = any(getattr(each, "tie_word_embeddings", False) for each in configs) and not checkpoint.holds_own_head()
    for each in configs:
        each.tie_word_embeddings = tied
    with torch.device("meta"):
        model = (named._from_config if named else transformers.AutoModelForCausalLM.from_config)(hf_config, dtype=dtype)
    if model.can_generate() and (checkpoint.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    return model.eval()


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
    except Exception as error:  # the hub's validation errors have no narrower base
        cause = " ".join(str(error).split()).partition(" If ")[0]
        if isinstance(error, OSError) and not Path(name).is_dir():
            raise FileNotFoundError(f"'{name}' is neither a folder nor a model that the hub serves: {cause}") from error
        raise ValueError(f"cannot read the config.json of '{name}': {cause}") from error
    family_of(hf_config, f"'{name}'")
    return hf_config


def download(name_or_path: str | os.PathLike[str]) -> Path:
    """The folder that holds the model's weights. The hub's cache is locked, so ranks never fetch a file twice."""
    folder = Path(name_or_path).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(str(name_or_path), allow_patterns=[*patterns, "quant_model_description.json"]))
