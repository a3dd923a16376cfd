"""The time to fit unpenalized mixed models, with standard errors."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import Row, benchmark, peak_megabytes, run_peer, speed_row, timed
from benchmarks.speed_public import LAPLACE, REPEATS, public_table

LARGE = "y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9 + x10 + (x1 + x2 + x3 + x4 | g)"
# With lme4's recorded seconds. `age2` is the square of age, which `glmm` needs as a column.
CONTRACEPTION = "use ~ age + age2 + urban + livch + (urban | district)", 1.09
VERBAGG = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", 2.745
INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"


def large_logistic() -> pd.DataFrame:
    """100,000 rows in 200 groups: the very draws on which glmmTMB was timed."""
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
    peer = run_peer("glmm_fit", table, formula=LARGE, family="binomial")
    peers = {"glmm": peer["seconds"], "glmmTMB (recorded)": 86.6}
    yield speed_row("Logistic GLMM, 100,000 rows, 5 effects", seconds, peer["seconds"] / 10, peers)
    likelihoods = f"glmm {peer['loglik']:.4f}; glmmTMB (recorded) -53214.6614"
    is_as_high = fit.llf > peer["loglik"] - 1e-4
    yield Row("Its log-likelihood", f"{fit.llf:.4f}", "no lower", is_as_high, likelihoods)
    peak = peak_megabytes(
        "from benchmarks.speed_glmm import *; hetglmm.glmm(LARGE, large_logistic()).fit()"
    )
    yield Row(
        "Its peak memory", f"{peak:.0f} MB", "400 MB", peak <= 400, "glmmTMB (recorded) 1,240 MB"
    )


@benchmark("S7")
def everyday_models() -> Iterator[Row]:
    women = public_table("mlmRev", "Contraception", "binomial", CONTRACEPTION[0])
    women["age2"] = women["age"] ** 2
    slopes = np.column_stack([np.ones(len(women)), women["urban"] == "Y"])
    yield from _both_ways("Contraception", women, *CONTRACEPTION, ["district"], slopes)
    answers = public_table("lme4", "VerbAgg", "binomial", VERBAGG[0])
    yield from _both_ways("VerbAgg", answers, *VERBAGG, ["id", "item"], None)


def _both_ways(
    name: str,
    table: pd.DataFrame,
    formula: str,
    lme4: float,
    factors: list[str],
    Z: np.ndarray | None,
) -> Iterator[Row]:
    seconds, fit = timed(
        lambda: hetglmm.glmm(formula, table, family="binomial").fit(**LAPLACE), REPEATS
    )
    yield speed_row(f"{name} from a formula", seconds, lme4 / 30, {"lme4 (recorded)": lme4})
    y, X = fit.model.endog, fit.model.exog
    groups = {factor: table[factor].factorize()[0] for factor in factors}
    seconds, fit = timed(lambda: hetglmm.GLMM(y, X, groups, Z, "binomial").fit(**LAPLACE), REPEATS)
    peer = run_peer("glmm_fit", table, formula=formula, family="binomial", repeats=REPEATS)
    yield speed_row(f"{name} from arrays", seconds, peer["seconds"] / 2, {"glmm": peer["seconds"]})
    yield _likelihood_row(fit, {"glmm": peer})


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


def _likelihood_row(fit: hetglmm.GLMMResults, peers: dict[str, dict[str, float]]) -> Row:
    is_as_high = fit.converged and all(fit.llf > peer["loglik"] - 1e-4 for peer in peers.values())
    theirs = "; ".join(f"{name} {peer['loglik']:.4f}" for name, peer in peers.items())
    return Row("Its log-likelihood", f"{fit.llf:.4f}", "no lower", is_as_high, theirs)
