"""Ways to draw another data set like the fitted one, before any screening."""

import dataclasses

import numpy as np

from _modelkit.compiled import Ints
from hetglmm.engine.responses import draw_responses
from hetglmm.matrices import Matrices
from hetglmm.model import MixedModel
from hetglmm.prediction import Effects, predict_rows

# The share of the rows that a bootstrap resample contains at least once.
SUBSAMPLED = 0.632


def parametric(model: MixedModel, effects: Effects, rng: np.random.Generator) -> Matrices:
    """The same predictors, with new group effects and responses from the fit."""
    fitted, source = model.matrices, _source(model)
    n_groups = len(effects.modes)
    # Maximum likelihood divides by the number of groups, though their mean was estimated.
    loadings = effects.loadings * np.sqrt(n_groups / max(n_groups - 1, 1))
    modes = rng.standard_normal((n_groups, loadings.shape[1])) @ loadings.T
    columns = fitted.fixed.values, fitted.random.values, fitted.groups, fitted.offset
    eta = predict_rows(model.family, effects._replace(modes=modes), *columns, "linear")
    if (source.frequencies != 1).any():
        rows = np.repeat(np.arange(len(eta)), source.frequencies.astype(np.int64))
        source = dataclasses.replace(source.take(rows), frequencies=np.ones(len(rows)))
        eta = eta[rows]
    y = draw_responses(model.family.code, eta, source.response.trials, effects.dispersion, rng)
    return dataclasses.replace(source, response=source.response._replace(y=y))


def whole_groups(model: MixedModel, effects: Effects, rng: np.random.Generator) -> Matrices:
    """Groups drawn with replacement. One drawn twice counts as two groups."""
    source = _source(model)
    members = _members(source.groups)
    drawn = [members[k] for k in rng.integers(len(members), size=len(members))]
    groups = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
    return dataclasses.replace(source.take(np.concatenate(drawn)), groups=groups)


def within_groups(model: MixedModel, effects: Effects, rng: np.random.Generator) -> Matrices:
    """Rows drawn with replacement inside each group."""
    source = _source(model)
    counts = np.zeros_like(source.frequencies)
    for rows in _members(source.groups):
        weights = source.frequencies[rows]
        counts[rows] = rng.multinomial(int(weights.sum()), weights / weights.sum())
    return dataclasses.replace(source, frequencies=counts).take(np.flatnonzero(counts))


SCHEMES = {"parametric": parametric, "groups": whole_groups, "within": within_groups}


def subsample(model: MixedModel, rng: np.random.Generator) -> Matrices:
    """Some rows of each group, without replacement: repeated rows make noise look like signal."""
    source = _source(model)
    counts = np.zeros_like(source.frequencies)
    for rows in _members(source.groups):
        available = source.frequencies[rows].astype(np.int64)
        size = int(SUBSAMPLED * available.sum() + rng.random())
        counts[rows] = rng.multivariate_hypergeometric(available, size)
    drawn = dataclasses.replace(source, frequencies=counts).take(np.flatnonzero(counts))
    return dataclasses.replace(drawn, groups=np.unique(drawn.groups, return_inverse=True)[1])


def _source(model: MixedModel) -> Matrices:
    return model.matrices if model.pairs is None else model.unscreened


def _members(groups: Ints) -> list[Ints]:
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
