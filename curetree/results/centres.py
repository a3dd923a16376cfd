"""What the results say of the centres: variances, effects and cure rates, as tables."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_alpha
from _modelkit.data.values import listing
from _modelkit.design.grouping import forgotten_note
from _modelkit.numerics.compiled import Floats
from _modelkit.results.summary import Section, section
from curetree.centres.fitting import centred
from curetree.centres.latency import LARGEST_SD
from curetree.centres.profile import limits_of
from curetree.design.centres import CentreDesign
from curetree.inference.fitted import FittedCure
from curetree.inference.variation import Rates

_FEW = 5  # centres
_SINGULAR = 1e-3  # a standard deviation of Γ in some direction, on columns of unit size


def random_design(fit: FittedCure) -> CentreDesign:
    if fit.spec.random is None:
        raise ValueError("The model has no random effects. Add a term such as (1 | centre).")
    return fit.spec.random


def loadings(fit: FittedCure) -> Floats:
    """From α to the effects as they are reported."""
    latency = centred(fit.estimates.parts)
    return latency.scales[:, None] * (random_design(fit).axes @ latency.gamma)


def covariance(fit: FittedCure) -> pd.DataFrame:
    names, root = list(random_design(fit).names), loadings(fit)
    return pd.DataFrame(root @ root.T, names, names)


def effects(fit: FittedCure) -> pd.DataFrame:
    design = random_design(fit)
    index, modes = design.grouping.levels, centred(fit.estimates.parts).effects.modes
    return pd.DataFrame(modes @ loadings(fit).T + 0.0, index, list(design.names))


def effect_errors(fit: FittedCure) -> pd.DataFrame:
    """Given the data and the parameters."""
    table, roots = effects(fit), centred(fit.estimates.parts).effects.roots
    if roots is None:
        return table * np.nan
    errors = np.linalg.norm(loadings(fit) @ roots[..., : table.shape[1]], axis=2)
    return pd.DataFrame(errors, table.index, table.columns)


def is_singular(fit: FittedCure) -> bool:
    if fit.spec.random is None:
        return False
    return bool(np.linalg.svd(centred(fit.estimates.parts).gamma, compute_uv=False)[-1] < _SINGULAR)


def variance_components(fit: FittedCure, alpha: float) -> pd.DataFrame:
    check_alpha(alpha)
    design, variation, square = random_design(fit), fit.estimates.variation, covariance(fit).values
    assert variation is not None
    sds, rows = np.sqrt(square.diagonal()), {}
    for name, sd, curve in zip(design.names, sds, variation.curves, strict=True):
        lower, upper = limits_of(curve, -special.ndtri(alpha / 2))
        rows[f"sd({name} | {design.name})"] = sd, np.minimum(lower, sd), np.maximum(upper, sd)
    for i, j in itertools.combinations(range(len(sds)), 2):
        if design.blocks[i] == design.blocks[j]:
            value = np.clip(square[i, j] / (sds[i] * sds[j] or np.nan), -1, 1)
            rows[f"corr({design.names[i]}, {design.names[j]} | {design.name})"] = (
                value,
                np.nan,
                np.nan,
            )
    return pd.DataFrame(rows.values(), list(rows), ["estimate", "ci_lower", "ci_upper"])


def rates_of(fit: FittedCure) -> Rates:
    name, variation = random_design(fit).name, fit.estimates.variation
    if variation is None or variation.rates is None:
        raise ValueError(
            f"In this model every level of {name!r} has the same cure rate. To let it vary, add "
            f"(1 | {name}) to the incidence."
        )
    return variation.rates


def cure_by_centre(fit: FittedCure, alpha: float) -> pd.DataFrame:
    check_alpha(alpha)
    rates, index = rates_of(fit), random_design(fit).grouping.levels
    (patients, events), (lower, upper) = rates.sizes.astype(int), rates.limits(alpha)[:, :-1]
    columns = {"patients": patients, "events": events, "cure_rate": rates.estimates[:-1]}
    return pd.DataFrame({**columns, "ci_lower": lower, "ci_upper": upper}, index)


def new_centre(fit: FittedCure, alpha: float) -> tuple[float, float, float]:
    """The median centre's cure rate, and the limits for a new one's."""
    check_alpha(alpha)
    rates = rates_of(fit)
    lower, upper = rates.limits(alpha)[:, -1]
    # One new centre is never better known than the mean of all.
    least, most = fit.cure_limits(alpha)
    return float(rates.estimates[-1]), min(float(lower), least), max(float(upper), most)


def sections(fit: FittedCure, alpha: float) -> Iterator[Section]:
    if (design := fit.spec.random) is None:
        return
    ends, count = [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"], len(design.names)
    table = variance_components(fit, alpha)[:count].set_axis(["std dev", *ends], axis=1)
    square, sds = covariance(fit).to_numpy(), table["std dev"].to_numpy()
    table = table.set_axis(list(design.names))
    with np.errstate(invalid="ignore"):
        correlations = square / np.outer(sds, sds)
    if len(set(design.blocks)) < count:
        table["corr"] = [
            " ".join(
                "    -" if np.isnan(r) or block != design.blocks[i] else f"{r:5.2f}"
                for r, block in zip(correlations[i, :i], design.blocks, strict=False)
            )
            for i in range(count)
        ]
    yield section(f"Random effects of {design.name}", table)
    if not design.split:
        return
    rates, rows = rates_of(fit), {}
    estimates, limits = rates.estimates, rates.limits(alpha)
    if len(estimates) > 1 and np.ptp(estimates) > 0:
        for word, place in (
            ("Lowest", estimates[:-1].argmin()),
            ("Highest", estimates[:-1].argmax()),
        ):
            rows[f"{word}: {design.grouping.levels[place]}"] = estimates[place], *limits[:, place]
    rows["A new one (prediction interval)"] = new_centre(fit, alpha)
    table = pd.DataFrame(rows.values(), list(rows), ["cure rate", *ends])
    title = f"Cure rate by {design.name}, had each treated all the patients"
    yield section(title, table, dict.fromkeys(table.columns, ".3f"))


def remedy(fit: FittedCure) -> str:
    """For a fit with random effects that did not converge."""
    design = random_design(fit)
    instead = f"or leave out all and pass cluster={design.name!r}."
    if not (is_vast := centred(fit.estimates.parts).sds > 0.75 * LARGEST_SD).any():
        return f"Try fewer random effects, make them independent with ||, {instead}"
    return (
        f"The variance of {listing(np.array(design.names)[is_vast].tolist())} grows without "
        f"limit, as when all patients of each level of {design.name} fare alike. Leave that "
        f"effect out, {instead}"
    )


def notes(fit: FittedCure) -> Iterator[str]:
    own, design = fit.estimates, fit.spec.centres
    if design is None:
        return
    if own.n_centres < _FEW:
        yield (
            f"With only {own.n_centres} levels of {design.name}, the data say little of how they "
            "differ, and the intervals are wide."
        )
    if not design.names:
        if own.tree is not None:
            yield (
                f"The tree was grown as if patients were independent, so it may split on what "
                f"only marks a level of {design.name}. (1 | {design.name}) in tree() prevents that."
            )
        return
    if not own.converged:
        yield remedy(fit)
    if is_singular(fit) and own.converged:
        yield (
            "The fit is singular: a variance is 0 or a correlation is ±1, so the data support "
            "simpler random effects. The coefficients and all intervals remain usable."
        )
    yield (
        f"Coefficients hold within a level of {design.name}, and the cure fraction averages over "
        "all levels. Intervals and p-values allow for the error in the variances."
    )
    if own.refits:
        yield (
            "The standard errors are the bootstrap's. Limits and p-values are the wider of its "
            "and the model's. Those of the standard deviations, of the cure rates by "
            f"{design.name} and of predictions for a fitted level are the model's alone."
        )
    if not design.grouping.is_known:
        yield forgotten_note([design.name])
