"""What a trial reports from a default cure model, with and without weights, against the truth."""

from typing import Any

import numpy as np
import pandas as pd

import curetree
from _modelkit.numerics.compiled import Floats
from benchmarks.calibration.cure_designs import Design, pick
from benchmarks.calibration.study import Measure, Study, Trial, held, size
from curetree.incidence.tree.conditions import Range

Scores = dict[Measure, float]

PRINTED = Measure("Differences in cure that have an interval, where identified", low=0.97)
NAMED = Measure("Trees that name a leaf as disagreeing, where identified", high=0.08)
_INCIDENCES = {"logit": 38, "probit": 4, "cloglog": 4, "tree": 52, "learned": 2}
_SPREADS = {"none": 0.0, "mild": 0.4, "wide": 0.8}  # of the weights' logs
_NEW_PATIENTS, _POPULATION, _NODES = 10, 20_000, 48


def trial(rng: np.random.Generator) -> Trial:
    design = Design.draw(rng, _INCIDENCES, largest=4000)
    features, formula, table = dict(design.features), design.formula, design.table
    if features["incidence"] == "tree" and rng.random() < 0.5:
        features["incidence"] = "tree, always arm"
        formula = formula.replace("tree(arm, x, noise", "tree(x, noise, always='arm'")
    features["weights"] = pick(rng, {"none": 4, "mild": 1, "wide": 1})
    if spread := _SPREADS[features["weights"]]:
        table = _sampled(rng, design.others, len(table), spread)
    if not design._replace(table=table).has_data:
        return Trial(features, {})
    fit = curetree.mixture_cure(formula, table, weights="weight" if spread else None).fit()
    scores = _arms(design, fit, table) | _patients(design, fit, table)
    if fit.tree is not None:
        scores |= _leaves(design, fit)
    truth = {name: design.params[name] for name in fit.params.index if name in design.params}
    if spread and truth:
        limits = fit.conf_int().loc[list(truth)].to_numpy().T
        scores |= held("weighted coefficients", list(truth.values()), limits, design.is_identified)
    return Trial(features, scores)


def _sampled(rng: np.random.Generator, pool: pd.DataFrame, n: int, spread: float) -> pd.DataFrame:
    """Drawn unevenly by covariates, and sometimes by arm or outcome, as the weights then undo."""
    drivers = np.array([pool.x, (2 * pool.arm - 1) * pool.x, 2 * pool.arm - 1, 2.0 * pool.d - 1])
    slopes = rng.normal(size=4) * [1, 1, *rng.integers(2, size=2)]
    weight = np.exp(spread * slopes @ drivers / np.linalg.norm(slopes))
    drawn = rng.choice(len(pool), n, replace=False, p=1 / weight / np.sum(1 / weight))
    return pool.assign(weight=weight).iloc[drawn]


def _survival(design: Design, cure: Floats, linear: Floats, time: float) -> Floats:
    return cure + (1 - cure) * np.exp(-design.law.cumhaz(time, linear)) if time else 1 + 0 * cure


def _area(design: Design, cure: Floats, linear: Floats) -> Floats:
    """Of the times as they are recorded, at the next visit."""
    horizon, step = design.time, design.step
    if step and horizon / step <= _NODES:
        times = step * np.arange(round(horizon / step))
        return step * sum(_survival(design, cure, linear, time) for time in times)
    nodes, weights = np.polynomial.legendre.leggauss(_NODES // 2)
    curves = np.array([_survival(design, cure, linear, t) for t in horizon * (nodes + 1) / 2])
    return horizon / 2 * weights @ curves + step / 2 * (
        1 - _survival(design, cure, linear, horizon)
    )


def _arms(design: Design, fit: Any, table: pd.DataFrame) -> Scores:
    pool, identified = design.others[:_POPULATION], design.is_identified
    cure, linear = (
        np.where(pool.arm.to_numpy() == [[0], [1]], pool[name], pool[f"{name}_other"])
        for name in ("cure", "linear")
    )
    truths = {
        "cure": cure,
        "survival": _survival(design, cure, linear, design.time),
        "rmst": np.array([_area(design, *own) for own in zip(cure, linear, strict=True)]),
    }
    scores: Scores = {}
    for which, truth in truths.items():
        means = fit.marginal_means(
            "arm", which=which, times=None if which == "cure" else design.time
        )
        first, second = truth.mean(axis=1)
        name = "restricted mean" if which == "rmst" else which
        difference = means.contrasts()
        scores |= held(f"an arm's {name}", [first, second], means.summary_frame(), identified)
        scores |= held(f"the difference in {name}", second - first, difference, identified)
        if first > 0:
            ratio = means.contrasts(ratio=True)
            scores |= held(f"the ratio of {name}", second / first, ratio, identified)
        if np.array_equal(*truth):
            scores |= size(f"the test of a difference in {name}", difference.pvalue.iloc[0])
        if which == "cure" and identified and design.features["incidence"] != "learned":
            scores[PRINTED] = np.isfinite(difference.ci_lower.iloc[0])
    gains = pd.Series(cure[1] - cure[0]).groupby(pool.x.to_numpy() > 0).mean()
    within = fit.marginal_means("arm", by=table.x > 0).contrasts()
    return scores | held("a subgroup's difference in cure", gains.to_numpy(), within, identified)


def _patients(design: Design, fit: Any, table: pd.DataFrame) -> Scores:
    new = design.others[design.others.centre.isin(table.centre)][:_NEW_PATIENTS]
    cure, linear, time = new.cure.to_numpy(), new.linear.to_numpy(), design.time
    found = {"restricted mean": (_area(design, cure, linear), {"which": "rmst", "times": time})}
    if design.features["times"] in ("exact", "days"):  # Coarser ones have neither.
        late = float(design.others.t[design.others.d].quantile(0.93))
        for name, when in ("hazard", time), ("late hazard", late):
            before, after = (_survival(design, cure, linear, when * k) for k in (0.9999, 1.0001))
            with np.errstate(divide="ignore", invalid="ignore"):
                hazard = np.log(before / after) / (0.0002 * when)
            found[name] = hazard, {"which": "hazard", "times": when}
        share = 1 - _survival(design, cure, linear, time).mean()
        with np.errstate(invalid="ignore"):
            quantile = design.law.time(-np.log1p(-share / (1 - cure)), linear)
        quantile = np.where(share < 1 - cure, quantile + design.step / 2, np.inf)
        found["quantile"] = quantile, {"which": "quantile", "q": share}
    scores: Scores = {}
    for name, (truth, request) in found.items():
        limits = fit.get_prediction(new, **request).summary_frame()
        scores |= held(f"a patient's {name}", truth, limits, design.is_identified)
    return scores


def _leaves(design: Design, fit: Any) -> Scores:
    """The truth is the mean chance of cure of all who meet a leaf's rule."""
    pool, rules, truth = design.others, fit.tree.rules(), []
    for leaf in fit.tree.leaves:
        meets = np.ones(len(pool), dtype=bool)
        for condition in leaf.conditions:
            meets &= _meets(pool, condition)
        truth.append(pool.cure[meets].mean())
    name = "a leaf's cure rate" if len(rules) > 1 else "the cure rate of a tree with no split"
    scores = held(name, truth, rules, design.is_identified)
    if design.is_identified:
        scores[NAMED] = any(evidence.disagrees for evidence in fit.tree.evidence)
    return scores


def _meets(pool: pd.DataFrame, condition: Any) -> Any:
    if not isinstance(condition, Range):
        return pool[condition[0]].isin(map(float, condition[1])).to_numpy()
    terms, low, high = condition
    score = sum(
        weight * (pool[own].to_numpy() if isinstance(own, str) else _meets(pool, own))
        for weight, own in terms
    )
    return (low < score) & (score <= high)


STUDY = Study(trial, 8_000)
