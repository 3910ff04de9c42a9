"""Which layers flashcomm takes, what it does for each, and why it leaves the others."""

import bisect
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import linear
from vllm.platforms import current_platform

import flashcomm
from flashcomm import _ops
from flashcomm._group import group_info
from flashcomm.config import Config
from flashcomm.hf.mixins import mix_in
from flashcomm.integrations.vllm import _ascend, _layers, _matmul, _proof, logger
from flashcomm.integrations.vllm._decoders import Decoder, UnknownShape, find_decoder, is_plain, weight_offset
from flashcomm.integrations.vllm._deferred import Comm

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NEVER = 1 << 62  # in place of a token count


class Claim:
    """What flashcomm does for one model. All ranks of the group decide alike.

    It is made before vLLM repacks the weights, and applied once LoRA has wrapped the layers and hooks are in place.
    """

    def __init__(self, model: nn.Module, vllm_config: Any, config: Config) -> None:
        self._model, self._vllm_config, self._config, self._tp = model, vllm_config, config, get_tp_group()
        self._rows: list[Any] = [row for row in model.modules() if isinstance(row, linear.RowParallelLinear)]
        self._left = {row: why for row in self._rows if (why := _engine_obstacle(vllm_config) or self._obstacle(row))}
        self._decoder: Decoder | None = None
        self._columns: dict[nn.Module, Any] = {}
        self._matmuls: dict[Any, int] = {}  # on the CPU, up to how many rows each layer's matmul is ours
        self._pair()
        may_give_way = current_platform.is_cpu() and config.fusion == "auto" and not asks_for_fc1(config)
        if not self._taken:
            if may_give_way and self._tp.world_size > 1:
                self._tp.device_communicator.give_way_to_shm()
            return

        group, decoder = self._tp.device_group, self._decoder
        flashcomm.warmup(group)  # set-up cannot run inside a graph capture
        self._like = torch.empty(0, 0, dtype=vllm_config.model_config.dtype, device=current_platform.device_type)
        self._backend = flashcomm.explain("all_reduce", self._like, group=group).routes["all_reduce"].backend
        min_tokens, align = self._fc1_rows(decoder) if decoder else (_NEVER, 1)
        self._comm = Comm(group.group_name, min_tokens, align, config.fusion, config.comm_mode, config.wire)
        self._rows_won = _matmul.ALL_ROWS if config.fusion != "off" and vllm_config.lora_config is None else 0
        if current_platform.is_cpu() and self._rows_won and config.fusion == "auto":
            self._rows_won = _matmul.rows_won(model, self._like.dtype, group)
        # Without our matmul, our sum and norm lose a few percent to vLLM's, where it has shared memory of its own.
        if may_give_way and not self._rows_won and self._tp.device_communicator.give_way_to_shm():
            self._left = dict.fromkeys(self._rows, "vLLM's own shared memory is faster here") | self._left
            return
        self._unfused = {row: why for row in self._taken if (why := self._why_unfused(row))}
        self._columns = self._gathering_columns(decoder) if decoder and min_tokens != _NEVER else {}
        if current_platform.is_cpu():
            plain = [row for row in self._taken if not self._matmul_obstacle(row)]
            if self._rows_won:
                others: list[Any] = _matmul.local_layers(model, decoder) if decoder else []
                self._matmuls = dict.fromkeys(plain + others, self._rows_won)
            fused = [*(row for row in plain if row not in self._unfused), *self._columns.values()]
            self._matmuls |= dict.fromkeys(fused, _matmul.ALL_ROWS)
            for layer, rows in self._matmuls.items():
                _matmul.take(layer, rows)

    def apply(self) -> str:
        """Returns all that a compiled graph of the model will hold as constants."""
        if self._matmuls:
            self._leave_unlike_matmuls()
        if self._taken and _proof.is_needed():
            self._leave_unproven()
        if self._taken:
            self._take_all(self._comm)
        for layer in [layer for layer, rows in self._matmuls.items() if rows == _matmul.ALL_ROWS]:
            layer.cpu_linear = None  # from 0.35 on, vLLM has packed the head once more
        if self._tp.is_first_rank:
            logger.info("%s", self)
        return f"{self} {self._taken and self._comm} {[layer.matmul_number for layer in self._matmuls]}"

    def __str__(self) -> str:
        parts = [f"flashcomm took {len(self._taken)} of {len(self._rows)} row-parallel layers"]
        if self._taken:
            parts[0] += f", on {self._backend}"
            parts += [f"{len(self._paired)} sum in the next norm"] * bool(self._paired) + [self._fc1]
            parts += [f"{len(self._columns)} column-parallel layers gather their input"] * bool(self._columns)
            others = set(self._matmuls) - ({*self._taken, *self._columns.values()} - set(self._unfused))
            limit = f" up to {self._rows_won} rows" * (self._rows_won < _matmul.ALL_ROWS)
            parts += [f"{len(others)} other layers use its matmul{limit}"] * bool(others)
            kept = Counter(why for row, why in self._unfused.items() if row not in others and row not in self._left)
            parts += [f"{count} keep vLLM's matmul: {why}" for why, count in kept.items()]
            parts += ["proved on this model"] * _proof.is_needed()
        return "; ".join(parts + [f"left {count}: {why}" for why, count in Counter(self._left.values()).items()])

    @property
    def _taken(self) -> list[Any]:
        return [row for row in self._rows if row not in self._left]

    def _pair(self, why: str | None = None) -> None:
        """Finds the decoder whose sums can wait for its norms, unless there is a reason why they cannot."""
        self._decoder, self._paired, self._columns = None, list[Any](), {}
        try:
            decoder = find_decoder(self._model)
            if obstacle := _ascend.decoder_obstacle(decoder, self._vllm_config):
                self._left = dict.fromkeys(decoder.rows, obstacle) | self._left
            # Whoever sums a block's output in another way may have sharded the residual too.
            if why := why or next((self._left[row] for row in decoder.rows if row in self._left), None):
                raise UnknownShape(why)
            if any(norm.weight.dtype != self._vllm_config.model_config.dtype for norm in decoder.norms):
                raise UnknownShape("a norm's weight is not of the model's type")
            self._decoder, self._paired = decoder, decoder.rows
        except UnknownShape as error:
            self._fc1 = f"no FC1 or fused norm: {error}"
        for row in self._taken:
            if row not in self._paired and (why := self._matmul_obstacle(row)):
                self._left[row] = why

    def _leave_unlike_matmuls(self) -> None:
        """Where a matmul differed from vLLM's on some rank, the plain weight may be gone, so no rank can fuse it."""
        is_ours = torch.tensor([int("apply" in vars(layer.quant_method)) for layer in self._matmuls])
        on_all = _ops.stack_ranks(is_ours, group_info(self._tp.device_group)).all(0)
        unlike = [layer for layer, is_alike in zip(self._matmuls, on_all, strict=True) if not is_alike]
        self._matmuls = {layer: rows for layer, rows in self._matmuls.items() if layer not in unlike}
        self._unfused |= {row: "results differ" for row in self._taken if row in unlike}
        self._columns = {norm: column for norm, column in self._columns.items() if column not in unlike}

    def _leave_unproven(self) -> None:
        comm = self._comm._replace(wire="exact", min_tokens=_NEVER if self._comm.min_tokens == _NEVER else 1)
        group, rank, decoder = self._tp.device_group, self._tp.rank_in_group, self._decoder

        def objection(part: nn.Module) -> str | None:
            run = partial(_proof.run_part, part, self._like, rank)
            return _proof.module_objection(part, partial(self._take, part, comm), run, group)

        self._left |= {row: why for row in self._taken if (why := objection(row))}
        experts = [block.module for block in decoder.blocks if not block.row] if decoder else []
        step = partial(_proof.run_model, self._model, self._rows, experts, self._vllm_config, self._like, rank)
        in_a_step = partial(_proof.module_objection, self._model, partial(self._take_all, comm), step, group)
        if decoder is not None:
            whys = [*map(self._left.get, decoder.rows), *map(objection, [*decoder.norms, *self._columns.values()])]
            if not (why := next(filter(None, whys), None) or in_a_step()):
                return
            self._pair(why)
        if why := in_a_step():  # of the rows alone, which a model may call in ways that the proof of one does not
            self._left = dict.fromkeys(self._rows, why) | self._left

    def _take_all(self, comm: Comm) -> None:
        decoder = self._decoder
        # LoRA has put layers of its own around the decoder's rows.
        parts = [*decoder.rows, *decoder.norms, *self._columns.values()] if decoder else []
        for part in [row for row in self._taken if row not in self._paired] + parts:
            self._take(part, comm)
        for layer in decoder.layers if decoder and decoder.is_from_transformers else ():
            mix_in(layer, _layers.TransformersLayer)
        for layer in decoder.watched_layers() if decoder else ():
            mix_in(layer, _layers.WatchedLayer)

    def _take(self, part: Any, comm: Comm) -> None:
        part.flashcomm, row = comm, getattr(part, "base_layer", part)
        if isinstance(part, linear.ColumnParallelLinear):
            mix_in(part, _layers.ColumnLinear)
        elif not isinstance(row, linear.RowParallelLinear):
            mix_in(part, _layers.Norm)
            part.weight_offset, part.gathers = weight_offset(part), part not in self._columns
            part.shards = comm.min_tokens != _NEVER
        elif self._matmul_obstacle(row):
            mix_in(part, _layers.PartialRowLinear)
            row.reduce_results = False
        else:
            mix_in(part, _layers.RowLinear)
            part.fuses, part.defers = row not in self._unfused, row in self._paired

    def _fc1_rows(self, decoder: Decoder) -> tuple[int, int]:
        """The token count from which a step uses FC1, and the alignment of each rank's rows."""
        parallel, most = self._vllm_config.parallel_config, self._vllm_config.scheduler_config.max_num_batched_tokens
        cp_size = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
        sizes = {"dp_size": parallel.data_parallel_size, "cp_size": cp_size}

        def context(tokens: int) -> flashcomm.FC1Context:
            return flashcomm.build_context(tokens, self._tp.device_group, config=self._config, **sizes)

        largest = context(most)
        if not largest.enabled:
            self._fc1 = f"no FC1 in steps of up to {most} tokens: {largest.reason}"
            return _NEVER, 1
        if not asks_for_fc1(self._config) and len(decoder.rows) < len(decoder.blocks):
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
        if self._config.fusion == "off":
            return "fusion is off"
        hides_a_link = self._backend != "shm" and layer.params_dtype != torch.float32
        return None if self._rows_won == _matmul.ALL_ROWS or hides_a_link else "it is faster here"


def asks_for_fc1(config: Config) -> bool:
    return config.fc1 == "on" or config.fc1_min_tokens is not None


def _engine_obstacle(vllm_config: Any) -> str | None:
    if getattr(vllm_config.compilation_config.pass_config, "enable_sp", False):
        return "the sequence-parallel pass rewrites vLLM's own all-reduce"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if vllm_config.lora_config is not None and _proof.is_needed():
        return "LoRA's layers cannot be proved before a request"
    return _ascend.engine_obstacle(vllm_config)
