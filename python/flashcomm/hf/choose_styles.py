"""Decides how each block of a model is split. It changes nothing."""

import inspect
from typing import Any

from torch import nn

from flashcomm.hf import families
from flashcomm.hf.dry_run import unsound_blocks
from flashcomm.hf.foreign import is_foreign
from flashcomm.hf.outline import Outline
from flashcomm.hf.plan import Plan
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.attention import Attention, is_attention
from flashcomm.hf.styles.base import CannotSplit, Role, Roles, Style, Whole, holds_experts
from flashcomm.hf.styles.experts import Experts
from flashcomm.hf.styles.gated_delta import GatedDelta, is_gated_delta
from flashcomm.hf.styles.mlp import MLP, LooseMLP
from flashcomm.hf.styles.moe import LooseExperts, MoE, ProvenMoE
from flashcomm.hf.styles.vocabulary import Vocabulary
from flashcomm.layers.moe_block import check_block

_SEQUENCE_ARGUMENTS = {"attention_mask", "cache", "cache_params", "past_key_values"}
_CHECKED = (Attention, MLP, GatedDelta, MoE, LooseExperts)
_NO_ROW = "a block is a module that holds colwise projections and one rowwise projection, and the plan names none"


class StyledOutline(Outline):
    """A model's outline, with the style of each block; or an error that names what stands in the way."""

    def __init__(self, model: Any, plan: Plan | None, splitter: Splitter, may_stay_whole: bool = False) -> None:
        super().__init__(model, plan)
        self._splitter, self.users_plan = splitter, plan and dict(plan)
        self.no_fc1 = (
            self.family.no_fc1 if self.is_tested_type else "flashcomm has not been tested on this kind of model"
        )
        self._proven: dict[tuple[type, ...], bool] = {}
        self.styles: dict[str, Style] = {}  # by the block's name
        self.whole: dict[str, str] = {}  # why, by the name of anything else that might have been split
        self._choose_vocabulary()
        self._visit(model)
        self._check_the_untested()
        self._note_other_towers()
        if not all(self.is_in_layer(name) or isinstance(style, Vocabulary) for name, style in self.styles.items()):
            self.no_fc1 = self.no_fc1 or "it has blocks outside its stack of layers"
        if not may_stay_whole and all(isinstance(style, (Whole, Vocabulary)) for style in self.styles.values()):
            reasons = [f"{name} stays {s.description}" for name, s in self.styles.items() if isinstance(s, Whole)]
            reasons += [f"{name} stays whole: {why}" for name, why in self.whole.items() if name.endswith("}")]
            why = "; ".join(reasons[:2]) or _NO_ROW
            raise ValueError(f"flashcomm can split no block of this {self.title}: {why}; {families.GIVE_A_PLAN}")

    def _choose_vocabulary(self) -> None:
        """Code that we have not seen may read the embedding's weight, so there it is split only if the user says."""
        embedding = next((name for name, role in self.given.items() if role is Role.VOCABULARY), None)
        head = next((name for name, role in self.given.items() if role is Role.GATHERED and "." not in name), None)
        if self.is_tested_type and not self.family.whole_vocabulary:
            own = self.decoder.get_input_embeddings(), self.model.get_output_embeddings()
            names = [self.names.get(module, "") for module in own]
            embedding, head = (name if name and self.given.get(name) is not Role.WHOLE else None for name in names)
        if (name := embedding or head) is None:
            self.whole["the vocabulary"] = self.family.whole_vocabulary or "the plan does not split it"
            return
        try:
            style = Vocabulary(self.model, embedding, head, self._splitter.partition, may_pack=self.family.fast)
            self.styles[name if head in (None, name) else f"{name}, {head}"] = style
        except CannotSplit as reason:
            self.whole["the vocabulary"] = str(reason)

    def _visit(self, parent: nn.Module) -> None:
        """Finds the outermost blocks under `parent`."""
        if parent in self.layers and "forward" in vars(parent):
            raise ValueError(f"flashcomm does not support {self.names[parent]}: its forward is patched")
        if Role.ROW in (roles := self.roles_in(parent)).values():
            self._choose_loose_mlp(parent, roles)
        for key, module in parent._modules.items():
            if module is None:
                continue
            name = self.names[module]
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
        name = f"{self.names[layer]}.{{{members}}}".removeprefix(".")
        try:
            self.styles[name] = LooseMLP(layer, self.names[layer], roles)
            self.no_fc1 = self.no_fc1 or "its layers call their projections themselves"
        except CannotSplit as reason:
            self.whole[name] = str(reason)

    def _check_the_untested(self) -> None:
        """Keeps whole what a small copy shows to be unsound, of the blocks that no test has seen as they are."""
        foreign = {name: s for name, s in self.styles.items() if isinstance(s, _CHECKED) and is_foreign(s.block)}
        if foreign:
            self.no_fc1 = self.no_fc1 or f"{next(iter(foreign))} runs code that is not transformers' own"
        untested = foreign if self.is_tested else self.styles
        if not untested or self._splitter.tp.size == 1:
            return
        for name, reason in unsound_blocks(self, untested, self._splitter).items():
            self.is_tested = False
            if isinstance(style := self.styles[name], _CHECKED) and not isinstance(style, LooseMLP):
                self.styles[name] = Whole(style.block, reason)
            else:
                del self.styles[name]
                self.whole["the vocabulary" if isinstance(style, Vocabulary) else name] = reason

    def _note_other_towers(self) -> None:
        """Notes what holds weights beside the decoder, such as a vision tower, and has no block that is split."""
        around = [module for module in self.names if module is not self.decoder and self.decoder in module.modules()]
        for child in (child for module in around for child in module.children() if child not in around):
            name = self.names[child]
            is_split = any(name in key.split(", ") or key.startswith(name + ".") for key in self.styles)
            is_head = "the vocabulary" in self.whole and child is self.model.get_output_embeddings()
            if child is not self.decoder and not (is_split or is_head) and list(child.parameters()):
                self.whole[name] = "the plan does not split it"

    def _style_of(self, parent: nn.Module, key: str, module: nn.Module, name: str) -> Style | None:
        roles = self.roles_in(module)
        if self.roles.get(name) is Role.WHOLE and list(module.children()) and not isinstance(module, nn.Embedding):
            raise CannotSplit("the plan says so")
        if module is self.decoder or module in self.layers:
            return None
        if self.is_in_layer(name):
            if holds_experts(module):
                self.no_fc1 = self.no_fc1 or "its layers route the tokens themselves"
                return LooseExperts(self._experts(parent, key))
            if experts := next((key for key, child in module.named_children() if holds_experts(child)), None):
                return self._moe(parent, key, module, experts)
            if self.is_tested_type and is_gated_delta(module):
                return GatedDelta(module, name)
        if Role.ROW in roles.values():
            return (Attention if is_attention(module) else MLP)(module, name, roles)
        if self.is_in_layer(name) and (set(roles.values()) - {Role.WHOLE} or _mixes_tokens(module)):
            raise CannotSplit("the plan has no row-wise projection in it")
        return None

    def _moe(self, parent: nn.Module, key: str, block: nn.Module, experts_key: str) -> Style:
        experts = self._experts(block, experts_key)
        shared = [
            MLP(child, self.names[child], roles)
            for child in block.children()
            if Role.ROW in (roles := self.roles_in(child)).values() and not holds_experts(child)
        ]
        general = MoE(block, experts, shared, self.is_tested_type and not self.family.sums_experts_apart)
        if (
            self.is_tested_type
            and self.family.fast
            and self._equals_parallel_moe(block)
            and ProvenMoE.has_one_scheme(block)
        ):
            return ProvenMoE(parent, key, general.description)
        return general

    def _experts(self, parent: nn.Module, key: str) -> Experts:
        return Experts(parent, key, f"{self.names[parent]}.{key}", self.family.experts, self._splitter)

    def _equals_parallel_moe(self, block: nn.Module) -> bool:
        """One block of each kind is probed. The others' structure is checked."""
        kind = tuple(map(type, block.modules()))
        try:
            check_block(block, self.names[block], probe=kind not in self._proven or is_foreign(block))
        except ValueError:
            self._proven.setdefault(kind, False)
            return False
        return self._proven.setdefault(kind, True)


def _mixes_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return False
    takes_sequence = not _SEQUENCE_ARGUMENTS.isdisjoint(inspect.signature(module.forward).parameters)
    return takes_sequence or any(isinstance(inner, nn.Conv1d) for inner in module.modules())
