"""The vLLM plug-in. vLLM calls `register` in each of its processes, through the `vllm.general_plugins` entry point."""

import os

from flashcomm.config import Config, normalize

__all__ = ["register"]


def register() -> None:
    """Makes vLLM use flashcomm if `FLASHCOMM_VLLM` is on, and does nothing otherwise."""
    text = os.environ.get("FLASHCOMM_VLLM", "")
    switch = normalize(text)
    if switch in ("", "off"):
        return
    if switch != "on":
        raise ValueError(f"FLASHCOMM_VLLM is {text!r}, but must be 1 (on, true, yes) or 0 (off, false, no)")

    from flashcomm.integrations.vllm._hooks import install

    install(Config.from_env())
