"""What the default penalized Cox fit selects among columns. `survival_pairs` has the pairs."""

import numpy as np
from scipy import optimize

import hetglmm
from benchmarks.calibration.cure_designs import Law, band, pick
from benchmarks.calibration.selection import judge
from benchmarks.calibration.selection_designs import Design, column_design, log_uniform
from benchmarks.calibration.study import Study, Trial

_HAZARDS = {"rising": ("weibull", 2.5), "falling": ("weibull", 0.6), "humped": ("lognormal", 1.2)}
# How many distinct times cover nine tenths of the follow-up.
_TIMES = {"exact": 0, "months": 60, "years": 5}
# A ridge with more random slopes takes most of a minute.
_MOST_PREDICTORS = 1000


def with_times(rng: np.random.Generator, design: Design) -> Design:
    """The training rows get censored, tied or truncated times, and the new ones exact times."""
    table, hazard = design.table, pick(rng, dict.fromkeys(_HAZARDS, 1))
    law, n = Law(*_HAZARDS[hazard], 1.0, accelerated=False), len(table)
    strata = pick(rng, {"none": 4, "the studies": 1, "across studies": 1})
    stratum = rng.integers(log_uniform(rng, 2, 100), size=n) * (strata == "across studies")
    stratum += table.study.to_numpy() * (strata == "the studies")
    eta = table.y.to_numpy() + rng.normal(0.0, 0.5, stratum.max() + 1)[stratum]

    is_delayed = rng.random() < 0.15
    start = rng.uniform(0.0, 0.5, n) * is_delayed
    failure = law.time(law.cumhaz(start + 1e-9, eta) + rng.exponential(size=n), eta)
    censored, waits = rng.uniform(0.05, 0.85), rng.random(n)
    reach = optimize.brentq(
        lambda x: np.mean(failure > start + np.exp(x) * waits) - censored, -60.0, 60.0
    )
    stop = np.minimum(failure, start + np.exp(reach) * waits)
    event, times = 1 * (stop == failure), pick(rng, {"exact": 2, "months": 1, "years": 1})
    if _TIMES[times]:
        step = np.quantile(stop, 0.9) / _TIMES[times]
        start, stop = np.floor(start / step), np.ceil(stop / step)
    # Two times that differ by rounding error alone would be read as one.
    ranks = np.unique([start, stop], return_inverse=True)[1].reshape(2, n)
    table = table.assign(start=ranks[0], stop=ranks[1], event=event, stratum=stratum)

    new = design.new.assign(stop=rng.exponential(np.exp(-design.new.y)))
    response = f"Surv({'start, ' * is_delayed}stop, event) ~"
    formula = design.formula.replace("y ~", response + " strata(stratum) +" * (strata != "none"))
    features = {name: level for name, level in design.features.items() if name != "family"}
    features |= {"hazard": hazard, "strata": strata, "times": times}
    features |= {"censored": band(censored, 0.05, 0.3, 0.6, 0.85)}
    features |= {"entry": "delayed" if is_delayed else "at once"}
    sd = design.sd * (strata != "the studies")
    return design._replace(features=features, formula=formula, table=table, new=new, sd=sd)


def pairwise_deviance(design: Design, fit: hetglmm.PenalizedGLMMResults) -> float:
    """Of which of two patients of a new study fails first, which is logistic in their risks.

    The deviance of a whole study's order would be mostly a constant, which hides any ratio.
    """
    new = design.new.sort_values(["study", "stop"])
    linear = fit.predict(new.drop(columns="study").assign(stratum=design.table.stratum.iloc[0]))
    linear = linear.to_numpy().reshape(new.study.nunique(), -1)
    first, second = np.triu_indices(linear.shape[1], 1)
    return float(2 * np.logaddexp(0.0, linear[:, second] - linear[:, first]).mean())


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 2, "diffuse": 1})
    return judge(
        with_times(rng, column_design(rng, truth, _MOST_PREDICTORS, "cox")), pairwise_deviance
    )


STUDY = Study(trial, 160)
