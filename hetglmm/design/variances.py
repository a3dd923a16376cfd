"""Which changes of the variance parameters no response could show.

The covariance of the responses is a sum of known matrices V, each times one parameter. With P the
projection off the fixed effects, the parameters can be estimated only if the matrices PVP are
linearly independent. Those are never formed: a combination of them is zero just when it sends
random vectors to zero.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from _modelkit.mixed.covariance import block_entries, block_slices
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.numerics.linalg import orthonormal, triangle
from hetglmm.design.matrices import Matrices

_ROUNDING = 1e-9  # beside matrices of order one
_SOME_ROWS = 2000
_ROWS_AT_ONCE = 20_000
# Not a small number: a column simulated from the same seed would be the probe itself.
_SEED = int.from_bytes(b"probe of the variances")


class Unknown(NamedTuple):
    """What takes part in changes that leave the likelihood as it is."""

    columns: list[int]  # of Z
    residual: bool
    is_absorbed: bool  # The changes would show, were it not for the fixed effects.


class _Design(NamedTuple):
    """Some rows, with orthonormal columns in X and in each block of Z."""

    X: Floats
    Zt: Floats
    codes: list[Ints]  # for each column of Z
    entries: Ints  # the two columns of Z that each parameter joins
    noise: Floats  # the residual's V, as one row that holds its diagonal; or no row


def unknown_variances(matrices: Matrices) -> Unknown | None:
    """None if all can be estimated. The columns of X, and of each bar, must be independent."""
    rows = np.flatnonzero(matrices.response.trials * matrices.frequencies)
    if _has_ample_intercepts(matrices, rows):
        return None
    has_residual = _has_rival_residual(matrices, rows)
    # What a few rows determine, all do. That settles most models at once.
    some = _design(matrices, rows[:_SOME_ROWS], has_residual, 1.0)
    if some is not None and not _flat_parameters(some).any():
        return None
    design = _design(matrices, rows, has_residual, _tempering(matrices.random.values[rows]))
    if design is None or not (flat := _flat_parameters(design)).any():
        return None
    confounded = _flat_parameters(design._replace(X=design.X[:, :0]))
    flat, size = confounded if confounded.any() else flat, len(design.entries)
    columns = np.unique(design.entries[flat[:size]]).tolist()
    return Unknown(columns, bool(flat[size:].any()), not confounded.any())


def _has_ample_intercepts(matrices: Matrices, rows: Ints) -> bool:
    """Whether there are only intercepts, each with more levels than X and the smaller ones span.

    Each then shows in some contrast that those do not, and so do the rows themselves.
    """
    spanned, codes = len(matrices.fixed.about), matrices.codes
    if not len(codes) == len(matrices.random.about) == len(matrices.random.ones):
        return False
    levels = sorted(int(np.count_nonzero(np.bincount(own[rows]))) for own in codes)
    for count in [*levels, len(rows)]:
        if count <= spanned:
            return False
        spanned += count
    return True


def _has_rival_residual(matrices: Matrices, rows: Ints) -> bool:
    """Whether random effects could stand in for the rows' own noise.

    That of a binary outcome sets the scale of all else. A repeated row shows its noise by itself,
    and the other families tell it by its shape, or by how it follows the mean.
    """
    family, trials = matrices.response.family, matrices.response.trials[rows]
    is_binary = (family.is_binomial or family.is_ordinal) and trials.max() <= 1
    return bool((is_binary or family.link == "identity") and matrices.frequencies[rows].max() <= 1)


def _tempering(Z: Floats) -> Floats:
    """A scale for each row, which changes no dependence, lest an outlier hide all the others."""
    sizes = np.abs(Z)
    usual = [np.median(column[column > 0.0]) if column.any() else 1.0 for column in sizes.T]
    return 1.0 / (sizes / usual).max(axis=1).clip(min=1.0)


def _design(
    matrices: Matrices, rows: Ints, has_residual: bool, scales: Floats | float
) -> _Design | None:
    """None if some block's columns are not independent in these rows."""
    scales, Z = scales * np.ones(len(rows)), matrices.random.values[rows]
    sizes, levels = matrices.blocks, [c[rows] for c in (matrices.groups, *matrices.other_groups)]
    for block in block_slices(sizes):
        Z[:, block], is_whole = _orthonormal(Z[:, block], scales)
        if not is_whole:
            return None
    noise = np.zeros((0, len(rows)))
    if has_residual:
        is_weighted = not matrices.response.family.is_binomial
        noise = (scales**2 / matrices.response.trials[rows] ** is_weighted)[None]
        noise /= np.linalg.norm(noise)
    X = _orthonormal(matrices.fixed.values[rows], scales)[0]
    codes = [levels[column.factor] for column in matrices.random.about]
    return _Design(X, Z.T.copy(), codes, np.array(block_entries(sizes)), noise)


def _orthonormal(columns: Floats, scales: Floats) -> tuple[Floats, bool]:
    """A basis that spans the scaled rows' columns, and whether it spans no more."""
    if not columns.size:
        return columns, True
    columns = np.array(columns, dtype=float, order="F")
    if columns[0, 0] and (columns[:, 0] == columns[0, 0]).all():
        # Beside a constant a shift changes no span, and keeps a far column's precision.
        columns[:, 1:] -= columns[scales.argmax(), 1:].copy()
    columns *= scales[:, None]
    lengths = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    basis, diagonal = orthonormal(columns)
    is_whole = len(diagonal) == len(lengths) and (np.abs(diagonal) > _ROUNDING * lengths).all()
    return basis, bool(is_whole)


def _flat_parameters(design: _Design) -> Bools:
    """Those in some combination that every probe takes to zero. The residual is the last."""
    X, Zt, codes, entries, noise = design
    (first, second), rng = entries.T, np.random.default_rng(_SEED)
    flat = np.eye(len(entries) + len(noise))
    # Once a fresh probe rules out no more combinations, none will.
    while before := len(flat):
        probe = rng.standard_normal(len(X))
        probe -= X @ (probe @ X)
        sums = [np.bincount(own, z * probe) for z, own in zip(Zt, codes, strict=True)]
        upper = np.zeros((0, X.shape[1] + flat.shape[1]))
        for start in range(0, len(X), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            # Each column's share of a level falls with their number, which the root makes up for.
            met = np.array([s[c[rows]] * len(s) ** 0.5 for s, c in zip(sums, codes, strict=True)])
            images = Zt[first, rows] * met[second] + Zt[second, rows] * met[first]
            columns = np.concatenate([X[rows].T, images, noise[:, rows] * probe[rows]])
            upper = triangle((np.hstack([upper.T, columns]) if start else columns).T)
        left = upper[X.shape[1] :, X.shape[1] :] @ flat.T
        _, values, axes = lapack.dgesdd(np.concatenate([left, np.zeros((1, before))]))[:3]
        flat = axes[(values > _ROUNDING).sum() :] @ flat
        if len(flat) == before:
            break
    return (flat * flat).sum(axis=0) > _ROUNDING
