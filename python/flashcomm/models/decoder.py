"""Carries the FC1 context through a decoder, and makes what comes out of it whole."""

import inspect
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from flashcomm import _ops
from flashcomm.context import FC1Context, build_context, gather_sequence, shard_sequence
from flashcomm.models.attention import whole_attention


class _Pass(NamedTuple):
    """One forward pass under FC1. It reaches the layers among the keyword arguments that the decoder hands down."""

    ctx: FC1Context
    embeds: Tensor  # this rank's rows; the decoder itself needs only the whole shape, for masks and positions


def connect(decoder: Any) -> None:
    decoder._positional_names = _positional_names(decoder)
    decoder.forward = partial(_decoder_forward, decoder)
    decoder.layers[0].register_forward_pre_hook(_enter_first_layer, prepend=True, with_kwargs=True)
    for layer in decoder.layers:
        layer._positional_names = _positional_names(layer)[1:]
        layer.forward = partial(_layer_forward, layer)


def _positional_names(module: Any) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def _decoder_forward(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _run_decoder(decoder, *args, **kwargs)
    except BaseException as error:
        embedding = decoder.embed_tokens
        _ops.announce_failure(embedding._tp.name, embedding.weight.device, may_wait=isinstance(error, Exception))
        raise


def _run_decoder(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = dict(zip(decoder._positional_names[: len(args)], args, strict=True), **kwargs)
    ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        return type(decoder).forward(decoder, **kwargs)  # which raises its own error

    weight, tp, config = decoder.embed_tokens.weight, decoder.embed_tokens._tp, decoder.embed_tokens._config
    shape = embeds.shape[:-1] if ids is None else ids.shape  # type: ignore[union-attr]
    ctx = build_context(shape, tp, is_prefill=shape[-1] > 1, config=config, device=weight.device)
    if ctx.enabled:
        if embeds is None:
            shard = decoder.embed_tokens(ids, ctx)
            embeds = weight.new_empty(1, 1, 1).expand(*shape, weight.shape[1])  # only its shape and type are read
        else:
            shard = shard_sequence(embeds, ctx)
        kwargs.update(input_ids=None, inputs_embeds=embeds, flashcomm_pass=_Pass(ctx, shard))

    as_dict = kwargs.pop("return_dict", decoder.config.return_dict)
    out = type(decoder).forward(decoder, return_dict=True, **kwargs)

    if ctx.enabled:
        last = out.last_hidden_state
        out.last_hidden_state = gather_sequence(last, ctx)
        if out.hidden_states is not None:
            out.hidden_states = tuple(
                out.last_hidden_state if states is last else None if states is None else gather_sequence(states, ctx)
                for states in out.hidden_states
            )
        if getattr(out, "router_logits", None):
            out.router_logits = tuple(gather_sequence(logits, ctx).flatten(0, -2) for logits in out.router_logits)
    if out.attentions:
        blocks = [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]
        out.attentions = tuple(whole_attention(b, weights) for b, weights in zip(blocks, out.attentions, strict=False))
    return out.to_tuple() if as_dict is False else out


def _enter_first_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    fc1 = kwargs.get("flashcomm_pass")
    return None if fc1 is None else ((fc1.embeds, *args[1:]), kwargs)


def _layer_forward(
    layer: Any, hidden_states: Tensor, *args: Any, flashcomm_pass: _Pass | None = None, **kwargs: Any
) -> Tensor:
    """The pre-norm layer that all families share. Under FC1 all of it but the two blocks sees only this rank's rows."""
    ctx = None if flashcomm_pass is None else flashcomm_pass.ctx
    if args:
        kwargs.update(zip(layer._positional_names[: len(args)], args, strict=True))
    kwargs.setdefault("attention_mask", None)
    normed = layer.input_layernorm(hidden_states)
    if hasattr(layer, "self_attn"):
        hidden_states = hidden_states + layer.self_attn(hidden_states=normed, ctx=ctx, **kwargs)[0]
    else:
        hidden_states = hidden_states + layer.linear_attn(hidden_states=normed, ctx=ctx, **kwargs)
    # By keyword, because a hook may replace all the positional arguments.
    return hidden_states + layer.mlp(layer.post_attention_layernorm(hidden_states), ctx=ctx)
