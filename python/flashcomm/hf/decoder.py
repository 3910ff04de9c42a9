"""FC1 through a decoder: activations are sharded by token from the first layer's input to the last layer's output."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm import _faults, _ops
from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.context import FC1Context, build_context, gather_sequence, shard_sequence
from flashcomm.hf.choose_styles import Survey
from flashcomm.hf.fast.layer import FastLayer, cache_in, release_scratch_if_large
from flashcomm.hf.fast.overlap import Overlap, overlap_obstacle, wants_overlap
from flashcomm.hf.fast.route import FastRoute
from flashcomm.hf.fast.stack import Stack
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.lockstep import begin_pass, check_batched, running_request, turn
from flashcomm.hf.mixins import extend
from flashcomm.hf.split_weights import Sharder
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.moe import ParallelMoE


@dataclasses.dataclass(frozen=True)
class Report:
    """What was decided for a model, for `explain`."""

    blocks: dict[str, str]  # how each is split, or why it is not, by name
    is_tested: bool
    no_fc1: str  # why FC1 cannot serve it
    can_overlap: bool  # whether it is of a family that the fast route serves, which is the same on all ranks


def connect(survey: Survey, sharder: Sharder, fast: FastRoute) -> None:
    """Makes a decoder whose blocks are split run them under FC1, and on the fast route where it can."""
    decoder = survey.decoder
    for index, layer in enumerate(survey.layers if survey.is_swept else []):
        layer = extend(layer, Layer)
        layer._pass, layer._index = sharder.state, index
    blocks = {name: style.description for name, style in survey.styles.items()}
    blocks |= {name: f"whole: {reason}" for name, reason in survey.whole.items()}
    decoder = extend(decoder, Decoder)
    decoder._pass, decoder._fast = sharder.state, fast
    can_overlap = survey.is_swept and survey.family.fast and not survey.no_fc1
    decoder._report = Report(blocks, survey.is_tested, survey.no_fc1, can_overlap)
    decoder._layers = survey.layers
    decoder._has_towers = survey.model.config.get_text_config(decoder=True) is not survey.model.config
    decoder._first_parallel = (next(module for module in survey.model.modules() if isinstance(module, ParallelLayer)),)
    decoder._shards_router_logits = any(isinstance(module, ParallelMoE) for module in decoder.modules())
    fast.install(decoder, sharder.state)


class Decoder(nn.Module):
    """Mixed into the model that holds the layers. It begins a forward pass, and makes what comes out of it whole."""

    config: Any
    _pass: ForwardPass
    _fast: FastRoute
    _report: Report
    layers: Any
    _layers: list[nn.Module]  # as they were when the model was split
    _first_parallel: tuple[ParallelLayer]  # whose config and device are the model's; in a tuple, as it is not a child
    _shards_router_logits: bool
    _has_towers: bool  # such as for images. Each rank runs them whole, and unlike CPUs round their results differently

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tp, device = self._pass.tp, self._first_parallel[0]._like.device
        if torch.compiler.is_compiling():
            return self._run_as_request(device, args, kwargs)
        with turn(tp):
            if running_request(tp) is not None:
                return self._run_pass(args, kwargs)
            inputs = [value for value in (*args, *map(kwargs.get, sorted(kwargs))) if isinstance(value, Tensor)]
            compared = [each for each in inputs if not (self._has_towers and each.is_floating_point())]
            begin_pass(tp, device, compared, cache_in(kwargs))
            try:
                return self._run_as_request(device, args, kwargs)
            finally:
                _faults.end_request(tp, device)

    def _run_as_request(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            check_batched(args[0] if args else kwargs.get("input_ids"))
            return self._run_pass(args, kwargs)
        except BaseException:
            _faults.abandon_request(self._pass.tp.name, device)
            raise

    def _run_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, (layer,) = self._pass, self._first_parallel
        device, as_dict = layer._like.device, True
        try:
            if not self._report.no_fc1:
                state.config = layer._config
                as_dict, kwargs["return_dict"] = kwargs.get("return_dict", self.config.return_dict), True
            # Qwen3-VL adds image features to the output of its first layers.
            state.gather_after = (*range(len(kwargs.get("deepstack_visual_embeds") or ())), len(self._layers) - 1)
            state.output_attentions = bool(kwargs.get("output_attentions") or self.config.output_attentions)
            state.fast = not torch.compiler.is_compiling() and not self._fast.obstacle(self.config, device.type)
            state.may_run_ahead = state.fast and self._calls_every_layer_unseen(kwargs)
            if self._report.can_overlap and not torch.compiler.is_compiling():
                state.layers = self._layers
            out = super().forward(*args, **kwargs)
            if state.ctx is not None:
                self._gather_outputs(out, state.ctx)
        finally:
            state.clear()
        return out.to_tuple() if as_dict is False else out

    def _calls_every_layer_unseen(self, kwargs: dict[str, Any]) -> bool:
        """False for a pass that stops early, as a draft may, or that records hidden states."""
        config, recorded = self.config, kwargs.get("output_hidden_states")
        if (config.output_hidden_states if recorded is None else recorded) is not False:
            return False
        return config.num_hidden_layers == len(self._layers) and list(self.layers) == self._layers

    def _gather_outputs(self, out: Any, ctx: FC1Context) -> None:
        """Sharded hidden states have no batch dimension."""

        def whole(x: Tensor | None) -> Tensor | None:
            return x if x is None or x.dim() > 2 else gather_sequence(x, ctx)

        out.last_hidden_state = whole(out.last_hidden_state)
        if out.hidden_states is not None:
            out.hidden_states = tuple(whole(states) for states in out.hidden_states)
        if self._shards_router_logits and getattr(out, "router_logits", None):
            out.router_logits = tuple(gather_sequence(logits, ctx).flatten(0, -2) for logits in out.router_logits)

    def overlap_for(self, shape: tuple[int, ...], device_type: str) -> tuple[bool, str]:
        """Whether a pass over `(batch, length)` tokens would be cut into parts, and why."""
        (layer,) = self._first_parallel
        wanted, reason = wants_overlap(shape, layer._tp, layer._config, device_type)
        if wanted and (not self._report.can_overlap or self._fast.obstacle(self.config, device_type)):
            return False, "the model is not on the fast route"
        obstacle = overlap_obstacle(self._layers, layer._config, None) if wanted else ""
        return wanted and not obstacle, obstacle or reason

    def context_for(self, tokens: Any, is_prefill: bool, device: torch.device | str) -> FC1Context:
        """The context that a pass over `tokens` would have."""
        (layer,) = self._first_parallel
        config = dataclasses.replace(layer._config, fc1="off") if self._report.no_fc1 else layer._config
        ctx = build_context(tokens, layer._tp, is_prefill=is_prefill, config=config, device=device)
        return ctx._replace(reason=self._report.no_fc1) if self._report.no_fc1 else ctx


class Layer(nn.Module):
    """Mixed into a decoder layer. Under FC1 its own forward, and any hook, see only this rank's `[rows, hidden]`.

    That is right because all that lies between two blocks acts on each token alone.
    """

    _pass: ForwardPass
    _index: int
    _fast: FastLayer | None = None
    _stack: Stack | None = None  # that this layer begins

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self._pass
        if state.config is not None and args:
            config, state.config = state.config, None
            if state.layers and args[0].shape[1] > 1 and _all_can_overlap(args[0], kwargs, state, config):
                state.overlap = Overlap(args[0], state.tp.name)
            else:
                state.ctx = _enabled_context(args[0], state.tp, config)
        if state.overlap is not None:
            return self._run_in_parts(state.overlap, args, kwargs)
        ctx = state.ctx
        if (ahead := state.ran_ahead) is not None and ahead.layers:
            out = ahead.pop(self._fast, args, kwargs)
        elif ctx is None or args[0].dim() == 2:
            out = super().__call__(*args, **kwargs)
        else:
            out = super().__call__(shard_sequence(args[0], ctx), *args[1:], **kwargs)
        if self._index + 1 == len(state.layers) and isinstance(out, Tensor):
            release_scratch_if_large(out)  # the last norm and the head take their memory elsewhere
        if ctx is None or self._index not in state.gather_after:
            return out
        return (gather_sequence(out[0], ctx), *out[1:]) if isinstance(out, tuple) else gather_sequence(out, ctx)

    def _run_in_parts(self, overlap: Overlap, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fast is None or len(args) != 1 or not self._fast.takes(args[0], kwargs):
            return super().__call__(overlap.join(args[0]), *args[1:], **kwargs)
        out = overlap.run_layer(self._fast, args[0], kwargs)
        return overlap.join(out) if self._index in self._pass.gather_after else out

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fast = self._fast if self._pass.fast and not torch.compiler.is_compiling() else None
        if fast is None or len(args) != 1 or not fast.takes(args[0], kwargs):
            if self._pass.must_be_fast:
                raise RuntimeError("a layer stepped aside from the fast route")
            return super().forward(*args, **kwargs)
        out = None if self._stack is None else self._stack(args[0], kwargs)
        return fast(args[0], kwargs) if out is None else out


def _all_can_overlap(x: Tensor, kwargs: dict[str, Any], state: ForwardPass, config: Config) -> bool:
    """Collective if the pass should be cut: that changes its calls, and a hook may be on one rank alone."""
    if not wants_overlap(tuple(x.shape[:2]), state.tp, config, x.device.type)[0]:
        return False
    can = state.may_run_ahead and not overlap_obstacle(state.layers, config, cache_in(kwargs))
    return bool(_ops.stack_ranks(torch.tensor(can, device=x.device), state.tp).all())


def _enabled_context(x: Tensor, tp: GroupInfo, config: Config) -> FC1Context | None:
    ctx = build_context(x.shape[:2], tp, is_prefill=x.shape[1] > 1, config=config, device=x.device)
    return ctx if ctx.enabled else None
