"""From a formula and a table, or from arrays, to a model's matrices and the recipe for new rows."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arrays import named_matrix, shared_index, vector_table
from _modelkit.compiled import Floats
from _modelkit.design import Design, learn_design
from _modelkit.frame import Frame
from _modelkit.functions import Factor
from _modelkit.syntax import formula_error
from _modelkit.table import Table
from _modelkit.values import is_missing, listing, match_levels, plain_values
from hetglmm.formula import MixedFormula, pair_arguments, read_formula
from hetglmm.genes import read_genes, refuse_genes_in_rows, usable_genes, warn_of_absent_genes
from hetglmm.grouping import Grouping, learn_grouping
from hetglmm.matrices import Column, Columns, Matrices
from hetglmm.pairs import pair_term, read_pairs
from hetglmm.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.response import Family, read_counts, read_response


class Intake(NamedTuple):
    """All that a model keeps of what the caller gave."""

    matrices: Matrices
    index: pd.Index
    grouping: Grouping | None
    recipe: FormulaRecipe | ArrayRecipe
    n_incomplete: int
    formula: str | None = None
    notes: tuple[str, ...] = ()
    n_jobs: int | None = None  # for screening
    progress: bool | None = None


def from_table(
    table: Table, family: Family | None, n_jobs: int | None, progress: bool | None, **rows: Any
) -> Intake:
    """Read the table's formula. `rows` are `subset`, `missing` and `freq_weights`."""
    weights = rows["freq_weights"]
    formula = read_formula(table, [weights] if isinstance(weights, str) else [])
    frame = table.frame(formula.codes, **rows)
    term, notes = None, []
    if formula.pairs:
        genes, settings = _pair_settings(formula, formula.pairs, table)
        incomplete = genes.isna().to_numpy().any(axis=1)
        if settings.get("pairs") is None and incomplete.any():
            genes, incomplete, absent = usable_genes(genes, frame.kept, _groups(formula, frame)[1])
            notes = warn_of_absent_genes(absent)
        if incomplete.any():
            frame = table.frame(formula.codes, **rows, also_missing={formula.pairs: incomplete})
        term = pair_term(
            formula.pairs, genes if frame.kept.all() else genes[frame.kept], **settings
        )

    if formula.counts:
        counts = {code: frame.numbers(code) for code in formula.counts}
        response = read_counts(counts, formula.response, frame.index, family)
    else:
        values, written = frame.values(formula.response), frame.learn(formula.response)[1]
        if isinstance(written, Factor):
            values = _as_categorical(written, formula.response)
        response = read_response(values, formula.response, frame.index, family)
    designs, fixed, random = _columns(formula, frame)
    grouping, groups = _groups(formula, frame)
    offset = sum(map(frame.numbers, formula.offsets), np.zeros(len(frame)))
    matrices = Matrices(response, fixed, random, groups, offset, _frequencies(frame), term)
    recipe = FormulaRecipe(
        designs,
        tuple(frame.learn(code)[0] for code in formula.offsets),
        tuple(frame.learn(code)[0] for code in formula.group),
    )
    return Intake(
        matrices,
        frame.index,
        grouping,
        recipe,
        frame.n_incomplete,
        table.formula,
        tuple(notes),
        n_jobs,
        progress,
    )


def from_arrays(
    endog: Any,
    exog: Any,
    groups: Any,
    exog_re: Any,
    family: Family | None,
    independent: bool,
    offset: Any,
    freq_weights: Any,
    missing: str,
) -> Intake:
    """Read arrays. A random column that equals a fixed one takes its name."""
    if exog is None:
        raise TypeError("exog is required; for an intercept alone, give a column of ones.")
    if groups is None and exog_re is not None:
        raise ValueError("exog_re needs groups, the label of each row's group.")
    vectors = {"groups": groups, "offset": offset, "freq_weights": freq_weights}
    index = shared_index(endog=endog, exog=exog, exog_re=exog_re, **vectors)
    X, fixed_names = named_matrix(exog, "exog", "x")
    if exog_re is None:
        Z, random_names = np.ones((len(X), int(groups is not None))), ["Intercept"]
    else:
        Z, random_names = named_matrix(exog_re, "exog_re", "z")
    outcomes = _outcome_columns(endog)
    given = {name: value for name, value in {**outcomes, **vectors}.items() if value is not None}
    table = vector_table(given, index)
    frame = table.frame(
        [name for name in given if name != "freq_weights"],
        missing=missing,
        freq_weights=None if freq_weights is None else "freq_weights",
        also_missing={"exog": is_missing(X), "exog_re": is_missing(Z)},
    )
    if not frame.kept.all():
        X, Z = X[frame.kept], Z[frame.kept]
    name = str(getattr(endog, "name", None) or "y")
    if len(outcomes) == 2:
        response = read_counts({k: frame.numbers(k) for k in outcomes}, name, frame.index, family)
    else:
        response = read_response(frame.values("endog"), name, frame.index, family)
    grouping, codes = None, np.zeros(len(frame), dtype=np.int64)
    if groups is not None:
        label = str(getattr(groups, "name", None) or "group")
        grouping, codes = learn_grouping({label: frame.values("groups")})
    names = [_twin(z, own, X, fixed_names) for z, own in zip(Z.T, random_names, strict=False)]
    matrices = Matrices(
        response,
        Columns(X, tuple(Column(name, name, name) for name in fixed_names)),
        Columns(Z, tuple(Column(name, name, name, 0, independent) for name in names)),
        codes,
        np.zeros(len(frame)) if offset is None else frame.numbers("offset"),
        _frequencies(frame),
    )
    recipe = ArrayRecipe(
        fixed_names, names, None if exog_re is None else random_names, offset is not None
    )
    return Intake(matrices, frame.index, grouping, recipe, frame.n_incomplete)


def _as_categorical(factor: Factor, code: str) -> pd.Categorical:
    """A response written as `factor(y)`, in the order of its `levels=` if it has them."""
    if factor.contrast is not None:
        raise ValueError(f"{code} sets a contrast. To name the success, write I(y == 'level').")
    if factor.levels is None:
        if isinstance(factor.values, pd.Categorical):
            return factor.values
        levels = sorted(set(factor.values), key=lambda v: v.casefold() if isinstance(v, str) else v)
        return pd.Categorical(factor.values, levels)
    codes = match_levels(factor.values, factor.levels, code)
    return plain_values(pd.Categorical.from_codes(codes, pd.Index(factor.levels)))


def _outcome_columns(endog: Any) -> dict[str, Any]:
    if np.ndim(endog) == 1:
        return {"endog": endog}
    columns = [column for _, column in pd.DataFrame(endog).items()]
    if len(columns) not in (1, 2):
        raise ValueError("endog must be one column, or two that count successes and failures.")
    names = ["endog"] if len(columns) == 1 else ["successes", "failures"]
    return dict(zip(names, columns, strict=True))


def _twin(column: Floats, own_name: str, X: Floats, names: list[str]) -> str:
    for j in np.flatnonzero(X[0] == column[0]):
        if np.array_equal(X[:, j], column):
            return names[j]
    return f"{own_name} (random)" if own_name in names else own_name


def _frequencies(frame: Frame) -> Floats:
    return np.ones(len(frame)) if frame.freq_weights is None else frame.freq_weights


def _groups(formula: MixedFormula, frame: Frame) -> tuple[Grouping | None, np.ndarray]:
    if not formula.group:
        return None, np.zeros(len(frame), dtype=np.int64)
    return learn_grouping({code: frame.values(code) for code in formula.group})


def _columns(formula: MixedFormula, frame: Frame) -> tuple[dict[int, Design], Columns, Columns]:
    """The design of the fixed part (under -1) and of each bar, and the columns of X and Z."""
    deferred = frozenset([formula.pairs] if formula.pairs else [])
    designs, parts = {}, []
    for bar, (terms, independent) in enumerate([(formula.fixed, False), *formula.bars], start=-1):
        designs[bar], values = learn_design(terms, frame, deferred=deferred)
        about = tuple(
            Column(name, name, block.label, bar, independent, formula.pairs in block.term)
            for block in designs[bar].blocks
            for name in block.names
        )
        parts.append(Columns(values, about))
    fixed, *bars = parts
    random = Columns(
        np.hstack([np.empty((len(frame), 0)), *(part.values for part in bars)]),
        tuple(column for part in bars for column in part.about),
    )
    repeated = pd.Index(random.names)[pd.Index(random.names).duplicated()]
    if len(repeated):
        raise ValueError(
            f"More than one bar has the effect {listing(repeated)}. Each bar has an intercept "
            "unless it starts with 0, as in (1 | g) + (0 + x | g)."
        )
    return designs, fixed, random


def _pair_settings(
    formula: MixedFormula, code: str, table: Table
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The genes of `tsp(...)` for every row of the table, and its other arguments."""
    arguments = pair_arguments(code, table.formula)
    settings = {name: table.option(text) for name, text in arguments.items() if name != "genes"}
    source, names = table, []
    if formula.genes is not None:
        names = formula.genes
    elif "genes" in arguments:
        source = _expression_table(table.option(arguments["genes"]), arguments["genes"], table)
        names = [str(name) for name in source.data.columns]
    if settings.get("pairs") is not None:
        settings["pairs"] = read_pairs(settings["pairs"])
        names = list({gene for pair in settings["pairs"] for gene in pair})
    for name in table.columns_of([*(formula.counts or [formula.response]), *formula.group]):
        if name in names:
            raise formula_error(
                f"{name!r} is the response or the group, so take it out of the genes.",
                table.formula,
                code,
            )
    return read_genes(source, names), settings


def _expression_table(genes: Any, name: str, table: Table) -> Table:
    refuse_genes_in_rows(genes, table.data.index, name)
    return Table(table.aligned(genes, name), table.formula)
