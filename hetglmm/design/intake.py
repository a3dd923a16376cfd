"""From a formula and a table, or from arrays, to a model's matrices and the recipe for new rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.containers import all_as_pandas
from _modelkit.data.values import (
    Values,
    as_numbers,
    is_missing,
    is_text,
    listing,
    match_levels,
    plain_values,
)
from _modelkit.design.arrays import named_matrix, shared_index, vector_table
from _modelkit.design.frame import Frame
from _modelkit.design.grouping import Grouping, learn_groupings, require_one_factor
from _modelkit.design.matrix import INTERCEPT, Design, learn_design
from _modelkit.design.table import Table
from _modelkit.families import Family
from _modelkit.formula.functions import Factor
from _modelkit.formula.syntax import formula_error
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from hetglmm.design.formula import MixedFormula, pair_arguments, read_formula
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.pairs import pair_term, read_pairs
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe, by_factor_name, group_columns
from hetglmm.design.residual import Residual, read_visits
from hetglmm.design.residual_syntax import ResidualTerm
from hetglmm.design.response import Response, read_counts, read_family, read_response
from hetglmm.design.sides import read_sides, side_column, side_columns, with_sides
from hetglmm.design.survival import (
    Survival,
    check_offset,
    eventless_notes,
    is_survival,
    read_survival,
    refuse_survival_settings,
    survival_columns,
)
from hetglmm.genes.expression import read_genes, refuse_genes_in_rows, warn_of_repeated_samples
from hetglmm.genes.gaps import usable_genes
from hetglmm.genes.platforms import PLATFORM, on_platform


class Intake(NamedTuple):
    """All that a model keeps of what the caller gave."""

    matrices: Matrices
    index: pd.Index
    groupings: tuple[Grouping, ...]
    recipe: FormulaRecipe | ArrayRecipe
    n_incomplete: int
    formula: str | None = None
    notes: tuple[str, ...] = ()
    n_jobs: int | None = None  # for screening
    progress: bool | None = None
    kept: np.ndarray | None = None  # which of the table's rows these are
    survival: Survival | None = None
    variables: Mapping[str, Values] = {}  # the caller's columns behind X, unless X has them as such
    residual: Residual | None = None


def from_table(
    table: Table,
    family: Family | None,
    n_jobs: int | None,
    progress: bool | None,
    weights: Any = None,
    ties: str | None = None,
    sides: Mapping[str, Any] | None = None,
    residual: ResidualTerm | None = None,
    **rows: Any,
) -> Intake:
    """Read the table's formula. `rows` are `subset`, `missing` and `freq_weights`."""
    formula = read_formula(
        table, [w for w in (weights, rows["freq_weights"]) if isinstance(w, str)], residual
    )
    beside = read_sides(table, sides or {}, formula.outcome)
    codes = [*formula.codes, *(code for terms in beside.values() for code in terms.codes)]
    gaps = {}
    if weights is not None:
        weights = table.vector(weights, "weights")
        gaps["weights"] = is_missing(weights)
    frame = table.frame(codes, **rows, also_missing=gaps)
    term = None
    notes: list[str] = []
    if formula.pairs:
        genes, settings, notes = _pair_settings(formula, formula.pairs, table)
        incomplete = genes.isna().to_numpy().any(axis=1)
        if settings.get("pairs") is None:
            groupings, (groups, *_) = _groups(formula, frame)
            require_one_factor(groupings, "Screening for pairs")
            if incomplete.any():
                observed = _observed(formula, frame, weights)
                genes, incomplete, lost = usable_genes(
                    genes, frame, groups, observed, rows["missing"]
                )
                notes += lost
        if incomplete.any():
            gaps[formula.pairs] = incomplete
            frame = table.frame(codes, **rows, also_missing=gaps)
        term = pair_term(
            formula.pairs, genes if frame.kept.all() else genes[frame.kept], **settings
        )

    if weights is not None:
        weights = as_numbers(plain_values(weights[frame.kept]), "weights", frame.index)
    survival = None
    if formula.survival:
        about = formula.response, formula.survival, formula.strata
        response, survival, read = read_survival(frame, *about, family, weights is not None, ties)
        notes += read
    else:
        refuse_survival_settings(ties=ties)
        response = _response(formula, frame, family, weights)
    groupings, (groups, *others) = _groups(formula, frame)
    if term and term.given is None:
        notes += warn_of_repeated_samples(term.ranks, response.times, groups)
    is_absorbed = bool(formula.survival) or response.family.is_ordinal
    designs, fixed, random = _columns(formula, frame, [g.name for g in groupings], is_absorbed)
    side_designs, parts = side_columns(beside, frame)
    notes += eventless_notes(response, groupings, (groups, *others))
    offset = sum(map(frame.numbers, formula.offsets), np.zeros(len(frame)))
    check_offset(response, offset, " + ".join(formula.offsets))
    correlated, visits = read_visits(residual, frame, response, notes, bool(beside))
    recipe = FormulaRecipe(
        designs | side_designs,
        tuple(frame.learn(code)[0] for code in formula.offsets),
        {code: frame.learn(code)[0] for code in [*formula.group, *formula.repeated]},
        formula.factors,
    )
    matrices = Matrices(
        response, fixed, random, groups, offset, frame.frequencies, term, (*others,), visits=visits
    )
    return Intake(
        with_sides(matrices, parts),
        frame.index,
        groupings,
        recipe,
        frame.n_incomplete,
        table.formula,
        tuple(notes),
        n_jobs,
        progress,
        kept=frame.kept,
        variables=_variables(recipe, fixed, frame),
        residual=correlated,
        survival=survival,
    )


def from_arrays(
    endog: Any,
    exog: Any,
    groups: Any,
    exog_re: Any,
    family: Family | None,
    independent: bool,
    missing: str,
    ties: str | None = None,
    sides: Mapping[str, Any] | None = None,
    residual: ResidualTerm | None = None,
    **vectors: Any,
) -> Intake:
    """Read arrays. `vectors` are `offset`, `freq_weights`, `weights` and the like, or None."""
    if exog is None:
        raise TypeError("exog is required; for an intercept alone, give a column of ones.")
    if groups is None and exog_re is not None:
        raise ValueError("exog_re needs groups, the label of each row's group.")
    if not (has_times := is_survival(endog, family)):
        refuse_survival_settings(ties=ties, strata=vectors.get("strata"))
    endog, exog, groups, exog_re, vectors = all_as_pandas(endog, exog, groups, exog_re, vectors)
    labels = group_columns(groups)
    effects = by_factor_name(exog_re, list(labels))
    keys = {name: "groups" + f"_{k + 1}" * (len(labels) > 1) for k, name in enumerate(labels)}
    vectors = {name: values for name, values in vectors.items() if values is not None}
    vectors |= {keys[name]: values for name, values in labels.items()}
    re_keys = {name: keys[name].replace("groups", "exog_re") for name in effects}
    given = {name: all_as_pandas(W)[0] for name, W in (sides or {}).items() if W is not None}
    if any(isinstance(W, str) for W in given.values()):
        raise TypeError(f"With arrays, {listing(given)} takes columns: ones, for an intercept.")
    others = {re_keys[name]: Z for name, Z in effects.items()} | given
    index = shared_index(endog=endog, exog=exog, **others, **vectors)
    beside = {name: named_matrix(W, name, "x") for name, W in given.items()}
    X, fixed_names = named_matrix(exog, "exog", "x")
    named = {name: named_matrix(Z, "exog_re", "z") for name, Z in effects.items()}
    outcomes = survival_columns(endog) if has_times else _outcome_columns(endog)
    frame = vector_table(outcomes | vectors, index).frame(
        [name for name in outcomes | vectors if name != "freq_weights"],
        missing=missing,
        freq_weights="freq_weights" if "freq_weights" in vectors else None,
        also_missing={"exog": is_missing(X)}
        | {re_keys[name]: is_missing(Z) for name, (Z, _) in named.items()}
        | {name: is_missing(W) for name, (W, _) in beside.items()},
    )
    kept = slice(None) if frame.kept.all() else frame.kept
    name = str(getattr(endog, "name", None) or "y")
    weights = frame.numbers("weights") if "weights" in vectors else None
    survival, notes = None, list[str]()
    if has_times:
        named_as = (
            f"Surv({', '.join(outcomes)})",
            list(outcomes),
            ["strata"] * ("strata" in vectors),
        )
        response, survival, notes = read_survival(
            frame, *named_as, family, weights is not None, ties
        )
    elif len(outcomes) == 2:
        counts = {key: frame.numbers(key) for key in outcomes}
        response = read_counts(counts, name, frame.index, family, weights)
    else:
        response = read_response(frame.values("endog"), name, frame.index, family, weights)
    groupings, codes = learn_groupings({n: {n: frame.values(key)} for n, key in keys.items()})
    notes += eventless_notes(response, groupings, codes)
    fixed = Columns(X[kept], tuple(Column(name, name, name) for name in fixed_names))
    whole = fixed
    if has_times or response.family.is_ordinal:  # A baseline or thresholds stand for the ones.
        fixed = fixed.where((fixed.values != 1).any(axis=0))
    parts = []
    for k, grouping in enumerate(groupings):
        Z, own = named.get(grouping.name, (np.ones((len(X), 1)), ["Intercept"]))
        names = [_twin(z, name, fixed) for z, name in zip(Z[kept].T, own, strict=True)]
        about = tuple(Column(name, name, name, k, independent, factor=k) for name in names)
        parts.append(Columns(Z[kept], about))
    correlated, visits = read_visits(residual, frame, response, notes, bool(beside))
    matrices = Matrices(
        response,
        fixed,
        _side_by_side(parts, len(frame)),
        codes[0] if codes else np.zeros(len(frame), dtype=np.int64),
        frame.numbers("offset") if "offset" in vectors else np.zeros(len(frame)),
        frame.frequencies,
        other_groups=codes[1:],
        visits=visits,
    )
    check_offset(response, matrices.offset, "offset")
    side_parts = [_side_part(name, W[kept], own, whole) for name, (W, own) in beside.items()]
    recipe = ArrayRecipe(
        fixed_names,
        list(labels),
        {grouping.name: part.names for grouping, part in zip(groupings, parts, strict=True)},
        {name: own for name, (_, own) in named.items()},
        "offset" in vectors,
        {
            name: (own, [column.source for column in part.about])
            for (name, (_, own)), part in zip(beside.items(), side_parts, strict=True)
        },
    )
    return Intake(
        with_sides(matrices, side_parts),
        frame.index,
        groupings,
        recipe,
        frame.n_incomplete,
        None,
        (*notes,),
        residual=correlated,
        survival=survival,
    )


def _variables(recipe: FormulaRecipe, fixed: Columns, frame: Frame) -> dict[str, Values]:
    terms = [e for bar, design in recipe.designs.items() if bar < 0 for e in design.expressions]
    names = {name for term in (*terms, *recipe.offsets) for name in term.columns}
    return {name: frame.columns[name] for name in names.difference(fixed.names)}


def _response(
    formula: MixedFormula, frame: Frame, family: Family | None, weights: Floats | None
) -> Response:
    if formula.counts:
        counts = {code: frame.numbers(code) for code in formula.counts}
        return read_counts(counts, formula.response, frame.index, family, weights)
    values, written = frame.values(formula.response), frame.learn(formula.response)[1]
    if isinstance(written, Factor):
        values = _as_categorical(written, formula.response)
        if family is None and written.ordered and len(values.categories) > 2:
            family = read_family("ordinal")
    return read_response(values, formula.response, frame.index, family, weights)


def _observed(formula: MixedFormula, frame: Frame, weights: Any) -> Bools:
    """The rows that count, as those without trials or of weight zero do not."""
    observed = np.ones(len(frame), dtype=bool)
    if formula.counts:
        observed &= sum(map(frame.numbers, formula.counts)) != 0
    if weights is not None:
        observed &= as_numbers(plain_values(weights[frame.kept]), "weights", frame.index) != 0
    return observed


def _as_categorical(factor: Factor, code: str) -> pd.Categorical:
    """A response written as `factor(y)`, in the order of its `levels=` if it has them."""
    if factor.contrast is not None:
        raise ValueError(f"{code} sets a contrast. To name the success, write I(y == 'level').")
    if factor.levels is not None:
        codes = match_levels(factor.values, factor.levels, code)
        own = plain_values(pd.Categorical.from_codes(codes, pd.Index(factor.levels)))
    elif isinstance(factor.values, pd.Categorical):
        own = factor.values
    else:
        levels = sorted(set(factor.values), key=lambda v: v.casefold() if isinstance(v, str) else v)
        own = pd.Categorical(factor.values, levels)
        if is_text(factor.values):  # The alphabet is no order of the caller's.
            return own
    return own.as_ordered() if factor.ordered else own


def _outcome_columns(endog: Any) -> dict[str, Any]:
    if np.ndim(endog) == 1:
        return {"endog": endog}
    columns = [column for _, column in pd.DataFrame(endog).items()]
    if len(columns) not in (1, 2):
        raise ValueError("endog must be one column, or two that count successes and failures.")
    names = ["endog"] if len(columns) == 1 else ["successes", "failures"]
    return dict(zip(names, columns, strict=True))


def _twin(column: Floats, own_name: str, fixed: Columns) -> str:
    """A random column that equals a fixed one takes its name."""
    X, names = fixed.values, fixed.names
    for j in np.flatnonzero(X[0] == column[0]):
        if np.array_equal(X[:, j], column):
            return names[j]
    return f"{own_name} (random)" if own_name in names else own_name


def _side_part(part: str, W: Floats, names: list[str], fixed: Columns) -> Columns:
    """New rows need not repeat a column of ones, nor one that `exog` has."""
    sources = (
        INTERCEPT if (w == 1).all() else _twin(w, f"{part}:{name}", fixed)
        for w, name in zip(W.T, names, strict=True)
    )
    about = (side_column(part, name, own, name) for name, own in zip(names, sources, strict=True))
    return Columns(W, tuple(about))


def _groups(formula: MixedFormula, frame: Frame) -> tuple[tuple[Grouping, ...], tuple[Ints, ...]]:
    """Without a factor, all rows are in one group."""
    values = {code: frame.values(code) for code in formula.group}
    groupings, codes = learn_groupings(
        {name: {code: values[code] for code in parts} for name, parts in formula.factors.items()}
    )
    return groupings, codes or (np.zeros(len(frame), dtype=np.int64),)


def _columns(
    formula: MixedFormula, frame: Frame, factors: list[str], is_absorbed: bool
) -> tuple[dict[int, Design], Columns, Columns]:
    """The design of the fixed part (under -1) and of each bar, and the columns of X and Z.

    The intercept `is_absorbed` by a baseline or thresholds, but factors are still coded beside it.
    """
    fixed = formula.fixed._replace(intercept=formula.fixed.intercept or is_absorbed)
    deferred = frozenset([formula.pairs] if formula.pairs else [])
    bars = [(factors.index(bar.factor), bar.terms, bar.independent) for bar in formula.bars]
    bars.sort(key=lambda bar: bar[0])
    designs, parts = {}, []
    for bar, (k, terms, independent) in enumerate([(0, fixed, False), *bars], start=-1):
        designs[bar], values = learn_design(terms, frame, deferred=deferred)
        about = tuple(
            Column(name, name, block.label, bar, independent, formula.pairs in block.term, factor=k)
            for block in designs[bar].blocks
            for name in block.names
        )
        parts.append(Columns(values, about))
    random = _side_by_side(parts[1:], len(frame))
    for (k, name), count in Counter((c.factor, c.name) for c in random.about).items():
        if count > 1:
            raise ValueError(
                f"More than one bar has the effect {name!r} for {factors[k]!r}. Each bar has an "
                "intercept unless it starts with 0, as in (1 | g) + (0 + x | g)."
            )
    is_kept = [not (is_absorbed and column.term == INTERCEPT) for column in parts[0].about]
    return designs, parts[0].where(np.array(is_kept, dtype=bool)), random


def _side_by_side(parts: list[Columns], n_rows: int) -> Columns:
    if len(parts) == 1:
        return Columns(floats(parts[0].values), parts[0].about)
    return Columns(
        np.hstack([np.empty((n_rows, 0)), *(part.values for part in parts)]),
        tuple(column for part in parts for column in part.about),
    )


def _pair_settings(
    formula: MixedFormula, code: str, table: Table
) -> tuple[pd.DataFrame, dict[str, Any], list[str]]:
    """The genes of `tsp(...)` for every row of the table, its other arguments, and notes."""
    arguments = pair_arguments(code, table.formula)
    settings = {name: table.option(text) for name, text in arguments.items() if name != "genes"}
    source, names = table, []
    if formula.genes is not None:
        names = formula.genes
    elif "genes" in arguments:
        genes = table.option(written := arguments["genes"])
        refuse_genes_in_rows(genes, table.data.index, written)
        source = Table(table.aligned(genes, written), table.formula)
        names = source.headings
    if settings.get("pairs") is not None:
        settings["pairs"] = read_pairs(settings["pairs"])
        names = list({gene for pair in settings["pairs"] for gene in pair})
    for name in table.columns_of([*formula.outcome, *formula.group]):
        if name in names:
            raise formula_error(
                f"{name!r} is the response or the group, so take it out of the genes.",
                table.formula,
                code,
            )
    notes: list[str] = []
    if PLATFORM in table.scope:
        names, settings["pairs"], notes = on_platform(
            names, settings.get("pairs"), table.scope[PLATFORM]
        )
    return read_genes(source, names), settings, notes
