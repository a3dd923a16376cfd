"""The tables of random effects in the summary of a mixed model."""

import numpy as np
import pandas as pd

from _modelkit.families.extras import SIGMA
from _modelkit.numerics.compiled import Floats
from _modelkit.results.coefficients import bootstrap_limits
from _modelkit.results.summary import Section, section
from hetglmm.design.pairs import pair_name
from hetglmm.design.specification import Specification
from hetglmm.inference.fitted import MixedFit
from hetglmm.tuning.fitted import PenalizedFit

_CORRELATIONS_ACROSS = 8


def random_sections(fit: MixedFit, alpha: float, hidden: list[str]) -> list[Section]:
    """lme4's table. A penalized fit lists only the slopes it kept, and its correlations apart."""
    spec, sds, rows, apart = fit.spec, fit.sds, {}, []
    if isinstance(fit, PenalizedFit) and fit.estimates.n_factors is None:
        sds = fit.estimates.sds * ~np.isin(spec.random_names, hidden)
    elif isinstance(fit, PenalizedFit):
        apart = _correlation_sections(fit)
    for grouping, own in zip(spec.groupings, spec.factor_columns, strict=True):
        for j, column in enumerate(spec.random[own], start=own.start):
            factor = grouping.name if j == own.start else ""
            if not isinstance(fit, PenalizedFit):
                rows[spec.label("sd", column)] = factor, column.name, sds[j], _correlations(fit, j)
            elif sds[j] or j == own.start:
                rows[spec.label("sd", column)] = factor, column.name, sds[j], ""
    if spec.family.is_scaled and not spec.residual:
        rows[SIGMA.name] = "Residual", "", np.sqrt(fit.estimates.scale), ""
    if not rows:
        return []
    if isinstance(fit, PenalizedFit) and fit.estimates.penalty == "vote":
        rows = _with_one_vote(rows, spec)
    table = pd.DataFrame(rows.values(), list(rows), ["groups", "name", "std dev", "corr"])
    table.insert(2, "variance", table["std dev"] ** 2)
    if fit.estimates.replicates is not None and not fit.is_diffuse:
        limits = bootstrap_limits(fit, table.index, alpha)
        table.insert(4, f"[{alpha / 2:g}", limits[0])
        table.insert(5, f"{1 - alpha / 2:g}]", limits[1])
    if not any(table["corr"]):
        del table["corr"]
    return [section("Random effects", table.set_index("groups")), *apart]


def _correlations(fit: MixedFit, j: int) -> str:
    """Of one effect with those before it in its bar."""
    random = fit.spec.random
    partners = [i for i in range(j) if random[i].bar == random[j].bar and not random[j].independent]
    values = _correlation_matrix(fit.effects.loadings[[*partners, j]])[-1, :-1]
    return " ".join("    -" if np.isnan(r) else f"{r:5.2f}" for r in values)


def _correlation_matrix(loadings: Floats) -> Floats:
    sds = np.linalg.norm(loadings, axis=1)
    with np.errstate(invalid="ignore"):
        return loadings @ loadings.T / np.outer(sds, sds)


def _with_one_vote(rows: dict[str, tuple], spec: Specification) -> dict[str, tuple]:
    """The pairs of a vote have one slope between them, and so one row."""
    firsts: dict[str, str] = {}
    for column in spec.random:
        label = spec.label("sd", column)
        if not column.pair or label not in rows:
            continue
        if firsts.setdefault(column.source, label) == label:
            name = column.name.replace(pair_name(column.pair), "the vote")
            rows[label] = rows[label][0], name, *rows[label][2:]
        else:
            del rows[label]
    return rows


def _correlation_sections(fit: MixedFit) -> list[Section]:
    """The lower triangle for the effects that vary, a few numbered columns at a time."""
    kept = np.flatnonzero(fit.sds)
    numbers = [f"({place})" for place in range(1, kept.size + 1)]
    names = [f"{n} {fit.spec.random[j].name}" for n, j in zip(numbers, kept, strict=True)]
    values = _correlation_matrix(fit.effects.loadings[kept])
    table = pd.DataFrame(values, names, numbers).where(np.tri(kept.size, dtype=bool))
    title, formats = "Correlations of the random effects", dict.fromkeys(numbers, ".2f")
    return [
        section(title, table.iloc[first:, first : first + _CORRELATIONS_ACROSS], formats)
        for first in range(0, kept.size - 1, _CORRELATIONS_ACROSS)
    ]
