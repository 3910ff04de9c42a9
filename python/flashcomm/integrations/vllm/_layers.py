"""What flashcomm adds to the modules that it takes. Each class goes above the module's own, which `super()` reaches."""

from typing import Any

from torch import Tensor, nn

from flashcomm.integrations.vllm._deferred import Comm, Sharded, Stream, Unsummed, ops, whole


class RowLinear(nn.Module):
    """An unquantised row-parallel layer, whose matmul is ours if it `fuses`, and whose sum may wait for a norm."""

    flashcomm: Comm
    fuses: bool
    defers: bool

    def forward(self: Any, input_: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self.reduce_results:  # a model may turn this off at any time
            return super().forward(input_, *args, **kwargs)
        x = input_ if self.input_is_parallel else input_.chunk(self.tp_size, -1)[self.tp_rank].contiguous()
        bias = None if self.skip_bias_add else self.bias  # every rank holds all of it
        if self.fuses:
            y = Unsummed(x, self.flashcomm, self.weight, bias)
        else:
            y = Unsummed(self.quant_method.apply(self, x, bias if self.tp_rank == 0 else None), self.flashcomm)
        return _with_bias(self, y if self.defers else y.whole())


class PartialRowLinear(nn.Module):
    """A quantised or LoRA row-parallel layer, whose `reduce_results` we have turned off to leave the sum to a norm."""

    flashcomm: Comm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        if isinstance(result, tuple):
            return Unsummed(result[0], self.flashcomm), result[1]
        return Unsummed(result, self.flashcomm)


class ColumnLinear(nn.Module):
    """An unquantised column-parallel layer that gathers its input as it multiplies."""

    def forward(self: Any, input_: Any) -> Any:
        if not isinstance(input_, Sharded) or input_.value is not None:
            return super().forward(whole(input_))
        bias = None if self.skip_bias_add else self.bias
        return _with_bias(self, ops._whole_rows_mm.default(input_.x, self.weight, bias, *input_.comm[:5]))


class Norm(nn.Module):
    """An RMS norm of the residual stream, which finishes the block before it."""

    flashcomm: Comm
    weight_offset: float
    shards: bool  # some step may use FC1
    gathers: bool  # or else a `ColumnLinear` follows

    def forward(self, x: Any, residual: Any = None) -> Any:
        if residual is not None:
            if isinstance(x, Unsummed) or isinstance(residual, Sharded):
                return self._add_and_norm(x, residual)
            return super().forward(whole(x), whole(residual))
        if isinstance(x, Stream) and x.output is not None and x.value is None:
            normed, x.residual = self._add_and_norm(x.output, x.residual)
            x.output = None
            return normed
        return super().forward(whole(x))

    def _add_and_norm(self: Any, output: Any, residual: Any) -> tuple[Tensor | Sharded, Tensor | Sharded]:
        # What another reader has made whole, it may have changed since.
        summed = not isinstance(output, Unsummed) or output.value is not None
        operands = (whole(output), None, None) if summed else (output.x, output.weight, output.bias)
        rows = residual.x if isinstance(residual, Sharded) and residual.value is None else whole(residual)
        comm = self.flashcomm
        normed, rows = ops._sum_norm.default(
            *operands, rows, self.weight, self.variance_epsilon, self.weight_offset, summed, self.gathers, *comm
        )
        if (bias := getattr(self, "bias", None)) is not None:  # vllm-ascend's, from a smoothed checkpoint
            normed = normed.add_(bias)
        return normed if self.gathers else Sharded(normed, comm), Sharded(rows, comm) if self.shards else rows


class TransformersLayer(nn.Module):
    """A decoder layer from transformers, whose additions to the residual wait for the next norm."""

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        stream = hidden_states if isinstance(hidden_states, Stream) else Stream(hidden_states)
        return super().forward(stream, *args, **kwargs)


class WatchedLayer(nn.Module):
    """A decoder layer whose output leaves the model's forward: for a hook, or for the next pipeline stage."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return whole(super().forward(*args, **kwargs))


def _with_bias(layer: Any, y: Any) -> Any:
    return (y, layer.bias if layer.skip_bias_add else None) if layer.return_bias else y
