"""The intervals of `leave_one_study_out` for an ordinal response.

The method shifts the training studies' shares by a linear regression of the level. Its
coefficients are kept, so each true score is an average of a formula over many pairs of patients.
"""

import numpy as np
import pandas as pd
from scipy import special

import hetglmm
from _modelkit.numerics.compiled import Floats
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.ordinal_designs import Scale
from benchmarks.calibration.selection_designs import log_uniform
from benchmarks.calibration.study import Trial, held

_NEW_STUDIES, _NEW_PAIRS, _OWN_PAIRS = 200, 20, 3000


def true_scores(chances: Floats, said: Floats) -> pd.DataFrame:
    """From true and predicted chances, as 2 by studies by pairs by levels: each study's scores."""
    below, claimed = chances.cumsum(axis=-1)[..., :-1], said.cumsum(axis=-1)[..., :-1]
    mean = said @ np.arange(said.shape[-1])
    is_higher = (chances[..., 1:] * below[::-1]).sum(axis=-1)
    agrees = (1 + np.sign((mean - mean[::-1]).round(12))) / 2
    rows = {
        "rps": (below * (1 - below) + (below - claimed) ** 2).mean(axis=-1),
        "log_loss": -(chances * np.log(said.clip(min=1e-15))).sum(axis=-1),
        "concordance": is_higher * agrees / is_higher.mean(axis=(0, 2), keepdims=True),
    }
    return pd.DataFrame({name: values.mean(axis=(0, 2)) for name, values in rows.items()})


def trial(rng: np.random.Generator, scale: Scale) -> Trial:
    count, typical = log_uniform(rng, 3, 12), log_uniform(rng, 25, 300)
    sizes = np.maximum(typical * rng.lognormal(0.0, pick(rng, {0.1: 1, 0.9: 1}), count), 12)
    effect, tau = pick(rng, {0.0: 1, 0.5: 1, 1.2: 1}), pick(rng, {0.0: 1, 0.3: 1, 0.7: 1})
    study = np.repeat(np.arange(count), sizes.astype(int))
    truth, others = np.split(
        rng.normal([0, effect, effect], tau, (count + _NEW_STUDIES, 3)), [count]
    )

    def linear(studies: Floats, x: Floats) -> Floats:
        return studies[..., 0] + (x * studies[..., 1:]).sum(axis=-1)

    X = rng.normal(size=(len(study), 2))
    table = pd.DataFrame({"y": scale.levels(rng, linear(truth[study], X)), "study": study})
    features = {"studies": band(count, 3, 5, 10, 20, 50), "rows": band(typical, 25, 50, 100, 300)}
    features |= {"effect": str(effect), "tau": str(tau)}
    fits, levels = {}, np.array(scale.family.levels)

    def said(k: int, x: Floats, is_null: bool = False) -> Floats:
        below, slopes = fits[k]
        edges = special.logit(below) - (x @ slopes * (not is_null))[..., None]
        return np.diff(special.expit(edges), prepend=0.0, append=1.0)

    def predict(training: pd.DataFrame, held_out: pd.DataFrame) -> Floats:
        k, y = held_out.study.iloc[0], training.y.to_numpy()
        slopes = np.linalg.lstsq(X[training.index], (y - y.mean()) / y.std())[0]
        fits[k] = (y[:, None] <= levels[:-1]).mean(axis=0), 2.0 * slopes
        return said(k, X[held_out.index])[:, np.isin(levels, table.y)]

    try:
        found = hetglmm.leave_one_study_out(
            "y ~ (1 | study)", table, {"own": predict}, **scale.keywords, n_jobs=1
        )
    except ValueError:  # the levels vary in one study only, and the user is told so
        return Trial(features, {})
    patients = rng.normal(size=(2, 1, _OWN_PAIRS, 2))
    strangers = rng.normal(size=(2, _NEW_STUDIES, _NEW_PAIRS, 2))
    here, there = (
        scale.chances(linear(studies[:, None], x))
        for studies, x in ((truth, patients), (others, strangers))
    )
    own, new = [], []
    for is_null in False, True:
        folds = np.concatenate([said(k, patients, is_null) for k in range(count)], axis=1)
        own.append(true_scores(here, folds))
        each = [true_scores(there, said(k, strangers, is_null)).mean() for k in range(count)]
        new.append(sum(each) / count)

    # A fit gives no chance to a level that it never saw, so its true log-loss is infinite.
    is_finite = all((np.diff(below, prepend=0, append=1) > 0).all() for below, _ in fits.values())
    scores = {}
    for less, find in enumerate([found.intervals, found.differences]):
        across, within, each = (
            find(**scope).loc["own"] for scope in ({}, {"new_studies": False}, {"by_study": True})
        )
        for name in ["rps", "concordance", *["log_loss"] * is_finite]:
            true, label = (own[0] - less * own[1])[name], name + " less the null's" * less
            given = true[each.loc[name, "estimate"].notna().to_numpy()].mean()
            target = (new[0] - less * new[1])[name]
            scores |= held(f"{label}, in new studies", target, across.loc[[name]], False)
            scores |= held(f"{label}, in these studies", given, within.loc[[name]], False)
            scores |= held(f"{label}, in one study", true, each.loc[name], False)
    return Trial(features, scores)
