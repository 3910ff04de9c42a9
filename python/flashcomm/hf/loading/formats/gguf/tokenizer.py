"""The tokenizer that a GGUF holds: the one that transformers builds, corrected where llama.cpp's differs from it."""

import json
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from flashcomm.hf.loading.formats.gguf.config import end_tokens
from flashcomm.hf.loading.formats.gguf.file import Header

_CONTROL, _USER_DEFINED = 3, 4
# These pre-tokenizers take a word of the vocabulary whole, whatever the merges say, and add BOS unless told not to.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "midm-2.0", "tekken")


def tokenizer_of(header: Header) -> Any:
    metadata, file = header.metadata, header.file
    try:  # with no `tokenizer_file`, it would take a tokenizer.json that lies beside the file
        tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name, tokenizer_file="")
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"'{file}' has no tokenizer that transformers reads: {error}") from error
    tokens, kinds = metadata["tokenizer.ggml.tokens"], np.asarray(metadata.get("tokenizer.ggml.token_type", ()))
    if metadata.get("tokenizer.ggml.model") == "gpt2":
        named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "unknown", "padding")]
        added: Any = {*np.flatnonzero(np.isin(kinds, (_CONTROL, _USER_DEFINED))).tolist(), *named} - {None}
        if lost := {i: tokens[i] for i in sorted(added) if tokenizer.backend_tokenizer.token_to_id(tokens[i]) != i}:
            tokenizer = _with_own_spelling(tokenizer, lost, len(tokens))
            special = {i: i >= len(kinds) or bool(kinds[i] != _USER_DEFINED) for i in lost}
            tokenizer.add_tokens([AddedToken(lost[i], normalized=False, special=special[i]) for i in lost])
    tokenizer.add_tokens([AddedToken(tokens[i], normalized=False, special=True) for i in end_tokens(tokens)])
    if metadata.get("tokenizer.ggml.pre") in _LIKE_LLAMA3:
        tokenizer.backend_tokenizer.model.ignore_merges = True
        tokenizer.add_bos_token = bool(metadata.get("tokenizer.ggml.add_bos_token", True))
    return tokenizer


def _with_own_spelling(tokenizer: Any, lost: dict[int, str], size: int) -> Any:
    """transformers respells an added token that is not ASCII, as DeepSeek's are, and then gives its text a new id."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["model"]["vocab"] = {lost.get(i, text): i for text, i in state["model"]["vocab"].items()}
    state["added_tokens"] = [each for each in state["added_tokens"] if each["id"] < size]
    names = ("bos_token", "eos_token", "unk_token", "pad_token", "add_bos_token", "add_eos_token", "chat_template")
    settings = {name: getattr(tokenizer, name) for name in names}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(state)), **settings)
