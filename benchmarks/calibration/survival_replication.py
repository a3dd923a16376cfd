"""The intervals of `heterogeneity` for a Cox model, for a term that was named beforehand."""

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.replication import judged
from benchmarks.calibration.selection_designs import log_uniform
from benchmarks.calibration.study import Study, Trial


def trial(rng: np.random.Generator) -> Trial:
    count, typical = log_uniform(rng, 3, 50), log_uniform(rng, 15, 300)
    sizes = np.maximum(typical * rng.lognormal(0.0, pick(rng, {0.1: 1, 0.8: 1}), count), 8)
    study = np.repeat(np.arange(count), sizes.astype(int))
    mean, tau = pick(rng, {0.0: 1, 0.4: 1, 1.0: 1}), pick(rng, {0.0: 1, 0.2: 1, 0.5: 1})
    effects, n = rng.normal(mean, tau, count), len(study)
    term, others = pick(rng, {"binary": 2, "continuous": 1}), pick(rng, {0: 2, 2: 1, 10: 1})
    z, x, sex = rng.normal(size=(n, others)), rng.normal(size=n), rng.integers(2, size=n)
    x = (x > rng.uniform(0.0, 0.8)) - 0.5 if term == "binary" else x
    kind = pick(rng, {"plain": 2, "tied": 1, "strata": 1, "late entry": 1})
    eta = rng.normal(0.0, 0.5, count)[study] + 0.2 * z.sum(axis=1) + effects[study] * x
    start = rng.exponential(0.3, n) * (kind == "late entry")
    death = rng.exponential(np.exp(-eta - sex * (kind == "strata")))
    loss = rng.uniform(0.0, follow_up := pick(rng, {0.5: 1, 2.0: 1, 8.0: 1}), n)
    stop = start + np.minimum(death, loss)
    table = pd.DataFrame(z).add_prefix("z").assign(x=x)
    terms = " + ".join([*table, *["strata(sex)"] * (kind == "strata"), "(1 | study)"])
    table = table.assign(study=study, sex=sex, start=start, event=death < loss)
    table["stop"] = np.ceil(10 * stop) if kind == "tied" else stop
    features = {"term": term, "other terms": str(others), "tau": str(tau), "effect": str(mean)}
    features |= {"studies": band(count, 3, 5, 10, 20, 50), "rows": band(typical, 15, 40, 100, 300)}
    features |= {"times": kind, "follow-up": str(follow_up)}
    try:
        found = hetglmm.glmm(f"Surv(start, stop, event) ~ {terms}", table).fit().heterogeneity("x")
    except ValueError:  # under two studies have an estimate, and the user is told so
        return Trial(features, {})
    return Trial(features, judged(found, effects, mean, tau))


STUDY = Study(trial, 3000)
