"""Terms that would put the labels of a grouping factor in a file that leaves its groups out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from _modelkit.design.matrix import Design
from _modelkit.formula.expression import Expression
from _modelkit.formula.lookups import FEW, labels_in, matches_values
from _modelkit.saving.terms import count_entries, needed_categories


class GroupLabels(NamedTuple):
    """A grouping factor, or a part of one that has labels enough to name patients."""

    name: str
    columns: frozenset[str]  # that it is computed from
    labels: frozenset[str]  # empty if an earlier file left them out
    n_labels: int
    are_kept: bool  # The caller asked for their labels and effects.

    def are_among(self, labels: set[str]) -> bool:
        """Whether too many are shared for a coincidence, like arms A and B in studies A to F."""
        return len(labels & self.labels) >= min(self.n_labels, FEW + 1)


def refuse_groups_in_terms(
    designs: Sequence[Design], others: Sequence[Expression], groups: GroupLabels
) -> None:
    """`others` are the terms outside any design. Labels in a term's own text may stay."""
    variables = [variable for design in designs for variable in design.variables.values()]
    terms = [*(variable.expression for variable in variables), *others]
    for term in terms:
        for name, value in term.constants.items():
            # Asking for the groups' effects is no consent to a long table of their other values.
            is_long = count_entries(value) > FEW
            if (is_long or not groups.are_kept) and _lists_groups(term, name, groups):
                raise ValueError(
                    f"The term {term.code} keeps your variable {name}, which holds the labels or "
                    f"values of groups of {groups.name!r}, and those may be patients. Make the "
                    "term a column of the table, or use save(path, rows=True)."
                )
    if groups.are_kept:
        return
    learned: list[tuple[Expression, Sequence[Any]]]
    learned = [(variable.expression, variable.levels or ()) for variable in variables]
    for term in terms:
        learned += [(term, levels) for levels in _learned_levels(term)]
        for name, dtype in needed_categories(term).items():
            if name in groups.columns or groups.are_among(_many(dtype.categories)):
                raise ValueError(
                    f"The term {term.code} keeps the categories of {name!r}, which are labels of "
                    f"the groups of {groups.name!r}. Fit with that column as text, make the term "
                    "a column of the table, or use save(path, rows=True)."
                )
    for term, levels in learned:
        if _are_groups(term, levels, groups):
            raise ValueError(levels_refusal(term.code, groups.name))


def levels_refusal(code: str, factor: str) -> str:
    """What to say of a term whose levels are a factor's groups."""
    return (
        f"The levels of the term {code} name groups of {factor!r}, and those may be patients. "
        "Make what the model needs a column without their labels, or keep them with "
        "save(path, group_effects=True) or save(path, rows=True)."
    )


def _lists_groups(term: Expression, name: str, groups: GroupLabels) -> bool:
    value, is_matched = term.constants[name], matches_values(term.code)
    held, size = labels_in(value, is_matched), count_entries(value)
    if groups.columns.intersection(term.columns):
        # `means[id]` has no label, but a value at the position of each.
        is_by_position = size > FEW or (is_matched and size >= groups.n_labels)
        looked_up = term.lookups.get(name, {})
        is_for_another = bool(looked_up) and groups.columns.isdisjoint(looked_up)
        return is_by_position or (bool(held & groups.labels) and not is_for_another)
    if counts := term.lookups.get(name, {}).values():
        # A column with a value for each group is the factor under another name.
        return groups.n_labels > FEW and groups.n_labels in counts
    return size == groups.n_labels > FEW or groups.are_among(held)


def _are_groups(term: Expression, levels: Sequence[Any], groups: GroupLabels) -> bool:
    if groups.columns.isdisjoint(term.columns):
        return len(levels) == groups.n_labels > FEW or groups.are_among(_many(levels))
    if all(isinstance(level, bool) for level in levels):
        return False
    texts = labels_in(levels, False) & groups.labels
    unwritten = [text for text in texts if not any(q + text + q in term.code for q in "'\"")]
    return (
        bool(unwritten)
        or len(levels) >= groups.n_labels
        or groups.are_among(labels_in(levels, True))
    )


def _many(levels: Any) -> set[str]:
    """The texts among another column's levels, if they are too many to be mere categories."""
    return labels_in(levels, False) if len(levels) > FEW else set()


def _learned_levels(term: Expression) -> Iterator[Sequence[Any]]:
    for state in term.learned.values():
        if isinstance(state, dict):
            yield state.get("levels", ())
            yield [state["reference"]] if "reference" in state else ()
        elif isinstance(state, str):
            yield [state]
