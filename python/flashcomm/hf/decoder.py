"""A forward pass through a sharded model's layers, on the fast route or the general one, and under any schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm import _faults
from flashcomm._compare import compare_calls
from flashcomm.context import FC1Context, build_context, gather_sequence, shard_sequence
from flashcomm.hf.choose_styles import StyledOutline
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.hooks import is_watched
from flashcomm.hf.later_patches import check_later_patches
from flashcomm.hf.lockstep import begin_pass, check_batched, history, is_generating, note_history, turn
from flashcomm.hf.mixins import mix_in
from flashcomm.hf.native.caches import has_slots
from flashcomm.hf.native.route import FastRoute
from flashcomm.hf.native.run import NativeRun, cache_in
from flashcomm.hf.plan import Plan
from flashcomm.hf.schedule import HOOKED, choose_schedule, overlap_obstacle, wants_overlap
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.moe import ParallelMoE


@dataclasses.dataclass(frozen=True)
class Report:
    """What was decided for a model, for `explain`."""

    blocks: dict[str, str]  # how each is split, or why it is not, by name
    is_tested: bool
    no_fc1: str  # why FC1 cannot serve it
    is_native: bool  # whether it is of a family that the fast route serves, which is the same on all ranks
    has_experts: bool  # in a ParallelMoE


def connect(outline: StyledOutline, splitter: Splitter, fast: FastRoute) -> None:
    """Makes a decoder whose blocks are split run them under FC1, and on the fast route where it can."""
    decoder = outline.decoder
    for index, layer in enumerate(outline.layers if outline.is_tested_type else []):
        layer = mix_in(layer, Layer)
        layer._pass, layer._index = splitter.state, index
    blocks = {name: style.description for name, style in outline.styles.items()}
    blocks |= {name: f"whole: {reason}" for name, reason in outline.whole.items()}
    decoder = mix_in(decoder, Decoder)
    decoder._pass, decoder._fast = splitter.state, fast
    has_experts = any(isinstance(module, ParallelMoE) for module in decoder.modules())
    decoder._report = Report(
        blocks, outline.is_tested, outline.no_fc1, outline.is_tested_type and outline.family.fast, has_experts
    )
    decoder._layers, decoder._plan = outline.layers, outline.users_plan
    stacks = (name for name, each in decoder.named_modules() if not set(outline.layers).isdisjoint(each.children()))
    decoder._stack_name = next(stacks, "")
    if not fast.unproved:
        mix_in(decoder.norm, LastNorm)._pass = splitter.state
    decoder._norms = tuple(
        each for parent in (decoder, *outline.layers) for each in parent.children() if _is_norm(each)
    )
    decoder._has_towers = outline.model.config.get_text_config(decoder=True) is not outline.model.config
    decoder._first_parallel = (next(module for module in outline.model.modules() if isinstance(module, ParallelLayer)),)
    fast.install(decoder)
    if splitter.tp.size > 1:
        check_later_patches(decoder)


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1


class Decoder(nn.Module):
    """Mixed into the model that holds the layers. It begins a forward pass, and makes what comes out of it whole."""

    config: Any
    _pass: ForwardPass
    _fast: FastRoute
    _report: Report
    layers: Any
    _layers: list[nn.Module]  # as they were when the model was split
    _stack_name: str  # of the list that holds them, or whatever has taken their place
    _plan: Plan | None
    _first_parallel: tuple[ParallelLayer]  # whose config and device are the model's; in a tuple, as it is not a child
    _norms: tuple[Any, ...]  # those between the blocks, which every rank holds whole
    _has_towers: bool  # such as for images. Each rank runs them whole, and unlike CPUs round their results differently

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tp, device = self._pass.tp, self._first_parallel[0]._like.device
        if torch.compiler.is_compiling():
            return self._run_in_step(device, args, kwargs)
        with turn(tp):
            return self._run_in_step(device, args, kwargs)

    def _run_in_step(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Outside `generate`, a pass is a request of its own."""
        tp = self._pass.tp
        if is_generating(tp):
            out = self._run_pass(args, kwargs)
            compare_calls(tp, device)
            return out
        inputs = [value for value in (*args, *(kwargs[name] for name in sorted(kwargs))) if isinstance(value, Tensor)]
        compared = [each for each in inputs if not (self._has_towers and each.is_floating_point())]
        ids, cache = args[0] if args else kwargs.get("input_ids"), cache_in(kwargs)
        is_step = cache is not None and isinstance(ids, Tensor) and ids.dim() == 2 and ids.shape[1] == 1
        before = history(cache, tp, device)
        shared = [*compared, *([] if before is None else [before]), *([] if is_step else [self.norm_weights()])]
        begin_pass(tp, device, shared, cache, None if is_step else self.config)
        try:
            check_batched(ids)
            out = self._run_pass(args, kwargs)
            compare_calls(tp, device)
            results = out.values() if isinstance(out, dict) else out if isinstance(out, tuple) else ()
            note_history(before, compared, [cache, *results], tp)
            return out
        except BaseException:
            _faults.abandon_request(tp.name, device)
            raise
        finally:
            _faults.end_request(tp, device)

    def stack(self) -> nn.Module:
        module: Any = self
        for name in self._stack_name.split(".") if self._stack_name else ():
            module = module._modules[name]
        return module

    def norm_weights(self) -> Tensor:
        """End to end. The ranks compare them once for a prompt, and not at each call or decode step."""
        # As bytes, since under autocast to one 16-bit type `cat` refuses the other.
        return torch.cat([norm.weight.detach().view(torch.int8) for norm in self._norms] or [torch.empty(0)])

    def _run_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, (layer,) = self._pass, self._first_parallel
        device, as_dict = layer._like.device, True
        try:
            state.decoder = self
            if not self._report.no_fc1:
                as_dict, kwargs["return_dict"] = kwargs.get("return_dict", self.config.return_dict), True
            # Qwen3-VL adds image features to the output of its first layers.
            state.gather_after = (*range(len(kwargs.get("deepstack_visual_embeds") or ())), len(self._layers) - 1)
            state.output_attentions = self._records("output_attentions", kwargs)
            if not torch.compiler.is_compiling() and not self._fast.obstacle(self.config, device.type):
                state.run = self._native_run(kwargs)
                if state.run is not None and state.run.binding.is_unwatched:
                    vars(self)["layers"] = state.run.binding.listed
            if state.tp.size > 1 and not (state.run is not None and state.run.binding.is_unwatched):
                check_later_patches(self)
            out = super().forward(*args, **kwargs)
            if state.ctx is not None:
                self._gather_outputs(out, state.ctx)
        finally:
            if not torch.compiler.is_compiling():
                vars(self).pop("layers", None)
            state.clear()
        return out.to_tuple() if as_dict is False else out

    def _records(self, name: str, kwargs: dict[str, Any]) -> bool:
        return bool(kwargs.get(name) or getattr(self.config, name, False))

    def _native_run(self, kwargs: dict[str, Any]) -> NativeRun | None:
        """None for a pass that records what only the blocks' own forward makes."""
        if self._pass.output_attentions or (self._report.has_experts and self._records("output_router_logits", kwargs)):
            return None
        last = self.config.num_hidden_layers - 1  # a draft may stop early
        joins, is_eager = (
            last >= 0 and not self._records("output_hidden_states", kwargs),
            self._fast.implementation == "eager",
        )
        return NativeRun(self._fast.bind(self), is_eager, joins, (*self._pass.gather_after, last), self._pass.caches)

    def shares_steps(self, caches: list[Any]) -> bool:
        """Whether sequences with these caches can take a decode step together."""
        if not self._first_parallel[0]._like.is_cpu or self._fast.obstacle(self.config, "cpu"):
            return False
        run = self._native_run({})
        return run is not None and run.binding.is_unwatched and run.binding.knows_mixers and all(map(has_slots, caches))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._fast.unbind()
        return super()._apply(fn, recurse)

    def _gather_outputs(self, out: Any, ctx: FC1Context) -> None:
        """Sharded hidden states have no batch dimension."""

        def whole(x: Tensor | None) -> Tensor | None:
            return x if x is None or x.dim() > 2 else gather_sequence(x, ctx)

        out.last_hidden_state = whole(out.last_hidden_state)
        if out.hidden_states is not None:
            out.hidden_states = tuple(whole(states) for states in out.hidden_states)
        if self._report.has_experts and getattr(out, "router_logits", None):
            out.router_logits = tuple(gather_sequence(logits, ctx).flatten(0, -2) for logits in out.router_logits)

    def overlap_for(self, shape: tuple[int, ...], device_type: str) -> tuple[bool, str]:
        """Whether a pass over `(batch, length)` tokens would be cut into parts, and why."""
        (layer,) = self._first_parallel
        wanted, reason = wants_overlap(shape, layer._tp, layer._config, device_type)
        if wanted and (self._report.no_fc1 or self._fast.obstacle(self.config, device_type)):
            return False, "the model is not on the fast route"
        if not wanted:
            return False, reason
        binding = self._fast.bind(self)
        obstacle = overlap_obstacle(binding, binding.joins, layer._config)
        return not obstacle, obstacle or reason

    def context_for(self, tokens: Any, is_prefill: bool, device: torch.device | str) -> FC1Context:
        """The context that a pass over `tokens` would have."""
        (layer,) = self._first_parallel
        ctx = build_context(tokens, layer._tp, is_prefill=is_prefill, config=layer._config, device=device)
        if not (reason := self._report.no_fc1 or (HOOKED if ctx.enabled and is_watched(self.stack()) else "")):
            return ctx
        config = dataclasses.replace(layer._config, fc1="off")
        return build_context(tokens, layer._tp, config=config, device=device)._replace(reason=reason)


class LastNorm(nn.Module):
    """Mixed into the norm that follows the layers."""

    weight: Tensor
    _pass: ForwardPass

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        run, (x, *_) = self._pass.run, (*args, *kwargs.values())
        fits = x.is_cpu and x.dtype is self.weight.dtype and not x.requires_grad
        if run is None or run.binding.last_norm is not self or not fits:
            return super().forward(*args, **kwargs)
        return run.binding.native.norm(x)


class Layer(nn.Module):
    """Mixed into a decoder layer. Under FC1 its own forward sees only this rank's `[rows, hidden]`.

    That is right because all that lies between two blocks acts on each token alone.
    """

    _pass: ForwardPass
    _index: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self._pass
        if state.decoder is not None and args:
            decoder, state.decoder = state.decoder, None
            choose_schedule(state, args[0], decoder)
        ctx, run = state.ctx, state.run
        if ctx is not None and args[0].dim() > 2:
            args = shard_sequence(args[0], ctx), *args[1:]
        if run is None or len(args) != 1 or not run.joins[self._index]:
            out = super().__call__(*args, **kwargs)
        elif (calls := run.note(self._index, args[0], kwargs)) is None:
            return args[0]
        else:
            out = self._run_up_to_here(run, args[0], calls)
        if ctx is None or self._index not in state.gather_after:
            return out
        return (gather_sequence(out[0], ctx), *out[1:]) if isinstance(out, tuple) else gather_sequence(out, ctx)

    def _run_up_to_here(self, run: NativeRun, x: Tensor, calls: list[dict[str, Any]]) -> Tensor:
        first = self._index + 1 - len(calls)
        if (out := run.run(first, x, calls, self._pass.ctx)) is not None:
            return out
        for layer, call in zip(run.binding.layers[first:], calls, strict=False):
            x = super(Layer, layer).__call__(x, **call)
        return x

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = self._pass
        run = None if torch.compiler.is_compiling() or len(args) != 1 else state.run
        if run is not None and (out := run.run(self._index, args[0], [kwargs], state.ctx)) is not None:
            return out
        if state.must_be_fast or state.caches:
            raise RuntimeError("a layer stepped aside from the fast route")
        return super().forward(*args, **kwargs)
