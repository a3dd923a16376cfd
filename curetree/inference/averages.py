"""Predictions averaged within groups, with their covariance from every source of doubt."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from _modelkit.design.model import needed
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.results.means import Scale
from _modelkit.results.records import Rivals
from curetree.inference import delta
from curetree.inference.clusters import Sandwich, expand_smoothly
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import Ingredients, Query
from curetree.inference.request import at_times
from curetree.inference.sampling import spread_evenly
from curetree.inference.sensitivity import Sensitivity, Several
from curetree.inference.standardising import Patients
from curetree.inference.unsettled import LEANING, flat_slopes, is_rounded_off, lacks_excess
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit, Parts, Profiled
from curetree.likelihood.uncertainty import Spread

_CELLS = 50_000  # patients times times, of the sample on which errors are found
_LEAST_PATIENTS = 100  # of each group, in that sample


class Summary(NamedTuple):
    """As `Means` holds them."""

    values: Floats
    covariance: Floats
    df: Callable[[Floats], Floats]
    rivals: Callable[[Scale], Rivals] | None
    only_rivals: bool


def _terms(query: Query, ingredients: Ingredients) -> Floats:
    """Each row's answer times what it counts for, over what it counts for.

    A hazard counts by the chance of being event-free.
    """
    answer = query.answer(ingredients := ingredients.settled())
    counts = np.ones(answer.shape)
    if query.which == "hazard":
        both = query._replace(which="survival").answer(ingredients)
        counts = (both[:, ::2] + both[:, 1::2]) / 2 + 1e-300
    return np.array([answer * counts, counts])


class _Sample(NamedTuple):
    """Distinct patients under each level in turn, with their shares in each cell."""

    query: Query
    shares: sparse.csr_array  # groups and levels by rows

    def means(self, query: Query, ingredients: Ingredients) -> Floats:
        """Cells by times."""
        above, below = _terms(query, ingredients)
        return (self.shares @ above) / (self.shares @ below)

    def put_to(self, fit: CureFit | Parts) -> Floats:
        return self.means(self.query, self.query.ingredients(fit))


class Average:
    """`query` has distinct patients under each level in turn, and `group` has their groups.

    Each of `patients` is the one at its `place`, or is left out by a place of −1.
    """

    def __init__(
        self, fitted: FittedCure, query: Query, patients: Patients, place: Ints, group: Ints
    ) -> None:
        self._fitted, self._patients, self._place, self._group = fitted, patients, place, group
        self._n_levels, self._n_groups = query.n_rows // len(group), len(patients.groups)
        self._is_cumhaz = query.which == "cumhaz"  # which is that of the mean survival
        self.scale = Scale(self._by_time(delta.unbound, query), self._by_time(delta.bounded, query))
        query = query._replace(which="survival") if self._is_cumhaz else query
        if query.centre is not None:
            query = query._replace(centre=np.full(query.n_rows, -1))
        self._weight = np.bincount(place[place >= 0], patients.weight[place >= 0]).astype(float)
        self._all = self._sample(query, np.arange(len(group)), self._weight)
        if query.rule is not None:
            query = at_times(fitted.spec, query, cast(Floats, query.asked), rough=True)
        self._some = self._few(query)

    def _by_time(self, function: Callable, query: Query) -> Callable[[Floats], Floats]:
        if query.which == "rmst":
            asked = np.repeat(cast(Floats, query.asked), self._n_levels)
            query = query._replace(asked=np.tile(asked, self._n_groups))
        return lambda values: function(query, values)

    def _sample(self, query: Query, chosen: Ints, weight: Floats) -> _Sample:
        group, levels = self._group[chosen], np.arange(self._n_levels)[:, None]
        shares = np.tile(weight / np.bincount(group, weight)[group], self._n_levels)
        cells = (group * self._n_levels + levels).ravel()
        shape = self._n_groups * self._n_levels, len(cells)
        matrix = sparse.csr_array((shares, (cells, np.arange(len(cells)))), shape)
        return _Sample(query.take((chosen + len(self._group) * levels).ravel()), matrix)

    def _few(self, query: Query) -> _Sample:
        """Of each group, evenly by risk. Their errors are those of all to about two digits."""
        width = 1 if query.times is None else len(query.times)
        most = max(_CELLS // (width * self._n_levels * self._n_groups), _LEAST_PATIENTS)
        first = query.take(slice(len(self._group)))
        keys = [own.T for own in (first.patients, first.x, first.z) if own is not None]
        order = np.arange(first.n_rows)
        if first.n_rows > most:
            risk = first
            if query.times is not None:
                risk = first._replace(
                    which="survival", times=np.median([query.times], 1), rule=None
                )
            order = np.lexsort([*np.vstack(keys), risk.put_to(self._fitted.estimates.parts)[:, 0]])
        chosen = []
        for code in np.unique(self._group):
            own = order[self._group[order] == code]
            places, shares = spread_evenly(np.arange(len(own)), self._weight[own], most)
            chosen.append((own[places], shares))
        return self._sample(query, *map(np.concatenate, zip(*chosen, strict=True)))

    def _flat(self, means: np.ndarray) -> np.ndarray:
        """From cells by times on the last two axes, to groups, times and levels in turn."""
        *first, cells, times = means.shape
        shaped = means.reshape(*first, self._n_groups, self._n_levels, times)
        return shaped.swapaxes(-1, -2).reshape(*first, cells * times)

    def summary(self) -> Summary:
        own, some = self._fitted.estimates, self._some
        fit = own.parts
        values, sampling = self._estimate(fit)
        sampling, rough = sampling * self._patients.are_fitted, self._flat(some.put_to(fit))
        stretch = -1 / values if self._is_cumhaz else np.ones(len(values))
        slopes, excess = None, np.zeros(())
        if own.refits:
            draws = self._flat(np.array([some.put_to(refit) for refit in own.refits]))
            covariance = np.atleast_2d(np.cov(draws, rowvar=False))
        else:
            covariance, slopes = self._by_delta_method(fit, own.spread, own.sandwich)
            if own.sandwich is not None and slopes is not None:
                excess = (root := slopes @ own.sandwich.excess_root) @ root.T

        def shown(means: Floats) -> Floats:
            with np.errstate(divide="ignore"):
                return 0.0 - np.log(means) if self._is_cumhaz else means

        def df(gradients: Floats) -> Floats:
            if own.sandwich is None or slopes is None:
                return np.full(len(gradients), own.resample_df)
            return own.sandwich.df_along(np.nan_to_num(gradients * stretch) @ np.nan_to_num(slopes))

        covariance = (covariance + sampling) * np.outer(stretch, stretch)
        link = self.scale.stretch(shown(values)) * stretch
        for slope in flat_slopes(self._fitted, some.query, some.means):
            covariance[np.abs(self._flat(slope) * link) > LEANING] = np.nan
        if self._fitted.has_faint_excess:
            covariance[:] = np.nan
        if own.spread.flat.size and some.query.mortality:
            covariance[self._flat(lacks_excess(self._fitted, some.query, some.means))] = np.nan
        if own.spread.flat.size or delta.needs_rows(some.query, fit):  # Or it saw no events.
            times = some.query.asked
            times = None if times is None else self._flat(np.tile(times, (some.shares.shape[0], 1)))
            covariance[is_rounded_off(self.scale.of(shown(values)), times)] = np.nan
        with np.errstate(invalid="ignore"):
            shift = self.scale.of(shown(values)) - self.scale.of(shown(rough))
        shift = np.where(np.isfinite(shift), shift, 0.0)

        def account(line: Sensitivity) -> tuple[Sensitivity, Floats, Floats]:
            """Its points' means, and the root of their covariance on the means' own scale."""
            parts: Sequence[CureFit | Parts] = line.parts or cast(list, [fit, line.typical])
            points = shown(self._flat(np.array([some.put_to(one) for one in parts])))
            typical = self._flat(some.put_to(line.typical))
            square = np.zeros(covariance.shape)
            if not (own.refits and delta.needs_rows(some.query, fit) and self._fitted.rows is None):
                square = self._by_delta_method(line.typical, line.spread, None)[0]
            factor = self.scale.stretch(shown(typical)) * (-1 / typical if self._is_cumhaz else 1)
            root = _root(
                (square + excess) * np.outer(factor, factor) + sampling * np.outer(link, link)
            )
            roots = np.array([root] * len(points))
            if not line.parts:  # The errors grow along it, from the fit's own.
                roots[0] = _root(covariance * np.outer(link / stretch, link / stretch))
            return line._replace(z=line.z[: len(points)]), self.scale.of(points) + shift, roots

        accounts = [account(line) for line in self._fitted.lines] if own.has_errors else []

        def rivals(scale: Scale) -> Rivals:
            lines = []
            for line, centres, roots in accounts:
                means = self.scale.inverse(centres)
                factor = np.nan_to_num(self.scale.slope(means) * scale.stretch(means))
                centres = np.nan_to_num(scale.of(means), posinf=1e6, neginf=-1e6)
                lines.append(line._replace(params=centres, roots=roots * factor[..., None]))
            return Several(lines)

        is_alone = bool(accounts and own.sensitivity and own.sensitivity.alone and not own.refits)
        is_alone &= some.query.times is None
        return Summary(shown(values), covariance, df, rivals if accounts else None, is_alone)

    def _estimate(self, fit: CureFit | Parts) -> tuple[Floats, Floats]:
        """Over all the patients; and the covariance from which of them were sampled."""
        query, shares = self._all
        above, below = np.hstack([_terms(one, one.ingredients(fit)) for one in query.blocks()])
        with np.errstate(invalid="ignore"):  # a group that has no complete patient
            totals = shares @ below
            means = (shares @ above) / totals
        cell = shares.tocsc().indices
        influence = np.nan_to_num((above - means[cell] * below) / totals[cell])
        # Each distinct patient's, for each level and time
        influence = influence.reshape(self._n_levels, len(self._group), -1).transpose(1, 2, 0)
        influence = influence.reshape(len(self._group), -1)
        patients, kept = self._patients, self._place >= 0
        place = self._place[kept]
        share = patients.weight[kept] / np.bincount(self._group, self._weight)[self._group[place]]
        roots = []
        for code in range(self._n_groups):
            within = share * (self._group[place] == code)
            if patients.cluster is None:
                squares = np.bincount(place, within**2 / patients.counts[kept], len(influence))
                roots.append((influence.T * squares) @ influence)
            else:
                shape = patients.cluster.max() + 1, len(influence)
                roots.append(
                    sparse.csr_array((within, (patients.cluster[kept], place)), shape) @ influence
                )
        if patients.cluster is None:
            return self._flat(means), block_diag(*roots)
        sums = np.hstack(roots)
        return self._flat(means), sums.T @ sums * len(sums) / (len(sums) - 1)

    def _by_delta_method(
        self, fit: CureFit | Parts, spread: Spread, sandwich: Sandwich | None
    ) -> tuple[Floats, Floats | None]:
        """The covariance, and the slopes along the steps of `spread` or the axes of `sandwich`."""
        query, shares = self._some
        shape = shares.shape[0], query.shape[1]
        unknown = np.full((math.prod(shape),) * 2, np.nan), None
        if not spread.has_errors:
            return unknown
        profiled, steps = None, spread.root
        if sandwich is not None:
            steps = sandwich.axes[: len(steps)]
        if delta.needs_rows(query, fit):
            rows, fit = needed(self._fitted.rows).rows, cast(CureFit, fit)
            if (profiled := (expand if sandwich is None else expand_smoothly)(rows, fit)) is None:
                return unknown
            steps = (
                block_diag(steps, np.eye(profiled.n_changes)) if sandwich is None else sandwich.axes
            )
        moved = [
            delta.slope_along(step, query, fit, profiled, self._some.means) for step in steps.T
        ]
        slopes = self._flat(np.reshape(moved, (len(moved), *shape))).T
        root = slopes if sandwich is None else slopes @ sandwich.meat
        covariance = root @ root.T
        if profiled is not None and profiled.baseline_covariance is not None:
            covariance += self._from_baseline(fit, profiled)
        covariance[np.isnan(self._flat(self._some.put_to(fit)))] = np.nan
        return covariance, slopes

    @np.errstate(over="ignore", invalid="ignore")  # where a hazard ratio is infinite
    def _from_baseline(self, fit: CureFit | Parts, profiled: Profiled) -> Floats:
        """With the parameters held. Each stratum's cumulative hazards are independent."""
        (query, shares), times = self._some, cast(Floats, self._some.query.times)
        pointwise = query._replace(which="survival", rule=None) if query.rule is not None else query
        ingredients = pointwise.ingredients(fit)
        above, below = _terms(pointwise, ingredients)
        totals, cell = shares @ below, shares.tocsc().indices
        means = (shares @ above) / totals

        def influence(moved: Ingredients) -> Floats:
            above, below = _terms(pointwise, moved)
            return (above - means[cell] * below) / totals[cell]

        slopes, reads = np.zeros(ingredients.reached.shape), np.zeros((len(times), query.shape[1]))
        for columns in delta.columns_read(pointwise):
            slopes[:, columns] = delta.slope_in_hazard(influence, ingredients, "reached", columns)
            reads[columns] = np.eye(query.shape[1]) if query.rule is None else query.rule
        covariance = np.zeros((shares.shape[0] * query.shape[1],) * 2)
        for rows, risk in delta.strata_of(query, fit):
            square = delta.baseline_square(
                profiled, cast(Floats, query.x)[rows[risk.argmax()]], times
            )
            by_time = shares[:, rows] @ (slopes[rows] * risk)
            gradient = self._flat(by_time.T[:, :, None] * reads[:, None])
            covariance += gradient.T @ square @ gradient
        return covariance


def _root(covariance: Floats) -> Floats:
    """Taken through the correlations, since the means' errors may differ by many digits."""
    covariance = np.nan_to_num(covariance, posinf=0.0, neginf=0.0)
    errors = np.sqrt(covariance.diagonal().clip(min=1e-200))
    values, vectors = np.linalg.eigh((covariance / np.outer(errors, errors)).clip(-1, 1))
    kept = values > 1e-10 * values[-1]
    return errors[:, None] * vectors * np.sqrt(values * kept)
