"""A tiny random model of any causal type, made by shrinking the type's default config."""

import dataclasses

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tiny_models import PLAIN_EXPERTS, VOCAB, randomize

LAYERS = 4


def each(value, *names):
    return dict.fromkeys(names, value)


# Two ranks split a group of these heads, and neither the vocabulary nor the experts divide.
SIZES = {
    **each(VOCAB, "vocab_size", "vocab_size_per_layer_input"),
    **each(96, "hidden_size", "n_embd"),
    **each(LAYERS, "num_hidden_layers", "n_layer", "num_layers"),
    **each(6, "num_attention_heads", "n_head", "swa_num_attention_heads"),
    **each(3, "num_key_value_heads", "swa_num_key_value_heads"),
    **each(16, "head_dim", "global_head_dim", "v_head_dim", "swa_head_dim"),
    **each(38, "intermediate_size", "n_inner", "intermediate_size_mlp", "ffn_hidden_size", "dense_intermediate_size"),
    **{"hc_lowrank": 8, "o_lora_rank": 8, "o_groups": 2, "mamba_num_heads": 12, "mamba_head_dim": 8, "n_groups": 1},
    **{"ssm_state_size": 4, "chunk_size": 4, "zero_expert_num": 2, "mamba_dt_rank": 4},
    **each(14, "moe_intermediate_size", "expert_ffn_hidden_size", "shared_intermediate_size"),
    **each(
        10, "shared_expert_intermediate_size", "shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"
    ),
    **each(5, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    **each(2, "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"),
    **each(1, "n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"),
    **each(12, "q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input"),
    **each(
        8,
        "qk_rope_head_dim",
        "qk_nope_head_dim",
        "linear_head_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "rotary_dim",
    ),
    **{"linear_num_heads": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 6, "sliding_window": 4},
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4},
    "indexer_compress_ratio": 2,
    **{"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4},
    **{
        "mamba_n_heads": 12,
        "mamba_d_ssm": 192,
        "mamba_d_head": 16,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
        "mamba_n_groups": 1,
    },
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
LATENT_ATTENTION = {"num_key_value_heads": 6, "head_dim": 8}
ROPE = {"rope_type": "default", "rope_theta": 1e4}

# What the shrinking gets wrong.
FIXES = {
    "cohere_compass": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 2, 2]}}},
    "diffllama": {"num_key_value_heads": 2},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots3_note": {"per_layer_config": {}, "head_dim": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "gemma3n": {"num_kv_shared_layers": 2, "laurel_rank": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 1]}
    | {"mlp_only_intermediate_size": 38},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_attention_heads": 12},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        "audio_config": {"num_blocks": 1, "num_attention_heads": 2}
        | each(16, "hidden_size", "intermediate_size", "ext_pw_out_channel", "depthwise_separable_out_channel")
        | {"nemo_conv_channels": 16},
    },
    **each({"d_rel": 4, "rel_extent": 16, "unpadded_vocab_size": VOCAB}, "inkling", "inkling2", "inkling2_loop"),
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# For the multimodal types whose causal model holds more than the text model.
TOWERS = {
    "gemma3": {"vision_config": TOWER},
    "gemma4": {"vision_config": None, "audio_config": None},
    "got_ocr2": {"vision_config": TOWER | {"output_channels": 8, "mlp_dim": 16, "image_size": 64}},
    "moss_transcribe_diarize": {"audio_config": TOWER},
}


def types_with_a_plan():
    def has_plan(model_type):
        config = transformers.CONFIG_MAPPING[model_type]
        try:
            return bool(config().get_text_config(decoder=True).base_model_tp_plan)
        except Exception:  # it has no default, so it has no default text config either
            return bool(config.base_model_tp_plan)

    return sorted(filter(has_plan, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def shrunk_text_config(default, **overrides):
    fields = {field.name for field in dataclasses.fields(default)}
    sizes = SIZES | (LATENT_ATTENTION if "kv_lora_rank" in fields else {})
    settings = {name: size for name, size in sizes.items() if name in fields}
    for name in fields - settings.keys():  # a list with an entry for each layer keeps each of its kinds
        value = getattr(default, name, None)
        if isinstance(value, (list, tuple)) and len(value) == default.num_hidden_layers > LAYERS:
            settings[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
    fixes = FIXES.get(default.model_type.removesuffix("_text"), {})
    return type(default)(**settings | fixes | overrides)


def any_model(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    config = shrunk_text_config(default.get_text_config(decoder=True))
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    if type(config) is not type(default) and isinstance(default, kind.config_class):
        config = type(default)(text_config=config.to_dict(), **TOWERS.get(model_type, {}))
    return randomize(kind._from_config(config, **PLAIN_EXPERTS), scale=0.1)
