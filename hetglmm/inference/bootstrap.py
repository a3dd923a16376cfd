"""The bootstrap of a mixed model, and what its subsamples say about the selection."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.families import ZeroInflated
from _modelkit.families.extras import SIGMA
from _modelkit.families.links import LINKS
from _modelkit.mixed.covariance import block_entries
from _modelkit.numerics.compiled import ints
from _modelkit.numerics.resampling import ResampleFailed, resample
from _modelkit.results.records import Covariance
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.inference.containment import Containment
from hetglmm.inference.fitted import MixedFit, Resampling
from hetglmm.inference.intervals import Spread, group_noise, with_dropped_slopes
from hetglmm.inference.prediction import Effects
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.resamples import SCHEMES, check_scheme, subsample

Resampled = TypeVar("Resampled", bound=MixedFit)


class Replicate(NamedTuple):
    """What is kept of one resample."""

    values: pd.Series
    chosen: list[Column] | None  # by a subsample; None if it failed, or nothing is ever selected


@dataclasses.dataclass(frozen=True)
class Refit:
    """Draws a data set, screens it, and refits it, tuning afresh."""

    fit: MixedFit
    effects: Effects
    method: str

    def __call__(self, rng: np.random.Generator) -> Replicate:
        drawn = SCHEMES[self.method](self.fit, self.effects, rng)
        own = self._own_columns(drawn)
        screened, values = self._screen_and_fit(drawn)
        if drawn.screens:
            values = _credited_to(own, screened, values)
        return Replicate(values, self._choice(rng) if self.fit.selects else None)

    def _screen_and_fit(self, drawn: Matrices) -> tuple[Matrices, pd.Series]:
        if not drawn.response.varies:
            raise ResampleFailed("had only one outcome")
        screened = drawn.screened(n_jobs=1, described=False)[0]
        return screened, self.fit.refit(screened)

    def _own_columns(self, drawn: Matrices) -> Columns:
        """The columns that the original fit uses, on the drawn rows."""
        original = self.fit.matrices.fixed.where(self.effects.beta != 0)
        values = drawn.fixed.like(original, drawn.pair_term)
        if ((np.ptp(values, axis=0) == 0) & (np.ptp(original.values, axis=0) > 0)).any():
            raise ResampleFailed("lost a level or made a column redundant")
        return Columns(values, original.about)

    def _choice(self, rng: np.random.Generator) -> list[Column] | None:
        try:
            screened, values = self._screen_and_fit(subsample(self.fit, rng))
        except ResampleFailed:
            return None
        kept = values.reindex(screened.fixed.names, fill_value=0.0) != 0
        return list(itertools.compress(screened.fixed.about, kept))


def bootstrap(fit: Resampled, n: int, method: str, **options: Any) -> Resampled:
    """The same fit with errors from `n` resamples. `options` are those of `resample`."""
    check_choice("method", method, SCHEMES)
    own = fit.estimates
    if not own.converged:
        raise ValueError("The fit did not converge, so there is no estimate to resample.")
    check_scheme(method, fit)
    drawn, (matrices, mean) = fit.effects, fit.as_glmm
    if fit.selects and fit.spec.groupings and not fit.is_diffuse:
        drawn = with_dropped_slopes(matrices, drawn, mean, fit.matrices.fixed_of_random)
    done = resample(Refit(fit, drawn, method), n, **options, prefer="processes")
    table = pd.DataFrame([r.values for r in done.replicates.values()], list(done.replicates))
    table = table.reindex(columns=own.params.index.union(table.columns, sort=False)).fillna(0.0)
    resampling = _allow_for_groups(fit, drawn, len(table), across=method != "within")
    if choices := {i: r.chosen for i, r in done.replicates.items() if r.chosen is not None}:
        chosen = selections(choices, fit.matrices.fixed)
        genes = None if fit.spec.pairs is None else _gene_frequency(choices, fit.spec.fixed)
        frequency = chosen.mean().sort_values(ascending=False, kind="stable")
        resampling = resampling._replace(
            selections=chosen, selection_frequency=frequency, gene_frequency=genes
        )
    changes: dict[str, Any] = {"resampling": resampling, "untested": fit.spreads}
    if fit.selects:
        changes["untested"][: len(fit.spec.fixed)] = fit.beyond_bootstrap
        if fit.spec.family.is_ordinal:  # Thresholds share the bias of shrunken effects.
            changes["untested"][fit.spec.side_places] = fit.is_diffuse
        # About the estimate: an effect that resamples seldom find has a small spread about 0.
        kept = np.flatnonzero(own.values)
        misses = table[own.params.index[kept]].to_numpy() - own.values[kept]
        changes["covariance"] = Covariance(kept, misses.T @ misses / len(misses))
    if isinstance(fit.spec.family, ZeroInflated) and not fit.selects:
        changes["covariance"] = _with_linear_zeros(fit, fit.spec.family, table[own.names])
    estimates = own.resampled(table, done.failures, f"{method} bootstrap", **changes)
    return dataclasses.replace(fit, estimates=estimates)


def _with_linear_zeros(fit: MixedFit, family: ZeroInflated, table: pd.DataFrame) -> Covariance:
    """A resample with no extra zeros has infinite log-odds, which would swamp every error.

    So each counts by the step in the coefficients that changes the rows' chances as much.
    """
    count, first, draws = len(family.columns), fit.spec.side_places.start, table.to_numpy(copy=True)
    W, link, places = fit.matrices.W[:, :count], LINKS["logit"], slice(first, first + count)
    W, rows = np.unique(W, axis=0, return_inverse=True)
    root, side = (
        np.sqrt(np.bincount(rows.ravel(), fit.matrices.frequencies)),
        W @ fit.estimates.values[places],
    )
    to_steps = (
        np.linalg.pinv(W * (root * link.slope(side).clip(min=1e-15))[:, None], rcond=1e-30) * root
    )
    for draw in draws:
        draw[places] = to_steps @ (link.mean(W @ draw[places]) - link.mean(side))
    return Covariance.from_square(np.cov(draws, rowvar=False))


def _allow_for_groups(fit: MixedFit, drawn: Effects, n_resamples: int, across: bool) -> Resampling:
    """The groups limit the degrees of freedom, if the errors are `across` them."""
    spec, params, p = fit.spec, fit.estimates.params, len(fit.spec.fixed)
    limit = np.full(len(params), np.inf)
    contained = fit.contained(drawn) if across else Containment.of_each(limit[:p])
    n_groups = np.array([len(own.modes) if across else np.inf for own in drawn.by_factor()])
    if across:
        fitted = np.append(np.flatnonzero(fit.in_model), ints(spec.side_places))
        limit[fitted] = contained.each_df(1.0 * (fitted[:, None] == np.arange(len(params))))
        factors = [0] * (len(params) - p - spec.n_extras)
        if len(spec.groupings) > 1:
            factors = [spec.random[row].factor for row, _ in block_entries(fit.matrices.blocks)]
        limit[p : p + len(factors)] = n_groups[factors] - 1
    spreads = {SIGMA.name: Spread(np.sqrt(fit.estimates.scale))}
    rows = fit.independent if isinstance(fit, RepeatedFit) else (*fit.as_glmm, fit.effects)
    sds, noise = fit.sds, group_noise(*rows)
    for j, column in enumerate(() if fit.is_diffuse else spec.random):
        if spec.survival and not noise[j]:  # The strata have taken this effect over.
            continue
        label = spec.label("sd", column)
        spreads[label] = Spread(
            params.get(label, sds[j]), noise[j], n_groups[column.factor], fit.reml
        )
    df = pd.Series(limit.clip(max=n_resamples - 1.0), params.index)
    return Resampling(not across, df, contained, spreads)


def _credited_to(own: Columns, screened: Matrices, values: pd.Series) -> pd.Series:
    """Express a resample's fixed effects in the original fit's columns, by least squares.

    A pair that gave way to a similar one is credited with as much of its effect as they share.
    """
    beta = values.reindex(screened.fixed.names, fill_value=0.0)
    root = np.sqrt(screened.frequencies * screened.response.trials)
    both = np.column_stack([own.values, screened.fixed.values @ beta.to_numpy()])
    family, means = screened.response.family, np.average(both, axis=0, weights=root**2)
    if screened.response.times is not None or family.is_ordinal:  # They have no intercept.
        both -= means
    design, target = root[:, None] * both[:, :-1], root * both[:, -1]
    norms = np.linalg.norm(design, axis=0)
    credited = pd.Series(np.linalg.lstsq(design / norms, target)[0] / norms, own.names)
    others = values.drop(beta.index, errors="ignore")
    if family.is_ordinal:
        others[[extra.name for extra in family.extras]] += means[:-1] @ credited - means[-1]
    return pd.concat([credited, others])


def selections(choices: dict[int, list[Column]], fixed: Columns) -> pd.DataFrame:
    """Subsamples by variables, true where selected. The intercept is no variable."""
    # A subsample may turn a pair round. It counts under the name that the two genes first had.
    columns = [*fixed.about, *itertools.chain(*choices.values())]
    name = {(c.source, frozenset(c.pair or ())): c.name for c in reversed(columns)}
    names = [[name[c.source, frozenset(c.pair or ())] for c in row] for row in choices.values()]
    everything = pd.Index(list(dict.fromkeys(itertools.chain(fixed.names, *names))))
    table = pd.DataFrame([everything.isin(row) for row in names], list(choices), everything, bool)
    constant = itertools.compress(fixed.about, np.ptp(fixed.values, axis=0) == 0)
    return table.drop(columns=[column.name for column in constant if not column.pair])


def _gene_frequency(choices: dict[int, list[Column]], fixed: Sequence[Column]) -> pd.Series:
    """The share of the subsamples that selected some pair with each gene."""
    counts = Counter(dict.fromkeys(_genes(fixed), 0))
    counts.update(gene for chosen in choices.values() for gene in _genes(chosen))
    return (pd.Series(counts) / len(choices)).sort_values(ascending=False, kind="stable")


def _genes(columns: Sequence[Column]) -> list[str]:
    return list(dict.fromkeys(gene for column in columns for gene in column.pair or ()))
