"""The summary of a mixed model: its facts and its fixed effects."""

from typing import Any

import pandas as pd

from _modelkit.families import Ordinal
from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE
from _modelkit.results.coefficients import summary_frame
from _modelkit.results.summary import Report, Section, section
from hetglmm.design.sides import BARS
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.notes import summary_notes
from hetglmm.results.random_effects import random_sections
from hetglmm.results.repeated import residual_sections
from hetglmm.tuning.fitted import PenalizedFit

_MOST_SHOWN = 50
_FORMATS = {"t": ".3f", "df": ".1f", "selected": ".0%"}
_SCALES = {"logit": "log-odds", "identity": "the response's units"}


def summarise(fit: MixedFit, alpha: float) -> Report:
    """That of a penalized fit has the selected effects only."""
    family, resampling = fit.spec.family, fit.estimates.resampling
    if isinstance(fit, PenalizedFit):
        kind, facts = "Penalized generalized linear", _penalized_facts(fit)
        hidden = fit.estimates.by_strength[:-_MOST_SHOWN] if fit.is_diffuse else []
    else:
        kind = "Linear" if family.plain.is_linear else "Generalized linear"
        facts, hidden = _unpenalized_facts(fit), []
    whole = summary_frame(fit, alpha=alpha)
    table = whole.loc[fit.shown].drop(hidden)
    if resampling and resampling.selection_frequency is not None:
        table["selected"] = resampling.selection_frequency
    scale = _SCALES.get(family.link, f"{family.link} scale")
    scale += " of a higher level" * (family.is_ordinal and family.link == "logit")
    fixed = [section(f"Fixed effects ({scale})", table, _FORMATS)]
    fixed = fixed * (len(table) > 0 or not family.is_ordinal) + _side_sections(fit, whole)
    if fit.spec.survival is not None:
        ratios = summary_frame(fit, True, alpha).loc[table.index].iloc[:, [0, -2, -1]]
        ratios = ratios.rename(columns={"exp(coef)": "hazard ratio"}).drop(
            fit.estimates.separating, errors="ignore"
        )
        table = table.drop(columns=ratios.columns[1:]).join(ratios)
        fixed = [section("Fixed effects (log hazard)", table, _FORMATS)] * (len(table) > 0)
    sections = [
        *fixed,
        *random_sections(fit, alpha, hidden),
        *residual_sections(fit, alpha),
    ]
    cut = f"The {_MOST_SHOWN} strongest are shown. fe_params and table() have them all."
    if family.is_ordinal:
        kind = "Penalized ordinal" if isinstance(fit, PenalizedFit) else "Ordinal"
    if fit.spec.survival is not None:
        kind = "Penalized Cox" if isinstance(fit, PenalizedFit) else "Cox"
    title = f"{kind} mixed model" if fit.spec.groupings else f"{kind} model"
    title += " for repeated measures" * bool(fit.spec.residual)
    return Report(
        title, fit.spec.formula, facts, sections, summary_notes(fit, [cut] * bool(hidden))
    )


def _side_sections(fit: MixedFit, whole: pd.DataFrame) -> list[Section]:
    spec, table = fit.spec, whole.iloc[len(fit.spec.fixed) :]
    if not len(table):
        return []
    if spec.family.is_ordinal:  # That a threshold is 0 is nobody's hypothesis.
        table = table.drop(columns=[name for name in table if name[0] in "tzP"])
        table["std err"] = table["std err"].where(table.iloc[:, -1].notna())
        return [section("Thresholds", table.dropna(axis=1, how="all"), _FORMATS)]
    form = spec.family.plain.dispersion
    titles = {
        "zero_inflation": "Zero inflation (log-odds of an extra zero)",
        "dispersion": f"Dispersion (log {form and form.name})",
    }
    return [
        section(title, own.rename(lambda name: name.partition(":")[2]), _FORMATS)
        for part, title in titles.items()
        if len(own := table[[column.bar == BARS[part] for column in spec.sides]])
    ]


def _unpenalized_facts(fit: MixedFit) -> dict[str, Any]:
    own, family = fit.estimates, fit.spec.family
    facts = {
        **_data_facts(fit),
        "Method": _method(fit),
        "Log-likelihood": own.llf,
        **({"REML criterion": -2 * own.llf} if fit.reml else {}),
        "AIC": own.aic,
        "BIC": own.bic,
        **_fit_facts(fit),
    }
    if len(family.side_extras) > family.n_coefficients:
        facts["Dispersion"] = family.describe(fit.effects.extras)
    if own.replicates is None and fit.use_t:
        facts["Tests"] = "t, on Satterthwaite's df" if family.is_linear else "t (inf df: z)"
    if isinstance(fit, UnpenalizedFit) and fit.kenward_roger:
        facts["Tests"] = "t, on Kenward and Roger's df"
    return facts


def _method(fit: MixedFit) -> str:
    reml, rule = fit.spec.options
    if reml:
        return "REML"
    name = "maximum likelihood" if fit.spec.survival is None else "partial likelihood"
    if rule.method == QUADRATURE:
        return f"{name} ({rule.n_quad}-node quadrature)"
    if rule.method == PROPAGATION:
        return f"{name} ({PROPAGATION})"
    is_exact = fit.spec.family.plain.is_linear or not fit.spec.groupings
    return name + ("" if is_exact else " (Laplace)")


def _penalized_facts(fit: PenalizedFit) -> dict[str, Any]:
    own = fit.estimates
    found = set(own.selected).difference(fit.free_columns)
    signal = "diffuse" if fit.is_diffuse else "sparse" if found else "none found"
    facts = {
        **_data_facts(fit),
        **({"Signal": signal} if own.judged_signal else {}),
        "Method": _tuning(fit),
        "Lambda": f"{own.lam[0]:.3g}",
        "Selected": f"{len(own.selected):,} of {own.n_candidates:,}",
        "Log-likelihood": own.llf,
        "EBIC": own.ebic,
        **_fit_facts(fit),
    }
    if fit.spec.groupings:
        facts["Lambda"] += f" fixed, {own.lam[1]:.3g} random"
        facts["Selected"] += f", {len(own.selected_random):,} with a random slope"
        facts["Log-likelihood"] = f"{own.llf:.4f}" + " (Laplace)" * (not fit.spec.family.is_linear)
    if own.penalty == "vote":
        del facts["Lambda"], facts["EBIC"]
    if own.n_factors is not None:
        facts["Covariance"] = f"{fit.selector.cov}, of rank {own.n_factors}"
    return facts


def _tuning(fit: PenalizedFit) -> str:
    penalty, settings = fit.estimates.penalty, fit.estimates.settings
    name = penalty.upper() if penalty in ("mcp", "scad") else penalty
    name += ", MCECM" * (settings["method"] == "mcecm")
    tuner = settings["criterion"].upper()
    if fit.is_diffuse:
        tuner = "held-out rows" if fit.estimates.tuned_on_held_out else "marginal likelihood"
    return f"{name}, tuned by {tuner}" if settings["lam"] is None else name


def _data_facts(fit: MixedFit) -> dict[str, Any]:
    spec = fit.spec
    facts: dict[str, Any] = {"Family": f"{spec.family.name} ({spec.family.link} link)"}
    facts |= {"Success": str(spec.success)} if spec.success else {"Response": spec.response}
    facts["Observations"] = f"{fit.estimates.nobs:,}"
    if isinstance(family := spec.family, Ordinal):
        levels = list(map(str, family.levels))
        facts["Levels"] = " < ".join(levels if len(levels) < 6 else [*levels[:2], "…", levels[-1]])
    if own := spec.survival:
        facts["Family"] = f"Cox ({own.ties.capitalize()}'s ties)"
        facts["Observations"] += f", with {own.n_events:,} events"
        facts |= {"Strata": f"{len(own.strata.labels):,} ({own.strata.name})"} if own.strata else {}
    if spec.groupings:
        factors = zip(spec.groupings, fit.effects.by_factor(), strict=True)
        facts["Groups"] = ", ".join(f"{len(f.modes):,} ({g.name})" for g, f in factors)
    if residual := spec.residual:
        facts["Subjects"] = f"{residual.n_subjects:,} ({residual.subjects.name})"
        facts["Residuals"] = str(residual.term)
    return facts


def _fit_facts(fit: MixedFit) -> dict[str, Any]:
    own = fit.estimates
    if own.replicates is not None:
        errors = f"{own.cov_type} ({len(own.replicates)})"
    else:
        errors = "none given" if fit.selects and own.untested.all() else own.cov_type
    return {"Errors": errors, "Converged": "yes" if own.converged else "NO"}
