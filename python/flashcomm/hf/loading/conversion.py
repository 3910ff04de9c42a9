"""Matches stored tensors to a model's parameters and buffers, with transformers' renamings and converters."""

import copy
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashcomm.hf.loading.checkpoint import Checkpoint, StoredTensor
from flashcomm.hf.loading.lazy import Box, LazyTensor

# The operations of transformers that only call functions which a LazyTensor has.
_LAZY_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose", "Chunk", "Split"}


class Weights:
    """What a checkpoint has for a model on the meta device. Making one reads no values, and checks every shape.

    Attributes:
        tensors: The values of the model's state dict, by its names.
        sources: The stored tensors behind each, in the order in which its converter takes them.
        operations: The names of that converter's operations, for those that have one.
        missing: The names that have no value.
        unmatched: The stored tensors that the model has no place for.
        unexpected: Those of `unmatched` that the model's class does not declare harmless.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        mapping = _conversion_mapping(model)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict(keep_vars=True)
        self._checkpoint = checkpoint
        self._eager: _EagerConverter | None = None

        self.tensors: dict[str, LazyTensor] = {}
        self.sources: dict[str, list[StoredTensor]] = {}
        self.operations: dict[str, list[str]] = {}
        groups, unmatched = self._group_by_target()
        for target, sources in groups.items():
            for name, tensor in self._convert(target, sources, model).items():
                self._check_shape(name, tensor, sources)
                self.tensors[name] = tensor
        stored = {self._state[name]: tensor for name, tensor in self.tensors.items()}
        for name, tied in self._state.items():
            if tied in stored:
                self.tensors.setdefault(name, stored[tied])

        absent = [name for name in self._state if name not in self.tensors]
        report = SimpleNamespace(missing_keys=set(absent), unexpected_keys=set(unmatched.values()))
        model._adjust_missing_and_unexpected_keys(report)
        # A parameter is never excused: it would be drawn at random, and differently on each rank.
        self.missing = [
            name for name in absent if name in report.missing_keys or isinstance(self._state[name], nn.Parameter)
        ]
        self.unmatched = set(unmatched)
        self.unexpected = [name for name, target in unmatched.items() if target in report.unexpected_keys]

    def target_of(self, stored_name: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern by which a converter takes it, if one does."""
        from transformers.core_model_loading import rename_source_key

        target, pattern = rename_source_key(stored_name, self._renamings, self._converters, self._prefix, self._state)
        if target not in self._state and stored_name in self._state:
            return stored_name, None
        return target, pattern

    def _group_by_target(self) -> tuple[dict[str, list["_Source"]], dict[str, str]]:
        from transformers.core_model_loading import dot_natural_key

        groups: dict[str, list[_Source]] = {}
        unmatched = {}
        for name in sorted(self._checkpoint.tensors, key=dot_natural_key):
            target, pattern = self.target_of(name)
            is_second_copy = target in groups and (pattern is None or groups[target][0].pattern is None)
            if target not in self._state or is_second_copy:
                unmatched[name] = target
            else:
                groups.setdefault(target, []).append(_Source(self._checkpoint.tensors[name], pattern))
        return groups, unmatched

    def _convert(self, target: str, sources: list["_Source"], model: Any) -> dict[str, LazyTensor]:
        like, (first, pattern) = self._state[target], sources[0]
        if isinstance(like, nn.Parameter) and like.is_floating_point():
            for source in sources:
                source.tensor.check_is_float()
        if pattern is None:
            self.sources[target] = [first]
            return {target: first}

        converter: Any = next(each for each in reversed(self._converters) if pattern in each.source_patterns)
        operations = [type(operation).__name__ for operation in converter.operations]
        in_order = sorted(sources, key=lambda source: converter.source_patterns.index(source.pattern))
        self.sources[target], self.operations[target] = [source.tensor for source in in_order], operations
        if operations[0] == "MergeModulelist":
            self._check_experts(sources, like.shape[converter.operations[0].dim])
        conversion = _Conversion(converter, target, sources, like.dtype)
        try:
            if _LAZY_OPERATIONS.issuperset(operations):
                return conversion.run(model, lambda tensor: tensor)
            self._eager = self._eager or _EagerConverter(model)
            return self._eager.defer(conversion)
        except (ValueError, RuntimeError, LookupError) as error:
            raise ValueError(f"cannot make '{target}' from {_describe(sources)}: {error}") from error

    def _check_experts(self, sources: list["_Source"], count: int) -> None:
        """Stacking takes whatever is there, so a gap would give later experts the wrong numbers."""
        for example in {source.pattern: source.tensor.name for source in sources}.values():
            if numbered := re.fullmatch(r"(.*\.)\d+(\..*)", example):
                for expert in range(count):
                    if (name := f"{numbered[1]}{expert}{numbered[2]}") not in self._checkpoint.tensors:
                        raise self._checkpoint.lacks(name)

    def _check_shape(self, name: str, tensor: LazyTensor, sources: list["_Source"]) -> None:
        what = tensor if isinstance(tensor, StoredTensor) else f"'{name}', made from {_describe(sources)},"
        if name not in self._state:
            raise ValueError(f"{what} has no place in the model")
        if tensor.shape != (shape := self._state[name].shape):
            raise ValueError(
                f"{what} is {list(tensor.shape)}, but {self._checkpoint.described_by} makes it {list(shape)}"
            )


def _conversion_mapping(model: Any) -> list[Any]:
    """transformers 5.5 does not stack Qwen3.5's experts, which quantised checkpoints store one by one."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    mapping = get_model_conversion_mapping(model)
    has_converters = any(isinstance(entry, WeightConverter) for entry in mapping)
    if model.config.get_text_config().model_type == "qwen3_5_moe_text" and not has_converters:
        return [*mapping, *get_checkpoint_conversion_mapping("qwen2_moe")]
    return mapping


class _Source(NamedTuple):
    tensor: StoredTensor
    pattern: str | None


def _describe(sources: list[_Source]) -> str:
    return f"{sources[0].tensor}" + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


class _Conversion(NamedTuple):
    converter: Any
    target: str
    sources: list[_Source]
    dtype: torch.dtype

    def run(self, model: Any, load: Callable[[StoredTensor], Any]) -> dict[str, Any]:
        """The converter's results by their names in the model, given `load(tensor)` for each source."""
        converter = copy.deepcopy(self.converter)
        for tensor, pattern in self.sources:
            converter.add_tensor(self.target, tensor.name, pattern, partial(load, tensor))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _EagerConverter:
    """Runs the converters that need whole tensors, and keeps the results of the latest alone."""

    def __init__(self, model: Any) -> None:
        self._model = copy.deepcopy(model)  # converters look up its shapes, which sharding is about to change
        self._results: dict[str, Tensor] = {}

    def defer(self, conversion: _Conversion) -> dict[str, LazyTensor]:
        shapes = conversion.run(
            self._model, lambda each: torch.empty(each.shape, dtype=conversion.dtype, device="meta")
        )
        return {name: _Deferred(like.shape, partial(self._result, conversion, name)) for name, like in shapes.items()}

    def _result(self, conversion: _Conversion, name: str) -> Tensor:
        if name not in self._results:
            self._results.clear()
            self._results = conversion.run(self._model, lambda each: each.read(each.whole).to(conversion.dtype))
        return self._results[name]


class _Deferred(LazyTensor):
    def __init__(self, shape: torch.Size, compute: Callable[[], Tensor]) -> None:
        self.shape, self._compute = shape, compute

    def read(self, box: Box) -> Tensor:
        return self._compute()[box]
