"""The layers that a checkpoint stores quantised, and one rank's share of them.

The loader marks each such module of the model on the meta device, and the styles then read it from here.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from flashcomm import _huge_pages
from flashcomm.layers.local import Expert, LocalLinear, SeparateExperts
from flashcomm.layers.moe import LocalExperts
from flashcomm.layers.reader import Reader
from flashcomm.quantization import PACKED, UNQUANTIZED, W8A8_DYNAMIC, Held, Packed, Scheme, packed, packed_on

_ROWS_PER_SUM = 64  # torch widens what it sums, so a weight is summed a little at a time


class Source(Protocol):
    shape: torch.Size

    def read(self, box: tuple[slice, ...]) -> Tensor: ...


class StoredLinear:
    """A linear layer in a checkpoint. As it stands it is unquantised; each format has a subclass."""

    scheme: Scheme = UNQUANTIZED
    bias_cancels_offset = True  # false if the reader must take the input offset's product out of the bias

    def __init__(self, weight: Source, bias: Source | None) -> None:
        self.weight, self.bias = weight, bias

    def read_scales(self, rows: range) -> Tensor:
        """What takes each of these channels' integer product to a real one, apart from any token's own scale."""
        raise NotImplementedError

    def read_values(self, box: tuple[slice, ...]) -> Tensor:
        """Part of the weight as real numbers."""
        raise NotImplementedError

    def read_bias(self, rows: range) -> Tensor:
        return torch.zeros(len(rows), dtype=torch.float32) if self.bias is None else channels(self.bias, rows).float()

    def read_input_range(self) -> tuple[float, float]:
        """A static layer's input scale and offset."""
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> "StoredLinear":
        return self  # it never changes, and refers to an open file


class PackedLinear(StoredLinear):
    """One whose codes and scales are repacked as they are read, with no loss."""

    scheme = PACKED
    encoding: str  # of csrc/kernels/packed.h

    def columns(self, cols: range) -> packed.Columns:
        raise NotImplementedError

    def pack(self, out: Tensor, first_row: int, rows: range, cols: range, columns: packed.Columns) -> None:
        raise NotImplementedError

    @functools.cached_property
    def column_order(self) -> bytes:
        return self.columns(range(self.weight.shape[1])).order.numpy().tobytes()


class _Rows(NamedTuple):
    """Output features of layers that can be merged, one after another."""

    parts: Sequence[tuple[StoredLinear, range]]

    def scales(self) -> Tensor:
        return torch.cat([layer.read_scales(rows) for layer, rows in self.parts])

    def input_range(self) -> tuple[float, float]:
        return self.parts[0][0].read_input_range()

    def column_order(self) -> bytes:
        return getattr(self.parts[0][0], "column_order", b"")


class StoredExperts(NamedTuple):
    gate: Sequence[StoredLinear]
    up: Sequence[StoredLinear]
    down: Sequence[StoredLinear]

    @property
    def layers(self) -> list[StoredLinear]:
        return [*self.gate, *self.up, *self.down]


def channels(source: Source, rows: range) -> Tensor:
    """Some entries of a vector that is stored as `[out]`, as `[out, 1]`, or as one value for all."""
    box = [slice(0, 1)] * len(source.shape)
    if source.shape.numel() > 1 and rows:
        box[0] = slice(rows.start, rows.stop)
    return source.read(tuple(box)).reshape(-1).expand(len(rows)).clone()


def mark(module: nn.Module, stored: StoredLinear | StoredExperts) -> None:
    vars(module)["_stored"] = stored


def stored_of(module: nn.Module) -> Any:
    """The `StoredLinear` or `StoredExperts` of a module; None if it is read like any floating-point one."""
    return vars(module).get("_stored")


def can_merge(linears: Sequence[nn.Module]) -> bool:
    """Whether projections of one input take it in one form, so that they can be one matmul."""
    return len(set(map(input_form, linears))) == 1


def input_form(module: nn.Module) -> Any:
    """How a stored linear layer quantises its input; None for any other module."""
    layer = stored_of(module)
    return layer.scheme.input_form(_Rows([(layer, range(0))])) if isinstance(layer, StoredLinear) else None


def stacking(*experts: StoredExperts) -> str | None:
    """The `Config.quantization` under which our op for stacked experts serves all these, if there is one."""
    layers = [layer for each in experts for layer in each.layers]
    if not all(layer is not None and layer.scheme is layers[0].scheme and layer.bias is None for layer in layers):
        return None
    pairs = [pair for each in experts for pair in zip(each.gate, each.up, strict=True)]
    if any(len({_Rows([(layer, range(0))]).column_order() for layer in pair}) > 1 for pair in pairs):
        return None
    return {W8A8_DYNAMIC: "w8a8_dynamic", PACKED: "int4"}.get(layers[0].scheme)


def needs_exact_wire(modules: Sequence[nn.Module]) -> bool:
    """Whether `wire="int8"` must not round the partial results of these unsplit experts or row-wise projections."""
    stored = [each for each in map(stored_of, modules) if each is not None]
    layers = [layer for each in stored for layer in (each.down if isinstance(each, StoredExperts) else [each])]
    return any(layer.scheme.needs_exact_wire for layer in layers)


class StoredReader:
    """Reads shares of stored layers, to the device of `like` and for activations of its type."""

    def __init__(self, reader: Reader, like: Tensor, *, is_vocabulary: bool = False) -> None:
        self._reader, self._like, self._is_vocabulary = reader, like, is_vocabulary

    def linear(
        self, parts: Sequence[tuple[StoredLinear, range]], cols: range, *, with_bias: bool = True
    ) -> tuple[Held, Tensor | None]:
        """These rows of layers that can be merged, one after another.

        Also returns the part of the bias that is yet to be added for these columns, if the format leaves that to us.
        """
        like, scheme, sizes = self._like, parts[0][0].scheme, [len(rows) for _, rows in parts]
        sums = torch.zeros(sum(sizes), dtype=torch.float64)
        if scheme is PACKED:
            scheme, tensors, _ = self._placed(self._packed([parts], cols)[0], cols)
        else:
            weight = self._reader.empty(like.new_empty(0, dtype=scheme.weight_dtype), [sum(sizes), len(cols)])
            for target, total, (layer, rows) in zip(weight.split(sizes), sums.split(sizes), parts, strict=True):
                if target.numel() and not target.is_meta:
                    target.copy_(values := _read_weight(layer, rows, cols))
                    if not layer.bias_cancels_offset:
                        total.copy_(torch.cat([piece.sum(1) for piece in values.split(_ROWS_PER_SUM)]))
            tensors = {"weight": weight}
        bias = torch.cat([layer.read_bias(rows) for layer, rows in parts])
        stored = _Rows(parts)
        beside = {name: vector.to(like.device) for name, vector in scheme.read_stored(stored).items()}
        is_stored = with_bias and any(layer.bias is not None for layer, _ in parts)
        beside |= scheme.hold_bias(bias if with_bias else torch.zeros_like(bias), is_stored, like)
        held = Held.of(scheme, {**tensors, **beside}, len(cols))
        if all(layer.bias_cancels_offset for layer, _ in parts):
            return held, None
        return held, (-stored.input_range()[1] * sums * stored.scales()).float().to(like.device)

    def _packed(self, matrices: Sequence[Sequence[tuple[Any, range]]], cols: range) -> Tensor:
        """A stack of packed matrices, each of which is some rows of layers that can be merged."""
        columns = [parts[0][0].columns(cols) for parts in matrices]
        layouts = [
            packed.Layout([(layer.encoding, len(rows)) for layer, rows in parts], own)
            for parts, own in zip(matrices, columns, strict=True)
        ]
        shape = len(layouts), layouts[0].rows, max(layout.row_bytes for layout in layouts)
        stack = packed.empty(shape, torch.device("cpu") if self._like.device.type == "npu" else self._like.device)
        for matrix, layout, parts, own in zip(stack, layouts, matrices, columns, strict=True):
            if not stack.is_meta:
                layout.begin(matrix)
                first = 0
                for layer, rows in parts if cols else ():
                    for piece in packed.pieces(rows, layer.weight.shape[1]):
                        layer.pack(matrix, first + piece.start - rows.start, piece, cols, own)
                    first += len(rows)
        return stack

    def _placed(self, weight: Tensor, cols: range) -> Held:
        """A packed weight as the device takes it."""
        scheme = packed_on(self._like.device.type)
        return Held.of(scheme, scheme.from_cpu(weight, len(cols), self._like, self._is_vocabulary), len(cols))

    def local(
        self, parts: Sequence[tuple[StoredLinear, range]], cols: range | None = None, *, with_bias: bool = True
    ) -> Held:
        """As `linear`, for a layer that adds its bias on this rank. By default it has all the columns."""
        held, rest = self.linear(
            parts, range(parts[0][0].weight.shape[1]) if cols is None else cols, with_bias=with_bias
        )
        if rest is not None:
            held.tensors["bias"].add_(rest)
        return held

    def separate_experts(self, stored: StoredExperts, own: range, inner: range) -> SeparateExperts:
        """These inner features of some experts. The bias of `down` goes with the first feature, so it counts once."""
        experts, hidden = {}, range(stored.down[0].weight.shape[0])
        for number in own if inner else ():
            gate, up = (self.local([(layers[number], inner)]) for layers in (stored.gate, stored.up))
            down = self.local([(stored.down[number], hidden)], inner, with_bias=inner.start == 0)
            experts[number] = Expert(gate, up, down)
        return SeparateExperts(experts)

    def fill_experts(self, experts: LocalExperts, stored: StoredExperts, own: range, inner: range) -> None:
        """Gives memory and values to stacked experts that were built on the meta device."""
        hidden = range(stored.down[0].weight.shape[0])
        if isinstance(experts._scheme, Packed) and own:
            gate_up = self._packed([[(stored.gate[n], inner), (stored.up[n], inner)] for n in own], hidden)
            self._placed(gate_up, hidden).give_to(experts, "gate_up")
            down = self._packed([[(stored.down[n], hidden)] for n in own], inner)
            return self._placed(down, inner).give_to(experts, "down")
        _huge_pages.allocate(experts, self._like.device)
        for number in () if self._like.is_meta else own:
            for projection, layers in stored._asdict().items():
                rows, cols = (hidden, inner) if projection == "down" else (inner, hidden)
                beside = layers[number].scheme.read_stored(_Rows([(layers[number], rows)])) if rows else {}
                for name, vector in beside.items():
                    W8A8_DYNAMIC.write(*experts.destination(name, number, projection), vector)
                if inner:
                    weight = _read_weight(layers[number], rows, cols)
                    W8A8_DYNAMIC.write(*experts.destination("weight", number, projection), weight)

    def read_whole(self, model: nn.Module) -> None:
        """Replaces the stored modules that no style has split. An embedding is left, to be read as real values."""
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Embedding):
                continue
            if isinstance(stored := stored_of(module), StoredLinear):
                model.set_submodule(name, LocalLinear(self.local([(stored, range(stored.weight.shape[0]))])))
            elif stored is not None:
                own, inner = range(len(stored.gate)), range(stored.gate[0].weight.shape[0])
                experts = self.separate_experts(stored, own, inner)
                experts.is_partial = False
                model.set_submodule(name, experts)


def _read_weight(layer: StoredLinear, rows: range, cols: range) -> Tensor:
    return layer.weight.read((slice(rows.start, rows.stop), slice(cols.start, cols.stop)))
