"""Time and memory of every public call of curetree, at ten times the rows and the columns."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import curetree
from benchmarks.growth import drawn, growth_row, saved_and_loaded
from benchmarks.harness import FIRST_SEED, Row, benchmark

ROWS, LEARNER_ROWS, COLUMNS = 2000, 200, 5
TIMES = [0.5, 1.0, 2.0]

MODELS = [
    *(f"{kind}(X) | cox(X)" for kind in ("logit", "probit", "cloglog", "tree")),
    *(f"logit(X) | {kind}(X)" for kind in ("aft", "weibull", "lognormal", "loglogistic")),
    "logit(X) | cox(X, strata(site), ties='efron')",
    "logit(X, penalty='mcp') | cox(X, penalty='mcp')",
    # Left free, steps follow a smooth truth with more leaves as rows are added.
    "tree(X, splits='hard', max_leaves=6) | cox(X)",
]
LEARNED = [
    *(f"{kind}(X) | cox(X)" for kind in ("spline", "forest", "boost", "nn", "stack")),
    "learner(classifier, X) | cox(X)",
    "tree(X, splits='cart') | cox(X)",
]


@functools.cache
def patients(rows: int, columns: int = COLUMNS) -> pd.DataFrame:
    """Two covariates matter, and the others are noise."""
    rng = np.random.default_rng(FIRST_SEED)
    z = rng.standard_normal((rows, columns))
    onset = rng.exponential(size=rows) / np.exp(0.5 * z[:, 0])
    onset[rng.random(rows) > expit(0.3 + 1.5 * z[:, 0] - z[:, 1])] = np.inf
    end = rng.uniform(0, 20, rows)
    time = np.minimum(onset, end)
    return pd.DataFrame(z, columns=[f"z{j + 1}" for j in range(columns)]).assign(
        time=time, event=onset <= end, site=np.arange(rows) % 3, entry=time * (z[:, -1] > 1) / 10
    )


def covariates(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(regex=r"^z\d+$")


def formula(model: str, table: pd.DataFrame, response: str = "time, event") -> str:
    return f"Surv({response}) ~ " + model.replace("X", ", ".join(covariates(table)))


def fit(model: str, table: pd.DataFrame, response: str = "time, event") -> Any:
    scope = {"classifier": LogisticRegression()}
    return curetree.mixture_cure(formula(model, table, response), table, eval_env=scope).fit()


def from_arrays(table: pd.DataFrame) -> Any:
    x = covariates(table).to_numpy()
    return curetree.MixtureCure(table.time, x, table.event, x).fit()


def with_scikit_learn(table: pd.DataFrame) -> float:
    x, y = covariates(table), np.rec.fromarrays([table.event, table.time])
    estimator = curetree.sklearn.MixtureCureEstimator().fit(x, y)
    estimator.predict_survival_function(x)
    return estimator.score(x, y)


FITS: dict[str, Callable[[pd.DataFrame], Any]] = {
    **{model: functools.partial(fit, model) for model in MODELS},
    "delayed entry": lambda table: fit(MODELS[0], table, "entry, time, event"),
    "from arrays": from_arrays,
    "scikit-learn: fit, curves and score": with_scikit_learn,
    "cross_validate": lambda t: curetree.cross_validate(formula(MODELS[0], t), t, rng=0).summary(),
}
CALLS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "predict": lambda res, table: res.predict(table),
    "predict curves": lambda res, table: res.predict(table, "survival"),
    "get_prediction": lambda res, table: res.get_prediction(table, "survival", TIMES).limits(),
    "bootstrap, then limits": lambda res, t: res.bootstrap(5, rng=0).get_prediction(t).limits(),
    "summary": lambda res, _: res.summary().as_text(),
    "save and load": lambda res, _: saved_and_loaded(res),
    "roc": lambda res, _: res.roc(cv=2, rng=0),
    "importance": lambda res, _: res.importance(),
    "plot_cure": lambda res, _: drawn(res.plot_cure("z1")),
}
REGRESSION_CALLS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "hessian": lambda res, _: res.model.hessian(res.params),
    "update and compare": lambda res, _: curetree.compare(res.update(". ~ . - z3"), res),
    "simulate": lambda res, _: res.simulate(rng=0),
    "baseline_survival": lambda res, _: res.baseline_survival,
    "followup_test": lambda res, _: res.followup_test(),
    "check_ph": lambda res, _: res.check_ph(),
    "partial_dependence": lambda res, _: res.partial_dependence("z1"),
    "plot_fit": lambda res, _: drawn(res.plot_fit()),
    "plot_survival": lambda res, _: drawn(res.plot_survival()),
    "plot_roc": lambda res, _: drawn(res.plot_roc(cv=2, rng=0)),
    "plot_importance": lambda res, _: drawn(res.plot_importance()),
    "plot_calibration": lambda res, _: drawn(res.plot_calibration(cv=2, rng=0)),
}
TREE_CALLS = {"plot_tree": lambda res, _: drawn(res.plot_tree())}


def grown(label: str, usual: pd.DataFrame, tenfold: pd.DataFrame) -> Iterator[Row]:
    for name, call in FITS.items():
        sizes = (functools.partial(call, table) for table in (usual, tenfold))
        yield growth_row(f"{label}: {name.replace('|', 'and')}", *sizes)
    for kind, own in ("logit", REGRESSION_CALLS), ("tree", TREE_CALLS):
        fits = [(fit(f"{kind}(X) | cox(X)", table), table) for table in (usual, tenfold)]
        for name, ask in (CALLS | own).items():
            sizes = (functools.partial(ask, *pair) for pair in fits)
            yield growth_row(f"{label}: {kind}, {name}", *sizes)


@benchmark("growth-cure")
def growth() -> Iterator[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield from grown(f"{ROWS:,} rows", patients(ROWS), patients(10 * ROWS))
        yield from grown(f"{COLUMNS} columns", patients(ROWS), patients(ROWS, 10 * COLUMNS))
        for model in LEARNED:
            tables = patients(LEARNER_ROWS), patients(10 * LEARNER_ROWS)
            sizes = (functools.partial(fit, model, table) for table in tables)
            yield growth_row(f"{LEARNER_ROWS} rows: {model.replace('|', 'and')}", *sizes)
