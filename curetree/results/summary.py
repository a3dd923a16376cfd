"""The summary of a cure model: its facts and its tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.results.coefficients import summary_frame
from _modelkit.results.summary import Report, Section, section
from curetree.design.specification import PartDesign, Specification
from curetree.inference.fitted import FittedCure
from curetree.results import centres
from curetree.results.notes import summary_notes

_HAZARDS = "Latency: {}hazard{} (a ratio over 1 means earlier events)"
_TIMES = "Latency: time to the {}event{} (a ratio over 1 means LATER events)"


def summarise(fit: FittedCure, alpha: float) -> Report:
    own, table = fit.estimates, summary_frame(fit, alpha=alpha)
    if own.path is not None:
        table = table[~table.index.isin(own.params.index[own.path.dropped])]
    sections = (
        [_cure_fraction(fit, alpha), *_incidence(fit, table, alpha)] if fit.spec.has_cure else []
    )
    sections += [*_latency(fit, table), *centres.sections(fit, alpha)]
    return Report(fit.spec.title, fit.spec.formula, _facts(fit), sections, summary_notes(fit))


def ratio_name(latency: PartDesign) -> str:
    """What the exponential of a coefficient is."""
    return "time ratio" if latency.accelerated else "hazard ratio"


def among(spec: Specification) -> str:
    """Whom the latency's ratios compare."""
    if not spec.has_cure:
        return ""
    return " among the uncured" if spec.is_mixture else " in F, where survival = cure ** F(t)"


def without_ratios(latency: PartDesign) -> list[str]:
    """The parameters of the distribution, and those of any variable that also moves its shape."""
    names, columns = [*latency.baseline, *latency.beside_names], latency.columns
    if shape := columns.beside:
        names += shape.names
        if columns.design:
            moving = {name for item in shape.expressions for name in item.columns}
            for block in columns.design.blocks:
                read = (columns.design.variables[code].expression for code in block.contrasts)
                if any(moving.intersection(item.columns) for item in read):
                    names += block.names
    return [f"latency:{name}" for name in names]


def _facts(fit: FittedCure) -> dict[str, Any]:
    own = fit.estimates
    count = "" if own.replicates is None else f" ({len(own.replicates)} resamples)"
    is_profiled = own.has_errors and own.sensitivity is not None and own.sensitivity.is_profile
    criteria = {"Log-likelihood": own.llf, "AIC": own.aic, "BIC": own.bic, "ICQ": own.icq}
    return {
        "Incidence": fit.spec.incidence.title,
        "Latency": fit.spec.latency.title,
        "Tail": own.tail,
        **({"Background": source.name} if (source := fit.spec.background) else {}),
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
        **(
            {"Weights": f"{weights.name} (effective size {weights.effective_size:,.0f})"}
            if (weights := fit.spec.weighting)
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
    how = how if fit.spec.is_mixture and fit.spec.has_cure else "Newton's method"
    return f"{'penalized' if is_penalized else 'maximum'} likelihood, by {how}"


def _cure_fraction(fit: FittedCure, alpha: float) -> Section:
    fitted = [fit.estimates.cure_fraction, fit.estimates.cure_fraction_se, *fit.cure_limits(alpha)]
    table = pd.DataFrame(
        [fitted, [fit.observed.plateau, np.nan, np.nan, np.nan]],
        ["Cure fraction", "Kaplan-Meier at the last event"],
        ["estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"],
    )
    table = table[:1] if fit.spec.background else table
    return section("", table, dict.fromkeys(table.columns, ".3f"))


def _incidence(fit: FittedCure, coefficients: pd.DataFrame, alpha: float) -> Iterator[Section]:
    part, table = fit.spec.incidence, _part(coefficients, "incidence:")
    if fit.tree is not None:
        yield _rules(fit.tree.rules(alpha), fit.spec, alpha)
        if len(table):
            title = (
                "Beside the tree: odds of being UNCURED (a ratio over 1 means less chance of cure)"
            )
            yield _filled(title, _with_ratios(table, "odds ratio", fit.estimates.unsettled))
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
        no_ratio = [*without_ratios(part), *fit.estimates.unsettled]
        excess = "excess " * (fit.spec.background is not None)
        title = (_TIMES if part.accelerated else _HAZARDS).format(excess, among(fit.spec))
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


def _rules(rules: pd.DataFrame, spec: Specification, alpha: float) -> Section:
    headings = {"rule": "rule", "size": "patients", "cure_rate": "cure rate"}
    headings |= {"ci_lower": f"[{alpha / 2:g}", "ci_upper": f"{1 - alpha / 2:g}]"}
    headings["kaplan_meier"] = "Kaplan-Meier" + " / expected" * (spec.background is not None)
    table = rules[list(headings)].astype({"rule": object}).rename(columns=headings)
    title = "Incidence: the leaves of the tree, with the mean fitted probability of CURE"
    title += " in a median centre" * (spec.random is not None)
    formats = dict.fromkeys(table.columns[2:], ".3f") | {"patients": ",.0f"}
    return section(title, table.dropna(axis=1, how="all"), formats)
