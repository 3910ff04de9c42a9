"""Tensor parallelism for transformers models. transformers itself is imported only when one is loaded or run."""

from flashcomm.hf.loading import from_pretrained, load_tokenizer
from flashcomm.hf.split_model import parallelize

__all__ = ["from_pretrained", "load_tokenizer", "parallelize"]
