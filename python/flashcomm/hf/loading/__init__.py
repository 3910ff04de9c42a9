"""`from_pretrained`: a parallel model straight from a checkpoint, of which each rank reads only its share."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flashcomm import _ops
from flashcomm._group import GroupInfo, GroupLike, current_device, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.hf.deal_anew import follow_saved_shares
from flashcomm.hf.families import check_supported
from flashcomm.hf.loading.checkpoint import open_checkpoint
from flashcomm.hf.loading.disk import reading_no_further
from flashcomm.hf.loading.formats import Format, take_format
from flashcomm.hf.loading.keywords import Keywords, sort_keywords
from flashcomm.hf.loading.lora import Adapter
from flashcomm.hf.loading.quantized import fit_to_quantized
from flashcomm.hf.loading.reader import CheckpointReader
from flashcomm.hf.loading.repository import Repository, locate, locate_gguf
from flashcomm.hf.loading.settings import generation_config, model_config
from flashcomm.hf.loading.skeletons import fitting_skeleton, skeletons, warn_of_unused
from flashcomm.hf.plan import Plan
from flashcomm.hf.prequantized import StoredReader, input_form
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.shares import Hosts, by_speed, weight_bytes, within_memory, without_weights
from flashcomm.hf.split_model import check_ranks_agree, check_same_model, shard_model
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.reader import Reader
from flashcomm.ranks import must_start_ranks
from flashcomm.ranks.on_ranks import Peers, offer_on_ranks


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: GroupLike = None,
    config: Config | None = None,
    *,
    tp: int | str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    plan: Plan | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Any:
    """Loads a transformers model from safetensors or GGUF, sharded over a group. All ranks of the group must call it.

    The model is of the class that the checkpoint names. If one rank cannot load it, all raise.
    `model.on_ranks(function, *args)` calls `function(that rank's model, *args)` on every rank, and returns the results.

    Args:
        name_or_path: A model or a LoRA adapter, on the Hugging Face hub or in a folder; or a GGUF file.
        group: A process group or 1-D device mesh; the default is the world.
        config: The default is `Config.from_env()`.
        tp: The number of ranks, in place of `group`. Unless this process is one of that many already, it starts
            them itself, and the model is used like any other: by this process alone. `"auto"` takes a rank for each
            NUMA node or accelerator, or the ranks that this process is one of.
        dtype: float32, bfloat16 or float16; the default is the checkpoint's.
        device: The default is the current device of an HCCL or NCCL group, and otherwise the CPU.
        plan: Entries that add to the model's own plan, or override it, as for `parallelize`.
        adapter: A LoRA adapter to merge into the weights, in place of any that lies beside them.
        **keywords: transformers' `revision`, `token`, `cache_dir`, `local_files_only`, `subfolder`, `gguf_file`,
            `attn_implementation`, `torch_dtype` and so on, and values that override the model's config.
    """
    config, keywords = config_or_default(config), keywords | {"dtype": dtype, "plan": plan, "adapter": adapter}
    load = partial(_load, name_or_path, config=config, **keywords)
    if not must_start_ranks(tp, group, device or "cpu"):
        model = load(group=group, device=device)
        offer_on_ranks(model, Peers(group_info(group)))
        return model
    import_transformers()
    from flashcomm.ranks.caller import load_on_new_ranks

    if config.graph == "on":
        logging.getLogger("flashcomm").warning(
            "generate decodes eagerly, and not as a graph: it runs in this process, which is not a rank; "
            "call it inside model.on_ranks or flashcomm.launch"
        )
    return load_on_new_ranks(load, lambda: open_pretrained(name_or_path, **keywords)[0], tp, device or "cpu")


def _load(
    name_or_path: str | os.PathLike[str],
    group: GroupLike,
    config: Config,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
    plan: Plan | None,
    adapter: str | os.PathLike[str] | None,
    **keywords: Any,
) -> Any:
    tp = group_info(group)
    target = current_device(device or tp.device_type)
    check_ranks_agree(tp, config)
    opening = partial(open_pretrained, name_or_path, dtype, device=target, adapter=adapter, plan=plan, **keywords)
    model, reader = _on_all_ranks_or_none(opening, tp)
    hosts = Hosts.of(tp) if tp.device_type == target.type == "cpu" else None
    skeleton = without_weights(model) if hosts and hosts.deal_by_measure(config) else None

    def need(config: Config) -> int:
        shard_model(trial := without_weights(model), Splitter(tp, config, Reader()), plan)
        return weight_bytes(trial)

    def need_together(config: Config) -> int:
        return _on_all_ranks_or_none(partial(need, config), tp)

    if hosts:
        config = within_memory(
            by_speed(config, tp, hosts), skeleton is not None, tp, hosts, weight_bytes(model), need_together
        )

    def load() -> Any:
        splitter, samples = Splitter(tp, config, reader), reader.samples() if tp.size > 1 else {}
        samples |= {f"the input of {name}": form for name, each in model.named_modules() if (form := input_form(each))}
        shard_model(model, splitter, plan)
        whole = {name for name, tensor in model.state_dict().items() if tensor.is_meta}
        reader.fill(model)
        return splitter, {name: value for name, value in model.state_dict().items() if name in whole} | samples

    with reading_no_further(bool(hosts and hosts.are_several)):
        splitter, compared = _on_all_ranks_or_none(load, tp)
    check_same_model(model, tp, compared)
    splitter.complete_biases()
    if skeleton is not None:
        follow_saved_shares(model, skeleton, config, partial(shard_model, plan=plan))
    return model


def open_pretrained(
    name_or_path: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    *,
    device: torch.device | str = "cpu",
    **keywords: Any,
) -> tuple[Any, CheckpointReader]:
    """The model on the meta device, and a reader that is known to have all of its weights."""
    given, repository, adapter, format, hf_config = _resolve(name_or_path, dtype=dtype, **keywords)
    lora = Adapter(adapter) if adapter else None  # it may be refused, so it comes before the larger download
    checkpoint = format.open(hf_config) if format else open_checkpoint(repository, hf_config)
    model, weights = fitting_skeleton(hf_config, given.dtype, checkpoint)
    if format:
        fit_to_quantized(model, weights, checkpoint, format)
    warn_of_unused(model, weights, checkpoint)
    if model.can_generate():
        model.generation_config = generation_config(repository, given, format.settings if format else None)
    if lora:
        lora.merge_into(weights, model)
    return model, CheckpointReader(model, weights.tensors, torch.device(device))


def skeleton(name_or_path: str | os.PathLike[str], dtype: torch.dtype | str | None = None, **keywords: Any) -> Any:
    """The model that the config describes, on the meta device. Downloads no weights, unless they are quantised.

    Then their headers say which layers are.
    """
    given, _, _, format, hf_config = _resolve(name_or_path, dtype=dtype, **keywords)
    if format:
        return open_pretrained(name_or_path, dtype, **keywords)[0]
    return next(skeletons(hf_config, given.dtype, torch.float32))


def load_unsharded(
    name_or_path: str | os.PathLike[str], dtype: torch.dtype | str | None = None, **keywords: Any
) -> Any:
    """The whole model on the CPU, for a quantised checkpoint, which transformers may not read."""
    model, reader = open_pretrained(name_or_path, dtype, **keywords)
    StoredReader(reader, torch.empty(0, dtype=model.dtype, device="cpu")).read_whole(model)
    reader.fill(model)
    return model


def load_tokenizer(name_or_path: str | os.PathLike[str], *, gguf_file: str | None = None, **keywords: Any) -> Any:
    """A model's transformers tokenizer. A GGUF's has the file's own added tokens, and adds BOS as llama.cpp does.

    `keywords` are the hub's, such as `revision`.
    """
    transformers = import_transformers()
    if found := locate_gguf(name_or_path, gguf_file, keywords):
        from flashcomm.hf.loading.formats.gguf.file import Header
        from flashcomm.hf.loading.formats.gguf.tokenizer import tokenizer_of

        return tokenizer_of(Header(*found))
    return transformers.AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **keywords)


def is_quantized(name_or_path: str | os.PathLike[str], **keywords: Any) -> bool:
    """Downloads no weights."""
    *_, format, _ = _resolve(name_or_path, **keywords)
    return format is not None


def read_config(name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
    """The transformers config of a supported model. Downloads no weights."""
    *_, hf_config = _resolve(name_or_path, **keywords)
    return hf_config


def download(name_or_path: str | os.PathLike[str], **keywords: Any) -> Path:
    """Fetches what `from_pretrained` would, and returns a path that it can load in place of the name."""
    given, repository, adapter, format, hf_config = _resolve(name_or_path, **keywords)
    if adapter:
        Adapter(adapter)
    if format:
        format.open(hf_config)
    else:
        open_checkpoint(repository, hf_config)
    if format and format.file:
        return format.file
    repository.find("generation_config.json")
    return (adapter if adapter and not given.adapter else repository).folder


def _resolve(
    name_or_path: str | os.PathLike[str], *, plan: Plan | None = None, **keywords: Any
) -> tuple[Keywords, Repository, Repository | None, Format | None, Any]:
    """The sorted keywords, where the model and its adapter are, its format if it is quantised, and its config."""
    import_transformers()
    given = sort_keywords(keywords)
    format: Format | None
    if found := locate_gguf(name_or_path, given.gguf_file, given.hub):
        from flashcomm.hf.loading.formats.gguf import Gguf  # and with it the gguf package

        repository, adapter, format = found[0], Repository(given.adapter) if given.adapter else None, Gguf(*found)
        hf_config = model_config(repository, given, format.settings)
    else:
        repository, adapter = locate(name_or_path, given.adapter, given.hub)
        hf_config = model_config(repository, given)
        format = take_format(repository, hf_config)
    if format and adapter:
        raise ValueError(
            f"flashcomm cannot merge the adapter '{adapter.name}' into '{repository.name}', which is quantised "
            "or a GGUF; merge it into the unquantised model, and quantise that"
        )
    check_supported(hf_config, f"'{repository.name}'", has_plan=plan is not None)
    return given, repository, adapter, format, hf_config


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
