"""Checks the split of blocks that no test has seen, on a small float32 copy of the model, with no other rank.

The copy has the model's own modules and shapes, but its matrices take no memory, and a linear layer reads only a few of
its inputs. It runs once whole, and then split as for one rank. A block is sound if its row-wise projection is given the
rank's slice of what it was given before, and if, with the whole sum put in there, it returns what it did before.
"""

import contextlib
import copy
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.hf.foreign import attention_function, is_foreign_function
from flashcomm.hf.mixins import is_from_transformers
from flashcomm.hf.outline import Outline
from flashcomm.hf.prequantized import stored_of
from flashcomm.hf.projections import BlockColumn, BlockRow
from flashcomm.hf.sample_run import trial
from flashcomm.hf.split_weights import Spans, Splitter, in_features, is_transposed, out_features
from flashcomm.hf.styles.attention import Attention
from flashcomm.hf.styles.base import Style, holds_experts
from flashcomm.hf.styles.experts import Experts
from flashcomm.hf.styles.gated_delta import GatedDelta
from flashcomm.hf.styles.mlp import MLP
from flashcomm.hf.styles.moe import LooseExperts, MoE
from flashcomm.hf.styles.vocabulary import Vocabulary
from flashcomm.layers.reader import Reader
from flashcomm.quantization.scheme import frozen

_WIDTH = 16  # the inputs that a linear layer reads, and the hidden size of experts
_TOLERANCE = 1e-4  # of the largest value; float32's rounding gives 1e-6


class _DiffersError(Exception):
    pass


def unsound_blocks(outline: Outline, styles: Mapping[str, Style], splitter: Splitter) -> dict[str, str]:
    """Why each of these blocks must stay whole, for those that must. If that would not help, it refuses the model."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        run = _DryRun(outline, styles, splitter)
        run.check_experts()
        run.check_projections()
    return run.unsound


class _DryRun:
    def __init__(self, outline: Outline, styles: Mapping[str, Style], splitter: Splitter) -> None:
        self.outline, self.styles = outline, styles
        self.size, self.config = splitter.tp.size, Config(fc1="off", ep_size=splitter.config.ep_size)
        self.unsound: dict[str, str] = {}
        # Each MLP and attention, with the name of the block that it is, or is a shared expert of.
        self.parts: list[tuple[str, Any]] = [
            (name, part)
            for name, style in styles.items()
            for part in (style.shared if isinstance(style, MoE) else [style])
            if isinstance(part, (MLP, Attention, GatedDelta))
        ]
        tensors = itertools.chain(outline.model.parameters(), outline.model.buffers())
        self.values = {id(each): _made_up(each) for each in tensors if isinstance(each, nn.Parameter) or each.is_meta}
        self.seen: dict[Any, list[Tensor]] = defaultdict(list)  # in the whole copy
        self.inside: list[int] = []  # the parts that are running

    def check_experts(self) -> None:
        reasons: dict[Any, str] = {}
        for name, style in self.styles.items():
            if isinstance(style, (MoE, LooseExperts)) and style.experts.declared:
                if (kind := _kind_of(style.experts.module)) not in reasons:
                    try:
                        reasons[kind] = self._sum_experts(style.experts)
                    except Exception as error:
                        reasons[kind] = _reason(error)
                if reasons[kind]:
                    self.unsound[name] = reasons[kind]

    def _sum_experts(self, style: Experts) -> str:
        def narrow_copy() -> Any:
            experts, rows = self._copy(style.module), 1 if style.layout.is_transposed else 2
            for name, dim in ((style.up, rows), ("down_proj", 3 - rows), ("down_proj_bias", 1)):
                if (held := getattr(experts, name, None)) is not None:
                    setattr(experts, name, frozen(held.narrow(dim, 0, min(_WIDTH, held.shape[dim]))))
            experts.config._experts_implementation = "eager"
            return experts

        whole, total = narrow_copy(), torch.zeros(())
        x = _random(5, whole.down_proj.shape[2 if style.layout.is_transposed else 1])
        choices = torch.stack([torch.randperm(style.count)[:2] for _ in x])
        routed = x, choices, _random(*choices.shape).abs()
        for rank in range(self.size):
            own = copy.copy(style)
            own.parent = nn.ModuleDict({style.name: narrow_copy()})
            total = total + own.split_weights(_DrySplitter(self, rank))(*routed)
        _compare(total, whole(*routed))
        return ""

    def check_projections(self) -> None:
        vocabulary = next((name for name, style in self.styles.items() if isinstance(style, Vocabulary)), None)
        entry, alone, expected = self._run_whole()
        for rank in sorted({0, 1, self.size - 1}):
            while True:  # each failure keeps one more kind of block whole
                self.inside.clear()
                try:
                    model, parts = self._split_copy(rank, None if vocabulary in self.unsound else vocabulary)
                    if entry is not None:
                        _compare(self._run(model, entry), expected)
                    for index in alone.keys() & parts.keys():
                        parts[index].block(alone[index].clone())
                    break
                except Exception as error:
                    if self.inside:
                        kind = _kind_of(self.parts[self.inside[-1]][1].block)
                        self.unsound |= {name: _reason(error) for name, p in self.parts if _kind_of(p.block) == kind}
                    elif vocabulary is not None and vocabulary not in self.unsound:
                        self.unsound[vocabulary] = _reason(error)
                    else:
                        raise ValueError(
                            f"flashcomm does not support this {self.outline.title}: {_reason(error)}, and no one "
                            "block is the cause; run it on one device, with transformers"
                        ) from error

    def _run_whole(self) -> tuple[str | None, dict[int, Tensor], Any]:
        """The name of the module that runs on tokens, inputs for the parts that this does not reach, and its result."""
        try:
            model, parts = self._narrow_copy()
        except Exception as error:
            raise ValueError(
                f"flashcomm has not been tested on this {self.outline.title}, and cannot copy it to check it: {error}"
            ) from error
        for index, part in parts.items():
            row = getattr(part.block, part.row)
            row.register_forward_pre_hook(lambda _, args, key=(index, "row"): self.seen[key].append(args[0].clone()))
            part.block.register_forward_hook(lambda *call, key=index: self.seen[key].append(_first(call[2]).clone()))
        entry, result, alone = None, None, {}
        for name in dict.fromkeys(["", self.outline.names[self.outline.decoder]]):
            with contextlib.suppress(Exception):  # it may take other inputs than tokens
                entry, result = name, self._run(model, name)
                break
            self.seen.clear()
        for index, part in parts.items():
            if index not in self.seen:
                alone[index] = _random(1, 5, in_features(getattr(part.block, part.columns[0])))
                try:
                    part.block(alone[index].clone())
                except Exception as error:
                    self.unsound[self.parts[index][0]] = f"it could not be run on a small copy, to check it: {error!r}"
        return entry, alone, result

    def _run(self, model: Any, entry: str) -> Tensor:
        return trial(model.get_submodule(entry), steps=int(model.can_generate()))

    def _split_copy(self, rank: int, vocabulary: str | None) -> tuple[Any, dict[int, Any]]:
        model, parts = self._narrow_copy()
        for index, part in parts.items():
            self.inside.append(index)
            part.apply(_DrySplitter(self, rank, iter(self.seen[index, "row"])))
            part.block.register_forward_pre_hook(lambda *_, index=index: self.inside.append(index))
            part.block.register_forward_hook(partial(self._leave, iter(self.seen[index])))
            self.inside.pop()
        style: Any = self.styles.get(vocabulary or "")
        for name in filter(None, (style.embedding, style.head)) if vocabulary else ():
            module = model.get_submodule(name)  # it computes as before, but its weight shows only the rank's share
            whole = copy.copy(module)
            whole._parameters = dict(module._parameters)
            own = _DrySplitter(self, rank).partition.vocabulary(len(module.weight)).own
            module.forward, module.weight = whole.forward, frozen(module.weight[own.start : own.stop])
        return model, parts

    def _leave(self, results: Iterator[Tensor], block: nn.Module, args: Any, out: Any) -> None:
        _compare(_first(out), next(results))
        self.inside.pop()

    def _narrow_copy(self) -> tuple[Any, dict[int, Any]]:
        """The model, and by their index the styles of its parts that may still be split."""
        parts = {index: part for index, (name, part) in enumerate(self.parts) if name not in self.unsound}
        model, parts = self._copy((self.outline.model, parts))
        config: Any = getattr(model, "config", None)
        is_kernel = getattr(config, "_attn_implementation", "eager") not in ("eager", "sdpa")
        if is_kernel and not is_foreign_function(attention_function(config)):
            config._attn_implementation = "eager"
        for module in model.eval().modules():
            if type(module) is nn.Linear or is_transposed(module):
                weight = module.weight.t() if is_transposed(module) else module.weight
                module.forward = partial(_narrow_linear, weight[:, :_WIDTH], module.bias)
            elif holds_experts(module) and is_from_transformers(module):  # they are checked by themselves
                module.forward = lambda hidden_states, *_, **__: hidden_states.clone()
        for part in parts.values():
            while getattr(part, "wide_norms", None):  # such a norm gathers its whole input, so any is sound
                setattr(part.block, part.wide_norms.pop(), nn.Identity())
        return model, parts

    def _copy(self, value: Any) -> Any:
        """A deep copy with made-up weights, and without the caller's hooks."""
        memo: dict[int, Any] = dict(self.values)
        for module in self.outline.names:
            memo |= {id(hooks): OrderedDict() for hooks in (module._forward_hooks, module._forward_pre_hooks)}
            memo[id(stored_of(module))] = None
            for buffer in module.buffers(recurse=False):
                if id(buffer) not in memo:
                    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
                    memo[id(buffer)] = buffer.to("cpu", dtype, copy=True)
        return copy.deepcopy(value, memo)


class _DrySplitter(Splitter):
    """Its projections cut the results of the whole ones. `row_inputs` are what the whole row-wise one was given."""

    def __init__(self, run: _DryRun, rank: int, row_inputs: Iterator[Tensor] | None = None) -> None:
        super().__init__(GroupInfo("", rank, run.size, "cpu"), run.config, Reader())
        self.like, self._row_inputs = _random(0), row_inputs or iter(())

    def split_rows(self, block: nn.Module, name: str, spans: Spans, **options: Any) -> BlockRow:
        whole, own = getattr(block, name), spans[self.tp.rank]

        def run(x: Tensor, ctx: None) -> Tensor:
            given = next(self._row_inputs)
            _compare(x, given[..., own.start : own.stop])
            return whole(given)

        layer = super().split_rows(block, name, spans, **options)
        vars(layer)["_run"] = run
        return layer

    def _column_layer(self, block: nn.Module, shares: Sequence[Mapping[str, Spans]]) -> BlockColumn:
        parts = [(getattr(block, name), span) for name, spans in shares[self.tp.rank].items() for span in spans]
        layer = super()._column_layer(block, shares)
        vars(layer)["_run"] = lambda x, ctx: torch.cat([whole(x)[..., s.start : s.stop] for whole, s in parts], -1)
        return layer

    def _weight(self, parts: Sequence[tuple[Any, range]], dim: int) -> Tensor:
        shape = [out_features(parts[0][0]), in_features(parts[0][0])]
        shape[dim] = sum(len(span) for _, span in parts)
        return _random(1, 1).expand(shape)


def _made_up(tensor: Tensor) -> Tensor:
    """Random values of a tensor's shape. Each row of a matrix is the one before it, shifted, in the same memory."""
    if not tensor.is_floating_point():
        values = torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.to("cpu", copy=True)
    elif tensor.dim() < 2:
        values = 1 + 0.3 * _random(*tensor.shape)
    else:
        values = (_random(sum(tensor.shape)) / _WIDTH**0.5).as_strided(tensor.shape, [1] * tensor.dim())
    return frozen(values) if isinstance(tensor, nn.Parameter) else values


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _narrow_linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return nn.functional.linear(input[..., :_WIDTH], weight, bias)


def _first(out: Any) -> Tensor:
    return out if isinstance(out, Tensor) else out[0]


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    return *map(type, block.modules()), *(parameter.shape for parameter in block.parameters())


def _compare(got: Tensor, expected: Tensor) -> None:
    if got.shape != expected.shape:
        raise _DiffersError
    if got.numel() and not (got - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise _DiffersError


def _reason(error: Exception) -> str:
    if isinstance(error, _DiffersError):
        return "the split changed its result on a small copy"
    return f"it failed once it was split, on a small copy: {error!r}"
