"""`rebind`: moves a parallel model or layer to another group."""

from typing import TypeVar

from torch import nn

from flashcomm._group import GroupInfo, GroupLike, group_info

_Module = TypeVar("_Module", bound=nn.Module)


def rebind(model_or_layer: _Module, group: GroupLike = None) -> _Module:
    """Moves a parallel model or layer, or a module that holds some, to another group, in place, and returns it.

    It talks to no other rank and copies no weights, so the old group may be broken or destroyed. All ranks must call
    it before they use the model again. An `FC1Context` of the old group does not follow; build it anew.

    Args:
        model_or_layer: Its layers must all be on one group.
        group: A process group or 1-D device mesh of the same size, in which this process has the same rank. The
            default is the world.
    """
    if not isinstance(model_or_layer, nn.Module):
        raise TypeError(f"rebind takes a model or a layer, not {type(model_or_layer).__name__}")
    new, places = group_info(group), _places(model_or_layer)
    old = {holder[name] for holder, name in places}
    if not old:
        raise ValueError(f"this {type(model_or_layer).__name__} holds no parallel layer, so there is nothing to rebind")
    if len(old) > 1:
        raise ValueError(f"the layers are on the groups {sorted(tp.name for tp in old)}; rebind each part by itself")
    (tp,) = old
    if (tp.rank, tp.size) != (new.rank, new.size):
        raise ValueError(
            f"this process holds the shards of rank {tp.rank} of {tp.size}, but in the new group it is "
            f"rank {new.rank} of {new.size}"
        )
    for holder, name in places:
        holder[name] = new
    return model_or_layer


def _places(root: nn.Module) -> list[tuple[dict[str, GroupInfo], str]]:
    """The attributes that name a group: those of the modules, and of the objects of ours that they hold."""
    holders = [vars(module) for module in root.modules()]
    holders += [
        vars(value)
        for holder in list(holders)
        for value in holder.values()
        if type(value).__module__.startswith("flashcomm.") and hasattr(value, "__dict__")
    ]
    return [(holder, name) for holder in holders for name, value in holder.items() if isinstance(value, GroupInfo)]
