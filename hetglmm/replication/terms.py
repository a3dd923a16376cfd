"""The column that a user names, the groups to compare it in, and what to adjust it for."""

import re
from typing import Any, NamedTuple

from _modelkit.arguments import check_choice
from _modelkit.data.values import did_you_mean, listing
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Column
from hetglmm.design.pairs import Pair, pair_name, read_pairs
from hetglmm.inference.fitted import MixedFit


class Term(NamedTuple):
    """`name` is as the user asked, and `column` as the model has it. A pair may be reversed."""

    name: str
    column: Column
    values: Floats


def model_columns(fit: MixedFit) -> dict[str, tuple[Column, Floats]]:
    """The fixed columns, then those that have a random effect alone."""
    columns: dict[str, tuple[Column, Floats]] = {}
    for part in (fit.matrices.fixed, fit.matrices.random):
        for column, values in zip(part.about, part.values.T, strict=True):
            columns.setdefault(column.name, (column, values))
    return columns


def find_term(fit: MixedFit, term: Any) -> Term:
    """A column by its name, a term that has one column, or any pair of the model's genes."""
    columns = model_columns(fit)
    if isinstance(term, str):
        names = [name for name, (column, _) in columns.items() if column.term == term]
        names = [term] if term in columns else names
        if len(names) == 1:
            return Term(names[0], *columns[names[0]])
        if names:
            raise ValueError(f"{term!r} has several columns. Name one of {listing(names)}.")
    if fit.spec.pairs is not None and (pair := _as_pair(term)):
        return _pair_term(fit, pair, columns)
    if not isinstance(term, str):
        raise TypeError(f"term must be one name, such as {list(columns)[-1]!r}, not {term!r}.")
    if any(term in own.aliases.left_out for own in fit.spec.redundant):
        raise ValueError(
            f"{term!r} was left out of the model, as constant or as a combination of other "
            "columns, so it has no effect of its own."
        )
    hint = did_you_mean(term, columns) or f"Its columns are {listing(columns, 12)}."
    raise ValueError(f"The model has no term {term!r}. {hint}")


def _as_pair(term: Any) -> Pair | None:
    if not isinstance(term, str):
        return read_pairs([term])[0] if isinstance(term, tuple) else None
    genes = [gene.strip() for gene in re.split("[<>]", term)]
    return read_pairs([genes[::-1] if "<" in term else genes])[0] if len(genes) == 2 else None


def _pair_term(fit: MixedFit, pair: Pair, columns: dict[str, tuple[Column, Floats]]) -> Term:
    name, opposite = pair_name(pair), pair_name((pair[1], pair[0]))
    if name in columns:
        return Term(name, *columns[name])
    if opposite in columns:
        return Term(name, columns[opposite][0], 1 - columns[opposite][1])
    source = fit.matrices.unscreened.pair_term
    assert source is not None
    for gene in pair:
        if gene not in source.genes:
            hint = did_you_mean(name, columns) or did_you_mean(gene, source.genes)
            raise ValueError(f"{gene!r} is not among the model's genes. {hint}".strip())
    column = Column(name, name, source.code, pair=pair)
    return Term(name, column, source.indicators([pair])[:, 0].astype(float))


def find_factor(fit: MixedFit, term: Term, factor: str | None) -> int:
    """The factor named, or the only one, or the only one by which the term has a random effect."""
    names = [grouping.name for grouping in fit.spec.groupings]
    if factor is not None:
        check_choice("factor", factor, names)
        return names.index(factor)
    sloped = [c.factor for c in fit.matrices.random.about if c.name == term.column.name]
    if len(names) > 1 and len(sloped) != 1:
        raise ValueError(
            f"The model has the grouping factors {listing(names)}. Say which to compare, as in "
            f"factor={names[-1]!r}."
        )
    return sloped[0] if sloped else 0


def defines(other: Column, column: Column) -> bool:
    """Whether `column` means something else without `other`: a fellow level, or a main effect."""
    return _variables(other) <= _variables(column)


def _variables(column: Column) -> set[str]:
    """`arm[T.b]:age` has `arm` and `age`."""
    has_levels = column.name != column.term
    return set(
        (re.sub(r"\[.*?\](?=:|$)", "", column.name) if has_levels else column.name).split(":")
    )
