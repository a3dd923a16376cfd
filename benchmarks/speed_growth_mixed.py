"""Time and memory of hetglmm's calls: at ten times the size, and beside those of the fit."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.growth import afresh, cost, drawn, growth_row, saved_and_loaded
from benchmarks.harness import FIRST_SEED, Row, benchmark, duration

ROWS, GROUPS, COLUMNS = 2000, 10, 5
PLAIN = "event ~ cols(X) + (x1 | g)"
LINEAR = "size ~ cols(X) + (x1 | g) + (1 | item)"
SELECTING = "event ~ cols(X) + (cols(X) | g)"
PAIRS = "event ~ tsp(X, top=2) + (tsp | g)"


def studies(rows: int = ROWS, groups: int = GROUPS, columns: int = COLUMNS) -> pd.DataFrame:
    """Two predictors matter, one of them by an amount that varies, and the others are noise."""
    rng = np.random.default_rng(FIRST_SEED)
    x, g, item = rng.standard_normal((rows, columns)), *rng.integers([groups, 20], size=(rows, 2)).T
    shifts, slopes = rng.normal(0, 0.6, (2, groups))[:, g]
    eta = shifts + (1 + slopes) * x[:, 0] - x[:, 1] + rng.normal(0, 0.4, 20)[item]
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(columns)]).assign(
        g=g,
        item=item,
        event=rng.binomial(1, expit(eta)),
        size=rng.normal(eta),
        count=rng.poisson(rng.gamma(2, np.exp(eta / 2))),
    )


def predictors(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(regex=r"^x\d+$")


def scope(table: pd.DataFrame) -> dict[str, list[str]]:
    return {"X": list(predictors(table))}


def plain(formula: str, table: pd.DataFrame, family: str | None = None, **method: Any) -> Any:
    return hetglmm.glmm(formula, table, family=family, eval_env=scope(table)).fit(**method)


def penalized(formula: str, table: pd.DataFrame, **options: Any) -> Any:
    return hetglmm.penalized_glmm(formula, table, eval_env=scope(table), **options).fit()


def from_arrays(table: pd.DataFrame) -> Any:
    x = np.column_stack([np.ones(len(table)), predictors(table)])
    return hetglmm.GLMM(table.event, x, table.g, x[:, :2]).fit()


def with_scikit_learn(table: pd.DataFrame) -> Any:
    classifier = hetglmm.sklearn.GLMMClassifier(random_slopes=False)
    classifier.fit(predictors(table), table.event, table.g)
    return classifier.predict_proba(predictors(table), table.g)


FITS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "logistic": functools.partial(plain, PLAIN),
    "quadrature": functools.partial(plain, "event ~ cols(X) + (1 | g)", n_quad=7),
    "crossed logistic": functools.partial(plain, PLAIN + " + (1 | item)"),
    "crossed REML": functools.partial(plain, LINEAR, reml=True),
    "negative binomial": lambda t: plain("count ~ cols(X) + (1 | g)", t, "negativebinomial"),
    "selection": functools.partial(penalized, SELECTING),
    "ridge": functools.partial(penalized, SELECTING, penalty="ridge", cov="shared"),
    "pairs": functools.partial(penalized, PAIRS),
    "from arrays": from_arrays,
    "scikit-learn: fit and predict": with_scikit_learn,
}
CALLS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "predict": lambda res, table: res.predict(table),
    "predict new groups": lambda res, table: res.predict(table, "marginal"),
    "get_prediction": lambda res, table: res.get_prediction(table).summary_frame(),
    "summary": lambda res, _: res.summary().as_text(),
    "save and load": lambda res, _: saved_and_loaded(res),
}
PLAIN_CALLS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "bootstrap": lambda res, _: res.bootstrap(3, rng=0).conf_int(),
    "profile_conf_int": lambda res, _: res.profile_conf_int(names=["sd(x1 | g)"]),
    "update and compare": lambda res, _: hetglmm.compare(res.update(". ~ . + item"), res),
    "simulate and residuals": lambda res, _: (res.simulate(rng=0), res.resid_deviance),
    "icc and errors of effects": lambda res, _: (res.icc, res.r_squared, res.random_effects_se),
    "plot_diagnostics": lambda res, _: drawn(res.plot_diagnostics()),
    "plot_random_effects": lambda res, _: drawn(res.plot_random_effects()),
    "plot_effects": lambda res, _: drawn(res.plot_effects()),
}
PAIR_CALLS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "bootstrap": lambda res, _: res.bootstrap(2, rng=0).conf_int(),
    "signature": lambda res, _: res.signature(),
    "plot_pairs": lambda res, _: drawn(res.plot_pairs()),
    "plot_path": lambda res, _: drawn(res.plot_path()),
    "plot_criterion": lambda res, _: drawn(res.plot_criterion()),
    "plot_heterogeneity": lambda res, _: drawn(res.plot_heterogeneity()),
    "plot_effects_by_group": lambda res, _: drawn(res.plot_effects_by_group()),
}


def first_call(ask: Callable[[Any, pd.DataFrame], Any], results: Any, table: pd.DataFrame) -> Any:
    return ask(afresh(results), table)


def calls(table: pd.DataFrame) -> dict[str, Callable[[], Any]]:
    found = {f"fit, {name}": functools.partial(fit, table) for name, fit in FITS.items()}
    for kind, own in ("logistic", PLAIN_CALLS), ("crossed REML", {}), ("pairs", PAIR_CALLS):
        results = FITS[kind](table)
        for name, ask in (CALLS | own).items():
            found[f"{kind}, {name}"] = functools.partial(first_call, ask, results, table)
    return found


@benchmark("growth-mixed")
def growth() -> Iterator[Row]:
    tenfold = {
        f"{ROWS:,} rows": studies(rows=10 * ROWS),
        f"{GROUPS} groups of {ROWS // GROUPS} rows": studies(10 * ROWS, 10 * GROUPS),
        f"{COLUMNS} columns": studies(columns=10 * COLUMNS),
    }
    with warnings.catch_warnings(action="ignore"):
        usual = calls(studies())
        for label, table in tenfold.items():
            for name, call in calls(table).items():
                # Ridge keeps every column, so its information has an entry for each pair of them.
                power = 2 if name == "fit, ridge" and label.endswith("columns") else 1
                yield growth_row(f"{label}: {name}", usual[name], call, power=power)


def crossed(rows: int, subjects: int, items: int) -> pd.DataFrame:
    rng = np.random.default_rng(FIRST_SEED)
    g, item = rng.integers([subjects, items], size=(rows, 2)).T
    x = rng.standard_normal(rows)
    eta = 0.3 * x + rng.normal(0, 0.5, subjects)[g] + rng.normal(0, 0.5, items)[item]
    return pd.DataFrame({"x1": x, "g": g, "item": item, "size": rng.normal(eta)})


def beside_the_fit(
    label: str, fit: Callable[[pd.DataFrame], Any], table: pd.DataFrame, path: Path
) -> Iterator[Row]:
    """Each call gets a copy of the results, and so finds nothing that an earlier one worked out."""
    results = fit(table)
    afresh(results).save(path)
    asked = {
        "summary": lambda: CALLS["summary"](afresh(results), table),
        "get_prediction of ten rows": lambda: CALLS["get_prediction"](afresh(results), table[:10]),
        "save": lambda: afresh(results).save(path),
        "load": lambda: hetglmm.load(path),
    }
    fitting = cost(functools.partial(fit, table))
    for name, call in asked.items():
        slower, bigger = np.divide(cost(call), fitting)
        yield Row(
            f"{label}: {name}",
            f"{slower:.2f}x time, {bigger:.2f}x memory",
            "1x, 1x",
            bool(max(slower, bigger) <= 1),
            f"the fit {duration(fitting.seconds)}, {fitting.megabytes:.3g} MB",
        )


@benchmark("growth-after-fit")
def after_the_fit() -> Iterator[Row]:
    cases = {
        "20,000 by 5,000 crossed levels": (
            functools.partial(plain, "size ~ x1 + (1 | g) + (1 | item)"),
            crossed(100_000, 20_000, 5000),
        ),
        "a predictor with 500 levels": (
            functools.partial(plain, "size ~ C(item) + (1 | g)"),
            crossed(5000, 50, 500),
        ),
        "20,000 columns": (
            functools.partial(penalized, "event ~ cols(X) + (1 | g)"),
            studies(300, columns=20_000),
        ),
    }
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        for label, (fit, table) in cases.items():
            yield from beside_the_fit(label, fit, table, Path(folder) / "model")
