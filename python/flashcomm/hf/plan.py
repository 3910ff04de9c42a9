"""A plan: a table from patterns of module names to ways of splitting, in the words of transformers' `tp_plan`."""

from collections.abc import Iterable, Mapping

from flashcomm.hf.styles.base import Role

Plan = Mapping[str, str]

_ROLES = {
    "colwise": Role.COLUMN,
    "unit_colwise": Role.COLUMN,
    "packed_colwise": Role.PACKED,
    "colwise_gather_output": Role.GATHERED,
    "colwise_rep": Role.GATHERED,
    "rowwise": Role.ROW,
    "rowwise_split_input": Role.ROW,
    "rowwise_rep": Role.ROW,
    "embedding_rowwise": Role.VOCABULARY,
    "replicate": Role.WHOLE,
    "replicated_with_grad_allreduce": Role.WHOLE,
    "mla_kv_a_proj": Role.WHOLE,
}


def roles_of(plan: Plan, names: Iterable[str]) -> dict[str, Role]:
    """What a model's own plan says of the modules and parameters so named. Later entries win.

    Styles that only transformers' runtime needs, such as those for experts, are left out.
    """
    known = {pattern: _ROLES[style] for pattern, style in plan.items() if style in _ROLES}
    return {name: known[pattern] for pattern, name in _matches(known, names)}


def users_roles(plan: Plan, names: Iterable[str]) -> dict[str, Role]:
    """The same for a user's plan, in which an unknown style or a pattern that matches nothing is an error."""
    if not isinstance(plan, Mapping) or not all(isinstance(text, str) for entry in plan.items() for text in entry):
        raise TypeError("plan must map patterns to styles, such as {'layers.*.mlp.up_proj': 'colwise'}")
    roles = {}
    for pattern, style in plan.items():
        if (word := style.strip().lower()) not in _ROLES:
            raise ValueError(
                f"the plan gives '{pattern}' the style '{style}', but the styles are colwise, packed_colwise, "
                "rowwise, embedding_rowwise, colwise_gather_output and replicate"
            )
        roles[pattern.strip()] = _ROLES[word]
    matches = _matches(roles, names)
    if unmatched := sorted(roles.keys() - {pattern for pattern, _ in matches}):
        raise ValueError(f"the plan's pattern '{unmatched[0]}' matches no module or parameter of the model")
    return {name: roles[pattern] for pattern, name in matches}


def _matches(patterns: Iterable[str], names: Iterable[str]) -> list[tuple[str, str]]:
    """A pattern matches the end of a dotted name, and `*` stands for any one part."""
    paths = [(name, name.split(".")) for name in names]
    return [
        (pattern, name)
        for pattern in patterns
        for parts in [pattern.split(".")]
        for name, path in paths
        if parts[-1] in ("*", path[-1])
        and len(parts) <= len(path)
        and all(part in ("*", own) for part, own in zip(parts, path[-len(parts) :], strict=True))
    ]
