"""The rows of a linear model subject by subject, and their likelihood for any covariance."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from _modelkit.families import Family
from _modelkit.mixed.conditioning import condition
from _modelkit.mixed.linear.projection import (
    Batch,
    Forms,
    Projection,
    batches_of,
    outer_columns,
)
from _modelkit.mixed.linear.visits import Visits, distinct_rows
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats


class _Table(NamedTuple):
    """Some subjects, with zeros at the visits that they missed."""

    subjects: Ints
    columns: Ints
    pattern: Ints
    counts: Floats
    seen: Bools  # patterns by visits
    L: Floats  # patterns by visits by inner effects
    values: Floats  # subjects by visits by those columns of C, and then the response


class Subjects:
    """On conditioned columns. The inner effects are the cells' residuals, then a subject's own.

    Each factor must hold whole subjects, and those with most levels come first.
    """

    def __init__(
        self,
        y: Floats,
        X: Floats,
        factors: Sequence[GroupingFactor],
        visits: Visits,
        family: Family,
        *,
        weights: Floats,
        offset: Floats,
    ) -> None:
        # As two last factors without effects, the subjects and cells are sorted with the rows.
        structure, bare = visits.structure, np.zeros((len(y), 0))
        factors = [*factors, *(GroupingFactor(codes, bare, []) for codes in visits[1:])]
        data = mixed_data(y, X, factors, family, trials=weights, offset=offset)
        self.frame = frame = condition(data.rows, data.blocks)
        rows, levels, self.structure = frame.data, data.levels, structure
        subject, cell = np.unique(levels.codes[-2], return_inverse=True)[1], levels.codes[-1]
        self.visits, self.levels = Visits(structure, subject, cell), levels
        self.n_subjects, root = int(subject.max()) + 1, np.sqrt(rows.weights)[:, None]
        is_own = np.count_nonzero(np.bincount(levels.codes[0])) == self.n_subjects
        q = int((levels.owners == 0).sum()) if is_own else 0
        self.n_fixed, self.n_inner = len(rows.Xt), structure.n_cells + q
        Z = root * rows.Zt.T
        self.outer, shared = outer_columns(
            levels.codes, levels.owners[q:], Z[:, q:], self.n_inner, self.n_fixed
        )
        self.width, self.response = self.n_fixed + shared.shape[1], root[:, 0] * rows.y
        self._parts = root * rows.Xt.T, Z[:, :q], shared

    @cached_property
    def tables(self) -> list[_Table]:
        (X, Z, shared), (structure, subject, cell) = self._parts, self.visits
        n, size, p = self.n_subjects, structure.n_visits, self.n_fixed
        row_of, arm = np.full((n, size), -1), np.zeros(n, dtype=np.int64)
        row_of[subject, cell % size], arm[subject] = np.arange(len(cell)), cell // size
        seen = row_of >= 0
        own = Z[row_of] * seen[:, :, None] + 0.0  # Adding clears negative zeros.
        pattern = distinct_rows(np.column_stack([arm, seen, own.reshape(n, -1)]))[1]
        by_subject = sparse.csr_array((np.ones(len(cell)), (subject, np.arange(len(cell)))))
        touched = sparse.csr_array(by_subject @ abs(shared))
        any_row = row_of.max(axis=1)
        order = np.lexsort((pattern, *self.levels.codes[self._outer_factors][:, any_row]))
        tables = []
        for units, columns in batches_of(order, touched, p + self.n_inner, self.n_inner):
            units = units[np.argsort(pattern[units], kind="stable")]
            _, first, kinds = np.unique(pattern[units], return_index=True, return_inverse=True)
            at, first = row_of[units].ravel(), units[first]
            values = np.column_stack([X[at], shared[at][:, columns].toarray(), self.response[at]])
            values = (values * (at >= 0)[:, None]).reshape(len(units), size, -1)
            cells = np.eye(structure.n_cells).reshape(-1, size, structure.n_cells)[arm[first]]
            L = np.concatenate([cells * seen[first, :, None], own[first]], axis=2)
            columns, counts = np.append(np.arange(p), p + columns), floats(np.bincount(kinds))
            table = _Table(units, columns, kinds, counts, seen[first], L, values)
            tables.append(table if Z.size else _condensed(table))
        return tables

    @property
    def _outer_factors(self) -> Ints:
        return np.unique(self.levels.owners[self.n_inner - self.structure.n_cells :])


def _condensed(table: _Table) -> _Table:
    """A few made-up subjects with the same cross-products, in place of each common pattern's."""
    shape, parts = table.values.shape[1:], []
    size = math.prod(shape)
    for own in np.split(table.values, table.counts.cumsum()[:-1].astype(np.int64)):
        if len(own) > size / 4 and size <= 1000:
            flat = own.reshape(len(own), size)
            # A visit or a column on a small scale must not pass for rounding error.
            lengths = np.sqrt(np.einsum("ij,ij->j", flat, flat)).clip(min=1e-150)
            upper, pivots, rank, _ = lapack.dpstrf(flat.T @ flat / np.outer(lengths, lengths))
            own = np.triu(upper[: max(rank, 1)])[:, np.argsort(pivots)] * lengths
        parts.append(own.reshape(-1, *shape))
    pattern = np.arange(len(parts)).repeat([len(own) for own in parts])
    return table._replace(pattern=pattern, values=np.concatenate(parts))


class Derivatives(NamedTuple):
    """Of the log-likelihood, along some directions."""

    slope: Floats  # in each entry of Ω
    hessian: Floats  # were Ω linear in the parameters
    expected: Floats  # information
    mixed: Floats  # in each direction and in β, where that is given
    forms: Forms


class Point:
    """The likelihood where the cells have some covariance, and the random effects the root Γ.

    β is at its best unless given. LinAlgError is raised where the likelihood cannot be computed.
    """

    def __init__(
        self, data: Subjects, cells: Floats, gamma: Floats, reml: bool, beta: Floats | None = None
    ) -> None:
        self._data, self._reml, d, p = data, reml, data.n_inner, data.n_fixed
        root = np.zeros((len(cells) + len(gamma),) * 2)
        root[len(cells) :, len(cells) :] = gamma
        self._omega = omega = root @ root.T
        omega[: len(cells), : len(cells)] = cells
        moments, logdet, self._white = np.zeros((data.width + 1,) * 2), 0.0, []
        for table in data.tables:
            B = table.L @ omega[:d, :d] @ table.L.transpose(0, 2, 1)
            factor = np.linalg.cholesky(B + ~table.seen[:, :, None] * np.eye(B.shape[1]))
            logdet += 2.0 * table.counts @ np.log(factor.diagonal(axis1=1, axis2=2)).sum(axis=1)
            inverse = np.linalg.inv(factor)
            values, at = inverse[table.pattern] @ table.values, np.append(table.columns, -1)
            flat = values.reshape(-1, len(at))
            moments[np.ix_(at, at)] += flat.T @ flat
            self._white.append((inverse @ table.L, values))
        N, right = moments[:-1, :-1], moments[:-1, -1]
        self.projection = projection = Projection(N, p, data.outer, root)
        self._A, held = projection.A(beta is None), np.zeros(len(N))
        held[:p] = 0.0 if beta is None else beta
        self.coefficients = held + self._A @ (right - N @ held)
        self.scores, self._residuals, square = np.zeros(len(N)), [], 0.0
        for table, (_, values) in zip(data.tables, self._white, strict=True):
            residuals = values @ np.append(-self.coefficients[table.columns], 1.0)
            self.scores[table.columns] += np.tensordot(residuals, values, 2)[:-1]
            square += np.vdot(residuals, residuals)
            self._residuals.append(residuals)
        # The outer effects' own penalty. From the scores, it would lose the digits that they have.
        for own in data.outer:
            effects = self.coefficients[own.columns].reshape(own.shape).T
            square += (np.linalg.lstsq(root[own.effects, own.effects], effects)[0] ** 2).sum()
        self.loglik = data.frame.data.constant - 0.5 * (square + logdet + projection.logdet)
        if reml:
            units = np.log(np.abs(data.frame.fixed_map.diagonal())).sum()
            self.loglik += units + 0.5 * (p * math.log(2.0 * math.pi) - projection.fixed_logdet)

    def derivatives(self, directions: Floats) -> Derivatives:
        batches = []
        for table, (L, values) in zip(self._data.tables, self._white, strict=True):
            Lt = L.transpose(0, 2, 1)
            F = Lt[table.pattern] @ values[:, :, :-1]
            batches.append(Batch(table.columns, table.pattern, table.counts, Lt @ L, F))
        forms = Forms(self.projection, batches, directions, self._reml)
        first, second = forms.traces()
        pull, squares, mixed = forms.squares(self._inner_scores, self.scores, self._A)
        expected, p = 0.5 * second, self._data.n_fixed
        return Derivatives(0.5 * (pull - first), expected - squares, expected, -mixed[:, :p], forms)

    def modes(self) -> Floats:
        """The levels of one factor after another, by the columns of Z."""
        data, first, d = self._data, self._data.structure.n_cells, self._data.n_inner
        levels, own = data.levels, np.zeros((data.n_subjects, d - first))
        for table, u in zip(data.tables, self._inner_scores, strict=True) if d > first else ():
            own[table.subjects] = u @ self._omega[:d, first:d]
        modes = np.zeros((sum(levels.counts[:-2]), len(levels.owners)))
        if d > first:
            modes[levels.codes[0], : d - first] = own[data.visits.subject]
        for factor in data.outer:
            columns = slice(factor.effects.start - first, factor.effects.stop - first)
            start = levels.spans[levels.owners[columns.start]].start
            effects = self.coefficients[factor.columns].reshape(factor.shape)
            modes[start : start + len(effects), columns] = effects
        return modes

    @cached_property
    def _inner_scores(self) -> list[Floats]:
        parts = zip(self._data.tables, self._white, self._residuals, strict=True)
        return [(r[:, None, :] @ L[table.pattern])[:, 0] for table, (L, _), r in parts]
