"""Errors by cluster: Bell and McCaffrey's (2002) bias-reduced sandwich and degrees of freedom.

A cluster's own patients pull the fit towards them, so its score varies too little. That is undone
by its leverage: its share of the information, as measured by the patients' squared scores and by
what their covariates and time at risk lead one to expect. A Cox baseline takes part through its
smooth changes. With weights and no clusters, each patient is one.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self, cast

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.numerics.linalg import triangle
from _modelkit.survival.followup import FollowUp
from curetree.latency.smooth import with_smooth_changes
from curetree.likelihood import row
from curetree.likelihood.information import expand, exposures
from curetree.likelihood.parts import CureFit, Latency, Profiled
from curetree.likelihood.row import Exposure
from curetree.likelihood.uncertainty import Spread, cure_fraction_slopes

_STEP = 1e-6
_PERIODS, _PATIENT_PERIODS = 12, 4  # of follow-up, with equal shares of the events
# The squared scores' share in the information. Alone, they take one surprising outcome for a large
# leverage; what is expected, alone, misses the pull of a whole cluster that fares unlike the rest.
_SEEN = 1 / 3
_MOST_FORMS, _MOST_AXES = 60, 16
_FEW_CLUSTERS = 30  # Among more, the covariances between clusters change no limit visibly.
_WHOLE = 0.99  # a leverage beyond which one cluster settles a direction by itself


class Sandwich(NamedTuple):
    """A quantity is known by its slopes along `axes`, which are a root of the covariance without
    clusters. Their rows are the solver's parameters, followed by the baseline's smooth changes."""

    axes: Floats
    meat: Floats  # the root of the covariance along them
    forms: Floats  # The squares of these quadratic forms sum to 1 / df, at slopes of length 1.
    most_df: float
    cure_fraction_se: float
    cure_fraction_df: float
    norm: Floats | None = None  # With weights, a slope's length is in this metric.

    @classmethod
    def of(
        cls, rows: FollowUp, x: Floats, cluster: Ints | None, fit: CureFit, spread: Spread
    ) -> Self:
        """`x` has the rows' covariates as the latency predicts from them."""
        profiled = expand_smoothly(rows, fit)
        steps = block_diag(spread.root, np.eye(len(profiled.score) - len(spread.root)))
        scores = _scores(rows, fit, profiled, steps)
        periods = _PATIENT_PERIODS if cluster is None else _PERIODS
        expected = _expected_roots(rows, x, fit, profiled, steps, periods)
        roots: Iterator[Floats] = itertools.chain(
            [scores * math.sqrt(_SEEN)], (root * math.sqrt(1 - _SEEN) for root in expected)
        )
        # Without clusters, a row of several patients is as many alike.
        repeats = rows.patients if cluster is None else np.ones(int(cluster.max()) + 1)
        unit = np.arange(len(repeats)) if cluster is None else cluster
        each = rows.weight / repeats[unit]
        sums = floats([np.bincount(unit, each * own) for own in scores.T]).T
        # A unit's variance is its information times the mean weight of its patients.
        sizes = floats(np.bincount(unit, each))
        case = sizes**0 if rows.case is None else np.bincount(unit, each * rows.case) / sizes
        roots = (root * np.sqrt(each)[:, None] for root in roots)
        if cluster is None:
            pulls, alone, forms, norm = _by_patient(sums, np.stack(list(roots), 1), repeats, case)
        else:
            information = sum(_products(root, cluster) for root in roots)
            pulls, alone, forms, norm = _by_cluster(sums, cast(Floats, information), case)
        # What one unit settles has no variation between units, and keeps the model's own.
        meat = triangle(np.vstack((pulls, np.linalg.svd(alone, full_matrices=False)[2]))).T

        # The cure fraction is a mean, in which a unit's leverage is its share of the patients.
        fraction, _, gradient = cure_fraction_slopes(rows, fit)
        total, most_df = rows.weight.sum(), repeats.sum() - 1.0
        share = sizes[:, None] / total
        influence = sums @ (gradient @ steps[: len(gradient)])
        influence += np.bincount(unit, each / total * (1 - fit.posterior.prior - fraction))
        error = math.sqrt(repeats @ (influence**2 / (1 - share[:, 0])))
        scalars = _forms(share, (1 - share) ** -0.5, np.ones((len(share), 1, 1)), repeats, case)
        df = min(scalars[1].item() ** 2 / np.sum(scalars[0] ** 2), most_df)
        metric = None if rows.case is None else norm
        return cls(steps, meat, forms, float(most_df), error, float(df), metric)

    @property
    def root(self) -> Floats:
        return self.axes @ self.meat

    def df_along(self, slopes: Floats) -> Floats:
        """Satterthwaite's, were the patients independent. The slopes run along the last axis."""
        unit = slopes / (np.linalg.norm(slopes, axis=-1, keepdims=True) + 1e-300)
        squares = sum(np.sum((unit @ form) * unit, axis=-1) ** 2 for form in self.forms)
        length = 1.0 if self.norm is None else np.sum((unit @ self.norm) * unit, axis=-1)
        return np.clip((length**2 + 1e-100) / (squares + 1e-200), 1.0, self.most_df)

    @property
    def excess_root(self) -> Floats:
        """Along `axes`, of what clusters add to normal limits."""
        values, vectors = np.linalg.eigh(self.meat @ self.meat.T)
        return vectors * np.sqrt(excess_variance(values, self.df_along(vectors.T), 1.0))

    def excess(self, fraction: float, plain_error: float) -> tuple[Floats, float]:
        """What clusters add to normal limits: a root for the parameters, and a variance for the
        log-odds of the cure fraction."""
        root = self.axes @ self.excess_root
        more = excess_variance(self.cure_fraction_se**2, self.cure_fraction_df, plain_error**2)
        return root, float(np.nan_to_num(more / ((fraction - fraction**2) ** 2 or 1)))


def _whitening(information: Floats) -> tuple[Floats, Floats, Floats]:
    """To where the leverages sum to 1, and back; and the rotation of both."""
    values, vectors = np.linalg.eigh(information)
    kept = values > 1e-9 * values[-1:]
    vectors, roots = vectors[:, kept], np.sqrt(values[kept])
    return vectors / roots, (vectors * roots).T, vectors.T


def _by_cluster(sums: Floats, information: Floats, case: Floats) -> tuple[Floats, ...]:
    """The adjusted scores, the directions that one cluster settles, and the two of `_forms`."""
    white, back, turn = _whitening(information.sum(axis=0))
    shares, bases = np.linalg.eigh(white.T @ information @ white)
    is_whole, bases = shares > _WHOLE, bases.mT
    inflation = np.where(is_whole, 0.0, (1 - shares.clip(max=_WHOLE)) ** -0.5)
    pulls = ((inflation * (bases @ (sums @ white)[..., None])[..., 0])[:, None] @ bases)[:, 0]
    forms = _forms(shares, inflation, bases @ turn, np.ones(len(case)), case)
    return pulls @ back, bases[is_whole] @ back, *forms


def _by_patient(sums: Floats, roots: Floats, repeats: Floats, case: Floats) -> tuple[Floats, ...]:
    """The same with no square for each patient, whose leverage counts only along their score.

    For the degrees of freedom, the axes beyond the first few are taken to be alike.
    """
    size = roots.shape[2]
    flat = roots.reshape(len(roots) * roots.shape[1], size)
    white, back, turn = _whitening((flat.T * repeats.repeat(roots.shape[1])) @ flat)
    along = sums @ (white @ turn)
    along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-300
    roots = (flat @ (white @ turn)).reshape(roots.shape)
    shares = np.sum((roots @ along[..., None]) ** 2, axis=(1, 2))
    is_whole = shares > _WHOLE
    pulls = sums * np.sqrt(repeats * ~is_whole / (1 - shares.clip(max=_WHOLE)))[:, None]

    first, scale = min(size, _MOST_AXES), case * ~is_whole
    products, total = np.zeros((first**2 + 1,) * 2), np.zeros(first**2 + 1)
    for some in np.array_split(np.arange(len(roots)), 1 + len(roots) // 2000):
        lead, rest = roots[some, :, :first], roots[some, :, first:]
        others = np.sum(rest**2, axis=(1, 2)) / max(size - first, 1)
        own = np.column_stack(((lead.mT @ lead).reshape(len(some), -1), others)) * scale[some, None]
        counted = own * np.sqrt(repeats[some, None])
        products, total = products + counted.T @ counted, total + repeats[some] @ own
    entries = np.vstack((_root_of(products), total))
    forms = entries[:, -1, None, None] * np.eye(size)
    forms[:, :first, :first] = entries[:, :-1].reshape(len(entries), first, first)
    return pulls, along[is_whole] @ turn.T @ back, forms[:-1], forms[-1]


def excess_variance(robust: Floats | float, df: Floats | float, plain: Floats | float) -> Floats:
    """What a normal variance needs besides, for its 95% limits to reach Student's."""
    return np.maximum(robust * _widening(df) ** 2 - plain, 0.0)


def joint_df(df: float, rank: int) -> float:
    """The denominator's at which an F test has the 5% point of Hotelling's T².

    A covariance from few clusters is rougher than any one of its variances.
    """
    if rank == 1:
        return df
    if not (left := df - rank + 1) > 0:
        return math.nan
    return float(special.fdtridfd(rank, 0.95, df / left * special.fdtri(rank, left, 0.95)))


def expand_smoothly(rows: FollowUp, fit: CureFit) -> Profiled:
    profiled = expand(rows, fit)
    assert profiled is not None
    return with_smooth_changes(fit.latency, profiled, *exposures(rows, fit))[0]


def _widening(df: Floats | float) -> Floats:
    return special.stdtrit(np.minimum(df, 1e6), 0.975) / special.ndtri(0.975)


def _scores(rows: FollowUp, fit: CureFit, profiled: Profiled, steps: Floats) -> Floats:
    """Of one patient of each row, along each of `steps`, which the baseline follows."""
    posterior = fit.posterior
    jacobian = fit.incidence.derivatives(np.zeros(len(rows.time))).jacobian
    at_exit, at_entry = exposures(rows, fit)
    events = rows.event if at_exit.events is None else at_exit.events / rows.weight

    def expected(latency: Latency) -> Floats:
        total = events * latency.log_hazard - spent(at_exit, latency.cumhaz)
        return total if at_entry is None else total + spent(at_entry, latency.entry_cumhaz)

    def spent(exposure: Exposure, cumhaz: Floats) -> Floats:
        # A patient past a zero tail is surely cured.
        return exposure.uncured / rows.weight * np.where(exposure.uncured > 0, cumhaz, 0.0)

    origin = expected(profiled.move(0 * steps[:, 0], _STEP))
    moved = np.transpose([expected(profiled.move(step, _STEP)) - origin for step in steps.T])
    return moved / _STEP + posterior.residual[:, None] * (jacobian @ steps[: jacobian.shape[1]])


def _expected_roots(
    rows: FollowUp, x: Floats, fit: CureFit, profiled: Profiled, steps: Floats, periods: int
) -> Iterator[Floats]:
    """For each period, a root of a patient's information along `steps`, as of a Poisson count."""
    jacobian = fit.incidence.derivatives(np.zeros(len(rows.time))).jacobian
    moves = [0 * steps[:, 0], *steps.T]
    latencies = [profiled.move(step, _STEP) for step in moves]
    odds = [fit.log_odds + _STEP * jacobian @ step[: jacobian.shape[1]] for step in moves]

    def expected(until: float) -> Floats:
        """The events of each row by then, after each move."""
        found = []
        for log_odds, latency in zip(odds, latencies, strict=True):
            cumhaz = latency.cumhaz
            if until < math.inf:
                cumhaz = np.minimum(cumhaz, latency.predict(x, np.array([until]))[:, 0])
            if rows.entry is not None:
                cumhaz = np.maximum(cumhaz, latency.entry_cumhaz)
            found.append(-row.log_survival(log_odds, cumhaz))
        return np.array(found)

    events = rows.event > 0
    shares = np.arange(1, periods) / periods
    ends = np.quantile(
        rows.time[events], shares, weights=rows.weight[events], method="inverted_cdf"
    )
    before = expected(0.0)
    for end in (*np.unique(ends), math.inf):
        after = expected(end)
        counts, before = after - before, after
        precision = 1 / np.where(counts[0] > 1e-9, counts[0], np.inf)
        yield ((counts[1:] - counts[0]) / _STEP * np.sqrt(precision)).T


def _products(roots: Floats, cluster: Ints) -> Floats:
    """Each cluster's sum of outer products."""
    sizes, order = np.bincount(cluster), np.argsort(cluster, kind="stable")
    starts, sums = np.cumsum(sizes) - sizes, np.empty((len(sizes), *roots.shape[1:] * 2))
    for size in np.unique(sizes):
        alike = roots[order[starts[sizes == size, None] + np.arange(size)]]
        sums[sizes == size] = alike.mT @ alike
    return sums


def _forms(
    shares: Floats, inflation: Floats, bases: Floats, repeats: Floats, case: Floats
) -> tuple[Floats, Floats]:
    """The covariances of the clusters' adjusted scores, from each leverage's eigensystem; and the
    sum of their variances."""
    counted = shares * (inflation > 0), shares * inflation
    own, adjusted = ((bases.mT * values[:, None]) @ bases for values in counted)
    forms = [own * (case * np.sqrt(repeats))[:, None, None]]
    if len(own) <= _FEW_CLUSTERS:
        first, second = np.triu_indices(len(own), 1)
        scaled = adjusted * np.sqrt(case * repeats)[:, None, None]
        between = scaled[first] @ scaled[second]
        forms.append((between + between.mT) / math.sqrt(2))
    few = _compressed(np.concatenate(forms).reshape(-1, own[0].size)).reshape(-1, *own[0].shape)
    return few, np.tensordot(case * repeats, own, 1)


def _compressed(rows: Floats) -> Floats:
    """Few rows with all but the same products of columns, in which no cluster can be seen."""
    if len(rows) >= rows.shape[1]:
        return _root_of(rows.T @ rows)
    return np.linalg.eigh(rows @ rows.T)[1][:, -_MOST_FORMS:].T @ rows


def _root_of(products: Floats) -> Floats:
    values, vectors = np.linalg.eigh(products)
    return (vectors[:, -_MOST_FORMS:] * np.sqrt(values[-_MOST_FORMS:].clip(min=0.0))).T
