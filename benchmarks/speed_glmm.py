"""The time to fit unpenalized mixed models, with standard errors."""

import itertools
import subprocess
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import (
    FIRST_SEED,
    Row,
    benchmark,
    duration,
    peak_megabytes,
    run_peer,
    run_r,
    speed_row,
    timed,
)
from benchmarks.speed_public import LAPLACE, REPEATS, public_table

LARGE = "y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9 + x10 + (x1 + x2 + x3 + x4 | g)"
# `age2` is the square of age, which `glmm` needs as a column.
CONTRACEPTION = "use ~ age + age2 + urban + livch + (urban | district)"
VERBAGG = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"
MAXIMAL = "y ~ a * b * c + (a * b * c | subject) + (a * b * c | item)"
PATIENCE = 120  # the seconds after which lme4 is stopped


def large_logistic() -> pd.DataFrame:
    """100,000 rows in 200 groups."""
    draws = np.random.RandomState(2020)
    x, effects = draws.standard_normal((100_000, 10)), draws.standard_normal((200, 5))
    effects = effects @ np.linalg.cholesky(0.075 + 0.175 * np.eye(5)).T
    group = np.repeat(np.arange(200), 500)
    eta = -0.5 + x @ [0.5, -0.5, 0.5, -0.5, 0.25, -0.25, 0.25, -0.25, 0, 0]
    eta += effects[group, 0] + (effects[group, 1:] * x[:, :4]).sum(axis=1)
    table = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(10)])
    return table.assign(y=1 * (draws.random_sample(100_000) < expit(eta)), g=group.astype(str))


@benchmark("S6")
def large_model() -> Iterator[Row]:
    table = large_logistic()
    seconds, fit = timed(lambda: hetglmm.glmm(LARGE, table).fit())
    peers = {
        "glmm": run_peer("glmm_fit", table, formula=LARGE, family="binomial"),
        "glmmTMB": run_r("glmmtmb_fit", table, formula=LARGE, family="binomial"),
    }
    times = {name: peer["seconds"] for name, peer in peers.items()}
    yield speed_row("Logistic GLMM, 100,000 rows, 5 effects", seconds, times["glmm"] / 10, times)
    yield _likelihood_row(fit, peers)
    peak = peak_megabytes(
        "from benchmarks.speed_glmm import *; hetglmm.glmm(LARGE, large_logistic()).fit()"
    )
    theirs = f"glmmTMB {peers['glmmTMB']['megabytes']:,.0f} MB"
    yield Row("Its peak memory", f"{peak:.0f} MB", "400 MB", peak <= 400, theirs)


@benchmark("S7")
def everyday_models() -> Iterator[Row]:
    women = public_table("mlmRev", "Contraception", "binomial", CONTRACEPTION)
    women["age2"] = women["age"] ** 2
    slopes = np.column_stack([np.ones(len(women)), women["urban"] == "Y"])
    yield from _both_ways("Contraception", women, CONTRACEPTION, ["district"], slopes)
    answers = public_table("lme4", "VerbAgg", "binomial", VERBAGG)
    yield from _both_ways("VerbAgg", answers, VERBAGG, ["id", "item"], None)


def _both_ways(
    name: str,
    table: pd.DataFrame,
    formula: str,
    factors: list[str],
    Z: np.ndarray | None,
) -> Iterator[Row]:
    seconds, fit = timed(
        lambda: hetglmm.glmm(formula, table, family="binomial").fit(**LAPLACE), REPEATS
    )
    lme4 = run_r("lme4_fit", table, formula=formula, family="binomial", repeats=3)
    theirs = lme4["seconds"]
    yield speed_row(f"{name} from a formula", seconds, theirs / 30, {"lme4": theirs})
    y, X = fit.model.endog, fit.model.exog
    groups = {factor: table[factor].factorize()[0] for factor in factors}
    seconds, fit = timed(lambda: hetglmm.GLMM(y, X, groups, Z, "binomial").fit(**LAPLACE), REPEATS)
    peer = run_peer("glmm_fit", table, formula=formula, family="binomial", repeats=REPEATS)
    yield speed_row(f"{name} from arrays", seconds, peer["seconds"] / 2, {"glmm": peer["seconds"]})
    yield _likelihood_row(fit, {"glmm": peer, "lme4": lme4})


def course_ratings() -> pd.DataFrame:
    return public_table("lme4", "InstEval", "gaussian", INSTEVAL)


@benchmark("InstEval")
def widely_crossed_model() -> Iterator[Row]:
    table = course_ratings()
    seconds, fit = timed(lambda: hetglmm.glmm(INSTEVAL, table).fit(**LAPLACE), repeats=3)
    peers = {"glmm": run_peer("glmm_fit", table, formula=INSTEVAL, reml=False, repeats=1)}
    model = {"response": "y", "fixed": ["service"], "groups": ["s", "d", "dept"]}
    for inversion in ("iterative", "cholesky"):
        peers[f"gpboost, {inversion}"] = run_peer(
            "gpboost_fit", table, **model, inversion=inversion
        )
    times = {name: peer["seconds"] for name, peer in peers.items()}
    yield speed_row("InstEval, three crossed factors", seconds, min(times.values()) / 2, times)
    yield _likelihood_row(fit, peers)
    peak = peak_megabytes(
        "from benchmarks.speed_glmm import *; hetglmm.glmm(INSTEVAL, course_ratings()).fit()"
    )
    yield Row("Its peak memory", f"{peak:.0f} MB", "500 MB", peak < 500)


def factorial_experiment() -> pd.DataFrame:
    """72 subjects see 40 items, in the cells of a 2 x 2 x 2 design by a Latin square."""
    rng = np.random.default_rng(FIRST_SEED)
    subject, item = np.divmod(np.arange(72 * 40), 40)
    a, b, c = np.array([*itertools.product([-0.5, 0.5], repeat=3)])[(subject + item) % 8].T
    X = np.column_stack([np.ones(len(a)), a, b, c, a * b, a * c, b * c, a * b * c])
    root = np.linalg.cholesky(0.05 + 0.2 * np.eye(8))
    effects = rng.normal(size=(72, 8))[subject] + 0.7 * rng.normal(size=(40, 8))[item]
    y = X @ [1, 0.4, 0.3, 0.2, 0.2, 0, 0, 0] + (X * (effects @ root.T)).sum(axis=1)
    table = pd.DataFrame({"subject": subject, "item": item, "a": a, "b": b, "c": c})
    return table.assign(y=y + rng.normal(size=len(y)))


@benchmark("S27")
def maximal_model() -> Iterator[Row]:
    table, task = factorial_experiment(), "Two crossed factors, all slopes of 2 × 2 × 2, REML"
    seconds, fit = timed(lambda: hetglmm.glmm(MAXIMAL, table).fit(reml=True), repeats=1)
    try:
        lme4 = run_r("lme4_fit", table, PATIENCE, formula=MAXIMAL, family="gaussian")
    except subprocess.TimeoutExpired:
        stopped = f"lme4 stopped after {duration(PATIENCE)}"
        yield speed_row(task, seconds, 4, {})._replace(peers=stopped)
        yield _likelihood_row(fit, {})._replace(target="converged")
    else:
        yield speed_row(task, seconds, 4, {"lme4": lme4["seconds"]})
        yield _likelihood_row(fit, {"lme4": lme4})


def _likelihood_row(fit: hetglmm.GLMMResults, peers: dict[str, dict[str, float]]) -> Row:
    is_as_high = fit.converged and all(fit.llf > peer["loglik"] - 1e-4 for peer in peers.values())
    theirs = "; ".join(f"{name} {peer['loglik']:.4f}" for name, peer in peers.items())
    return Row("Its log-likelihood", f"{fit.llf:.4f}", "no lower", is_as_high, theirs)
