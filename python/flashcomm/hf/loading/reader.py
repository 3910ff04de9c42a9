"""Gives a model on the meta device its values: slices of them to the splitter, and then the rest whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.hf.loading.lazy import LazyTensor, blocks
from flashcomm.layers.reader import Reader

_RUNS, _MOST_RUNS, _RUN = 16, 1024, 32  # the runs in a sample, and half the length of one
_STEPS = [0.618034, 0.414214]  # fractions whose multiples spread evenly


class CheckpointReader(Reader):
    """Reads the parameters and buffers of one model, which it knows by the meta tensors themselves.

    Making one unties the model's weights whose values differ, and computes the buffers that are not stored.
    """

    def __init__(self, model: Any, tensors: Mapping[str, LazyTensor], device: torch.device) -> None:
        self._device, self._tensors = device, tensors
        self._sources: dict[Tensor, LazyTensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in tensors and not self._sources.setdefault(tensor, tensors[name]).equals(tensors[name]):
                self._sources[_untie(model, name, tensor)] = tensors[name]
        self._compute_buffers(model)

    def read(self, parameter: Tensor, index: tuple[slice | int, ...]) -> Tensor:
        if not parameter.is_meta:
            return super().read(parameter, index)
        index = (*index, *[slice(None)] * (parameter.dim() - len(index)))
        spans = [range(size)[entry] for size, entry in zip(parameter.shape, index, strict=True)]
        if any(isinstance(span, range) and not span for span in spans):
            return torch.empty(parameter[index].shape, dtype=parameter.dtype)
        box = tuple(
            slice(span[0], span[-1] + 1) if isinstance(span, range) else slice(span, span + 1) for span in spans
        )
        within = tuple(slice(None, None, span.step) if isinstance(span, range) else 0 for span in spans)
        return self._sources[parameter].read(box)[within]

    def samples(self) -> dict[str, Tensor]:
        """Some values of each of the checkpoint's tensors, from the same places on every rank."""
        return {f"a sample of {name}": _sample(each) for name, each in self._tensors.items() if each.shape.numel()}

    def fill(self, model: nn.Module) -> None:
        """Reads, whole, all that is still on the meta device. What is tied stays tied."""
        filled: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter.is_meta:
                    if parameter not in filled:
                        filled[parameter] = nn.Parameter(self._whole(parameter), requires_grad=False)
                    setattr(module, name, filled[parameter])
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer not in filled:
                    filled[buffer] = self._whole(buffer) if buffer.is_meta else buffer.to(self._device)
                setattr(module, name, filled[buffer])

    def _whole(self, tensor: Tensor) -> Tensor:
        out, source = self.empty(tensor, tensor.shape), self._sources[tensor]
        if out.numel():
            for box in blocks(source.whole):
                out[box] = source.read(box)
        return out

    def _compute_buffers(self, model: Any) -> None:
        """Runs transformers' initialisation while the weights are on the meta device, where it cannot harm them."""
        for tensor in self._sources:
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if buffer.is_meta and buffer not in self._sources:
                _set(model, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu"))
        model.initialize_weights()


def _sample(tensor: LazyTensor) -> Tensor:
    """Short runs that are spread over every dimension. Each of stacked experts has two."""
    shape, runs = tensor.shape, []
    count = 1 if len(shape) < 2 else min(2 * shape[0], _MOST_RUNS) if len(shape) == 3 else _RUNS
    for run in range(count):
        places = [(run + 0.5) / count, *((run + 1) * step % 1 for step in _STEPS * len(shape))]
        starts = [int(place * size) for place, size in zip(places, shape, strict=False)]
        box = [slice(start, start + 1) for start in starts[:-1]]
        box += [slice(max(start - _RUN, 0), min(start + _RUN, shape[-1])) for start in starts[-1:]]
        runs.append(tensor.read(tuple(box) if len(shape) > 1 else tensor.whole).flatten().to(torch.float32, copy=True))
    return torch.cat(runs)


def _untie(model: Any, name: str, tied: Tensor) -> Tensor:
    """Gives `name` a tensor of its own, as transformers does when the stored copies of a tied weight differ."""
    own = nn.Parameter(tied.detach()) if isinstance(tied, nn.Parameter) else tied.detach()
    _set(model, name, own)
    model.all_tied_weights_keys = {
        target: source for target, source in model.all_tied_weights_keys.items() if name not in (target, source)
    }
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return own


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
