"""The features of vllm-ascend that flashcomm gives way to."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from flashcomm.integrations.vllm._decoders import Decoder


def engine_obstacle(vllm_config: Any) -> str | None:
    """Why no layer can be ours."""
    extras = vllm_config.additional_config if isinstance(vllm_config.additional_config, dict) else {}
    if extras.get("enable_sleep_mode_extra_cleanup") or (extras.get("rl_config") or {}).get("sleep_mode_extra_cleanup"):
        return "vllm-ascend replaces the process group after sleep"
    if current_platform.device_type != "npu":
        return None
    from vllm_ascend.utils import enable_sp

    if enable_sp(vllm_config):
        return "vllm-ascend's own sequence parallelism is on"
    if getattr(get_tp_group().device_communicator, "quantized_ar", None) is not None:
        return "vllm-ascend quantises its all-reduce"
    return None


def decoder_obstacle(decoder: Decoder, vllm_config: Any) -> str | None:
    """Why the decoder's layers cannot be ours.

    vllm-ascend has its own forward for Qwen3.5's layer, which calls a kernel in place of a norm before an int8 matmul.
    """
    if vllm_config.quant_config is not None and decoder.layers[0].forward.__module__.startswith("vllm_ascend."):
        return "vllm-ascend fuses this model's norms with quantisation"
    return None
