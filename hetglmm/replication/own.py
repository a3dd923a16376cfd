"""Each group's own estimate of one effect: a regression on that group's rows."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.design.collinearity import independent_columns
from _modelkit.design.grouping import is_nested
from _modelkit.families import Family
from _modelkit.numerics.compiled import Floats, Ints, ints
from hetglmm.design.response import Response
from hetglmm.inference.fitted import MixedFit
from hetglmm.replication import firth, firth_cox, firth_ordinal
from hetglmm.replication.terms import Term, defines, find_term, model_columns

TERMS, SCORES, NOTHING = "terms", "scores", "none"
EMPTY, CONSTANT = "no rows", "term is constant"
EVENTS_PER_COEFFICIENT = 5
# With fewer clusters, a jackknife is too rough to be trusted below the model's own variance.
_MANY_CLUSTERS = 10

OwnFit = firth.StudyFit | firth_cox.CoxFit | firth_ordinal.OrdinalFit


class Own(NamedTuple):
    """One group's estimate, or in `note` why it has none."""

    note: str = ""
    adjusted_for: str = ""
    estimate: float = np.nan
    variance: float = np.nan
    df: float = np.nan
    events: float = np.nan
    fit: OwnFit | None = None


class Regressions:
    """The regressions for one term, in each group of the model's `factor`-th grouping factor."""

    def __init__(self, fit: MixedFit, term: Term, factor: int, adjust: str) -> None:
        spec, matrices = fit.spec, fit.matrices
        _check_family(spec.family)
        self.term, self.adjust, self._matrices = term, adjust, matrices
        self.levels, self._groups = spec.groupings[factor].levels, matrices.codes[factor]
        self._clusters = np.delete(matrices.codes, factor, axis=0)
        self._weights = matrices.response.trials * matrices.frequencies
        used = np.flatnonzero(self._weights > 0)
        self._members = [used[:0]] * len(self.levels)
        for code, places in pd.Series(used).groupby(self._groups[used]).indices.items():
            self._members[code] = used[places]
        is_intercept = np.ptp(term.values) == 0 and term.values[0] and not term.column.pair
        self.is_baseline = bool(is_intercept and not (spec.survival or spec.family.is_ordinal))
        self._choose_columns(fit)
        self.fits = [self._estimate(rows) for rows in self._members]

    def _choose_columns(self, fit: MixedFit) -> None:
        """Sort the model's columns into those that define the term, and others to adjust for."""
        spec, x = fit.spec, self.term.values
        varying = fit.matrices.random.where(
            np.count_nonzero(fit.effects.loadings, axis=1) > 0
        ).names
        in_use = {*fit.fe_params.index[fit.in_model], *varying}
        basic, others, self.absorbed = [], {}, []
        for name, (column, values) in model_columns(fit).items():
            if name == self.term.column.name or np.ptp(values) == 0:
                continue
            if defines(column, self.term.column):
                basic.append(values)
            elif name in in_use and self._is_multiple(values, x):
                self.absorbed.append(name)
            elif name in in_use and not self._is_multiple(values, np.ones(len(x))):
                others[name] = values
        has_constant = spec.has_intercept or spec.random_intercepts
        # These columns may span it. Thresholds stand for one in any case.
        if spec.family.is_ordinal or (has_constant and np.ptp(sum(basic, x)) > 1e-12):
            basic.insert(0, np.ones(len(x)))
        self.others = [] if self.adjust == NOTHING else list(others)
        self._basic = np.column_stack([np.empty((len(x), 0)), *basic])
        self._others = np.column_stack([np.empty((len(x), 0)), *(others[n] for n in self.others)])
        self._slopes = fit.fe_params.reindex(self.others, fill_value=0.0).to_numpy()

    def _is_multiple(self, values: Floats, of: Floats) -> bool:
        """Within every group, as a term's interaction with a trait of the groups is of the term."""
        return np.allclose(self._less(values, of), 0, atol=1e-10 * np.abs(values).max())

    def _less(self, values: Floats, of: Floats) -> Floats:
        """The residuals of a regression on one column within each group."""
        products, squares = (
            np.bincount(self._groups, self._weights * of * v) for v in (values, of)
        )
        slopes = products / np.where(squares > 0, squares, 1.0)
        return (values - slopes[self._groups] * of) * (self._weights > 0)

    @functools.cached_property
    def _scores(self) -> Floats:
        """The other terms as two columns: what they predict of the response, and of the term.

        The first alone would pass its errors and its shrinkage on to every group's estimate.
        """
        ones = np.ones(len(self._groups))
        x, *others = (self._less(v, ones) for v in (self.term.values, *self._others.T))
        root = np.sqrt(self._weights)
        X = root[:, None] * np.transpose(others)
        lengths = np.linalg.norm(X, axis=0)
        U, d, Vt = np.linalg.svd(X / lengths, full_matrices=False)
        # A ridge, by generalised cross-validation, since there may be more columns than rows.
        along, total = U.T @ (root * x), self._weights @ x**2
        ridges = np.logspace(-6, 3, 37)[:, None]
        kept = d**2 / (d**2 + ridges)
        left = self._counts.sum() - len(self.levels) - kept.sum(axis=1)
        loss = (total - (kept * (2 - kept)) @ along**2) / np.maximum(left, 1e-9) ** 2
        slopes = Vt.T @ (d / (d**2 + ridges[loss.argmin()]) * along) / lengths
        return self._others @ np.column_stack([self._slopes, slopes * (not self.is_baseline)])

    @functools.cached_property
    def _counts(self) -> Floats:
        """How many observations each row stands for."""
        if self._matrices.response.family.is_scaled:
            return self._matrices.frequencies * (self._weights > 0)
        return self._weights

    def _events(self, rows: Ints) -> float:
        """The rarer outcome's count. Otherwise the observations, or the events if fewer."""
        response, size = self._matrices.response, self._counts[rows].sum()
        if not response.family.is_discrete:
            return size
        if response.family.is_ordinal:  # those outside the commonest level
            return size - np.bincount(ints(response.y[rows]), self._weights[rows]).max()
        events = float(self._weights[rows] @ response.y[rows])
        return min(events, size - events * response.family.is_binomial)

    def _adjustment(self, rows: Ints) -> str:
        if not self.others:
            return NOTHING
        if self.adjust != "auto":
            return self.adjust
        needed = EVENTS_PER_COEFFICIENT * (self._basic.shape[1] + len(self.others) + 1)
        return TERMS if len(self.others) <= 2 or self._events(rows) >= needed else SCORES

    def _estimate(self, rows: Ints) -> Own:
        response = self._matrices.response.take(rows)
        if not len(rows):
            return Own(EMPTY)
        if not self.is_baseline and np.ptp(self.term.values[rows]) == 0:
            return Own(CONSTANT)
        if not response.varies and not (response.family.is_discrete and self.is_baseline):
            family = response.family
            is_count = family.is_discrete and not (family.is_binomial or family.is_ordinal)
            return Own("no events" if is_count else "one outcome")
        adjustment, size = self._adjustment(rows), self._counts[rows].sum()
        others = self._scores if adjustment == SCORES else self._others
        X = np.column_stack([self._basic[rows], others[rows], self.term.values[rows]])
        given = response, X, self._weights[rows], self._matrices.offset[rows], size
        if isinstance(fit := _regression(*given), str):
            return Own(fit)
        variance, df = max(self._clustered(fit, rows), default=(fit.variance, fit.df))
        return Own("", adjustment, fit.effect, variance, df, self._events(rows), fit)

    def _clustered(self, fit: OwnFit, rows: Ints) -> Iterator[tuple[float, float]]:
        """A variance and its df for each other grouping factor that varies in these rows."""
        for codes in self._clusters[:, rows]:
            levels, clusters = np.unique(codes, return_inverse=True)
            if len(levels) > 1:
                least = fit.variance * (1.0 if len(levels) < _MANY_CLUSTERS else 1e-6)
                variance = (len(levels) - 1) * fit.jackknife(clusters).var()
                yield max(variance, least), min(len(levels) - 1, fit.df)

    def shared_variance(self, shares: Floats) -> tuple[float, float]:
        """What crossed factors add to the variance of a weighted mean of the estimates, and its df.

        Groups that share a level of another factor share its errors.
        """
        usable = [
            (own.fit, rows) for own, rows in zip(self.fits, self._members, strict=True) if own.fit
        ]
        variance, df = 0.0, np.inf
        for codes in (codes for codes in self._clusters if not is_nested(codes, self._groups)):
            sums, squares = np.zeros(codes.max() + 1), 0.0
            for share, (fit, rows) in zip(shares, usable, strict=True):
                levels, clusters = np.unique(codes[rows], return_inverse=True)
                if len(levels) > 1:
                    moves = share * fit.jackknife(clusters)
                    moves -= moves.mean()
                    sums[levels] += moves
                    squares += moves @ moves
            if (added := sums @ sums - squares) > 0:
                variance, df = variance + added, min(df, len(sums) - 1)
        return variance, df

    def table(self, alpha: float) -> pd.DataFrame:
        """Each group's size, estimate and interval."""
        response = self._matrices.response
        sizes = {"rows": self._matrices.frequencies * (self._weights > 0)}
        if response.family.is_binomial and (response.trials > 1).any():
            sizes["trials"] = self._weights
        if response.family.is_ordinal and (response.trials != 1).any():
            sizes["rows"] = self._weights
        elif response.family.is_discrete and not response.family.is_ordinal:
            sizes["events"] = self._weights * response.y
        sums = {name: np.bincount(self._groups, v, len(self.levels)) for name, v in sizes.items()}
        table = pd.DataFrame(sums, self.levels).round().astype(int)
        own = pd.DataFrame(self.fits, self.levels)
        errors = np.sqrt(own["variance"])
        reach = -special.stdtrit(own["df"], alpha / 2) * errors
        return table.assign(
            estimate=own["estimate"],
            std_err=errors,
            df=own["df"],
            ci_lower=own["estimate"] - reach,
            ci_upper=own["estimate"] + reach,
            adjusted_for=own["adjusted_for"],
            note=own["note"],
        )


def _check_family(family: Family) -> None:
    """Refuse one whose further parameters a small group could not estimate by itself."""
    if family.plain != family:
        cause, remedy = "zero_inflation= or dispersion=", "without them"
    elif family.is_binomial and family.extras:
        cause, remedy = f"the {family.name} family", "with family='binomial', if that suits"
    else:
        return
    raise ValueError(
        f"The groups' own estimates are not available for a model with {cause}. Judge their "
        f"differences by a random slope, as in (x | group), or refit {remedy}."
    )


def _regression(
    response: Response, X: Floats, weights: Floats, offset: Floats, size: float
) -> OwnFit | str:
    """The fit on the independent columns, or why the last of them has no estimate."""
    cox = response.times and firth_cox.CoxRows.of(response.times, response.y, weights, X, offset)
    keep = cox.independent() if cox else independent_columns(X)
    has_dispersion = len(response.family.extras) > response.family.n_coefficients
    if size <= keep.sum() + bool(cox) and (has_dispersion or not keep[-1]):
        return "too few rows"
    if not keep[-1]:
        return "term is confounded"
    if cox:
        return firth_cox.fit(cox._replace(X=cox.X[:, keep])) or "did not converge"
    if response.family.is_ordinal:
        rows = firth_ordinal.OrdinalRows.of(response, X[:, keep], weights, offset)
        return firth_ordinal.fit(rows) or "did not converge"
    fit = firth.fit(firth.StudyRows(response.family, response.y, X[:, keep], weights, offset, size))
    if fit and not response.family.is_discrete and fit.is_exact:
        return "no residual variation"
    return fit or "did not converge"


def own_estimates(fit: MixedFit, terms: list[str], factor: int) -> pd.DataFrame:
    """Groups by terms, with NaN where a group has no estimate."""
    each = (Regressions(fit, find_term(fit, name), factor, "auto") for name in terms)
    columns = {own.term.name: [study.estimate for study in own.fits] for own in each}
    return pd.DataFrame(columns, fit.spec.groupings[factor].levels)
