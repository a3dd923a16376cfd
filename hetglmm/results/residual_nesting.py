"""Whether one model's residual structure holds another's, and what its tests are learned from."""

import dataclasses

import numpy as np

from _modelkit.design.grouping import is_nested
from _modelkit.design.model import needed
from _modelkit.mixed.linear.visits import Visits
from _modelkit.numerics.compiled import Floats, Ints
from hetglmm.design.matrices import Matrices
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.unpenalized import KENWARD_ROGER

_HOLDS = {"us": ("us", "toep", "ar1", "cs"), "toep": ("toep", "ar1", "cs")}


def holds_residuals(small: Matrices, large: Matrices) -> bool:
    """The rows of both are in one order."""
    one, other = small.visits, large.visits
    if one is None or other is None:
        return one is None
    inner, outer = one.structure, other.structure
    (arm, visit), (own_arm, own_visit) = _parts(one), _parts(other)
    steps = visit, inner.n_visits - 1 - visit
    return (
        inner.form in _HOLDS.get(outer.form, (outer.form,))
        and inner.is_heterogeneous <= outer.is_heterogeneous
        and _are_alike(one.subject, other.subject)
        and is_nested(own_arm, arm)
        and (inner.kind == "cs" or _are_alike(visit, own_visit))
        and not (
            inner.is_ordered
            and outer.is_ordered
            and not any(np.array_equal(own, own_visit) for own in steps)
        )
    )


def beside_residuals(small: Matrices, large: Matrices) -> Matrices:
    """`small` without the subjects' own random effects, if the structure of `large` holds them."""
    visits = large.visits
    if visits is None or not small.random.about or visits.structure.form == "ar1":
        return small
    own, *others = small.by_factor()
    Z = own.random.values * np.sqrt(small.response.trials)[:, None]
    # An unstructured covariance holds any function of the visit, and the others a constant.
    is_uniform = small.visits is None or not small.visits.structure.is_heterogeneous
    cells = visits.cell if visits.structure.kind == "us" else _parts(visits)[0]
    each = np.zeros((visits.structure.n_cells, Z.shape[1]))
    each[cells] = Z
    is_held = np.allclose(each[cells], Z, rtol=1e-9, atol=0.0)
    if not (is_held and _are_alike(own.groups, visits.subject)):
        return small
    if visits.structure.kind != "us" and not is_uniform:
        return small
    random = small.random.where(np.arange(len(small.random.about)) >= Z.shape[1])
    codes = [factor.groups for factor in others] or [np.zeros_like(small.groups)]
    return dataclasses.replace(small, random=random).with_codes(codes)


def units(fit: RepeatedFit, contrasts: Floats) -> tuple[float, float]:
    """As `Containment.units`, for a fit by maximum likelihood.

    They are those that turn the likelihood ratio into Kenward and Roger's test where that is
    exact, as it is for complete visits with an unstructured covariance.
    """
    restricted = RepeatedFit.of(fit.spec, needed(fit.rows), "auto", True, KENWARD_ROGER)
    rule, plain = needed(restricted.estimates.kenward_roger), fit.fixed_uncertainty[1].value
    df, scale = rule.f_law(contrasts)
    ratios = np.linalg.solve(*(contrasts @ own @ contrasts.T for own in (plain, rule.covariance)))
    return df * ratios.diagonal().mean() / scale, df


def _parts(visits: Visits) -> tuple[Ints, Ints]:
    return np.divmod(visits.cell, visits.structure.n_visits)


def _are_alike(one: Ints, other: Ints) -> bool:
    return is_nested(one, other) and is_nested(other, one)
