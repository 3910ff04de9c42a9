"""Which layers flashcomm takes, what it does for each, and why it leaves the others."""

import bisect
from collections import Counter
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import linear
from vllm.platforms import current_platform

import flashcomm
from flashcomm.config import Config
from flashcomm.hf.mixins import extend
from flashcomm.integrations.vllm import _ascend, _layers, _matmul
from flashcomm.integrations.vllm._decoders import Decoder, UnknownShape, find_decoder, is_plain, weight_offset
from flashcomm.integrations.vllm._deferred import Comm

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NEVER = 1 << 62  # in place of a token count


class Claim:
    """What flashcomm does for one model. All ranks of the group decide alike.

    It is made before vLLM repacks the weights, and applied once LoRA has wrapped the layers and hooks are in place.
    """

    def __init__(self, model: nn.Module, vllm_config: Any, config: Config) -> None:
        self._vllm_config, self._config, self._tp = vllm_config, config, get_tp_group()
        self._rows: list[Any] = [row for row in model.modules() if isinstance(row, linear.RowParallelLinear)]
        self._left = {row: why for row in self._rows if (why := _engine_obstacle(vllm_config) or self._obstacle(row))}
        self._decoder, self._fc1 = self._pair(model)
        self._paired = set(self._decoder.rows if self._decoder else ())
        for row in self._rows:
            if row not in self._left and row not in self._paired and (why := self._matmul_obstacle(row)):
                self._left[row] = why
        self._taken = [row for row in self._rows if row not in self._left]
        self.comm: Comm | None = None
        if not self._taken:
            return

        group = self._tp.device_group
        flashcomm.warmup(group)  # set-up cannot run inside a graph capture
        probe = torch.empty(0, 0, device=current_platform.device_type)
        self._backend = flashcomm.explain("all_reduce", probe, group=group).routes["all_reduce"].backend
        min_tokens, align = self._fc1_rows(self._decoder) if self._decoder else (_NEVER, 1)
        self.comm = Comm(group.group_name, min_tokens, align, config.fusion, config.comm_mode, config.wire)
        self._takes_all_matmuls = (
            current_platform.is_cpu()
            and vllm_config.lora_config is None
            and (_matmul.always_wins(group) if config.fusion == "auto" else config.fusion == "on")
        )
        self._unfused = {row: why for row in self._taken if (why := self._why_unfused(row))}
        self._columns = self._gathering_columns(self._decoder) if self._decoder and min_tokens != _NEVER else {}
        self._local = _matmul.local_layers(model, self._decoder) if self._decoder and self._takes_all_matmuls else []
        for layer in [*(row for row in self._taken if row not in self._unfused), *self._columns.values()]:
            layer._cpu_skip_gemm_dispatch = True  # or the CPU back end swaps the weight for a packed one
        for layer in self._local:
            _matmul.take_matmul(layer)

    def apply(self) -> None:
        if (comm := self.comm) is None:
            return
        for row in self._taken:
            if not self._matmul_obstacle(row):
                _extend(row, _layers.RowLinear, comm, fuses=row not in self._unfused, defers=row in self._paired)
        if (decoder := self._decoder) is None:
            return

        for layer in self._local:  # vLLM 0.35 has chosen the head's matmul once more
            layer.quant_method.process_weights_after_loading(layer)
        for row in decoder.rows:
            if not isinstance(row, _layers.RowLinear):
                getattr(row, "base_layer", row).reduce_results = False
                _extend(row, _layers.PartialRowLinear, comm)
        for norm in decoder.norms:
            gathers, shards = norm not in self._columns, comm.min_tokens != _NEVER
            _extend(norm, _layers.Norm, comm, weight_offset=weight_offset(norm), shards=shards, gathers=gathers)
        for column in self._columns.values():
            extend(column, _layers.ColumnLinear)
        if decoder.is_from_transformers:
            for layer in decoder.layers:
                extend(layer, _layers.TransformersLayer)
        for layer in decoder.watched_layers():
            extend(layer, _layers.WatchedLayer)

    def __str__(self) -> str:
        parts = [f"flashcomm took {len(self._taken)} of {len(self._rows)} row-parallel layers"]
        if self._taken:
            parts[0] += f", on {self._backend}"
            parts += [f"{len(self._paired)} sum in the next norm"] * bool(self._paired) + [self._fc1]
            parts += [f"{len(self._columns)} column-parallel layers gather their input"] * bool(self._columns)
            others = set(self._local) - set(self._columns.values())
            parts += [f"{len(others)} other layers use its matmul"] * bool(others)
            parts += [f"{count} keep vLLM's matmul: {why}" for why, count in Counter(self._unfused.values()).items()]
        return "; ".join(parts + [f"left {count}: {why}" for why, count in Counter(self._left.values()).items()])

    def _pair(self, model: nn.Module) -> tuple[Decoder | None, str]:
        """The decoder whose sums can wait for its norms; or None, and why."""
        try:
            decoder = find_decoder(model)
            if why := _ascend.decoder_obstacle(decoder, self._vllm_config):
                self._left = dict.fromkeys(decoder.rows, why) | self._left
            # Whoever sums a block's output in another way may have sharded the residual too.
            if why := next((self._left[row] for row in decoder.rows if row in self._left), None):
                raise UnknownShape(why)
            if any(norm.weight.dtype != self._vllm_config.model_config.dtype for norm in decoder.norms):
                raise UnknownShape("a norm's weight is not of the model's type")
        except UnknownShape as error:
            return None, f"no FC1 or fused norm: {error}"
        return decoder, ""

    def _fc1_rows(self, decoder: Decoder) -> tuple[int, int]:
        """The token count from which a step uses FC1, and the alignment of each rank's rows."""
        parallel, most = self._vllm_config.parallel_config, self._vllm_config.scheduler_config.max_num_batched_tokens
        cp_size = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
        sizes = {"dp_size": parallel.data_parallel_size, "cp_size": cp_size}

        def context(tokens: int) -> flashcomm.FC1Context:
            return flashcomm.build_context(tokens, self._tp.device_group, config=self._config, **sizes)

        largest, is_asked_for = context(most), self._config.fc1 == "on" or self._config.fc1_min_tokens is not None
        if not largest.enabled:
            self._fc1 = f"no FC1 in steps of up to {most} tokens: {largest.reason}"
            return _NEVER, 1
        if not is_asked_for and len(decoder.rows) < len(decoder.blocks):
            self._fc1 = "no FC1: auto leaves it off where experts sum their own output"
            return _NEVER, 1
        first = bisect.bisect_left(range(most), True, key=lambda tokens: context(tokens).enabled)
        self._fc1 = f"FC1 from {first} tokens" if first > 1 else "FC1 in every step"
        return first, largest.align

    def _gathering_columns(self, decoder: Decoder) -> dict[nn.Module, Any]:
        """The column-parallel layers whose matmul is ours, by the norm before each. The first has nothing to gather."""
        columns = {block.norm: getattr(block.module, block.column) for block in decoder.blocks[1:] if block.column}
        return {
            norm: column
            for norm, column in columns.items()
            if (is_plain(column, linear.QKVParallelLinear) or is_plain(column, linear.MergedColumnParallelLinear))
            and getattr(column, "custom_op", None) is None
            and not column.gather_output
            and not self._why_unfused(column)
        }

    def _obstacle(self, row: Any) -> str | None:
        """Why the layer's sum cannot be ours."""
        if not is_plain(row, linear.RowParallelLinear):
            return f"subclass {type(row).__name__}"
        if getattr(row, "custom_op", None) is not None:
            return f"vllm-ascend runs {type(row.custom_op).__name__}"
        if row.params_dtype not in FLOATS:
            return f"{row.params_dtype} weights"
        if self._tp.world_size == 1 or row.tp_size != self._tp.world_size:
            return "not split across ranks"
        if not row.reduce_results:
            return "reduce_results is off"
        return None

    def _matmul_obstacle(self, layer: Any) -> str | None:
        """Why the layer's matmul cannot be ours."""
        if self._vllm_config.lora_config is not None:
            return "LoRA is enabled"
        if not is_plain(layer.quant_method, linear.UnquantizedLinearMethod):
            return f"quantised by {type(layer.quant_method).__name__}"
        return None

    def _why_unfused(self, layer: Any) -> str | None:
        """Why the layer keeps vLLM's matmul."""
        if why := self._matmul_obstacle(layer):
            return why
        if self._config.fusion != "auto":
            return "fusion is off" if self._config.fusion == "off" else None
        if not current_platform.is_cpu() or self._takes_all_matmuls:
            return None
        return None if _matmul.wins_when_fused(layer.params_dtype, self._backend) else "it is faster here"


def _engine_obstacle(vllm_config: Any) -> str | None:
    if getattr(vllm_config.compilation_config.pass_config, "enable_sp", False):
        return "the sequence-parallel pass rewrites vLLM's own all-reduce"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return _ascend.engine_obstacle(vllm_config)


def _extend(module: nn.Module, mixin: type, comm: Comm, **attributes: Any) -> None:
    vars(extend(module, mixin)).update(attributes, flashcomm=comm)
