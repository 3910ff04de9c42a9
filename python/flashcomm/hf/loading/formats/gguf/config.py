"""The transformers config that a GGUF's metadata describes, read as llama.cpp reads it.

transformers has a reader of its own, but it drops settings that change the result, such as Llama 3's rotary factors.
"""

import math
from typing import Any

import numpy as np

from flashcomm.hf.loading.formats.gguf.file import FLOATS, Header, Strings

# Each architecture's model type. `llama` is also Mistral's, and with experts Mixtral's.
ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "granite", "gemma2")},
    **{"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
}
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# Settings that change nothing, or nothing at these values.
_HARMLESS = ("vocab_size", "pooling_type", "feed_forward_length", "rope.scaling.original_context_length")
_NEUTRAL = {"attention.causal": 1, "expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 0}
_NEUTRAL |= {"attention.sliding_window": 0, "rope.scaling.attn_factor": 1, "rope.scaling.factor": 1}
# A file names one end token, but a chat's turn may end with any of these.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_REQUIRED: Any = object()


def settings_of(header: Header) -> dict[str, Any]:
    """As a config.json would have them. It refuses an architecture or a setting that it does not know."""
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(
            f"'{header.file}' has the architecture {architecture!r}, which flashcomm does not read from GGUF; "
            f"it reads {', '.join(ARCHITECTURES)}"
        )
    try:
        return _Reading(header, architecture).settings()
    except (TypeError, ArithmeticError, IndexError) as error:
        raise ValueError(f"'{header.file}' is damaged: its settings do not fit together: {error}") from error


def end_tokens(tokens: Any) -> list[int]:
    """By their text, since some files do not mark them as control tokens."""
    return tokens.indices_of(_END_TOKENS) if isinstance(tokens, Strings) else []


class _Reading:
    """It takes each of the architecture's settings out as it uses it, so that none can be overlooked."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._architecture, prefix = header, architecture, f"{architecture}."
        self._left = {
            key.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self._layers = self._take("block_count") - self._take("nextn_predict_layers", 0)
        if not 0 < self._layers <= len(header.tensors):
            raise ValueError(f"'{header.file}' is damaged: it counts {self._layers} layers")
        self._hidden, self._heads = self._take("embedding_length"), self._take("attention.head_count")
        self._head_dim = self._take("attention.key_length", self._hidden // self._heads)
        self._context = self._take("context_length")

    def _take(self, key: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and key not in self._left:
            raise ValueError(f"'{self._header.file}' lacks the setting {self._architecture}.{key}")
        value = self._left.pop(key, default)
        if key.endswith(("freq_base", "freq_base_swa", "epsilon")) and not 0 < value < math.inf:
            raise ValueError(f"'{self._header.file}' is damaged: {self._architecture}.{key} is {value}")
        return value

    def settings(self) -> dict[str, Any]:
        tensors, architecture = self._header.tensors, self._architecture
        if "token_embd.weight" not in tensors:
            raise ValueError(f"'{self._header.file}' has no token_embd.weight, so it is not a whole model")
        settings = {
            "model_type": ARCHITECTURES[architecture],
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "num_hidden_layers": self._layers,
            "hidden_size": self._hidden,
            "intermediate_size": self._take("feed_forward_length", 0),
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._take("attention.head_count_kv", self._heads),
            "head_dim": self._head_dim,
            "max_position_embeddings": self._context,
            "rms_norm_eps": self._take("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in tensors,
            "dtype": self._dtype(),
            "rope_parameters": self._rotary(),
        } | self._special_tokens()
        if architecture.endswith("moe") or (architecture == "llama" and self._left.get("expert_count")):
            settings |= self._experts()
        if architecture.startswith("qwen35"):
            settings |= self._gated_delta(settings["rope_parameters"])
        elif architecture.startswith("gemma"):
            settings |= self._gemma(settings["rope_parameters"])
        elif architecture == "granite":
            settings |= self._granite()
        elif architecture == "phi3":
            settings["sliding_window"] = self._take("attention.sliding_window", 0) or None
            settings["original_max_position_embeddings"] = self._original_context()

        neutral = _NEUTRAL | dict.fromkeys(["attention.value_length", "rope.dimension_count"], self._head_dim)
        neutral["rope.scaling.finetuned"] = architecture == "granite" or self._left.get("rope.scaling.finetuned")
        for key, value in self._left.items():
            if key not in _HARMLESS and (key not in neutral or value != neutral[key]):
                raise self._refusal(key, value)
        return settings

    def _refusal(self, key: str, value: Any) -> ValueError:
        return ValueError(
            f"'{self._header.file}' sets {self._architecture}.{key} to {value!r:.80}, which flashcomm does not compute"
        )

    def _dtype(self) -> str:
        """That of the largest matrix. Beside packed weights float32 costs little, and keeps the norms as they are."""
        kinds = {stored.type.name for stored in self._header.tensors.values()}
        largest = max(self._header.tensors.values(), key=lambda stored: math.prod(stored.shape))
        return str(FLOATS[largest.type.name if kinds <= FLOATS.keys() else "F32"]).removeprefix("torch.")

    def _special_tokens(self) -> dict[str, Any]:
        metadata = self._header.metadata
        bos, pad, *ends = (
            metadata.get(f"tokenizer.ggml.{n}_token_id") for n in ("bos", "padding", "eos", "eot", "eom")
        )
        ends += end_tokens(metadata.get("tokenizer.ggml.tokens"))
        ends = [*dict.fromkeys(index for index in ends if index is not None)]
        vocabulary = range(self._header.tensors["token_embd.weight"].shape[0])
        return {
            "bos_token_id": bos,
            "pad_token_id": pad if pad is not None and int(pad) in vocabulary else None,
            "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        }

    def _original_context(self) -> int:
        return self._left.get("rope.scaling.original_context_length", self._context)

    def _rotary(self) -> dict[str, Any]:
        rotary = {"rope_type": "default", "rope_theta": self._take("rope.freq_base", 10000.0)}
        if self._architecture in ("phi3", "qwen35", "qwen35moe"):
            rotated = self._take("rope.dimension_count", self._head_dim)
            rotary["partial_rotary_factor"] = rotated / self._head_dim
            if int(self._head_dim * rotary["partial_rotary_factor"]) != rotated:
                raise self._refusal("rope.dimension_count", rotated)
        always, short, long = (
            (stored := self._header.tensors.get(name)) and stored.values(stored.rows(0, 1))[0].tolist()
            for name in ROTARY_TENSORS
        )
        kind = self._take("rope.scaling.type", "linear")
        if always or short or long:  # what each frequency is divided by, which is all that longrope does with these
            if kind == "yarn" or not (always or (short and long)):
                raise self._refusal("rope.scaling.type", kind)
            original = self._context if always else self._original_context()
            return rotary | {
                "rope_type": "longrope",
                "short_factor": always or short,
                "long_factor": always or long,
                "factor": self._context / original,
                "attention_factor": self._take("rope.scaling.attn_factor", 1.0),
                "original_max_position_embeddings": original,
            }
        factor = self._take("rope.scaling.factor", self._take("rope.scale_linear", 0.0)) or 1.0
        if kind not in ("none", "linear", "yarn"):
            raise self._refusal("rope.scaling.type", kind)
        if kind != "none" and factor != 1:
            rotary |= {"rope_type": kind, "factor": factor}
        if rotary["rope_type"] == "yarn":
            rotary["original_max_position_embeddings"] = self._original_context()
            rotary["beta_fast"] = self._take("rope.scaling.yarn_beta_fast", 32.0)
            rotary["beta_slow"] = self._take("rope.scaling.yarn_beta_slow", 1.0)
        return rotary

    def _experts(self) -> dict[str, Any]:
        count, settings = self._take("expert_count"), {"num_experts_per_tok": self._take("expert_used_count")}
        if self._architecture == "llama":
            return settings | {"model_type": "mixtral", "num_local_experts": count}
        settings |= {"num_experts": count, "moe_intermediate_size": self._take("expert_feed_forward_length")}
        if self._architecture == "qwen3moe":
            return settings | {"norm_topk_prob": True}
        return settings | {"shared_expert_intermediate_size": self._take("expert_shared_feed_forward_length")}

    def _gated_delta(self, rotary: dict[str, Any]) -> dict[str, Any]:
        heads, interval = self._take("ssm.time_step_rank"), self._take("full_attention_interval", 4)
        recurrent = self._take("attention.recurrent_layers", [(i + 1) % interval for i in range(self._layers)])
        return {
            "layer_types": ["linear_attention" if recurrent[i] else "full_attention" for i in range(self._layers)],
            "linear_conv_kernel_dim": self._take("ssm.conv_kernel"),
            "linear_key_head_dim": self._take("ssm.state_size"),
            "linear_num_key_heads": self._take("ssm.group_count"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": self._take("ssm.inner_size") // heads,
            "rope_parameters": rotary
            | {"mrope_section": self._take("rope.dimension_sections")[:3], "mrope_interleaved": True},
        }

    def _gemma(self, rotary: dict[str, Any]) -> dict[str, Any]:
        """No file says how the scores are scaled: llama.cpp knows the 27B models by their number of layers."""
        is_third = self._architecture == "gemma3"
        window = self._take("attention.sliding_window", 0 if is_third else 4096)
        pattern = self._take("attention.sliding_window_pattern", 6 if is_third else 2)
        slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(self._layers)]
        is_27b = self._layers == (62 if is_third else 46)
        settings = {
            "layer_types": [
                "sliding_attention" if window and slides[i] else "full_attention" for i in range(self._layers)
            ],
            "sliding_window": window or self._context,
            "query_pre_attn_scalar": self._hidden // self._heads if is_27b else self._head_dim,
            "final_logit_softcapping": self._take("final_logit_softcapping", 0.0 if is_third else 30.0) or None,
        }
        if not is_third:
            return settings | {"attn_logit_softcapping": self._take("attn_logit_softcapping", 50.0)}
        local = {"rope_type": "default", "rope_theta": self._take("rope.freq_base_swa", 10000.0)}
        return settings | {"rope_parameters": {"full_attention": rotary, "sliding_attention": local}}

    def _granite(self) -> dict[str, Any]:
        return {
            "attention_multiplier": self._take("attention.scale", 0.0) or self._head_dim**-0.5,
            "embedding_multiplier": self._take("embedding_scale", 0.0) or 1.0,
            "residual_multiplier": self._take("residual_scale", 0.0) or 1.0,
            "logits_scaling": self._take("logit_scale"),
        }
