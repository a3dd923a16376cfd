"""A score test of proportional hazards, given the random effects. Without any, it is `cox.zph`."""

import numpy as np
import pandas as pd

from _modelkit.mixed.likelihood import Likelihood
from _modelkit.numerics.compiled import Floats
from _modelkit.results.score_tests import chi_squared
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.hazard import RiskSets
from _modelkit.survival.kaplan_meier import kaplan_meier
from _modelkit.survival.proportionality import efficient_score
from hetglmm.design.response import POISSON
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.hazard_errors import Working
from hetglmm.inference.hazards import Hazards


def check_ph(fit: MixedFit) -> pd.DataFrame:
    """Each coefficient β may drift as β + θ g(t). One row for each term, and one for all."""
    if fit.spec.survival is None:
        raise ValueError("check_ph() tests a Cox model, whose response is Surv(time, event).")
    if not fit.estimates.converged:
        raise ValueError("The fit did not converge, so there is no hazard ratio to check.")
    columns, hazards = fit.matrices.fixed.where(fit.in_model), fit.hazards
    X, clock = columns.values, _clock(hazards.risk_sets)
    if not X.shape[1]:
        raise ValueError("The fit has no fixed effect, so there is no hazard ratio to check.")
    if fit.is_diffuse:
        X, owners = X @ fit.effects.beta[fit.in_model, None], np.array(["score"])
    else:
        owners = np.array([column.name if column.pair else column.term for column in columns.about])
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    score, information = _score(hazards, X, clock), _information(Working(hazards), X, clock)
    score, variance = efficient_score(score, information, len(owners))
    tests = {term: owners == term for term in owners.tolist()} | {"GLOBAL": owners == owners}
    return chi_squared({term: [(score[j], variance[j][:, j])] for term, j in tests.items()})


def _clock(own: RiskSets) -> Floats:
    """At each step, Kaplan and Meier's share that has had an event before it, less its mean."""
    curve = kaplan_meier(
        sort_rows(own.times.stop, np.sign(own.events), own.weight, own.times.start)
    )
    shares = 1 - np.append(1.0, curve.survival)[curve.time.searchsorted(own.steps.time)]
    return shares - np.average(shares, weights=own.steps.mass)


def _score(hazards: Hazards, X: Floats, clock: Floats) -> Floats:
    """In θ, then in β, by the fit's own integral. A drift changes each row's log exposure."""
    own = hazards.risk_sets
    drift = own.averaged(hazards.jumps, clock[:, None])
    exposure = np.log(np.where(own.is_exposed, own.exposure(hazards.jumps), 1.0))
    data = hazards.data(np.hstack([X * drift, X]), exposure, POISSON)
    params = np.append(np.zeros(2 * X.shape[1]), hazards.entries)
    score = Likelihood(data, n_quad=hazards.rule)(params)[1][: 2 * X.shape[1]]
    score[: X.shape[1]] += (own.events * (clock[own.steps.last] - drift[:, 0])) @ X
    return score


def _information(working: Working, X: Floats, clock: Floats) -> Floats:
    """The partial likelihood's, less what the random effects and with them the shapes take."""
    own, jumps, risk = working.risk_sets, working.jumps, working.risk
    means = own.means(risk, X)

    def within(power: int) -> Floats:
        whole = (X.T * (risk * own.exposure(jumps * clock**power))) @ X
        return whole - (means.T * (own.steps.mass * clock**power)) @ means

    drift = X * own.averaged(jumps, clock[:, None]) - own.averaged(jumps, means * clock[:, None])
    size = 2 * X.shape[1]
    information = -working.conditional(
        np.hstack([drift, own.centred(risk, X)])
    ).missing_information(slice(None))
    information[:size, :size] += np.block([[within(2), within(1)], [within(1), within(0)]])
    information[size:, size:] += working.shape_information
    shapes = np.linalg.solve(information[size:, size:], information[size:, :size])
    return information[:size, :size] - information[:size, size:] @ shapes
