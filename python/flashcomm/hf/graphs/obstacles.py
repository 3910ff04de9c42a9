"""What a graph cannot do. A replay runs no Python, so all that Python decides must be the same at every step."""

import os
from typing import Any

from transformers import GenerationMixin
from transformers.generation import GenerationMode

from flashcomm.config import normalize
from flashcomm.hf.graphs.device import device_obstacle
from flashcomm.hf.hooks import has_global_hook, has_hook
from flashcomm.hf.mixins import is_from_transformers

# Types whose step is known to keep its state in tensors. Phi-3 is not one: it may drop its cache between two steps.
MODEL_TYPES = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "granite", "olmo2"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "gemma2", "gemma3_text", "glm4", "glm4_moe"),
    *("deepseek_v3", "smollm3", "gpt2"),
}
CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers has renamed it
_PROMPT_KEYWORDS = {
    *("inputs_embeds", "mm_token_type_ids", "mm_encoder_outputs"),
    *("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"),
}
_STEP_KEYWORDS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache"}
_LOOP_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def model_obstacle(model: Any) -> str:
    """Why no step of this model can be captured for now; or nothing."""
    if reason := device_obstacle(model.device):
        return reason
    if normalize(os.environ.get("FLASHCOMM_CHECK", "")) == "on":
        return "FLASHCOMM_CHECK compares every call on the host"
    if model.config.model_type not in MODEL_TYPES or not is_from_transformers(model):
        return f"capture has not been tested on {type(model).__name__}"
    if (implementation := model.config._attn_implementation) not in ("sdpa", "eager"):
        return f"the attention implementation is {implementation}, not sdpa or eager"
    if type(model)._sample is not GenerationMixin._sample or any(name in vars(model) for name in _LOOP_METHODS):
        return "the model has a decoding loop of its own"
    if has_global_hook():
        return "there is a global module hook"
    for name, module in model.named_modules():
        if has_hook(module):
            return f"{name or 'the model'} has a hook"
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"{name or 'the model'} has been patched or compiled"
    return ""


def call_obstacle(generation_config: Any, model_kwargs: dict[str, Any], mode: GenerationMode) -> str:
    """Why the steps of one `generate` call cannot be captured; or nothing."""
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"it uses {mode.value.replace('_', ' ')}"
    if generation_config.is_assistant:
        return "the model drafts for another"
    if generation_config.use_cache is False:
        return "use_cache is off"
    if generation_config.cache_implementation not in (None, "dynamic", "static"):
        return f"the cache implementation is {generation_config.cache_implementation}"
    if any(model_kwargs.get(keyword) is not None for keyword in CACHE_KEYWORDS):
        return "it was given a cache"
    for keyword, value in model_kwargs.items():
        if keyword not in _PROMPT_KEYWORDS | _STEP_KEYWORDS and value is not None and value is not False:
            return f"it was given {keyword}"
    return ""
