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


def glmm_fit(table, formula, repeats=3, as_frame=False, **options):
    """Without the tests that hetglmm leaves until they are asked for."""
    import glmm
    import pandas as pd

    data = pd.DataFrame(table) if as_frame else table
    options |= {"anova_test": "Wald", "satterthwaite": False}
    seconds, fit = _timed(lambda: glmm.fit(data, formula, **options), repeats)
    return {"seconds": seconds, "loglik": fit.loglik}


def gpboost_fit(table, response, fixed, groups, inversion):
    """A linear model with an intercept for each factor, and the errors of its fixed effects."""
    import gpboost

    codes = np.column_stack([np.unique(table[name], return_inverse=True)[1] for name in groups])
    X = np.column_stack([np.ones(len(codes)), *(table[name] for name in fixed)])

    def fit():
        model = gpboost.GPModel(
            group_data=codes, matrix_inversion_method=inversion, num_parallel_threads=1
        )
        model.fit(y=table[response].astype(float), X=X)
        model.get_coef(std_err=True)
        return model

    seconds, model = _timed(fit, 1)
    # The iterative method only estimates its likelihood, so each fit is scored by Cholesky's.
    exact = gpboost.GPModel(
        group_data=codes, matrix_inversion_method="cholesky", num_parallel_threads=1
    )
    residuals = table[response] - X @ np.ravel(model.get_coef())
    loss = exact.neg_log_likelihood(cov_pars=np.ravel(model.get_cov_pars()), y=residuals)
    return {"seconds": seconds, "loglik": -float(loss)}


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
