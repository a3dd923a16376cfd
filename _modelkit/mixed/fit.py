"""The one way in: the fit of a mixed model with any number of factors."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from _modelkit.mixed.choice import best_method, checked_rule
from _modelkit.mixed.conditioning import condition, from_data_scale
from _modelkit.mixed.covariance import block_layout, gamma_entries
from _modelkit.mixed.data import GroupedData, count_params
from _modelkit.mixed.estimate import GLMMEstimate, on_data_scale
from _modelkit.mixed.integrals import (
    NEAR,
    PROPAGATION,
    Rule,
    log_odds_sd,
    requested_rule,
)
from _modelkit.mixed.optimizer import SparseOptimizer
from _modelkit.mixed.optimum import Optimizer, Optimum, cold_start, highest_maximum
from _modelkit.mixed.refining import LARGEST_ERROR, refine
from _modelkit.mixed.sparse.condensing import condensed, distinct_groups
from _modelkit.mixed.sparse.data import Levels, MixedData
from _modelkit.numerics.compiled import Bools, Floats, Ints

# Beyond this SD of the log odds, Laplace's maximum may be an artefact.
_SUSPECT_SD = 6.0
# Two groups at this SD of the log hazard typically differ a thousandfold.
_ORDERING_SD = 7.0
# Laplace's maximum stands if no contrast of the parameters is off by more standard errors. That
# takes a tenth of a percentage point from the coverage of a 95% interval.
_CLOSE_ENOUGH = 0.1


class Start(NamedTuple):
    """All that a later fit takes from an estimate."""

    params: Floats
    rule: Rule


def fit_mixed(
    model: MixedData,
    start: GLMMEstimate | Start | None = None,
    *,
    errors: bool = True,
    reml: bool = False,
    n_quad: int | str | Rule = 1,
) -> GLMMEstimate:
    """Maximise the likelihood: Laplace's, or by quadrature with `n_quad` points for each effect.

    Under "auto" Laplace's maximum stands if it is close enough, and otherwise the rule is chosen.
    `start` is a fit of the same model to similar data. The columns of X must be linearly
    independent. The estimate's effects list the levels of one factor after another.
    """
    rule, (data, levels, blocks) = checked_rule(model, reml, n_quad), condensed(model)
    is_sparse, copies = model.is_sparse(reml), cast(Ints | slice, slice(None))
    if not is_sparse and (rule == Rule() or best_method(levels, rule, data.family) != PROPAGATION):
        data, copies = distinct_groups(data)
    frame = condition(data, blocks, levels.at_risk and levels.at_risk.beta)
    if not frame.kept.all():
        rule = requested_rule(n_quad, data.family, frame.layout.rank)
    present = None if frame.kept.all() else _present(data, blocks, frame.kept)
    warm = None if start is None else start.params if present is None else start.params[present]
    laplace = SparseOptimizer(levels, reml, frame) if is_sparse else Optimizer(levels, frame)
    separating = () if levels.at_risk is None else levels.at_risk.separating
    is_rough = rule != Rule() and not data.family.has_one_mode
    optimum, starts = highest_maximum(frame, warm, laplace, not separating, is_rough)
    estimate, inverse = on_data_scale(data, optimum, starts, errors)
    if separating:
        estimate = estimate._replace(separating=separating, converged=False)
        rule = Rule()  # No rule could find a maximum.
    # The measure of Laplace's error looks at one mode, and would not see a second.
    is_measurable = not (estimate.extreme_variance or (is_rough and _has_only_zeros(data, levels)))
    if rule is None and optimum.converged and is_measurable:
        slope = laplace.error_slope(optimum)
        record = estimate.record._replace(integration_error=math.sqrt(abs(slope @ inverse @ slope)))
        estimate = estimate._replace(record=record)
    error, chooses = estimate.record.integration_error, not (rule and rule.points)
    # No rule can be chosen without a maximum, which Laplace loses only for a discrete response.
    has_none = estimate.separating or not (data.family.is_discrete or optimum.converged)
    if not (rule == Rule() or error <= _CLOSE_ENOUGH or (chooses and has_none)):
        if warm is not None and start is not None and start.rule != Rule():
            turned, params, _ = from_data_scale(frame, warm)
            optimum = optimum._replace(frame=turned, params=params)
        elif not error < NEAR:
            optimum = _moderated(optimum)
        wanted = rule if rule and rule.points else Rule(best_method(levels, rule, data.family))
        for begin in _off_the_pole(optimum) if is_rough else [optimum]:
            integral = laplace.integral(frame, wanted)
            if (optimum := refine(begin, laplace, integral, frame, chooses)).converged:
                break
        # The measure of Laplace's error can be short by half.
        if optimum.converged or not error < 0.5 * LARGEST_ERROR:
            estimate = on_data_scale(data, optimum, starts, errors)[0]
            left = integral.error if optimum.converged else max(integral.error, error)
            estimate = estimate._replace(
                rule=integral.rule,
                record=estimate.record._replace(integration_error=left if chooses else np.nan),
                extreme_variance=estimate.extreme_variance and not (chooses and estimate.converged),
            )
    if levels.at_risk is not None and _has_run_away(optimum):
        estimate = estimate._replace(extreme_variance=True, converged=False)
    estimate = estimate._replace(effects=estimate.effects[copies])
    return estimate if present is None else _pad(estimate, frame.kept, present)


def _has_run_away(optimum: Optimum) -> bool:
    """Where groups order the times, a Cox model's variance has no true peak."""
    entries = optimum.params[gamma_entries(optimum.frame.layout)]
    return math.hypot(*entries) > _ORDERING_SD


def _has_only_zeros(data: GroupedData, levels: Levels) -> bool:
    """Whether some group does."""
    return any((np.bincount(codes, data.y)[codes] == 0.0).any() for codes in levels.codes)


def _off_the_pole(optimum: Optimum) -> list[Optimum]:
    """Starts to try in turn. Where a group's mode splits in two, Laplace's likelihood is infinite.

    Its search is drawn to such a point, which smaller effects avoid.
    """
    params = optimum.params.copy()
    params[gamma_entries(optimum.frame.layout)] *= 0.7
    starts = [optimum.params] * optimum.converged + [params, cold_start(optimum.frame, 0.6)]
    return [optimum._replace(params=own) for own in starts]


def _moderated(optimum: Optimum) -> Optimum:
    """A start nearer the likelihood's maximum, where Laplace's may be an artefact.

    With few events in a group, the approximation can peak at several times the true SD, and at
    effects to match. Accurate integrals are slow to compute there, and to leave.
    """
    entries = gamma_entries(optimum.frame.layout)
    sd = log_odds_sd(optimum.frame.data.family, optimum.params[entries])
    if sd < _SUSPECT_SD:
        return optimum
    params = optimum.params.copy()
    params[: entries.stop] *= 0.5 * _SUSPECT_SD / sd
    return optimum._replace(params=params)


def _present(data: GroupedData, blocks: Sequence[int], kept: Bools) -> Bools:
    """Which parameters remain when only these columns of Z are kept."""
    layout = block_layout(len(data.Xt), blocks)
    present = np.ones(count_params(data, layout), dtype=bool)
    present[gamma_entries(layout)] = kept[layout.rows] & kept[layout.cols]
    return present


def _pad(estimate: GLMMEstimate, kept: Bools, present: Bools) -> GLMMEstimate:
    """Put back, with no variance, the columns of Z that were redundant."""
    columns, entries = np.eye(len(kept))[:, kept], np.eye(len(present))[:, present]
    cov_params, inner = estimate.cov_params, estimate.conditioned
    return estimate._replace(
        params=entries @ estimate.params,
        gamma=columns @ estimate.gamma @ columns.T,
        covariance=columns @ estimate.covariance @ columns.T,
        effects=estimate.effects @ columns.T,
        cov_params=None if cov_params is None else entries @ cov_params @ entries.T,
        singular=True,
        conditioned=inner and (entries @ inner[0], inner[1]),
    )
