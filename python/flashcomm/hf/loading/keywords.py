"""Sorts the keywords of `from_pretrained` by who needs them, and refuses those that cannot be honoured."""

import os
from typing import Any, NamedTuple

import torch

from flashcomm.hf.outline import DTYPES

_HUB = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download", "proxies")
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "weights_only")  # loading is always frugal, and never unpickles
# Each is refused unless it is None or False.
_UNSUPPORTED = {
    ("device_map", "max_memory", "offload_folder", "offload_buffers"): "each rank holds its share on `device`",
    ("tp_plan", "tp_size", "device_mesh", "distributed_config"): "pass `group` and `plan`",
    ("quantization_config", "load_in_8bit", "load_in_4bit"): "pass Config(quantization='w8a8_dynamic') or 'int4'",
    ("adapter_kwargs", "adapter_name"): "pass `adapter`",
    ("state_dict", "variant", "key_mapping", "ignore_mismatched_sizes", "output_loading_info"): (
        "load the model with transformers, and call flashcomm.parallelize"
    ),
}


class Keywords(NamedTuple):
    dtype: torch.dtype | None
    adapter: str | os.PathLike[str] | None
    gguf_file: str | os.PathLike[str] | None
    generation_config: Any
    trust_remote_code: bool
    hub: dict[str, Any]
    overrides: dict[str, Any]  # all the rest, which the model's config must know


def sort_keywords(keywords: dict[str, Any]) -> Keywords:
    rest = {name: value for name, value in keywords.items() if name not in _WITHOUT_EFFECT}
    for names, advice in _UNSUPPORTED.items():
        for name in names:
            if (value := rest.pop(name, None)) is not None and value is not False:
                raise TypeError(f"flashcomm.from_pretrained does not take {name}; {advice}")
    if rest.pop("use_safetensors", None) is False:
        raise TypeError("use_safetensors is False, but flashcomm reads only safetensors")
    dtype, torch_dtype = _parse_dtype(rest.pop("dtype", None)), _parse_dtype(rest.pop("torch_dtype", None))
    return Keywords(
        dtype=dtype or torch_dtype,
        adapter=rest.pop("adapter", None),
        gguf_file=rest.pop("gguf_file", None),
        generation_config=rest.pop("generation_config", None),
        trust_remote_code=bool(rest.pop("trust_remote_code", False)),
        hub={name: value for name in _HUB if (value := rest.pop(name, None)) is not None},
        overrides=rest,
    )


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name in ("none", "auto"):
        return None
    if getattr(torch, name, None) not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be float32, bfloat16 or float16")
    return getattr(torch, name)
