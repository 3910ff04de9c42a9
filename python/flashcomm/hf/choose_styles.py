"""Looks a model over, and decides how each of its blocks is split. It changes nothing."""

import inspect
from typing import Any

from torch import nn

from flashcomm.hf import families
from flashcomm.hf.mixins import is_from_transformers
from flashcomm.hf.plan import Plan, roles_of, users_roles
from flashcomm.hf.split_weights import DTYPES, Sharder
from flashcomm.hf.styles.attention import Attention, is_attention
from flashcomm.hf.styles.base import CannotSplit, Role, Roles, Style, Whole
from flashcomm.hf.styles.experts import Experts, holds_experts
from flashcomm.hf.styles.gated_delta import GatedDelta, is_gated_delta
from flashcomm.hf.styles.mlp import MLP, LooseMLP
from flashcomm.hf.styles.moe import LooseExperts, MoE, ProvenMoE
from flashcomm.hf.styles.vocabulary import Vocabulary
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.moe import check_ep_size
from flashcomm.layers.moe_block import check_block

_SEQUENCE_ARGUMENTS = {"attention_mask", "cache", "cache_params", "past_key_values"}


class Survey:
    """A model's decoder, its layers and the style of each block; or an error that names what stands in the way."""

    def __init__(self, model: Any, plan: Plan | None, sharder: Sharder) -> None:
        self.model, self._sharder, self.title = model, sharder, type(model).__name__
        config = getattr(model, "config", None)
        families.check_supported(config, self.title, has_plan=plan is not None)
        self.family, self.decoder = families.family_of(config), _decoder_of(model)
        self._names = {module: name for name, module in model.named_modules()}
        self._check_model()
        stacks = [stack for stack in self.decoder.children() if isinstance(stack, nn.ModuleList)]
        self.layers = [layer for stack in stacks for layer in stack if list(layer.children())]
        self._layer_prefixes = tuple(f"{self._names[layer]}." for layer in self.layers)
        # What the sweep has seen is transformers' own code under transformers' own plan.
        blocks = [block for layer in self.layers for block in layer.children()]
        self.is_swept = families.is_swept(config) and all(map(_is_known, [self.decoder, *self.layers, *blocks]))
        self.no_fc1 = self.family.no_fc1 if self.is_swept else "flashcomm has not been tested on this kind of model"

        members = _member_names(self.decoder, self._names[self.decoder])
        self._roles = roles_of(families.USUAL_PLAN if self.is_swept else {}, filter(self._is_in_layer, members))
        self._roles |= roles_of(families.own_plan(config), members)
        self._given = users_roles({} if plan is None else plan, _member_names(model, ""))
        # transformers' plans gather a packed projection, since they cannot split it. We can.
        own = {
            name for name, role in self._roles.items() if role is Role.PACKED and self._given.get(name) is Role.GATHERED
        }
        changes = {
            name: role for name, role in self._given.items() if name not in own and self._roles.get(name) is not role
        }
        self.is_tested = self.is_swept and set(changes.values()) <= {Role.WHOLE}
        self._roles |= changes
        self._proven: dict[type, bool] = {}
        self.styles: dict[str, Style] = {}  # by the block's name
        self.whole: dict[str, str] = {}  # why, by the name of anything else that might have been split
        self._choose_vocabulary()
        self._visit(model)
        self._note_other_towers()
        if not all(self._is_in_layer(name) or isinstance(style, Vocabulary) for name, style in self.styles.items()):
            self.no_fc1 = self.no_fc1 or "it has blocks outside its stack of layers"
        if all(isinstance(style, (Whole, Vocabulary)) for style in self.styles.values()):
            reasons = [f"{name} stays {s.description}" for name, s in self.styles.items() if isinstance(s, Whole)]
            why = "; ".join(reasons[:2]) or _NO_ROW
            raise ValueError(f"flashcomm can split no block of this {self.title}: {why}; {families.GIVE_A_PLAN}")

    def _check_model(self) -> None:
        if any(isinstance(module, ParallelLayer) for module in self._names):
            raise ValueError(f"this {self.title} is parallelized already")
        if "forward" in vars(self.decoder) or "generate" in vars(self.model):
            raise ValueError(f"this {self.title} has a patched forward or generate, which flashcomm would replace")
        for name, parameter in self.model.named_parameters():
            if type(parameter) is not nn.Parameter or (parameter.dtype not in DTYPES and parameter.dim() > 0):
                kind = parameter.dtype if type(parameter) is nn.Parameter else f"a {type(parameter).__name__}"
                raise ValueError(f"{name} is {kind}, but flashcomm needs plain float32, bfloat16 or float16 weights")

    def _choose_vocabulary(self) -> None:
        """Code that we have not seen may read the embedding's weight, so there it is split only if the user says."""
        embedding = next((name for name, role in self._given.items() if role is Role.VOCABULARY), None)
        head = next((name for name, role in self._given.items() if role is Role.GATHERED and "." not in name), None)
        if self.is_swept and not self.family.whole_vocabulary:
            own = self.decoder.get_input_embeddings(), self.model.get_output_embeddings()
            names = [self._names.get(module, "") for module in own]
            embedding, head = (name if name and self._given.get(name) is not Role.WHOLE else None for name in names)
        if (name := embedding or head) is None:
            self.whole["the vocabulary"] = self.family.whole_vocabulary or "the plan does not split it"
            return
        try:
            style = Vocabulary(self.model, embedding, head, self._sharder.tp.size)
            self.styles[name if head in (None, name) else f"{name}, {head}"] = style
        except CannotSplit as reason:
            self.whole["the vocabulary"] = str(reason)

    def _visit(self, parent: nn.Module) -> None:
        """Finds the outermost blocks under `parent`."""
        if parent in self.layers and "forward" in vars(parent):
            raise ValueError(f"flashcomm does not support {self._names[parent]}: its forward is patched")
        if Role.ROW in (roles := self._roles_in(parent)).values():
            self._choose_loose_mlp(parent, roles)
        for key, module in parent._modules.items():
            if module is None:
                continue
            name = self._names[module]
            try:
                style = self._style_of(parent, key, module, name)
            except CannotSplit as reason:
                style = Whole(module, str(reason))
            if style is None:
                self._visit(module)
            elif "forward" in vars(module):
                raise ValueError(f"flashcomm does not support {name}: its forward is patched")
            elif self.styles.setdefault(name, style) is not style:
                raise ValueError(f"this {self.title} uses one block in several layers; give each layer its own copy")

    def _choose_loose_mlp(self, layer: nn.Module, roles: Roles) -> None:
        members = ", ".join(key for key, role in roles.items() if role is not Role.WHOLE)
        name = f"{self._names[layer]}.{{{members}}}".removeprefix(".")
        try:
            self.styles[name] = LooseMLP(layer, self._names[layer], roles)
            self.no_fc1 = self.no_fc1 or "its layers call their projections themselves"
        except CannotSplit as reason:
            self.whole[name] = str(reason)

    def _note_other_towers(self) -> None:
        """Notes what holds weights beside the decoder, such as a vision tower, and has no block that is split."""
        around = [module for module in self._names if module is not self.decoder and self.decoder in module.modules()]
        for child in (child for module in around for child in module.children() if child not in around):
            name = self._names[child]
            is_split = any(name in key.split(", ") or key.startswith(name + ".") for key in self.styles)
            is_head = "the vocabulary" in self.whole and child is self.model.get_output_embeddings()
            if child is not self.decoder and not (is_split or is_head) and list(child.parameters()):
                self.whole[name] = "the plan does not split it"

    def _style_of(self, parent: nn.Module, key: str, module: nn.Module, name: str) -> Style | None:
        roles = self._roles_in(module)
        if self._roles.get(name) is Role.WHOLE and list(module.children()) and not isinstance(module, nn.Embedding):
            raise CannotSplit("the plan says so")
        if module is self.decoder or module in self.layers:
            return None
        if self._is_in_layer(name):
            if holds_experts(module):
                self.no_fc1 = self.no_fc1 or "its layers route the tokens themselves"
                return LooseExperts(self._experts(parent, key))
            if experts := next((key for key, child in module.named_children() if holds_experts(child)), None):
                return self._moe(parent, key, module, experts)
            if self.is_swept and is_gated_delta(module):
                return GatedDelta(module, name)
        if Role.ROW in roles.values():
            return (Attention if is_attention(module) else MLP)(module, name, roles)
        if self._is_in_layer(name) and (set(roles.values()) - {Role.WHOLE} or _mixes_tokens(module)):
            raise CannotSplit("the plan has no row-wise projection in it")
        return None

    def _moe(self, parent: nn.Module, key: str, block: nn.Module, experts_key: str) -> Style:
        experts = self._experts(block, experts_key)
        shared = [
            MLP(child, self._names[child], roles)
            for child in block.children()
            if Role.ROW in (roles := self._roles_in(child)).values() and not holds_experts(child)
        ]
        general = MoE(block, experts, shared, self.is_swept and not self.family.sums_experts_apart)
        if self.is_swept and self.family.fast and self._equals_parallel_moe(block) and ProvenMoE.has_one_scheme(block):
            return ProvenMoE(parent, key, general.description)
        return general

    def _experts(self, parent: nn.Module, key: str) -> Experts:
        check_ep_size(self._sharder.tp, self._sharder.config)
        return Experts(parent, key, f"{self._names[parent]}.{key}", self.family.experts, self._sharder)

    def _equals_parallel_moe(self, block: nn.Module) -> bool:
        """One block of each class is probed. The others' structure is checked."""
        try:
            check_block(block, self._names[block], probe=type(block) not in self._proven)
        except ValueError:
            self._proven.setdefault(type(block), False)
            return False
        return self._proven.setdefault(type(block), True)

    def _roles_in(self, module: nn.Module) -> Roles:
        prefix = f"{self._names[module]}." if self._names[module] else ""
        members = [key for key, member in [*module._modules.items(), *module._parameters.items()] if member is not None]
        return {key: self._roles[prefix + key] for key in members if prefix + key in self._roles}

    def _is_in_layer(self, name: str) -> bool:
        return name.startswith(self._layer_prefixes)


_NO_ROW = "a block is a module that holds colwise projections and one rowwise projection, and the plan names none"


def _decoder_of(model: Any) -> Any:
    """The innermost transformers model that holds the text layers; for any other module, itself."""
    if not hasattr(model, "get_decoder"):
        return model
    inner = model.get_decoder()
    if inner is model and len(nested := [child for child in model.children() if hasattr(child, "get_decoder")]) == 1:
        inner = nested[0]  # Llama 4's causal model names itself
    return _decoder_of(inner) if inner is not model and hasattr(inner, "get_decoder") else model


def _is_known(module: nn.Module) -> bool:
    return is_from_transformers(module) or type(module).__module__.startswith("torch.nn.")


def _member_names(module: nn.Module, prefix: str) -> list[str]:
    """The names of a module's submodules, and of the parameters that are not a layer's weight or bias."""
    names = [name for name, _ in module.named_modules(prefix=prefix)]
    return names + [name for name, _ in module.named_parameters(prefix) if not name.endswith((".weight", ".bias"))]


def _mixes_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return False
    takes_sequence = not _SEQUENCE_ARGUMENTS.isdisjoint(inspect.signature(module.forward).parameters)
    return takes_sequence or any(isinstance(inner, nn.Conv1d) for inner in module.modules())
