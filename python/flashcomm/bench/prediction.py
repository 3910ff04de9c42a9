"""Predicts what more hosts would buy, from this machine's speed and a link's. docs/hosts.md has the method."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flashcomm import _huge_pages, _ops
from flashcomm._group import group_info
from flashcomm.layers.local import LocalLinear
from flashcomm.quantization import Held, Scheme

# What every rank repeats in a decode step: transformers' loop, and each layer's norms and attention.
_STEP_SECONDS, _LAYER_SECONDS = 1.0e-3, 50e-6
_BESIDE_MATMULS = 1.05  # a prefill's norms and activations
_UNHIDDEN = 0.2  # of the shorter of sending and computing, when a prefill overlaps them
PAYLOAD = 0.94  # of Ethernet's rate; the rest is its headers and TCP's
_SKEW = 1.06  # at each sum, all wait for whichever rank has been slowest
_MATRIX, _LARGER_THAN_CACHES = (4096, 2048), 192 << 20


class Link(NamedTuple):
    rate: float  # bytes a second, each way
    latency: float  # of an exchange that carries nothing
    burst: float = 0  # the bytes that a shaped link lets through at once, after a pause

    def seconds(self, size: float, pause: float) -> float:
        return self.latency + max(size - min(self.burst, pause * self.rate), 0) / self.rate


class Machine(NamedTuple):
    bytes_per_second: float  # of weights, by one token
    products_per_second: float  # by many


class Work(NamedTuple):
    """One token's, in the whole model."""

    bytes: float  # of weights
    products: float  # in the layers
    layers: int
    sums: int
    sum_bytes: float
    logit_bytes: int
    attention_width: int  # of all query heads

    @classmethod
    def of(cls, whole: Any, held_bytes: int, sums: int) -> "Work":
        """`held_bytes` are those of all its weights, in the form in which ranks hold them."""
        config, width = whole.config.get_text_config(), whole.dtype.itemsize
        weights = dict(whole.named_parameters())
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        in_layers = {
            each
            for part in whole.get_decoder().children()
            if isinstance(part, nn.ModuleList)
            for each in part.parameters()
        }
        products = sum(
            each.numel() * (chosen / len(each) if ".experts." in name else 1)
            for name, each in weights.items()
            if each in in_layers
        )
        read = (products + config.vocab_size * config.hidden_size) / sum(each.numel() for each in weights.values())
        heads = config.num_attention_heads * (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        layers = config.num_hidden_layers
        return cls(
            read * held_bytes, products, layers, sums, config.hidden_size * width, config.vocab_size * width, heads
        )

    def decode(self, machine: Machine, hosts: int = 1, largest: float = 1, link: Link | None = None) -> float:
        """A token's seconds. `largest` is the part of the weights that the slowest rank holds."""
        alone = largest * self.bytes / machine.bytes_per_second + _STEP_SECONDS + self.layers * _LAYER_SECONDS
        if link is None:
            return alone
        sums = self.sums * link.seconds((hosts - 1) * self.sum_bytes, alone / self.sums)
        return _SKEW * alone + sums + link.seconds((hosts - 1) / hosts * self.logit_bytes, alone) + link.latency

    def prefill(
        self, machine: Machine, tokens: int, hosts: int = 1, largest: float = 1, link: Link | None = None
    ) -> float:
        products = tokens * (self.products + self.layers * tokens * self.attention_width)
        alone = max(
            largest * _BESIDE_MATMULS * products / machine.products_per_second, self.decode(machine, 1, largest)
        )
        if link is None:
            return alone
        sending = self.sums * link.seconds(2 * (hosts - 1) / hosts * tokens * self.sum_bytes, 0)
        return max(alone, sending) + _UNHIDDEN * min(alone, sending)


def report(
    work: Work, scheme: Scheme, whole: Any, tokens: int, sizes: list[int], links: list[Link] | None
) -> list[str]:
    """`sizes` are the ranks' bytes. With no `links`, it is collective, and measures the hosts that it runs on."""
    if links is None:
        alone, together, link = measure_hosts(scheme, whole.dtype, tokens)
        links = [link]
    else:
        alone = together = measure_machine(scheme, whole.dtype, tokens)
    decode, prefill = work.decode(alone), work.prefill(alone, tokens)
    lines = [
        f"this machine reads weights at {alone.bytes_per_second / 1e9:.1f} GB/s, "
        f"and multiplies at {2 * alone.products_per_second / 1e9:.0f} GFLOP/s",
        f"one host: a token in {decode * 1e3:.1f} ms; a prefill of {tokens} tokens in {prefill:.2f} s",
    ]
    for link in links:
        shared = len(sizes), max(sizes) / sum(sizes), link
        token, prompt = work.decode(together, *shared), work.prefill(together, tokens, *shared)
        lines.append(
            f"at {link.rate * 8 / PAYLOAD / 1e6:,.0f} Mbit/s and {link.latency * 1e6:.0f} us: "
            f"a token in {token * 1e3:.1f} ms, {decode / token:.2f} times as fast; "
            f"the prefill in {prompt:.2f} s, {prefill / prompt:.2f} times as fast"
        )
    return lines


def measure_machine(scheme: Scheme, dtype: torch.dtype, tokens: int) -> Machine:
    """With all this process's threads, on weights that are held as the model's would be."""
    held = scheme.hold(torch.randn(_MATRIX, dtype=dtype))
    weight = held.tensors["weight"]
    layers = []
    for _ in range(_LARGER_THAN_CACHES // weight.nbytes):
        copy = _huge_pages.empty(weight.shape, weight.dtype, weight.device).copy_(weight)
        layers.append(LocalLinear(Held.of(scheme, {**held.tensors, "weight": copy}, held.in_features)))
    one, many = (torch.randn(rows, _MATRIX[1], dtype=dtype) for rows in (1, min(tokens, 256)))
    reading = _median_seconds(lambda: [layer(one) for layer in layers], 30)
    multiplying = _median_seconds(lambda: layers[0](many), 7)
    return Machine(len(layers) * weight.nbytes / reading, len(many) * _MATRIX[0] * _MATRIX[1] / multiplying)


def measure_hosts(scheme: Scheme, dtype: torch.dtype, tokens: int) -> tuple[Machine, Machine, Link]:
    """Collective, over the default group: rank 0's speed alone, the ranks' mean while all work, and their link."""
    tp, link = group_info(None), _measure_link()
    alone = measure_machine(scheme, dtype, tokens) if tp.rank == 0 else Machine(0, 0)
    alone = Machine(*(tp.size * mean for mean in _of_all_ranks(alone)))
    return alone, Machine(*_of_all_ranks(measure_machine(scheme, dtype, tokens))), link


def _measure_link() -> Link:
    """Each exchange follows some work, as a decode step's does."""
    tp, work = group_info(None), torch.ones(1 << 20)

    def exchange(size: int, repeats: int) -> float:
        mine, times = torch.zeros(max(size // (tp.size - 1), 1), dtype=torch.uint8), []
        for _ in range(repeats):
            for _ in range(20 if size > 1 else 4):
                work.sum()
            _ops.stack_ranks(mine[:1], tp)
            times.append(_median_seconds(lambda: _ops.stack_ranks(mine, tp), 1))
        return statistics.median(times)

    latency, small, large = exchange(1, 100), exchange(64 << 10, 9), exchange(1 << 20, 5)
    rate = ((1 << 20) - (64 << 10)) / max(large - small, 1e-6)
    return Link(*_of_all_ranks([rate, latency, max((64 << 10) - (small - latency) * rate, 0)]))


def _of_all_ranks(numbers: Sequence[float]) -> list[float]:
    """Their means."""
    return _ops.stack_ranks(torch.tensor(numbers, dtype=torch.float64), group_info(None)).mean(0).tolist()


def _median_seconds(function: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
