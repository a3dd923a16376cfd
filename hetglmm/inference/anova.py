"""Tests of terms, of types 2 and 3. The hypotheses are SAS's and lmerTest's, in any coding.

Each block of columns gets *effects* that are functions of the cell means, and so have a meaning
of their own: a level less the first, with the block's other factors crossed and all the rest
averaged over. A term contains another if it has the same covariates and more factors.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from _modelkit.design.collinearity import (
    clean_product,
    estimable_combinations,
    independent_columns,
)
from _modelkit.design.matrix import INTERCEPT, Block
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from _modelkit.results.estimability import Hypotheses, against_directions, warn_of_lost_part
from _modelkit.results.hypotheses import joint_test
from hetglmm.design.pairs import Pair
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.inference.grid import left_out
from hetglmm.inference.unpenalized import UnpenalizedFit

_FIRST = np.zeros(1, dtype=np.int64)


class _Block(NamedTuple):
    """Columns that are products of the same factors and covariates."""

    label: str
    names: list[str]
    covariates: frozenset[str | Pair | None]
    factors: frozenset[str]  # of its term
    codings: dict[str, Floats]  # for a covariate, an identity
    places: dict[str, Ints]  # of each column within each coding

    def contains(self, other: "_Block") -> bool:
        return self.covariates == other.covariates and self.factors > other.factors

    def differences(self, code: str) -> Floats:
        """From a factor's levels to this block's effects."""
        size, width = self.codings[code].shape
        return np.eye(size) if width >= size else np.eye(size)[1:] - np.eye(size)[0]

    @property
    def effect_places(self) -> dict[str, Ints]:
        return _places({code: len(self.differences(code)) for code in self.codings})


def anova(fit: UnpenalizedFit, kind: int) -> pd.DataFrame:
    """`kind` is the type."""
    blocks = list(_blocks(fit))
    names = [name for block in blocks for name in block.names]
    sizes = [math.prod(len(b.differences(code)) for code in b.codings) for b in blocks]
    owners = np.repeat(np.arange(len(blocks)), sizes)
    effects = _effects(blocks, sizes, is_averaged=kind == 3)
    tester = _Third(fit, blocks, effects) if kind == 3 else _Second(fit, names, effects)
    to_params = 1.0 * np.equal.outer(np.array(names, object), np.array(fit.estimates.names, object))
    rows, skipped = {}, {INTERCEPT, *fit.spec.fixed_intercepts}
    terms = {block.label: block for block in blocks if block.label not in skipped}
    for label, term in sorted(terms.items(), key=lambda item: len(item[1].codings)):
        own = np.array([block.label == label for block in blocks])[owners]
        above = np.array([block.contains(term) for block in blocks])[owners]
        contrasts = tester.contrasts(own, above)
        if fit.aliases and len(contrasts) < np.linalg.matrix_rank(effects[own]):
            warn_of_lost_part(label, len(contrasts) > 0, stacklevel=4)
        rows[label] = _test(fit, contrasts @ to_params)
    found = np.reshape(list(rows.values()), (-1, 4)).T
    columns = {
        "F": found[0],
        "df_num": found[1].astype(int),
        "df_den": found[2],
        "pvalue": found[3],
    }
    return pd.DataFrame(columns, pd.Index(rows, name="term"))


def _test(fit: UnpenalizedFit, rows: Floats) -> tuple[float, int, float, float]:
    if not len(rows := rows[rows.any(axis=1)]):
        return np.nan, 0, np.nan, np.nan
    test = joint_test(fit, Hypotheses(rows, np.zeros(len(rows)), np.ones(len(rows), dtype=bool)))
    if test.distribution == "F":
        return test.statistic, test.df_num, test.df_denom, float(test.pvalue)
    return test.statistic / max(test.df_denom, 1), test.df_denom, np.inf, float(test.pvalue)


def _blocks(fit: UnpenalizedFit) -> Iterator[_Block]:
    spec = fit.spec
    columns = [*spec.fixed, *(column for column in left_out(spec) if column.bar == -1)]
    if not isinstance(spec.recipe, FormulaRecipe):
        for name in dict.fromkeys([*spec.fixed_names, *(column.name for column in columns)]):
            yield _Block(name, [name], frozenset([name]), frozenset(), {}, {})
        return
    design = spec.recipe.designs[-1]
    names = {(column.source, column.pair): column.name for column in columns}
    for block in design.blocks:
        pairs: list[Pair | None] = [
            c.pair for c in columns if c.pair and c.source == block.names[0]
        ]
        codings = {code: _coding(block, code, design.variables) for code in block.contrasts}
        places = _places({code: own.shape[1] for code, own in codings.items()})
        factors = frozenset(block.term).intersection(design.levels)
        for pair in pairs or [None]:
            covariates = frozenset[str | Pair | None]([*block.term, pair]) - factors
            own = [names.get((name, pair), name) for name in block.names]
            yield _Block(block.label, own, covariates, factors, codings, places)


def _coding(block: Block, code: str, variables: dict) -> Floats:
    if (contrast := block.contrasts[code]) is not None:
        return contrast
    return np.eye(len(variables[code].suffixes) if code in variables else 1)


def _places(widths: dict[str, int]) -> dict[str, Ints]:
    """In a product of factors, where the first changes fastest."""
    count = np.arange(math.prod(widths.values()))
    places = np.unravel_index(count, tuple(widths.values()), order="F") if widths else ()
    return dict(zip(widths, places, strict=True))


def _effects(blocks: list[_Block], sizes: list[int], is_averaged: bool) -> Floats:
    """From the coefficients. Unless `is_averaged`, other factors are at their first levels."""
    rows, columns = np.cumsum([0, *sizes]), np.cumsum([0, *(len(b.names) for b in blocks)])
    effects, alike = np.zeros((rows[-1], columns[-1])), dict[frozenset, list[int]]()
    for k, block in enumerate(blocks):
        alike.setdefault(block.covariates, []).append(k)
    for i, j in ((i, j) for same in alike.values() for i in same for j in same):
        target, source = blocks[i], blocks[j]
        part, at = np.ones((sizes[i], len(source.names))), target.effect_places
        for code in target.codings | source.codings:
            size = len((target.codings | source.codings)[code])
            held = np.full((1, size), 1 / size) if is_averaged else np.eye(1, size)
            left = target.differences(code) if code in at else held
            small = clean_product(left, source.codings.get(code, np.ones((size, 1))))
            part *= small[np.ix_(at.get(code, _FIRST), source.places.get(code, _FIRST))]
        effects[rows[i] : rows[i + 1], columns[j] : columns[j + 1]] = part
    return effects


class _Third:
    """A term's own effects are zero. With empty cells they borrow from the terms above."""

    def __init__(self, fit: UnpenalizedFit, blocks: list[_Block], effects: Floats) -> None:
        self._blocks, self._effects, self._gaps = blocks, effects, effects[:, :0]
        if fit.aliases:
            named = pd.DataFrame(effects, columns=[name for b in blocks for name in b.names])
            self._gaps = clean_product(*against_directions(fit, named))

    def contrasts(self, own: Bools, above: Bools) -> Floats:
        if not self._gaps[own].any():
            return self._effects[own]
        both, units = own | above, np.eye(len(own))
        wide, higher = (
            estimable_combinations(units[part], self._gaps) @ units[part] for part in (both, above)
        )
        # What is estimable of both, at right angles to what is estimable of those above alone.
        metric = self._metric()
        if len(higher):
            wide = wide - wide @ metric @ higher.T @ np.linalg.solve(
                higher @ metric @ higher.T, higher
            )
        leading = wide[:, own] * (np.abs(wide[:, own]) > 1e-10)
        if not (pivots := independent_columns(leading)).any():
            return self._effects[:0]
        return clean_product(np.linalg.pinv(leading[:, pivots]) @ wide, self._effects)

    def _metric(self) -> Floats:
        """The inner products of the effects, as weights on one column for every level and cell."""
        terms, parts = {block.label: block for block in self._blocks}, []
        sizes = {code: len(own) for block in self._blocks for code, own in block.codings.items()}
        for block in self._blocks:
            hosts = [own for own in terms.values() if own.contains(block)] + [block]
            shares = (math.prod(sizes[f] for f in own.factors - {*block.codings}) for own in hosts)
            part = np.full((1, 1), sum(1 / share for share in shares))
            for rows in map(block.differences, block.codings):
                part = np.kron(rows @ rows.T, part)
            parts.append(part)
        return linalg.block_diag(*parts)


class _Second:
    """A term adds nothing to those that do not contain it."""

    def __init__(self, fit: UnpenalizedFit, names: list[str], effects: Floats) -> None:
        # A root of the cross-products of all the columns, with those that were left out.
        root = pd.DataFrame(fit.design_root, columns=fit.spec.fixed_names)
        for aliases in fit.aliases:
            kept = root.reindex(columns=aliases.kept, fill_value=0.0).to_numpy()
            root[aliases.left_out] = kept @ aliases.weights
        self._root = root.reindex(columns=names, fill_value=0.0).to_numpy()
        self._columns = clean_product(self._root, _cleaned(floats(np.linalg.pinv(effects))))

    def contrasts(self, own: Bools, above: Bools) -> Floats:
        order = np.r_[np.flatnonzero(~(own | above)), np.flatnonzero(own)]
        order = order[independent_columns(self._columns[:, order])]
        axes, upper = np.linalg.qr(self._columns[:, order])
        rows = (axes / upper.diagonal()).T[own[order]]
        return clean_product(rows, self._root)


def _cleaned(matrix: Floats) -> Floats:
    return matrix * (np.abs(matrix) > 1e-12 * np.abs(matrix).max(initial=0.0))
