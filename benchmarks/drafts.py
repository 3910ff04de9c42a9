"""What drafted tokens gain across hosts, on real weights, for a prompt that edits a text and for one that does not.

HF_HUB_OFFLINE=1 RATE=1gbit benchmarks/two_hosts.sh benchmarks/drafts.py

The hosts reach no network, so download both models first.
"""

import statistics
from typing import Any

import torch.distributed as dist

import flashcomm
from flashcomm.cli.answer import Answerer

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The town library opens at nine in the morning and closes at six in the evening. Visitors can borow up to five "
    "books at a time, and must bring them back within three weeks. The reading room on the second floor is reserved "
    "for quiet study, and children have there own corner near the entrance."
)
PROMPTS = {
    "an edit": f"Repeat this text word for word, but correct its spelling:\n\n{TEXT}",
    "a question": "Explain why the sky is blue.",
}
ROUNDS, NEW_TOKENS = 3, 60


def measure() -> None:
    tokenizer, model = flashcomm.load_tokenizer(MODEL), flashcomm.from_pretrained(MODEL)
    plain, drafting = Answerer(model), Answerer(model, flashcomm.from_pretrained(DRAFT))
    variants: dict[str, tuple[Answerer, dict[str, Any]]] = {
        "no draft": (plain, {}),
        "prompt lookup": (plain, {"prompt_lookup_num_tokens": 5}),
        "a draft model": (drafting, {}),
    }
    for title, prompt in PROMPTS.items():
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        seconds: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(ROUNDS):
            for name, (answerer, options) in variants.items():
                reply = answerer.answer(ids, {"do_sample": False, "max_new_tokens": NEW_TOKENS, **options})
                seconds[name].append(reply.clock.per_token)
        for name, times in seconds.items() if dist.get_rank() == 0 else ():
            gain = statistics.median(base / own for base, own in zip(seconds["no draft"], times, strict=True))
            print(f"{title:<12}{name:<15}{statistics.median(times) * 1e3:6.1f} ms a token, {gain:.2f} times as fast")


if __name__ == "__main__":
    flashcomm.launch(measure)
