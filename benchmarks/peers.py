"""Peers' fits, run by `harness.run_peer` in an environment of their own. Prints JSON."""

import json
import statistics
import sys
import time
import warnings

import numpy as np


def _timed(call, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def glmm_fit(table, formula, repeats=3, **options):
    import glmm

    seconds, fit = _timed(lambda: glmm.fit(table, formula, anova_test="Wald", **options), repeats)
    return {"seconds": seconds, "loglik": fit.loglik}


def glmm_pairs(table):
    """The mean time to score one pair, over the columns beside `y` and `study`."""
    pairs = [name for name in table if name not in ("y", "study")]
    fits = [
        glmm_fit(
            {"y": table["y"], "study": table["study"], "pair": table[name]},
            "y ~ pair + (pair | study)",
            family="binomial",
        )
        for name in pairs
    ]
    return {"seconds": statistics.mean(fit["seconds"] for fit in fits)}


def weibull_cure(table, time_name, event_name, covariates, repeats=5):
    """A logistic incidence and a Weibull proportional hazards latency, on the same covariates."""
    import autograd.numpy as anp
    import pandas as pd
    from lifelines.fitters import ParametricRegressionFitter

    class WeibullCure(ParametricRegressionFitter):
        _fitted_parameter_names = ["incidence_", "latency_", "shape_"]  # noqa: RUF012

        def _cumulative_hazard(self, params, times, designs):
            odds, risk, shape = (
                anp.exp(anp.dot(designs[name], params[name]))
                for name in self._fitted_parameter_names
            )
            return anp.log1p(odds) - anp.log1p(odds * anp.exp(-(times**shape) * risk))

    frame, terms = pd.DataFrame(table), " + ".join(covariates)
    parts = {"incidence_": terms, "latency_": terms, "shape_": "1"}
    seconds, fit = _timed(
        lambda: WeibullCure().fit(frame, time_name, event_name, regressors=parts), repeats
    )
    return {"seconds": seconds, "loglik": float(fit.log_likelihood_)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    task, path, settings = sys.argv[1:]
    columns = {name: v.tolist() if v.dtype.kind == "U" else v for name, v in np.load(path).items()}
    print(json.dumps(globals()[task](columns, **json.loads(settings))))
