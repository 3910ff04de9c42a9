"""`default_executor.py MODEL RESULTS`: generates with vLLM's own processes, and saves the tokens and the ops."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path

from engines import PROMPTS, SETTINGS, collectives, greedy, register_models


class Profiled:
    """Methods that vLLM adds to its workers."""

    def start_counting(self):
        self.counting = contextlib.ExitStack()
        self.counted = self.counting.enter_context(collectives())

    def stop_counting(self):
        self.counting.close()
        return dict(Counter(self.counted))


def main(model, results):
    from vllm import LLM

    register_models()
    llm = LLM(model, enforce_eager=True, worker_extension_cls="default_executor.Profiled", **SETTINGS)
    llm.collective_rpc("start_counting")
    tokens = greedy(llm, PROMPTS[:1])  # of several, the engine may begin one before the next arrives
    Path(results).write_text(json.dumps([tokens, llm.collective_rpc("stop_counting")]))


if __name__ == "__main__":
    main(*sys.argv[1:])
