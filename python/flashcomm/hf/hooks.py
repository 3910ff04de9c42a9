"""Whether somebody has asked to see, or to change, what passes through a module."""

from torch import nn
from torch.nn.modules import module as torch_module

from flashcomm.hf.foreign import has_foreign_forward

# transformers leaves hooks behind that record a pass's hidden states if asked, and we have some that compare inputs.
_NOT_THE_USERS = ("transformers.utils.output_capturing", "flashcomm.hf.tower_inputs")


def has_hook(module: nn.Module) -> bool:
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__module__", "") not in _NOT_THE_USERS for hook in hooks)


def has_global_hook() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_watched(stack: nn.Module) -> bool:
    """Whether a hook, a patch or a module of the user's own would see what passes through these layers."""
    return has_global_hook() or any(
        has_hook(module) or "forward" in module.__dict__ or has_foreign_forward(module) for module in stack.modules()
    )
