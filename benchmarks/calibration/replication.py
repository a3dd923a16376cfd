"""The intervals of `heterogeneity`, for a term that was named beforehand."""

import numpy as np
import pandas as pd
from scipy import special

import hetglmm
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.ordinal_designs import Scale
from benchmarks.calibration.selection_designs import UNITS, log_uniform, responses
from benchmarks.calibration.study import Study, Trial, coverage, size
from hetglmm.replication.heterogeneity import Heterogeneity


def trial(rng: np.random.Generator, scale: Scale | None = None) -> Trial:
    """With a `scale`, the response is ordinal."""
    family = "ordinal" if scale else pick(rng, {"binomial": 3, "gaussian": 1, "poisson": 1})
    count, typical = log_uniform(rng, 3, 50), log_uniform(rng, 25, 300)
    sizes = np.maximum(typical * rng.lognormal(0.0, pick(rng, {0.1: 1, 0.8: 1}), count), 12)
    study, unit = np.repeat(np.arange(count), sizes.astype(int)), UNITS[family]
    mean, tau = unit * pick(rng, {0.0: 1, 0.5: 1, 1.2: 1}), pick(rng, {0.0: 1, 0.3: 1, 0.7: 1})
    effects = rng.normal(mean, unit * tau, count)
    term, others = pick(rng, {"binary": 2, "continuous": 1}), pick(rng, {0: 2, 2: 1, 10: 1})
    z, x = rng.normal(size=(len(study), others)), rng.normal(size=len(study))
    x = 1.0 * (x > 0) if term == "binary" else x
    eta = rng.normal(rng.uniform(-1.5, 0.0), 0.5, count)[study] + 0.2 * z.sum(axis=1)
    table = pd.DataFrame(z).add_prefix("z").assign(x=x, study=study)
    table["y"] = responses(rng, family, unit * eta + effects[study] * x)
    if scale:
        table["y"] = scale.levels(rng, table.y)
        effects, mean, unit = scale.unit * effects, scale.unit * mean, scale.unit
    features = {"family": family, "term": term, "other terms": str(others), "tau": str(tau)}
    features |= {"studies": band(count, 3, 5, 10, 20, 50), "rows": band(typical, 25, 50, 100, 300)}

    formula = f"y ~ {' + '.join(table.columns.drop(['y', 'study']))} + (1 | study)"
    try:
        keywords = scale.keywords if scale else {"family": family}
        found = hetglmm.glmm(formula, table, **keywords).fit().heterogeneity("x")
    except ValueError:  # under two studies have an estimate, and the user is told so
        return Trial(features, {})
    return Trial(features, judged(found, effects, mean, unit * tau))


def judged(found: Heterogeneity, effects: np.ndarray, mean: float, tau: float) -> dict:
    """The scores of the intervals and tests, given each study's true effect and their spread."""
    own, pooled = found.studies.assign(true=effects).dropna(subset="estimate"), found.pooled.iloc[0]
    new = np.array(found.prediction_interval) - mean
    covered = {
        "a study's own effect": own["true"].between(own["ci_lower"], own["ci_upper"]).mean(),
        "the pooled effect": pooled["ci_lower"] <= mean <= pooled["ci_upper"],
        "a new study's effect": np.ptp(special.ndtr(new / max(tau, 1e-9))),
        "tau": found.spread.loc["tau", "ci_lower"] <= tau <= found.spread.loc["tau", "ci_upper"],
    }
    scores = {m: v for name, hit in covered.items() for m, v in coverage(name, hit, False).items()}
    scores |= {} if mean else size("the test of the pooled effect", pooled["pvalue"])
    scores |= {} if tau else size("Cochran's test", found.q_pvalue)
    return scores


STUDY = Study(trial, 4000)
