"""Heat maps of a fitted mixed model: pairs by sample, effects by group, the criterion."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, SymLogNorm, to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from _modelkit.arguments import check_choice
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, axes, finished, legend, literal
from hetglmm.design.response import BINOMIAL
from hetglmm.inference.fitted import MixedFit
from hetglmm.plots.common import (
    ASSUMED,
    effect_label,
    factor_place,
    fitted_sds,
    log_penalty_axis,
    shown_slopes,
)
from hetglmm.replication.own import own_estimates
from hetglmm.tuning.fitted import PenalizedFit

_ABOVE, _NOT_ABOVE, _SUCCESS, _FAILURE = "#33415C", "#ECEFF4", "#B2182B", "#FDDBC7"
_SHORT, _LONG = "#EDF8E9", "#00602A"
_MOST_NUMBERED_GROUPS = 12
_CRITERIA = {"ebic": "EBIC", "icq": "ICQ", "bic": "BIC", "bich": "BICh", "cv": "Held-out loss"}


def pairs(fit: MixedFit, screened: bool, ax: Axes | None) -> Figure:
    """Samples are sorted by study, then outcome or follow-up, then fitted value."""
    indicators, matrices = _indicators(fit, screened), fit.matrices
    outcome = times.stop if (times := matrices.response.times) else matrices.response.y
    ax = axes(ax, (8.0, 1.7 + 0.17 * indicators.shape[1]))
    tracks, key = {}, []
    for grouping in fit.spec.groupings[:1]:
        colours = _group_colours(len(grouping.levels))
        tracks[grouping.name] = colours[matrices.groups]
        if len(colours) <= _MOST_NUMBERED_GROUPS:
            key = list(zip(map(str, grouping.levels), colours, strict=True))
    outcomes, entries = _outcome_tracks(fit)
    tracks, entries = tracks | outcomes, [*key, *entries]
    entries += [("First gene higher", _ABOVE), ("Equal or lower", _NOT_ABOVE)]
    rows = [*tracks.values(), *(_blend(v, _NOT_ABOVE, _ABOVE) for v in indicators.to_numpy().T)]
    which = "linear" if fit.spec.family.is_ordinal else "mean"
    order = np.lexsort((fit.predict(which=which), outcome, matrices.groups))
    ax.imshow(np.array(rows)[:, order], aspect="auto", interpolation="none")
    for boundary in np.flatnonzero(np.diff(matrices.groups[order])) if key else ():
        ax.axvline(boundary + 0.5, color="white", linewidth=1.5)
    for row in range(len(rows) - 1):
        ax.axhline(row + 0.5, color="white", linewidth=4 if row == len(tracks) - 1 else 0.8)
    _label_cells(ax, [*tracks, *indicators])
    ax.set(xticks=[], xlabel=f"Samples (n = {len(order):,})")
    legend(ax, [Patch(color=colour, label=label) for label, colour in entries], "beside")
    return finished(ax)


def _outcome_tracks(fit: MixedFit) -> tuple[dict[str, Floats], list[tuple[str, Any]]]:
    """Each sample's colours, by the name of the track, and the entries for a legend."""
    response, survival = fit.matrices.response, fit.spec.survival
    if response.times and survival:
        # By rank, as a few long survivors would leave all the others one colour.
        stop, name = response.times.stop, survival.time_name
        shares = pd.Series(stop).rank(pct=True).to_numpy()
        tracks = {name: _blend(shares, _SHORT, _LONG)}
        tracks["Event"] = _blend(response.y, _FAILURE, _SUCCESS)
        ends = [(f"{name} = {stop.min():.3g}", _SHORT), (f"{name} = {stop.max():.3g}", _LONG)]
        return tracks, [*ends, ("Event", _SUCCESS), ("Censored", _FAILURE)]
    low, high = (0, 1) if response.family == BINOMIAL else (response.y.min(), response.y.max())
    track = _blend((response.y - low) / (high - low), _FAILURE, _SUCCESS)
    labels = [f"{response.name} = {end:.3g}" for end in (high, low)]
    if isinstance(family := response.family, Ordinal):
        labels = [f"{response.name} = {family.levels[end]}" for end in (-1, 0)]
    success, failure = (str(response.success), "Other") if response.success else labels
    return {response.name: track}, [(success, _SUCCESS), (failure, _FAILURE)]


def effects_by_group(fit: MixedFit, factor: str | None, own: bool, ax: Axes | None) -> Figure:
    """The groups' `own` estimates, or else the fixed effects plus each group's deviations."""
    k, names = factor_place(fit, factor), shown_slopes(fit)
    mean = fit.fe_params[names]
    if own:
        table = own_estimates(fit, names, k)
    else:
        table = fit.deviations(k)[fitted_sds(fit, k).dropna().index].reindex(columns=names) + mean
    values = np.column_stack([table.T, mean])
    is_numbered = len(table) <= _MOST_NUMBERED_GROUPS
    width = 3.2 + 0.55 * min(len(table), _MOST_NUMBERED_GROUPS)
    ax = axes(ax, (width, min(max(1.9 + 0.28 * len(names), 3.0), 40)))
    colours = colormaps["RdBu_r"].with_extremes(bad="0.85")
    image = ax.imshow(values, cmap=colours, norm=CenteredNorm(), aspect="auto")
    centred: dict[str, Any] = {"ha": "center", "va": "center", "size": "small"}
    for place, value in np.ma.ndenumerate(np.ma.masked_invalid(values)) if is_numbered else ():
        colour = "white" if abs(value) > 0.6 * np.nanmax(np.abs(values)) else "black"
        text = f"{value:#.3g}" if abs(value) >= 1 else f"{value:#.2g}"
        ax.text(place[1], place[0], text.rstrip(".").replace("-", "−"), color=colour, **centred)
    for row in np.flatnonzero(table.isna().all()).tolist():
        text = "No own estimates" if own else ASSUMED
        ax.text((len(table) - 1) / 2, row, text, color="0.25", style="italic", **centred)
    ax.axvline(len(table) - 0.5, color="white", linewidth=4 if is_numbered else 1)
    labels = [*map(literal, table.index), "Fit's mean" if own else "Mean"]
    ticks = np.arange(len(table), -1, -1 - len(table) // 40)
    ax.set_xticks(ticks, [labels[j] for j in ticks], rotation=45, ha="right", size="small")
    ax.set_xlabel(literal(fit.spec.groupings[k].name))
    ax.set_title("Own estimates (grey: none)" if own else "Shrunken effects", fontsize="medium")
    _label_cells(ax, names)
    label = textwrap.fill(effect_label(fit), 28)
    ax.figure.colorbar(image, ax=ax, label=label, aspect=12)
    return finished(ax)


def criterion_surface(fit: PenalizedFit, criterion: str | None, ax: Axes | None) -> Figure:
    """A surface over both penalties, or a curve if only one varies."""
    own = fit.estimates.settings["criterion"]
    path, criterion = fit.path_table, criterion or own
    check_choice("criterion", criterion, [c for c in path if c in (*_CRITERIA, own)])
    if "doubt" in path and criterion != "cv":
        path = path.assign(**{criterion: path[criterion] + path["doubt"]})
    if "penalty" in path:  # the fit is diffuse, so show the path that lost, and its best point
        path = path[path["penalty"] == "mcp"]
        path = path.assign(chosen=path.index == path[criterion].where(path["converged"]).idxmin())
    if "factors" in path:
        path = path[path["factors"] == path.loc[path["chosen"], "factors"].item()]
    if len(path) < 2:  # the only one of its kind: show the best point at each pair of penalties
        ranked = fit.path_table.sort_values(["chosen", criterion], ascending=[False, True])
        path = ranked.drop_duplicates(["lam_fixed", "lam_random"]).sort_index()
    if len(path) < 2:
        raise ValueError("There is no surface to draw, since only one penalty was fitted.")
    values = path[criterion].where(path["converged"] & np.isfinite(path[criterion]))
    path = path.assign(excess=values - values.min())
    label = f"{_CRITERIA.get(criterion, criterion)} above its minimum"
    ax = axes(ax)
    varying = [name for name in ("lam_fixed", "lam_random") if path[name].nunique() > 1]
    if len(varying) == 2:
        chosen = _draw_surface(ax, path, label)
    else:
        curve = path.set_index(varying[0])["excess"].sort_index()
        ax.plot(curve, "o-", color=COLOURS[0], markersize=3)
        ax.set(xlabel=_penalty_label(varying[0]), ylabel=label)
        log_penalty_axis(ax)
        chosen = path.loc[path["chosen"], [varying[0], "excess"]].to_numpy()[0]
    ax.invert_xaxis()
    lost = f"Best MCP fit, which lost to a {fit.estimates.penalty}"
    name = lost if "penalty" in path else "Chosen"
    star = ax.plot(*chosen, "*", color=COLOURS[1], ms=14, mec="white", clip_on=False, label=name)
    legend(ax, star, "lower right", bbox_to_anchor=(1, 1), fontsize=None)
    return finished(ax)


def _draw_surface(ax: Axes, path: pd.DataFrame, label: str) -> Any:
    """One cell for each point, blank if it was not fitted. Returns the chosen cell."""
    grid = path.groupby(["lam_random", "lam_fixed"])["excess"].min().unstack()
    # Differences of a few units decide, while the corners lie hundreds above.
    norm = SymLogNorm(np.nanmax(grid) / 100 or 1.0, vmin=0)
    image = ax.imshow(grid, cmap="viridis_r", norm=norm, aspect="auto", origin="lower")
    ax.figure.colorbar(image, ax=ax, label=label, format="{x:g}")
    for axis, lams in ((ax.xaxis, grid.columns), (ax.yaxis, grid.index)):
        ticks = np.arange(0, len(lams), 1 + len(lams) // 8)
        axis.set_ticks(ticks, [f"{lam:.2g}".replace("inf", "∞") for lam in lams[ticks]])
        axis.set_label_text(_penalty_label(lams.name))
    point = path[path["chosen"]].iloc[0]
    return grid.columns.get_loc(point["lam_fixed"]), grid.index.get_loc(point["lam_random"])


def _penalty_label(column: str) -> str:
    return f"Penalty on {column.removeprefix('lam_')} effects"


def _indicators(fit: MixedFit, screened: bool) -> pd.DataFrame:
    """The pairs to draw as 0/1 columns: by effect, or if `screened` by score."""
    if fit.spec.pairs is None:
        raise ValueError("The model has no gene pairs to draw. They come from a tsp(...) term.")
    genes = zip(fit.spec.pairs["first"], fit.spec.pairs["second"], strict=True)
    names = dict(zip(genes, fit.spec.pairs.index, strict=True))
    if not screened:
        effects = zip(fit.fe_params, fit.spec.fixed, strict=True)
        used = sorted((-effect, c.pair) for effect, c in effects if effect and c.pair)
        names = {pair: names[pair] for _, pair in used}
    if not names:
        raise ValueError("No pair was selected. To draw the screened ones, pass screened=True.")
    term = fit.matrices.unscreened.pair_term
    assert term is not None
    values = term.indicators(list(names))
    return pd.DataFrame(values, columns=list(names.values()), dtype=float)


def _group_colours(n_groups: int) -> Floats:
    if n_groups <= len(COLOURS):
        return to_rgba_array(COLOURS[:n_groups])[:, :3]
    return colormaps["tab20"](np.arange(n_groups) % 20)[:, :3]


def _blend(shares: Floats, low: str, high: str) -> Floats:
    return (np.outer(1 - shares, to_rgb(low)) + np.outer(shares, to_rgb(high))).clip(0, 1)


def _label_cells(ax: Axes, names: list[str]) -> None:
    ax.set_yticks(range(len(names)), list(map(literal, names)), size="small")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
