"""Ordinal, beta-binomial and zero-inflated responses, and a dispersion that follows `x`.

The groups and effects are those of `mixed`. Each model makes its own responses from them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import hetglmm
from benchmarks.calibration import analysis, mixed
from benchmarks.calibration.study import Measure, Study, Trial, held

_USUAL_ROWS = 600
# By kind: the family and link of the design from which it starts.
_BASES = {
    "ordinal": {("binomial", "logit"): 0.7, ("binomial", "probit"): 0.3},
    "beta-binomial": {("binomial", "logit"): 1.0},
    "zero-inflated": {
        ("poisson", "log"): 0.45,
        ("negativebinomial", "log"): 0.4,
        ("binomial", "logit"): 0.15,
    },
    "dispersion": {
        ("gaussian", "identity"): 0.35,
        ("gamma", "log"): 0.2,
        ("negativebinomial", "log"): 0.25,
        ("beta", "logit"): 0.2,
    },
}


class Truth(NamedTuple):
    y: np.ndarray
    settings: dict[str, Any]  # of `glmm`
    params: dict[str, float]  # the family's own coefficients
    mean: Callable[[np.ndarray, np.ndarray], np.ndarray]  # from η and x; ordinal levels come last
    size: str  # of the model's own feature
    trials: np.ndarray | None = None


def ordinal(design: mixed.Design, sample: mixed.Sample, rng: np.random.Generator) -> Truth:
    noise = rng.logistic if design.link == "logit" else rng.normal
    count, eta = int(rng.integers(3, 9)), sample.eta
    shares = rng.dirichlet(np.full(count, 3.0)).cumsum()[:-1]
    others = sample.fixed + design.spread(sample.table.x.to_numpy()) * rng.normal(
        size=(20, len(eta))
    )
    cuts = np.quantile(others + noise(size=others.shape), shares)

    def chances(eta: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.diff(mixed.MEANS[design.link](cuts - eta[..., None]), prepend=0.0, append=1.0)

    params = {f"{k}|{k + 1}": cut - sample.beta["Intercept"] for k, cut in enumerate(cuts)}
    y = cuts.searchsorted(eta + noise(size=len(eta)))
    return Truth(y, {"family": "ordinal"}, params, chances, mixed.band(count, [5]) + " levels")


def beta_binomial(design: mixed.Design, sample: mixed.Sample, rng: np.random.Generator) -> Truth:
    phi, mean, trials = (
        mixed.log_uniform(rng, 1, 300),
        special.expit(sample.eta),
        _trials(sample, rng),
    )
    y = rng.binomial(trials, rng.beta(*(phi * np.array([mean, 1 - mean])).clip(min=1e-300)))
    size = "phi " + mixed.band(phi, [5, 50])
    return Truth(y, {"family": "betabinomial"}, {}, lambda eta, x: special.expit(eta), size, trials)


def zero_inflated(design: mixed.Design, sample: mixed.Sample, rng: np.random.Generator) -> Truth:
    share = rng.uniform(0.02, 0.6) * (rng.random() > 0.1)
    slope = rng.uniform(-1, 1) * (rng.random() < 0.5) * (share > 0)
    level, to_mean = special.logit(share), mixed.MEANS[design.link]
    trials = _trials(sample, rng) if design.family == "binomial" else None
    if trials is None:
        y = mixed.responses(design, sample.eta, rng)
    else:
        y = rng.binomial(trials, to_mean(sample.eta))
    y = y * (rng.random(len(y)) > special.expit(level + slope * sample.table.x.to_numpy()))
    params = {"zero_inflation:Intercept": level, "zero_inflation:x": slope} if share else {}
    return Truth(
        y,
        {"zero_inflation": "~ x" if slope else "~ 1"},
        params,
        lambda eta, x: to_mean(eta) * special.expit(-level - slope * x),
        "extra zeros " + (mixed.band(share, [0.2], ".0%") if share else "absent"),
        trials,
    )


def dispersed(design: mixed.Design, sample: mixed.Sample, rng: np.random.Generator) -> Truth:
    own = mixed.log_uniform(rng, 8, 200) if design.family == "beta" else design.dispersion
    power = {"gamma": -0.5, "negativebinomial": -1.0}.get(design.family, 1.0)
    slope, x = rng.uniform(-0.6, 0.6) * (rng.random() > 0.2), sample.table.x.to_numpy()
    y = mixed.responses(
        design._replace(dispersion=own * np.exp(power * slope * x)), sample.eta, rng
    )
    params = {"dispersion:Intercept": np.log(own) / power, "dispersion:x": slope}
    size = "dispersion " + ("varies" if slope else "constant")
    return Truth(
        y, {"dispersion": "~ x"}, params, lambda eta, x: mixed.MEANS[design.link](eta), size
    )


def _trials(sample: mixed.Sample, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2, mixed.log_uniform(rng, 4, 60), len(sample.eta))


_KINDS = dict(zip(_BASES, [ordinal, beta_binomial, zero_inflated, dispersed], strict=True))


def trial(rng: np.random.Generator) -> Trial:
    kind = str(rng.choice(list(_KINDS)))
    while True:
        design = mixed.draw_design(rng, _BASES[kind])
        # These fits are slower than those of `mixed`, so large designs are thinned further.
        factors = 1 + 2 * (design.structure != "one factor")
        if rng.random() > _USUAL_ROWS / (
            design.sizes.sum() * factors * (1 + (design.slope_sd is not None))
        ):
            continue
        if kind == "ordinal":  # Every row is an event of some level.
            design = design._replace(rate=0.5)
        sample = mixed.draw_sample(design, rng)
        truth = _KINDS[kind](design, sample, rng)
        if design.family != "beta" or np.all((truth.y > 1e-12) & (truth.y < 1 - 1e-12)):
            break
    features = mixed.features(design) | {"model": kind, "own": truth.size}
    features["family"] = f"{kind}, {design.link if kind == 'ordinal' else design.family}"
    return Trial(features, judge(design, sample, truth, rng))


def judge(
    design: mixed.Design, sample: mixed.Sample, truth: Truth, rng: np.random.Generator
) -> dict[Measure, float]:
    table, response = sample.table.assign(y=truth.y), "y"
    if truth.trials is not None:
        table, response = table.assign(n=truth.trials), "cbind(y, n - y)"
    informed = np.count_nonzero(truth.y) if design.is_discrete else len(table)
    identified = informed >= mixed.ENOUGH
    formula = f"{response} ~ x + arm + visit + " + " + ".join(design.bars)
    settings = {"family": design.family, "link": design.link} | truth.settings
    try:
        fit = hetglmm.glmm(formula, table, **settings).fit()
    except ValueError:
        fit = None
    scores = mixed.outcomes(fit, identified)
    is_ordinal = settings["family"] == "ordinal"
    # With a level that nobody has, the thresholds and the levels' chances are other quantities.
    if fit is None or not fit.converged or (is_ordinal and table.y.nunique() <= len(truth.params)):
        return scores
    scores |= _coefficients(sample, truth, fit, identified)
    scores |= mixed.coverages(design, _predictions(design, sample, truth, fit, rng), identified)
    scores |= mixed.tests(design, sample, fit, rng)
    arms, x = np.array(sorted(table.arm.unique())), np.array(table.x.mean())
    linear = (
        sample.beta["Intercept"] + sample.beta["x"] * x + sample.beta["arm[T.b]"] * (arms == "b")
    )
    scores |= analysis.of_means(fit, truth.mean(linear, x).T.ravel(), linear, identified)
    return scores | (analysis.of_checks(fit, rng) if design.is_discrete and not is_ordinal else {})


def _coefficients(
    sample: mixed.Sample, truth: Truth, fit: hetglmm.GLMMResults, identified: bool
) -> dict[Measure, float]:
    limits, scores = fit.conf_int(), {}
    values = pd.concat(
        [sample.beta.reindex(fit.fe_params.index).fillna(0.0), pd.Series(truth.params)]
    )
    values = values.reindex(limits.index).astype(float)
    kinds = {
        "the intercept": "Intercept",
        "an effect within groups": "x|visit",
        "an effect between groups": "arm",
        "a threshold": r"\d\|",
        "a coefficient of the zero inflation": "zero_inflation",
        "a coefficient of the dispersion": "dispersion",
    }
    for name, pattern in kinds.items():
        own = limits.index.str.match(pattern)
        scores |= held(name, values[own], (limits[0][own], limits[1][own]), identified)
    return scores


def _predictions(
    design: mixed.Design,
    sample: mixed.Sample,
    truth: Truth,
    fit: hetglmm.GLMMResults,
    rng: np.random.Generator,
) -> dict[str, float]:
    rows = rng.integers(len(sample.table), size=30)
    known, fixed = sample.table.iloc[rows], sample.fixed[rows]
    new, x = known.drop(columns=["g", "h"]), known.x.to_numpy()
    averaged = truth.mean(fixed + np.outer(mixed.NORMAL, design.spread(x)), x)
    fresh = fixed + design.spread(x) * rng.normal(size=len(rows))
    asked = {
        "a known group's mean": (known, "mean", truth.mean(sample.eta[rows], x)),
        "a new group's mean": (new, "mean", truth.mean(fresh, x)),
        "the mean at zero effects": (new, "fixed", truth.mean(fixed, x)),
        "the marginal mean": (new, "marginal", np.tensordot(mixed.MASSES, averaged, 1)),
    }
    shares = {}
    for name, (table, which, value) in asked.items():
        frame = fit.get_prediction(table, which).summary_frame()
        shares[name] = mixed.share_within(value.ravel(), frame.ci_lower, frame.ci_upper)
    return mixed.printed(shares)


STUDY = Study(trial, designs=4000)
