"""How far the approximate integrals move the estimates, where quadrature gives the exact ones."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import hetglmm
from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE, Rule
from benchmarks.calibration.mixed import ENOUGH, draw_design, draw_sample
from benchmarks.harness import Row, benchmark, seeds

_MOST_ROWS = 5000


def distances(seed: int) -> dict[str, float]:
    """The largest error of any contrast, in standard errors, for a design that is not crossed."""
    rng = np.random.default_rng(seed)
    design = draw_design(rng)
    is_nested = design.structure == "nested" and design.slope_sd is None
    is_wanted = design.link != "identity" and (is_nested or design.structure == "one factor")
    if not is_wanted or design.information < ENOUGH or design.sizes.sum() > _MOST_ROWS:
        return {}
    formula, table = "y ~ x + arm + " + " + ".join(design.bars), draw_sample(design, rng).table
    model = hetglmm.glmm(formula, table, family=design.family, link=design.link)
    default, exact = model.fit(), model.fit(Rule(QUADRATURE))
    fits = {"kept": default} if default.n_quad == 1 else {}
    if is_nested and not fits:
        fits = {"Laplace": model.fit(1), "propagation": model.fit(Rule(PROPAGATION))}
    information = np.linalg.pinv(exact.cov_params())
    moves = {name: fit.params - exact.params for name, fit in fits.items() if fit.converged}
    return {name: np.sqrt(d @ information @ d) for name, d in moves.items() if exact.converged}


@benchmark("propagation")
def errors() -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        found = pd.DataFrame(map(distances, seeds(1500)))
    text = {
        name: "; ".join(f"{value:.2f}" for value in own.quantile([0.5, 0.9, 1.0]))
        + f" ({own.count()} designs)"
        for name, own in found.items()
    }
    for name, task, limit, beside in (
        ("kept", "Laplace, where the default keeps it", 0.1, ""),
        ("propagation", "Propagation on nested factors", 0.5, f"Laplace {text['Laplace']}"),
    ):
        task += ": error in standard errors (median; 90% quantile; worst)"
        is_close = bool(found[name].quantile(0.9) < limit)
        yield Row(task, text[name], f"90% under {limit}", is_close, beside)
