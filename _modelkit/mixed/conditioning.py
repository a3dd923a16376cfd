"""The same model on orthonormal columns, where units and origins cannot trouble the optimizer."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from _modelkit.families.extras import Extra
from _modelkit.mixed.covariance import block_layout, block_slices, gamma_entries, unpack_gamma
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.numerics.linalg import triangle

# The share of a column's length below which it counts as a combination of the earlier ones.
_DEPENDENT = 1e-11
_EXACT = (
    "The fixed effects reproduce the response exactly, so there is no variance to estimate. "
    "Check that the response varies and is not among the predictors."
)


class Conditioned(NamedTuple):
    """Conditioned data, with the maps that take its parameters (*) to the data's own scale."""

    data: GroupedData
    layout: Layout
    blocks: list[slice]
    origin: Floats  # β = origin + fixed_map β*
    fixed_map: Floats
    random_map: Floats  # b = random_map b*
    extra_map: Floats  # extras = extra_map extras* + centres · β, as they are reported
    centres: Floats  # of X, where thresholds take the place of an intercept; otherwise zero
    kept: Bools  # the columns of Z in this model: one that its block already spans is left out


def condition(data: GroupedData, blocks: Sequence[int], beta: Floats | None = None) -> Conditioned:
    """Whiten X, W and each block of Z, and move β = 0 to `beta`, or else to a least-squares start.

    A linear model's response becomes its least-squares residual. Wherever there is a σ, it
    starts at one, and the columns are in units of about one residual.
    """
    share, family, centres = _shares(data), data.family, np.zeros(len(data.Xt))
    if family.is_ordinal:
        centres = data.Xt @ share
        data = data._replace(Xt=data.Xt - centres[:, None])
    fixed_map = _whitening(data.Xt, share)
    if not fixed_map.diagonal().all():
        column = np.flatnonzero(fixed_map.diagonal() == 0.0)[0]
        raise ValueError(f"Fixed column {column} is a combination of earlier ones: leave it out.")
    random_map = _block_whitening(data.Zt, blocks, share)
    kept = random_map.diagonal() != 0.0
    is_kept = kept.tolist()
    blocks = [sum(is_kept[block]) for block in block_slices(blocks) if any(is_kept[block])]
    random_map = random_map.compress(kept, axis=1)
    Zt = floats(random_map.T @ data.Zt)
    Xt = floats(fixed_map.T @ data.Xt)
    rough = data.family.starting_eta(data.y, data.weights) - data.offset
    start = Xt @ (share * (rough if beta is None else beta @ data.Xt))
    white = data._replace(Xt=Xt, Zt=Zt, offset=data.offset + start @ Xt)
    unit, extra_map = 1.0, np.eye(len(family.extras))
    if family.is_linear:
        white, unit, extra_map[-1, -1] = _standardise_response(white, share)
    elif family.plain.is_scaled:
        white, unit, sd_unit = _standardise_scale(white, share)
        extra_map[-1, -1] = sd_unit
    if count := family.n_coefficients:
        sizes = Counter(extra.side for extra in family.extras[:count]).values()
        extra_map[:count, :count] = _block_whitening(data.Wt[:count], list(sizes), share)
        white = white._replace(Wt=floats(extra_map.T @ data.Wt))
    return Conditioned(
        data=white,
        layout=block_layout(len(Xt), blocks),
        blocks=block_slices(blocks),
        origin=fixed_map @ start,
        fixed_map=unit * fixed_map,
        random_map=unit * random_map.compress(kept, axis=0),
        extra_map=extra_map,
        centres=centres,
        kept=kept,
    )


def white_axes(data: GroupedData, blocks: Sequence[int]) -> Floats:
    """The map by which `condition` whitens Z, but that a redundant column stays as it is."""
    axes = _block_whitening(data.Zt, blocks, _shares(data))
    return axes + np.diag(axes.diagonal() == 0.0)


def _shares(data: GroupedData) -> Floats:
    share = data.weights
    if len(data.repeats):
        share = share * data.repeats.repeat(np.diff(data.starts))
    return share / share.sum()


def _block_whitening(Zt: Floats, blocks: Sequence[int], share: Floats) -> Floats:
    whitening = np.zeros((len(Zt), len(Zt)))
    for block in block_slices(blocks):
        whitening[block, block] = _whitening(Zt[block], share)
    return whitening


def _whitening(columns: Floats, share: Floats) -> Floats:
    """An upper-triangular map to orthonormal columns. Dependent columns map to zero."""
    size = len(columns)
    if size == 1:
        length = np.sqrt(share @ np.square(columns[0]))
        return np.array([[1.0 / length if length else 0.0]])
    upper = np.zeros((size, size))
    upper[: len(share)] = triangle((columns * np.sqrt(share)).T)
    dependent = np.abs(upper.diagonal()) <= _DEPENDENT * np.sqrt((upper * upper).sum(axis=0))
    if not dependent.any():
        return floats(lapack.dtrtri(upper)[0]) if size else upper
    others = np.arange(size) != dependent.argmax()
    whitening = np.zeros((size, size))
    whitening[np.ix_(others, others)] = _whitening(columns[others], share)
    return whitening


def _standardise_response(data: GroupedData, share: Floats) -> tuple[GroupedData, float, float]:
    """The data with a response and weights of order one, and the units of η and of σ."""
    residual = data.y - data.offset
    unit = float(np.sqrt(share @ residual**2))
    if unit <= 1e-14 * np.abs(data.y).max():
        raise ValueError(_EXACT)
    mean_weight = data.weights.sum() / data.nobs
    sd_unit = unit * float(np.sqrt(mean_weight))
    standard = data._replace(
        y=residual / unit,
        weights=data.weights / mean_weight,
        offset=np.zeros_like(residual),
        constant=data.constant - data.nobs * float(np.log(sd_unit)),
    )
    return standard, unit, sd_unit


def _standardise_scale(data: GroupedData, share: Floats) -> tuple[GroupedData, float, float]:
    """As `_standardise_response` under a curved link, where the response must stay as it is."""
    family = data.family.plain
    if family.link == "inverse" and data.offset.min() <= 0.0:
        raise ValueError(
            "The inverse link needs a positive linear predictor, and these terms and offsets give "
            "none to start from. Add an intercept, or use link='log'."
        )
    mean = family.mean(data.offset)
    spread = float(np.sqrt(share @ ((data.y - mean) ** 2 / family.variance(mean, family.neutral))))
    whole = float(np.sqrt(share @ family.working_weights(mean, family.neutral)))
    size = float(np.sqrt(share @ (mean**2 / family.variance(mean, family.neutral))))
    if spread <= 1e-13 * size:
        raise ValueError(_EXACT)
    spread = min(spread, size)
    unit, sd_unit = spread / whole, spread * float(np.sqrt(data.weights.sum() / data.nobs))
    data = data._replace(Xt=unit * data.Xt, Zt=unit * data.Zt)
    if not data.family.is_scaled:  # A side predictor takes up the unit of σ.
        return data, unit, 1.0
    standard = data._replace(
        weights=data.weights / sd_unit**2,
        tally=data.tally / [[sd_unit**2], [1.0]],
        constant=data.constant - data.nobs * float(np.log(sd_unit)),
    )
    return standard, unit, sd_unit


def principal_axes(frame: Conditioned, gamma: Floats) -> tuple[Conditioned, Floats]:
    """Turn each block of Z so that Γ is diagonal and decreasing. Returns that diagonal too.

    A triangular factor describes a nearly singular covariance well only if its small pivots
    come last.
    """
    rotation, sds = np.zeros_like(gamma), np.zeros(len(gamma))
    for block in frame.blocks:
        rotation[block, block], sds[block], _ = np.linalg.svd(gamma[block, block])
    return _turned(frame, rotation), sds


def _turned(frame: Conditioned, rotation: Floats) -> Conditioned:
    data = frame.data._replace(Zt=floats(rotation.T @ frame.data.Zt))
    return frame._replace(data=data, random_map=frame.random_map @ rotation)


def diagonal_params(frame: Conditioned, params: Floats, sds: Floats) -> Floats:
    """A copy of `params` in which Γ is diagonal."""
    changed = params.copy()
    changed[gamma_entries(frame.layout)] = np.diag(sds)[frame.layout.rows, frame.layout.cols]
    return changed


def from_data_scale(frame: Conditioned, params: Floats) -> tuple[Conditioned, Floats, Floats]:
    """For parameters on the data's scale: their principal frame, their image, and its SDs."""
    p = len(frame.origin)
    gamma = floats(np.linalg.solve(frame.random_map, unpack_gamma(frame.layout, params)))
    frame, sds = principal_axes(frame, gamma)
    image = diagonal_params(frame, params, sds)
    image[:p] = np.linalg.solve(frame.fixed_map, params[:p] - frame.origin)
    first = gamma_entries(frame.layout).stop
    reported = np.linalg.solve(frame.extra_map, params[first:] - frame.centres @ params[:p])
    image[first:] = list(map(Extra.to_searched, frame.data.family.extras, reported.tolist()))
    return frame, image, sds
