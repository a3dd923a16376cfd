"""Marginal means of a mixed model, as emmeans gives them."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.design.matrix import INTERCEPT
from _modelkit.families import Ordinal, ZeroInflated
from _modelkit.families.links import LINKS
from _modelkit.limits import refuse_over
from _modelkit.numerics.compiled import Floats
from _modelkit.results.coefficients import why_withheld, withheld
from _modelkit.results.estimability import against_directions
from _modelkit.results.means import IDENTITY, Means, Scale
from _modelkit.results.notes import NOT_CONVERGED
from hetglmm.design.matrices import ZERO_INFLATION, Column
from hetglmm.design.transformations import Transformation, read_transformation
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.grid import Grid, left_out
from hetglmm.inference.prediction import DesignRows
from hetglmm.inference.side_errors import Slopes, reads_sides
from hetglmm.results.notes import failure

MAX_MEANS = 2_000
_MOST_HELD = 8


class _Found(NamedTuple):
    """Means, with their slopes in the coefficients and in those that were left out."""

    values: Floats
    slopes: pd.DataFrame
    scale: Scale
    title: str


def marginal_means(
    fit: MixedFit, variables: Any, within: Any, which: str, at: Mapping[str, Any]
) -> Means:
    """The arguments are those of the results' method."""
    which = "response" if which in ("mean", "fixed") else which  # as `predict` calls it
    check_choice("which", which, ["response", "linear"])
    if fit.spec.survival is not None:  # A difference of hazards would depend on the origin.
        which = "linear"
    names, by = _names(variables, "variables"), _names(within, "by")
    spec, family = fit.spec, fit.spec.family
    is_whole = which == "response" and reads_sides(family, "fixed")
    columns = [c for c, is_in in zip(spec.fixed, fit.in_model, strict=True) if is_in]
    columns += [c for c in left_out(spec) if c.bar == -1]
    if is_whole:
        columns += [c for c in (*spec.sides, *left_out(spec)) if c.bar == ZERO_INFLATION]
    grid = Grid(spec, fit.typical, columns, [*names, *by], at)
    count = math.prod(len(grid.values[name]) for name in (*names, *by))
    count *= len(family.extras) + 1 if is_whole and family.is_ordinal else 1
    refuse_over(MAX_MEANS, count, "means", "Ask for fewer variables, or fewer values in at=.")
    levels, blocks = grid.table(names), grid.table(by)
    found = _of_responses(fit, grid, columns) if is_whole else _of_links(fit, grid, columns)
    if is_whole and isinstance(family, Ordinal):
        outcomes = pd.DataFrame({spec.response: family.levels})
        blocks = outcomes.merge(blocks, "cross")[[*blocks, spec.response]]
    elif which == "response" and not is_whole:
        found = _on_response_scale(fit, found)

    slopes = found.slopes.reindex(columns=fit.estimates.names, fill_value=0.0).to_numpy()
    covariance = fit.estimates.covariance.between(slopes, slopes)
    notes = _notes(fit, grid, [*names, *by], which)
    if withheld(fit).any():
        covariance[:] = np.nan
        notes.append(why_withheld(fit))

    def df(weights: Floats) -> Floats:
        contrasts, each = weights @ slopes, np.full(len(weights), np.inf)
        if (used := contrasts.any(axis=1) & np.isfinite(contrasts).all(axis=1)).any():
            each[used] = fit.row_df(contrasts[used])
        return each

    aliased = against_directions(fit, found.slopes) if fit.aliases else None
    means = Means(
        levels,
        blocks,
        found.values,
        covariance,
        found.scale,
        df,
        found.title,
        fit.estimates.cov_type,
        notes,
    )
    return means._replace(
        aliased=aliased, log_base=_log_base(fit, which), reference=grid.reference(names)
    )


def _names(given: Any, argument: str) -> list[str]:
    names = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} takes the name of a column of the model, or a list of them.")
    return names


def _of_links(fit: MixedFit, grid: Grid, columns: list[Column]) -> _Found:
    """The linear predictor, averaged. An ordinal one is measured from the mean threshold."""
    spec, (values, offset) = fit.spec, grid.averages(columns)
    slopes = pd.DataFrame(values, columns=[column.name for column in columns])
    if spec.family.is_ordinal:
        thresholds = [fit.estimates.names[k] for k in spec.side_places]
        slopes = slopes.assign(
            **dict.fromkeys(thresholds, -1 / len(thresholds)), **{INTERCEPT: 1.0}
        )
    eta = slopes.to_numpy() @ fit.estimates.params.reindex(slopes.columns, fill_value=0.0) + offset
    title = f"Mean of {spec.response}"
    if spec.survival is not None:
        title = "Log relative hazard"
    elif spec.family.link != "identity":
        title = f"Linear predictor ({spec.family.link}) of {spec.success or spec.response}"
    return _Found(eta, slopes, IDENTITY, title)


def _on_response_scale(fit: MixedFit, found: _Found) -> _Found:
    spec, link = fit.spec, LINKS[fit.spec.family.link]
    scale, title = Scale(link.linear, link.mean, link.slope), f"Mean of {spec.response}"
    if spec.family.is_binomial:
        title = f"Probability of {spec.success}"
    elif undone := _transformation(fit):
        scale, title = undone.scale, f"Mean of {undone.name}, back from {spec.response}"
    values = scale.inverse(found.values)
    return _Found(values, found.slopes.mul(scale.slope(values), axis=0), scale, title)


def _transformation(fit: MixedFit) -> Transformation | None:
    is_plain = fit.spec.family.link == "identity" and fit.spec.formula is not None
    return read_transformation(fit.spec.response) if is_plain else None


def _log_base(fit: MixedFit, which: str) -> float | None:
    """What turns a difference of the means into the log of a ratio, or NaN if they have no ratio.

    None if it is the means' own.
    """
    link, undone = fit.spec.family.link, _transformation(fit)
    if link == "identity" and undone is None:
        return math.nan if re.search(r"\blog\w*\(", fit.spec.response) else None
    if which != "linear":
        return None
    return undone.log_base if undone else 1.0 if link in ("logit", "log") else math.nan


def _of_responses(fit: MixedFit, grid: Grid, columns: list[Column]) -> _Found:
    """Each point's prediction, averaged: the chances of the levels, or a mean with extra zeros."""
    spec, (values, offset) = fit.spec, grid.points(columns)
    names = [column.name for column in columns]
    table = pd.DataFrame(values.reshape(offset.size, len(names)), columns=names)
    X, W = (
        table.reindex(columns=[column.name for column in own], fill_value=0.0).to_numpy()
        for own in (spec.fixed, spec.sides)
    )
    codes = np.full((len(spec.groupings), len(X)), -1)
    rows = DesignRows(X, np.zeros((len(X), len(spec.random))), codes, offset.ravel(), W)
    own, parts = Slopes(fit, rows, "fixed"), []
    is_fixed = np.array([column.bar == -1 for column in columns], dtype=bool)
    for level in range(own.values.shape[1]):
        in_eta = own.in_eta[:, [level]]
        if isinstance(spec.family, ZeroInflated):
            zero = LINKS["logit"].mean(spec.family.side(fit.effects.extras, W))
            slopes, labels = table * np.where(is_fixed, in_eta, -own.values * np.c_[zero]), names
        else:
            slopes = np.hstack([table * in_eta, own.in_coefficients(level), in_eta])
            labels = [*names, *(fit.estimates.names[k] for k in spec.side_places), INTERCEPT]
        parts.append(np.reshape(slopes, (*offset.shape, -1)).mean(axis=0))
    means = own.values.reshape(*offset.shape, -1).mean(axis=0).T.ravel()
    link = LINKS[spec.family.link]
    title = f"Probability of each level of {spec.response}"
    if isinstance(spec.family, ZeroInflated):
        title = f"Mean of {spec.success or spec.response}, with the extra zeros"
    slopes = pd.DataFrame(np.vstack(parts), columns=labels)
    return _Found(means, slopes, Scale(link.linear, link.mean, link.slope), title)


def _notes(fit: MixedFit, grid: Grid, targets: list[str], which: str) -> list[str]:
    spec, notes = fit.spec, [NOT_CONVERGED * (not fit.estimates.converged), failure(fit) or ""]
    others = {name: own for name, own in grid.values.items() if name not in targets}
    if averaged := [name for name, own in others.items() if len(own) > 1]:
        notes.append(f"Averaged with equal weights over the levels of {', '.join(averaged)}.")
    held = [
        f"{name} = {own[0]:.4g}" if isinstance(own[0], float) else f"{name} = {own[0]}"
        for name, own in others.items()
        if len(own) == 1 and name not in spec.fixed_intercepts
    ]
    if held:
        notes.append(f"Held at {', '.join(held[:_MOST_HELD])}{', …' * (len(held) > _MOST_HELD)}.")
    if interacting := _interactions(fit, targets, averaged):
        notes.append(
            f"The model has {', '.join(interacting)}, so the differences change with what is "
            "averaged over. Put that in by= to see them."
        )
    if spec.survival is not None:
        notes.append(
            "These are relative to a row of zeros. Their contrasts are log hazard ratios, and with "
            "ratio=True hazard ratios."
        )
    elif which == "response" and spec.groupings and spec.family.link != "identity":
        notes.append("For a typical group, whose random effects are 0; not a mean over groups.")
    if isinstance(spec.family, ZeroInflated) and which == "linear":
        notes.append("Of the counts that are not extra zeros.")
    return list(filter(None, notes))


def _interactions(fit: MixedFit, targets: list[str], averaged: list[str]) -> list[str]:
    """The terms that join a variable which is compared to one which is averaged over."""
    found = []
    for design in fit.designs.values():
        for block in design.blocks:
            variables = [design.variables[code] for code in block.term if code in design.variables]
            read = {name for own in variables for name in own.expression.columns}
            if read.intersection(targets) and read.intersection(averaged):
                found.append(block.label)
    return list(dict.fromkeys(found))
