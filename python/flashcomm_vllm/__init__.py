"""The entry point of flashcomm's vLLM plug-in.

Every process of every vLLM beside flashcomm imports this. It stands outside the package `flashcomm`, whose import loads
torch's extension and registers the ops.
"""

import logging
import os


def register() -> None:
    """Hands over to the plug-in, unless `FLASHCOMM_VLLM` is off."""
    if os.environ.get("FLASHCOMM_VLLM", "").strip(" \t\r\n\ufeff\u00a0\"'").lower() in ("", "0", "off", "false", "no"):
        return
    try:
        from flashcomm.integrations import vllm
    except ImportError as error:  # as after an upgrade of torch
        logging.getLogger("vllm.flashcomm").error("flashcomm leaves vLLM as it is: %s", error)
    else:
        vllm.register()
