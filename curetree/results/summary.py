"""The summary of a cure model: its facts and its tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.results.coefficients import summary_frame
from _modelkit.results.summary import Report, Section, section
from curetree.design.specification import PartDesign
from curetree.inference.fitted import FittedCure
from curetree.results import centres
from curetree.results.notes import summary_notes

_HAZARDS = "Latency: hazard among the uncured (a ratio over 1 means earlier events)"
_TIMES = "Latency: time to the event among the uncured (a ratio over 1 means LATER events)"


def summarise(fit: FittedCure, alpha: float) -> Report:
    own, table = fit.estimates, summary_frame(fit, alpha=alpha)
    if own.path is not None:
        table = table[~table.index.isin(own.params.index[own.path.dropped])]
    sections = [_cure_fraction(fit, alpha), *_incidence(fit, table), *_latency(fit, table)]
    sections += centres.sections(fit, alpha)
    return Report("Mixture cure model", fit.spec.formula, _facts(fit), sections, summary_notes(fit))


def ratio_name(latency: PartDesign) -> str:
    """What the exponential of a coefficient is."""
    return "time ratio" if latency.accelerated else "hazard ratio"


def _facts(fit: FittedCure) -> dict[str, Any]:
    own = fit.estimates
    count = "" if own.replicates is None else f" ({len(own.replicates)} resamples)"
    is_profiled = own.has_errors and own.sensitivity is not None and own.sensitivity.is_profile
    criteria = {"Log-likelihood": own.llf, "AIC": own.aic, "BIC": own.bic, "ICQ": own.icq}
    return {
        "Incidence": fit.spec.incidence.title,
        "Latency": fit.spec.latency.title,
        "Tail": own.tail,
        "Method": _method(fit),
        "Errors": own.cov_type + count,
        **({"Intervals": "profile likelihood"} if is_profiled else {}),
        "Converged": "yes" if own.converged else "NO",
        "Patients": f"{own.nobs:,}",
        **(
            {"Centres": f"{own.n_centres:,} ({design.name})"}
            if (design := fit.spec.centres)
            else {}
        ),
        "Events": f"{fit.observed.n_events:,}",
        **{name: f"{value:.2f}" for name, value in criteria.items() if not np.isnan(value)},
    }


def _method(fit: FittedCure) -> str:
    own = fit.estimates
    if np.isnan(own.aic):
        return "EM" if np.isnan(own.llf) else "EM, with a learner"
    is_penalized = own.tree is not None or own.path is not None
    how = "quadrature" if fit.spec.random else "EM"
    return f"{'penalized' if is_penalized else 'maximum'} likelihood, by {how}"


def _cure_fraction(fit: FittedCure, alpha: float) -> Section:
    fitted = [fit.estimates.cure_fraction, fit.estimates.cure_fraction_se, *fit.cure_limits(alpha)]
    table = pd.DataFrame(
        [fitted, [fit.observed.plateau, np.nan, np.nan, np.nan]],
        ["Cure fraction", "Kaplan-Meier at the last event"],
        ["estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"],
    )
    return section("", table, dict.fromkeys(table.columns, ".3f"))


def _incidence(fit: FittedCure, coefficients: pd.DataFrame) -> Iterator[Section]:
    part, table = fit.spec.incidence, _part(coefficients, "incidence:")
    if fit.estimates.tree is not None:
        yield _rules(fit.estimates.tree.rules(), fit.spec.random is not None)
    elif part.kind == "logit" and part.has_intercept and len(table) > 1:  # or there are no ratios
        title = "Incidence: odds of being UNCURED (a ratio over 1 means less chance of cure)"
        no_ratio = [table.index[0], *fit.estimates.unsettled]
        yield _filled(title, _with_ratios(table, "odds ratio", no_ratio))
    elif len(table):
        scale = "log-odds" if part.kind == "logit" else part.title
        title = f"Incidence: {scale} of being UNCURED (a positive coef means less chance of cure)"
        yield _filled(title, table)


def _latency(fit: FittedCure, coefficients: pd.DataFrame) -> Iterator[Section]:
    part, table = fit.spec.latency, _part(coefficients, "latency:")
    if len(table):
        no_ratio = [*(f"latency:{name}" for name in part.baseline), *fit.estimates.unsettled]
        title = _TIMES if part.accelerated else _HAZARDS
        yield _filled(title, _with_ratios(table, ratio_name(part), no_ratio))


def _part(coefficients: pd.DataFrame, prefix: str) -> pd.DataFrame:
    return coefficients.loc[[name for name in coefficients.index if name.startswith(prefix)]]


def _with_ratios(table: pd.DataFrame, name: str, no_ratio: list[str]) -> pd.DataFrame:
    """Coefficients and tests, then ratios with their limits."""
    with np.errstate(over="ignore"):
        ratios = np.exp(table.iloc[:, [0, -2, -1]]).rename(columns={"coef": name})
    return table.iloc[:, :-2].join(ratios[~ratios.index.isin(no_ratio)])


def _filled(title: str, table: pd.DataFrame) -> Section:
    """Without the parts' prefixes, and without the columns of errors if there are none."""
    table = table.rename(index=lambda name: name.partition(":")[2])
    return section(title, table.dropna(axis=1, how="all"))


def _rules(rules: pd.DataFrame, has_centres: bool) -> Section:
    table = rules[["rule", "size", "cure_rate"]].astype({"rule": object})
    table.columns = ["rule", "patients", "cure rate"]
    title = "Incidence: the leaves of the tree, with the mean fitted probability of CURE"
    title += " in a median centre" * has_centres
    return section(title, table, {"patients": ",.0f", "cure rate": ".3f"})
