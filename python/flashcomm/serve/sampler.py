"""One answer's own way of choosing tokens. It does not depend on which other answers share its steps."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from flashcomm.serve.fields import Sampling

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature may overflow
_FAR_APART = 0x9E3779B97F4A7C15  # or one seed's second choice would be the next seed's first


class Logprobs(NamedTuple):
    """Of the model's own logits, before any sampling setting."""

    chosen: float
    best: list[tuple[int, float]]


class Sampler:
    def __init__(self, settings: Sampling, seed_offset: int, top_logprobs: int | None) -> None:
        self._settings, self._top_logprobs = settings, top_logprobs
        self.logprobs: list[Logprobs] = []
        self._processors: list[Any] = []
        if (penalty := settings.repetition_penalty) not in (None, 1):
            self._processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty or 1)))
        self._generator = None
        if (temperature := settings.temperature or 0) < _GREEDY_BELOW:
            return
        self._generator = torch.Generator()
        seed = self._generator.seed() if settings.seed is None else settings.seed
        self._generator.manual_seed((seed + seed_offset * _FAR_APART) % (1 << 64))
        self._processors.append(transformers.TemperatureLogitsWarper(float(temperature)))
        if settings.top_k and settings.top_k > 0:
            self._processors.append(transformers.TopKLogitsWarper(settings.top_k))
        if settings.top_p is not None and settings.top_p < 1:
            self._processors.append(transformers.TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._processors.append(transformers.MinPLogitsWarper(settings.min_p))

    def choose(self, tokens: list[int], answered: int, logits: Tensor) -> int:
        """`tokens` are the prompt's, and then the `answered` that have been chosen."""
        settings, scores = self._settings, logits.to(torch.float32, copy=True)[None]
        if settings.logit_bias:
            scores[0, list(settings.logit_bias)] += torch.tensor(list(settings.logit_bias.values()))
        if answered and (settings.presence_penalty or settings.frequency_penalty):
            seen, counts = torch.tensor(tokens[-answered:]).unique(return_counts=True)
            scores[0, seen] -= settings.presence_penalty + settings.frequency_penalty * counts
        ids = torch.tensor([tokens]) if self._processors else None
        for processor in self._processors:
            scores = processor(ids, scores)
        if self._generator is None:
            token = int(scores.numpy().argmax())  # several times as fast as torch's
        else:
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
        if self._top_logprobs is not None:
            own = logits.float().log_softmax(-1).clamp_(min=-9999)  # JSON has no infinity
            values, best = own.topk(min(self._top_logprobs, len(own)))
            self.logprobs.append(Logprobs(float(own[token]), list(zip(best.tolist(), values.tolist(), strict=True))))
        return token
