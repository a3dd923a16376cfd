"""The tables that both R and the tests fit. `TABLES[case["data"]]()` gives that of a case.

Simulations draw from RandomState, whose stream is the same in every version of NumPy.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

from curetree.datasets import load_bmt, load_colon
from tests.data import r_data
from tests.references import repeated_tables
from tests.references.trial_tables import TRIAL_TABLES


def clinics():
    """Tied times and late entry in six uneven clinics. In the last, no treated patient dies."""
    draws = np.random.RandomState(0)
    clinic = np.repeat(np.arange(6), [150, 90, 60, 40, 25, 16])
    (arm, sex), age = draws.randint(2, size=(2, len(clinic))), draws.normal(60, 10, len(clinic))
    eta = draws.normal(-0.5, 0.6, 6)[clinic] * arm + 0.03 * (age - 60) + 0.5 * sex
    death, loss = draws.exponential(10 / np.exp(eta)), draws.uniform(0, 30, len(clinic))
    stop = np.ceil(np.minimum(death, loss))
    start = np.floor(stop * draws.random_sample(len(stop))) * draws.randint(2, size=len(stop))
    event = 1 * ((death < loss) & ((clinic < 5) | (arm == 0)))
    columns = {"start": start, "stop": stop, "event": event, "arm": arm, "age": age.round()}
    return pd.DataFrame(columns | {"sex": sex, "clinic": clinic})


def colon():
    """Years to recurrence, by whether fluorouracil was given. Age is in years from 60."""
    trial = load_colon()
    return trial[["status", "sex"]].assign(
        years=trial.time / 365.25, treated=1 * (trial.rx == "Lev+5FU"), age=trial.age - 60
    )


def deaths():
    """Years to death in that trial, with made-up weights and hazards of other causes."""
    trial = load_colon("death")
    years, weight = trial.time / 365.25, 0.3 + (trial.id % 7) ** 2 / 11
    return trial[["status", "node4"]].assign(
        years=years,
        treated=1 * (trial.rx == "Lev+5FU"),
        weight=weight,
        other=2e-5 * np.exp(0.1 * (trial.age + years)),
    )


def gasoline():
    """The share of crude oil that became gasoline."""
    return r_data("betareg", "GasolineYield").rename(columns={"yield": "share"})


def pairs():
    """50 columns of 0 and 1 in four uneven studies. The effects of every second one vary."""
    draws = np.random.RandomState(0)
    study = np.repeat(np.arange(4), [450, 250, 140, 60])
    y = 1 * (draws.random_sample(len(study)) < np.array([0.2, 0.5, 0.35, 0.6])[study])
    effects = np.linspace(2, 0, 50) * draws.choice([-1, 1], 50)
    effects = effects + draws.normal(0, 0.7, (4, 50)) * (np.arange(50) % 2)
    chance = expit(draws.normal(0, 0.6, (4, 50))[study] + effects[study] * (y[:, None] - 0.5))
    columns = 1 * (draws.random_sample(chance.shape) < chance)
    table = pd.DataFrame(columns, columns=[f"pair{j + 1}" for j in range(50)])
    return pd.DataFrame({"y": y, "study": np.array(list("abcd"))[study]}).join(table)


def follow_up():
    """Tied times with late entry and two strata, by 12 correlated columns of unequal spread."""
    draws = np.random.RandomState(0)
    x = (draws.standard_normal((300, 12)) + draws.standard_normal((300, 1))) * np.arange(1, 13)
    start, site = draws.randint(4, size=300), draws.randint(2, size=300)
    wait = draws.exponential(12, 300) * np.exp(-x[:, :4] @ [0.5, -0.25, 0.1, 0.04] - site)
    end = draws.uniform(0, 30, 300)
    stop = start + np.ceil(np.minimum(wait, end))
    outcome = {"start": start, "stop": stop, "event": 1 * (wait < end), "site": site}
    # The last rows leave before any event, but glmnet counts them in N and in the columns' spread.
    table = pd.DataFrame(outcome).join(pd.DataFrame(x).add_prefix("x"))
    table.loc[295:, ["start", "stop", "event"]] = [0, 0.5, 0]
    return table.assign(copies=draws.randint(1, 4, 300))


def proportions():
    """Beta responses of precision 12, with slopes that vary by clinic, and crossed raters."""
    draws = np.random.RandomState(0)
    clinic, rater = draws.randint(30, size=600), draws.randint(12, size=600)
    x, treated = draws.standard_normal(600), draws.randint(2, size=600)
    level, slope = np.array([[0.6, 0], [0.12, 0.3]]) @ draws.standard_normal((2, 30))
    eta = -0.4 + level[clinic] + (0.5 + slope[clinic]) * x + 0.4 * treated
    mean = expit(eta + draws.normal(0, 0.35, 12)[rater])
    y = draws.beta(12 * mean, 12 * (1 - mean))
    return pd.DataFrame({"y": y, "x": x, "treated": treated, "clinic": clinic, "rater": rater})


def trial():
    """Survival in 18 centres of 6 regions. The slope of x varies by centre; raters cross them."""
    draws = np.random.RandomState(0)
    centre, rater = draws.randint(18, size=900), draws.randint(8, size=900)
    x, arm, size = draws.standard_normal(900), draws.randint(2, size=900), draws.standard_normal(18)
    level, slope = draws.normal(0, [[0.4], [0.3]], (2, 18))
    eta = (level + 0.3 * size + draws.normal(0, 0.4, 6).repeat(3))[centre] - 0.5 * arm
    eta += (0.5 + slope[centre]) * x + draws.normal(0, 0.3, 8)[rater]
    time, end = np.sqrt(draws.exponential(np.exp(-eta))), draws.uniform(0.5, 3, 900)
    t = np.minimum(time, end)
    columns = {"t": t, "month": np.ceil(12 * t), "d": 1 * (time < end), "x": x, "arm": arm}
    columns |= {"entry": t * draws.uniform(-0.5, 0.5, 900).clip(min=0), "size": size[centre]}
    return pd.DataFrame(columns).assign(
        centre=centre, region=centre // 3, rater=np.array(list("abcdefgh"))[rater]
    )


TABLES = {
    **TRIAL_TABLES,
    **{
        name: partial(r_data, "lme4", name)
        for name in ("cbpp", "grouseticks", "Penicillin", "sleepstudy", "VerbAgg")
    },
    "Contraception": partial(r_data, "mlmRev", "Contraception"),
    "epil": partial(r_data, "MASS", "epil"),
    "bcg": partial(r_data, "HSAUR", "BCG"),
    "bmt": load_bmt,
    "clinics": clinics,
    "cgd": partial(r_data, "survival", "cgd"),
    "colon": colon,
    "deaths": deaths,
    "follow_up": follow_up,
    "gasoline": gasoline,
    "pairs": pairs,
    "proportions": proportions,
    "trial": trial,
    **repeated_tables.TABLES,
}
