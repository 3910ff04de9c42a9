"""The vLLM plug-in. vLLM calls `register` in each of its processes, through `flashcomm_vllm`."""

import logging
import os

from flashcomm.config import Config, normalize

__all__ = ["register"]

_RELEASES = ("0.32", "0.35")  # those whose source the hooks and the models have been checked against


def register() -> None:
    """Makes vLLM use flashcomm if `FLASHCOMM_VLLM` is on, and does nothing otherwise."""
    text = os.environ.get("FLASHCOMM_VLLM", "")
    switch = normalize(text)
    if switch in ("", "off"):
        return
    if switch != "on":
        raise ValueError(f"FLASHCOMM_VLLM is {text!r}, but must be 1 (on, true, yes) or 0 (off, false, no)")

    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in _RELEASES:
        logging.getLogger("vllm.flashcomm").warning(
            "flashcomm leaves vLLM %s as it is: it knows only releases %s", vllm.__version__, " and ".join(_RELEASES)
        )
        return

    from flashcomm.integrations.vllm._hooks import install

    install(Config.from_env())
