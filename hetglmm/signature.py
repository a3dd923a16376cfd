"""A fit as a rule that can be applied by hand."""

import html
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import listing, match_levels, plain_values
from _modelkit.design.matrix import INTERCEPT
from _modelkit.families import Family, Ordinal, ZeroInflated
from _modelkit.results.coefficients import pvalues
from _modelkit.results.summary import without_mathematics
from hetglmm.design.response import COX
from hetglmm.inference.fitted import MixedFit

# Weights and variances of three normal distributions whose mixture is within 0.00006 of the
# logistic one everywhere. A normal random effect only adds to each variance, so the bound holds.
_MIXTURE = ((0.2522, 1.213), (0.5852, 2.995), (0.1626, 7.546))
_NEGLIGIBLE = 1e-9
_INVERSE_LINKS = {
    "identity": "s",
    "log": "exp(s)",
    "inverse": "1 / s",
    "logit": "1 / (1 + exp(-s))",
    "probit": "Phi(s), with Phi the standard normal distribution function",
    "cloglog": "1 - exp(-exp(s))",
}


class Signature(pd.DataFrame):
    """A table of effects that prints with `rule`, the steps from a sample to its prediction."""

    _metadata = ["rule"]  # noqa: RUF012
    rule: str

    @property
    def _filled(self) -> pd.DataFrame:
        return self.dropna(axis=1, how="all") if len(self) else self

    def __repr__(self) -> str:
        return f"{self._filled.to_string(na_rep='')}\n\n{self.rule}"

    def _repr_html_(self) -> str:
        table = without_mathematics(self._filled.to_html(na_rep=""))
        return f"{table}<pre>{html.escape(self.rule)}</pre>"


def signature(fit: MixedFit, group: Any) -> Signature:
    """The rule for a sample from `group`, or from a new group if that is None."""
    spec = fit.spec
    if len(spec.groupings) > 1:
        raise ValueError(
            "signature() takes one grouping factor, but the model has "
            f"{listing(grouping.name for grouping in spec.groupings)}. Use predict()."
        )
    varying = pd.Index(spec.random_names, dtype=str)[fit.sds > 0]
    loadings, cross_terms = fit.effects.loadings[fit.sds > 0], ""
    names = fit.fe_params.index.union(varying, sort=False)
    effects = fit.fe_params.reindex(names, fill_value=0.0)
    table = effects[(effects != 0) | names.isin(varying)].to_frame("effect")
    if group is None:
        table["se"] = fit.estimates.bse.where(pvalues(fit).notna()).iloc[: len(spec.fixed)]
        covariance = pd.DataFrame(loadings @ loadings.T, varying, varying)
        spread, cross_terms = _spread(covariance, spec.random_intercepts, table.index)
        table = table.join(spread)
        if spec.family == COX:  # A new group's level is part of its baseline.
            table = table.drop(index=spec.random_intercepts, columns="centre", errors="ignore")
    else:
        table["effect"] += _deviations(fit, group).reindex(table.index, fill_value=0.0)
    pairs = {c.name: c.pair for c in (*spec.fixed, *spec.random) if c.pair}
    if any(name in pairs for name in table.index):
        for place, label in enumerate(["first", "second"]):
            genes = pd.Series({name: pair[place] for name, pair in pairs.items()})
            table.insert(place, label, genes)
    has_intercept = INTERCEPT in table.index or not (spec.family == COX or spec.family.is_ordinal)
    steps = _score_steps(table, has_intercept, spec.has_offset)
    steps += _mean_steps(table, spec.family, cross_terms)
    table, opening, closing = _with_sides(table, fit)
    signed, steps = Signature(table), [opening + steps[0], *steps[1:], *closing]
    signed.rule = "\n".join(
        f"{number}.  "
        + "\n    ".join(line for part in step.splitlines() for line in textwrap.wrap(part, 96))
        for number, step in enumerate(steps, start=1)
    )
    return signed


def _with_sides(table: pd.DataFrame, fit: MixedFit) -> tuple[pd.DataFrame, str, list[str]]:
    """With any thresholds or zero inflation, and their words before and after the other steps."""
    family, extras = fit.spec.family, fit.effects.extras
    if isinstance(family, Ordinal):
        names = fit.spec.param_names[-len(extras) :]
        last = (
            "That is the chance of a level above the threshold. A level's own is that of the "
            "threshold below it (1 for the lowest), less that of the one above (0 for the highest)."
        )
        thresholds = pd.DataFrame({"threshold": extras}, names)
        return pd.concat([table, thresholds]), "Set the thresholds aside. ", [last]
    if not isinstance(family, ZeroInflated):
        return table, "", []
    # A column of ones or a twin of a fixed column has that name as its source.
    names = [c.source.removeprefix("zero_inflation:") for c in fit.spec.sides]
    own = pd.Series(extras[: len(family.columns)], names[: len(family.columns)])
    table = table.reindex(table.index.union(own.index, sort=False))
    table = table.fillna(dict.fromkeys(table.columns.difference(["first", "second", "se"]), 0))
    last = (
        "That leaves out the extra zeros. With z = sum of zero_inflation * x, divide it by "
        "1 + exp(z)."
    )
    return table.assign(zero_inflation=own.reindex(table.index, fill_value=0.0)), "", [last]


def _spread(
    covariance: pd.DataFrame, constant: list[str], rows: pd.Index
) -> tuple[pd.DataFrame, str]:
    """Each effect's SD, about the centre at which the intercept is uncorrelated with the slopes.

    With it come the rule's words for any correlations between the slopes.
    """
    table = pd.DataFrame({"sd": 0.0, "centre": 0.0}, index=rows)
    intercept = [name for name in constant if name in covariance][:1]
    slopes = covariance.index.drop(intercept)
    sd = np.sqrt(np.diag(covariance.loc[slopes, slopes]))
    correlation = covariance.loc[slopes, slopes] / np.outer(sd, sd)
    table.loc[slopes, "sd"] = sd
    for name in intercept:
        shared = covariance.loc[slopes, name].to_numpy() / sd
        weights = np.linalg.pinv(correlation.to_numpy(), 1e-12, hermitian=True) @ shared
        table.loc[slopes, "centre"] = 0.0 - weights / sd
        table.loc[name, "sd"] = np.sqrt(max(covariance.loc[name, name] - shared @ weights, 0.0))
    is_correlated = (correlation.abs() > _NEGLIGIBLE).sum() > 1
    correlated = correlation.loc[:, is_correlated].reindex(rows, fill_value=0.0)
    if not is_correlated.any():
        return table, ""
    if is_correlated.sum() >= 3 and np.allclose(correlated[correlated.any(axis=1)].abs(), 1.0):
        # Slopes that move as one, as a vote's do, are marked in one column in place of one each.
        words = " where together is 0, plus the square of the sum of together * d"
        return table.assign(together=correlated.iloc[:, 0].round().astype(int)), words
    words = ", plus 2 * corr * d * d' for every two rows that have a correlation"
    return table.join(correlated.rename(columns="corr({})".format)), words


def _deviations(fit: MixedFit, group: Any) -> pd.Series:
    if not fit.random_effects:
        raise ValueError("The model has no groups, so leave group= out.")
    ((factor, deviations),) = fit.random_effects.items()
    wanted = plain_values(np.array([group], dtype=object))
    (place,) = match_levels(wanted, list(deviations.index), factor)
    if place < 0:
        raise ValueError(
            f"The fit knows {factor} {listing(deviations.index)}, not {group!r}. Leave group= out "
            "for a new one."
        )
    return deviations.iloc[place]


def _score_steps(table: pd.DataFrame, has_intercept: bool, has_offset: bool) -> list[str]:
    pair = " For a pair, x is 1 if gene first is above gene second, and 0 if equal or below."
    return [
        "For each row, x is the sample's value"
        + ("; it is 1 for the intercept." if has_intercept else ".")
        + pair * ("first" in table),
        f"The score is s = sum of effect * x{', plus the offset' * bool(has_offset)}.",
    ]


def _mean_steps(table: pd.DataFrame, family: Family, cross_terms: str) -> list[str]:
    varies = "sd" in table and bool(table["sd"].any())
    if family == COX:
        ratio = (
            "s is the log relative hazard. Against a sample of the same group and stratum with the "
            "values x0 and the score s0, the hazard ratio is exp(s - s0)."
        )
        spread = "With d = sd * (x - x0), the variance of s - s0 between groups is the sum of d^2"
        return [ratio, f"{spread}{cross_terms}."][: 1 + varies]
    each = ["For each threshold in turn, take s less that threshold in the place of s."]
    each *= family.is_ordinal
    if family.link == "identity" or not varies:
        kind = "probability" if family.is_binomial or family.is_ordinal else "mean"
        return [*each, f"The predicted {kind} is {_INVERSE_LINKS[family.link]}."]
    variance = "With d = sd * (x - centre), its variance between groups is v = sum of d^2"
    return [f"{variance}{cross_terms}.", *each, _averaging_step(family.link)]


def _averaging_step(link: str) -> str:
    normal = "With Phi the standard normal distribution function, the predicted probability"
    if link == "log":
        return "The predicted mean is exp(s + v / 2)."
    if link == "probit":
        return f"{normal} is Phi(s / sqrt(1 + v))."
    if link == "logit":
        terms = "\n+ ".join(f"{weight} * Phi(s / sqrt({own} + v))" for weight, own in _MIXTURE)
        return f"{normal}, to within 0.0001, is\n{terms}."
    raise ValueError(
        f"Under the {link} link, the average over groups has no formula to apply by hand. Use "
        "predict(), or signature(group) for a group in the fit."
    )
