"""transformers' manager of continuous batching, over ranks that hold the caches.

Its scheduler works on a paged cache of one value a token, which only keeps the account of memory.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import continuous_batching

from flashcomm.hf.batching.sequences import Need, Sequences
from flashcomm.hf.batching.steps import Limits, Step
from flashcomm.ranks.caller.threads import one_thread
from flashcomm.ranks.lead import BEAT_SECONDS

if not hasattr(continuous_batching.ContinuousBatchingManager, "_build_cache_and_batch_processor"):
    raise ImportError(f"continuous batching needs transformers 5.27 or later, and this is {transformers.__version__}")

# A step's tokens bound how long a running request waits for another's prompt. More requests than these share a step
# only through a matmul that rounds differently.
STEP_TOKENS, STEP_REQUESTS = 512, 24
_MOST_TOKENS = 1 << 20
_ONE_VALUE = {0: [(torch.Size([1, 1, 1, 1]), torch.float16, torch.device("cpu"))] * 2}

Choose = Callable[[Any, Tensor], int]  # the next token, from a request's state and its logits


class _ModelInManager:
    """What the manager sees of the model."""

    device, dtype = torch.device("cpu"), torch.float16

    def __init__(self, model: Any) -> None:
        self.config = transformers.PretrainedConfig.from_dict({"num_hidden_layers": 1, "attn_implementation": "eager"})
        self.config.eos_token_id = getattr(model.config.get_text_config(), "eos_token_id", None)
        self._get_logits_processor = model._get_logits_processor
        self.logits = torch.empty(0)

    def eval(self) -> "_ModelInManager":
        return self

    def _supports_logits_to_keep(self) -> bool:
        return True

    def __call__(self, logits_to_keep: Tensor, **batch: Any) -> Any:
        """A request that gets no token in this step still has a row, at the end."""
        logits, self.logits = self.logits, torch.empty(0)
        return SimpleNamespace(
            logits=torch.nn.functional.pad(logits, (0, 0, 0, len(logits_to_keep) - len(logits)))[None]
        )


class _Request:
    """A request's state, as a key. Its id would not do: that may be used again."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:
        return id(self.state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Request) and other.state is self.state


class Manager(continuous_batching.ContinuousBatchingManager):
    """`run` has every rank run a step. With `choose`, that picks each token in place of the generation config."""

    model: Any
    batch_processor: Any
    failure: Exception | None = None  # of a step; it is set before any request hears of it

    def __init__(
        self,
        model: Any,
        run: Callable[[Step], Any],
        settings: Any,
        batching: Any = None,
        hints: Any = None,
        choose: Choose | None = None,
    ) -> None:
        given = batching or transformers.ContinuousBatchingConfig()
        limits = Limits(*run(Step(asks_limits=True)))
        asked = given.num_blocks and given.num_blocks * given.page_size
        self.limits = limits._replace(tokens=asked or min(limits.tokens, _MOST_TOKENS))
        own = dataclasses.replace(
            given,
            num_blocks=max(self.limits.tokens // given.page_size, 1),
            num_sectors=None,
            max_batch_tokens=given.max_batch_tokens or STEP_TOKENS,
            max_requests_per_batch=given.max_requests_per_batch or STEP_REQUESTS,
            allow_block_sharing=False,  # `Sequences` does that, for any kind of cache and to the token
            max_blocks_per_request=0,
            cpu_offload_space=0.0,
            use_cuda_graph=False,
            use_async_batching=False,
            default_compile_level=0,
            varlen_compile_config=None,
            decode_compile_config=None,
        )
        super().__init__(_ModelInManager(model), settings, own, hints)  # type: ignore[arg-type]
        self._sharded, self._run, self._choose = model, run, choose
        self._vocabulary = model.config.get_text_config().vocab_size
        self._sequences = Sequences(self.limits, _rotary_switch(model.config), given.allow_block_sharing)
        self._last_step = time.monotonic()

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """The ranks' attention stays as it is."""

    def add_request(self, input_ids: list[int], *args: Any, **kwargs: Any) -> str | None:
        """On the ranks, a wrong token would fail every request of its step."""
        ids = [int(token) for token in input_ids]
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise ValueError(f"a prompt must have at least one token, and only ids from 0 to {self._vocabulary - 1}")
        return super().add_request(ids, *args, **kwargs)

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        super().stop(block, timeout, keep_for_next_session, hard_stop)
        if keep_for_next_session:
            vars(self._sharded)["_cached_continuous_batching_manager"] = self

    def reused_tokens(self, state: Any) -> int:
        """How many of a running request's tokens were cached before it came."""
        return self._sequences.reused[_Request(state)]

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        processor: Any = self._build_cache_and_batch_processor(_ONE_VALUE, self.continuous_batching_config)
        processor.cache.extend_read_and_write_indices = lambda *args: None
        return processor

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        is_caller = "_flashcomm_name" in vars(self._sharded) and self._sharded.device.type == "cpu"
        if self._sharded.device.type != "cpu" and "_flashcomm_name" not in vars(self._sharded):
            torch.get_device_module(self._sharded.device).set_device(self._sharded.device)
        with one_thread() if is_caller else contextlib.nullcontext():
            super()._run_generation_loop(use_inference_mode)
        step = self._sequences.drop_all()
        if self.background_thread_status.fatal_error is None:
            with contextlib.suppress(RuntimeError):  # the ranks are gone, and their caches with them
                self._run(step)
        else:
            vars(self._sharded).pop("_flashcomm_caches", None)

    def _generation_loop_body(self, batch_processor: Any, bootstrapping: bool) -> bool:
        if time.monotonic() - self._last_step > BEAT_SECONDS:
            self._step([])
        return super()._generation_loop_body(batch_processor, bootstrapping)

    def _generation_step(self) -> None:
        io = self.batch_processor.inputs_and_outputs
        logits = self._step(io.requests_in_batch)
        if logits is None:
            return
        if self._choose is None:
            self.model.logits = logits
            return super()._generation_step()
        states = [each.state for each in io.requests_in_batch if each.has_new_token]
        tokens = [self._choose(state, row) for state, row in zip(states, logits, strict=True)]
        io.output_ids[0, : len(tokens)] = torch.tensor(tokens)

    def _step(self, scheduled: list[Any]) -> Tensor | None:
        """The logits of the requests that get a token, if any do."""
        needs = [
            Need(
                _Request(s := each.state), s.initial_tokens + s.generated_tokens, s.position_offset, each.has_new_token
            )
            for each in scheduled
        ]
        running = set(map(_Request, self.batch_processor.scheduler.active_requests.values()))
        step, rows = self._sequences.plan(needs, running)
        try:
            logits = self._run(step)
        except Exception as error:
            self.failure = error
            raise
        self._last_step = time.monotonic()
        return None if not rows else (logits if len(rows) == len(logits) else logits[rows]).cpu()


def _rotary_switch(config: Any) -> int | None:
    """The length past which a model's rotary tables depend on the longest sequence in a pass."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            return each.get("original_max_position_embeddings") or text.original_max_position_embeddings
        if "dynamic" in each.get("rope_type", ""):
            return text.max_position_embeddings
    return None
