"""The model types that the tests compare with their unsharded selves. Any other loads with FC1 off and a warning."""

_NAMES = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam codegen cohere cohere2 cohere2_moe
cohere_compass_text cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dots1 dots3_note
dots3_note_text emu3 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 flex_olmo flint gemma gemma2 gemma3
gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite
glm_moe_dsa got_ocr2 gpt2 gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling2_loop_text
inkling2_text inkling_text internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2
lfm2_moe lfm3 llama llama4 llama4_text longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
minimax_m3_vl_text ministral ministral3 mistral mixtral moss_transcribe_diarize nanochat nemotron nemotron_h olmo
olmo2 olmo3 olmo_hybrid olmoe param2moe phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe
qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text
qwen3_vl_text qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text sarvam_mla sarvam_moe seed_oss
smollm3 solar_open starcoder2 vaultgemma youtu
"""
TESTED_TYPES = frozenset(_NAMES.split())
