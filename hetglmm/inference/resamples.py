"""Ways to draw other data like the fitted: new responses, or resamples before any screening."""

import dataclasses

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.arguments import check_count
from _modelkit.design.grouping import is_nested
from _modelkit.design.model import needed
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.numerics.resampling import ResampleFailed
from hetglmm.design.matrices import Matrices
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.follow_up import Redrawn
from hetglmm.inference.prediction import Effects, fitted_rows, predict_rows

# The share of the rows that a bootstrap resample contains at least once.
SUBSAMPLED = 0.632


def draw_modes(effects: Effects, rng: np.random.Generator) -> Effects:
    """New effects for every level of every factor."""
    drawn = effects._replace(modes=np.zeros_like(effects.modes))
    for own in drawn.by_factor():
        own.modes[:] = rng.standard_normal((len(own.modes), own.loadings.shape[1])) @ own.loadings.T
    return drawn


def weights_as_repeats(matrices: Matrices) -> Matrices:
    """The same likelihood, with the whole prior weights moved into the frequencies.

    That is for families in which a weight multiplies the log density, as repeating the row does.
    In the others it is part of one response's distribution.
    """
    response = matrices.response
    if not response.family.weights_are_repeats or _has_fractional_repeats(matrices):
        return matrices
    # A row of weight zero stays, so that no group loses its last row.
    repeats = np.rint(response.trials)
    return dataclasses.replace(
        matrices,
        response=response._replace(trials=np.minimum(repeats, 1.0)),
        frequencies=matrices.frequencies * np.maximum(repeats, 1.0),
    )


def check_repeats(matrices: Matrices, action: str, width: int) -> None:
    """Refuse weights under which no rows can be drawn, or too many of `width` numbers each."""
    if _has_fractional_repeats(matrices):
        raise ValueError(
            f"{action} needs whole weights: in the {matrices.response.family.name} family a "
            "weight counts repeats of its row, and no response can be drawn for part of one. "
            "bootstrap(method='groups') takes any weights. For rates, model the count with "
            "offset(log(exposure)) instead."
        )
    n_rows = weights_as_repeats(matrices).frequencies.sum() if width else 0
    remedy = "Each repeat of a weighted row is drawn. bootstrap(method='groups') draws none."
    limits.refuse_over(limits.REPEATED_ROWS, n_rows, "rows", remedy)
    limits.refuse_over(limits.CELLS, n_rows * width, "numbers (rows times columns)", remedy)


def _has_fractional_repeats(matrices: Matrices) -> bool:
    weights = matrices.response.trials
    is_whole = np.allclose(weights, np.rint(weights), rtol=1e-9, atol=0.0)
    return matrices.response.family.weights_are_repeats and not is_whole


def simulate(fit: MixedFit, n: int, rng: np.random.Generator, conditional: bool) -> pd.DataFrame:
    """A column for each data set. A row appears as often as its frequency says."""
    check_count("n", n, least=1)
    effects = fit.effects
    check_repeats(fit.matrices, "simulate", n)
    family, matrices = fit.spec.family, weights_as_repeats(fit.matrices)
    # No trials have no successes, but in other families a weight of zero leaves no distribution.
    repeats = matrices.frequencies * (family.is_binomial | (matrices.response.trials > 0))
    rows = np.repeat(np.arange(len(repeats)), repeats.astype(np.int64))
    if fit.spec.survival is not None:
        return _simulate_times(fit, rows, n, rng, conditional)
    trials, fitted = matrices.response.trials[rows], fitted_rows(matrices)
    values = family.row_values(effects.extras, matrices.W[rows], trials)
    draws = np.empty((len(rows), n), order="F")
    for column in draws.T:
        drawn = effects if conditional else draw_modes(effects, rng)
        eta = predict_rows(family, drawn, fitted, "linear")[rows]
        if matrices.visits:
            column[:] = eta + _correlated_residuals(matrices, effects, rng)[rows]
        else:
            column[:] = family.draw(family.mean(eta), trials, values, rng)
    if family.is_binomial:
        draws = np.rint(draws * trials[:, None])
    table = pd.DataFrame(draws, fit.index[rows], pd.RangeIndex(n, name="simulation"))
    if isinstance(family, Ordinal):
        kind = pd.CategoricalDtype(family.levels, ordered=True)
        labelled = {
            j: pd.Categorical.from_codes(own.astype(int), dtype=kind)
            for j, own in enumerate(draws.T)
        }
        return pd.DataFrame(labelled, table.index).set_axis(table.columns, axis=1)
    return table.astype(np.int64) if family.is_discrete else table


def _correlated_residuals(matrices: Matrices, effects: Effects, rng: np.random.Generator) -> Floats:
    visits, weights = needed(matrices.visits), matrices.response.trials
    drawn = visits.draw(visits.structure.covariance(effects.residual), rng)
    return drawn / np.sqrt(np.where(weights > 0, weights, 1.0))


def _simulate_times(
    fit: MixedFit, rows: Ints, n: int, rng: np.random.Generator, conditional: bool
) -> pd.DataFrame:
    redraw, tables = Redrawn(fit, rows), []
    for _ in range(n):
        own, times, event = redraw(
            fit.effects if conditional else draw_modes(fit.effects, rng), rng
        )
        columns = {} if times.start is None else {"start": times.start}
        columns |= {"time": times.stop, "event": event.astype(int)}
        tables.append(pd.DataFrame(columns, fit.index[own]))
    return pd.concat(tables, keys=range(n), names=["simulation"])


def parametric(fit: MixedFit, effects: Effects, rng: np.random.Generator) -> Matrices:
    """The same predictors, with new group effects and responses from the fit."""
    source, drawn = _source(fit), draw_modes(effects, rng)
    for own in [] if fit.reml else drawn.by_factor():
        # Maximum likelihood divides by the number of groups, though their mean was estimated.
        own.modes[:] *= np.sqrt(len(own.modes) / max(len(own.modes) - 1, 1))
    eta = predict_rows(fit.spec.family, drawn, fitted_rows(fit.matrices), "linear")
    rows = np.repeat(np.arange(len(eta)), source.frequencies.astype(np.int64))
    if source.response.times is not None:
        rows, times, event = Redrawn(fit, rows)(drawn, rng)
        source = source.take(rows)
        response = source.response._replace(y=event, times=times)
        return dataclasses.replace(source, response=response, frequencies=np.ones(len(rows)))
    if (source.frequencies != 1).any():
        source = dataclasses.replace(source.take(rows), frequencies=np.ones(len(rows)))
        eta = eta[rows]
    family = fit.spec.family
    if source.visits:
        y = eta + _correlated_residuals(source, effects, rng)
    else:
        y = family.redraw(
            family.mean(eta), source.response.trials, source.row_values(effects.extras), rng
        )
    if np.isnan(y).any():
        raise ResampleFailed("drew group effects for which the link has no mean")
    return dataclasses.replace(source, response=source.response._replace(y=y))


def whole_groups(fit: MixedFit, effects: Effects, rng: np.random.Generator) -> Matrices:
    """The outermost groups, drawn with replacement. One drawn twice counts as two groups."""
    source = _source(fit)
    members = _members(source.codes[-1] if len(source.codes) else needed(source.visits).subject)
    drawn = [members[k] for k in rng.integers(len(members), size=len(members))]
    copies = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
    taken = source.take(np.concatenate(drawn))
    if (times := taken.response.times) and is_nested(
        source.risk_sets.times.stratum, source.codes[-1]
    ):
        stratum = np.unique(copies * len(source.groups) + times.stratum, return_inverse=True)[1]
        response = taken.response._replace(times=times._replace(stratum=stratum))
        taken = dataclasses.replace(taken, response=response)
    if visits := taken.visits:
        subject = np.unique(copies * len(source.groups) + visits.subject, return_inverse=True)[1]
        taken = dataclasses.replace(taken, visits=visits._replace(subject=subject))
    if not len(source.codes):
        return taken
    return taken.with_codes([copies * len(source.groups) + codes for codes in taken.codes])


def within_groups(fit: MixedFit, effects: Effects, rng: np.random.Generator) -> Matrices:
    """Rows drawn with replacement inside each of the innermost groups."""
    source = _source(fit)
    counts = source.frequencies.copy()
    for members in _members(source.groups):
        # A row of weight zero is no observation, and must not be drawn in place of one.
        if len(rows := members[source.response.trials[members] > 0]):
            weights = source.frequencies[rows]
            counts[rows] = rng.multinomial(int(weights.sum()), weights / weights.sum())
    return dataclasses.replace(source, frequencies=counts).take(np.flatnonzero(counts))


SCHEMES = {"parametric": parametric, "groups": whole_groups, "within": within_groups}


def check_scheme(method: str, fit: MixedFit) -> None:
    """Refuse a way of resampling that would break up the model's groups, or change nothing."""
    matrices, codes = fit.matrices, fit.matrices.codes
    if method == "within" and matrices.visits:
        raise ValueError(
            "method='within' would break up each subject's correlated residuals. Use "
            "method='parametric' or method='groups'."
        )
    if method == "groups" and not (len(codes) or matrices.visits):
        raise ValueError("The model has no groups to resample. Use method='within'.")
    if method != "groups":
        width = len(matrices.fixed.about) + len(matrices.random.about)
        check_repeats(matrices, f"method={method!r}", width if method == "parametric" else 0)
    if method == "within" and len(matrices.groups) == matrices.groups.max() + 1:
        raise ValueError(
            "Each group has one row, so there is nothing to resample within it. Use "
            "method='parametric'."
        )
    if (method == "groups" and not all(is_nested(own, codes[-1]) for own in codes)) or (
        method == "within" and not all(is_nested(codes[0], own) for own in codes)
    ):
        raise ValueError(
            f"method={method!r} needs nested grouping factors, and these are crossed. Use "
            "method='parametric'."
        )


def subsample(fit: MixedFit, rng: np.random.Generator) -> Matrices:
    """Some rows of each group, without replacement: repeated rows make noise look like signal."""
    source = _source(fit)
    counts = np.zeros_like(source.frequencies)
    for rows in _members(source.groups):
        available = source.frequencies[rows].astype(np.int64)
        size = int(SUBSAMPLED * available.sum() + rng.random())
        counts[rows] = rng.multivariate_hypergeometric(available, size)
    drawn = dataclasses.replace(source, frequencies=counts).take(np.flatnonzero(counts))
    return drawn.with_codes([drawn.groups, *drawn.other_groups])


def _source(fit: MixedFit) -> Matrices:
    return weights_as_repeats(fit.matrices.unscreened)


def _members(groups: Ints) -> list[Ints]:
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
