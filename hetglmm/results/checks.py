"""What `check_residuals` returns."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_count
from _modelkit.families import ZeroInflated
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.resamples import check_repeats, weights_as_repeats
from hetglmm.inference.simulated import Simulator
from hetglmm.inference.standardised import standardised_residuals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.05
_UNTESTED = (
    "Dispersion and zeros are tested for counts alone. In a binary, ordinal or continuous "
    "response the fit itself matches them, so read the plot."
)


class ResidualCheck:
    """Printing it shows the `tests` and the `notes`.

    Attributes
    ----------
    residuals : pandas.Series
        The quantile of each response in the distribution that the fit gives it from the other
        rows. They are uniform from 0 to 1 if the model holds. A row with a frequency repeats.
    tests : pandas.DataFrame
        For `dispersion` and `zeros`: what was `observed`, what is `expected`, their `ratio`, and a
        two-sided `pvalue`. Dispersion is the mean square of Pearson's residuals.
    notes : list of str
        What to try.
    """

    def __init__(
        self, residuals: pd.Series, predicted: Floats, tests: pd.DataFrame, notes: list[str]
    ) -> None:
        self.residuals, self._predicted, self.tests, self.notes = residuals, predicted, tests, notes

    def __repr__(self) -> str:
        table = self.tests.dropna().to_string(float_format="{:.4g}".format)
        lines = [f"Quantile residuals of {len(self.residuals):,} observations"]
        lines += [table] * bool(self.tests["pvalue"].count())
        return "\n".join([*lines, *(textwrap.fill(note, 100) for note in self.notes)])

    def summary_frame(self) -> pd.DataFrame:
        """A copy of `tests`."""
        return self.tests.copy()

    def plot(self, ax: Any = None) -> "Figure":
        """The residuals against the uniform law and against the predictions, on one or two axes."""
        from hetglmm.plots.diagnostics import uniformity

        return uniformity(self.residuals.to_numpy(), self._predicted, ax)


def check_residuals(fit: MixedFit, n: int, rng: np.random.Generator) -> ResidualCheck:
    check_count("n", n, least=50)
    if fit.spec.survival is not None:
        raise ValueError("For a Cox model, use check_ph() and plot_diagnostics().")
    if not fit.estimates.converged:
        raise ValueError("The fit did not converge, so there is no model to check the rows by.")
    family = fit.spec.family
    tests = pd.DataFrame(
        np.nan, ["dispersion", "zeros"], ["observed", "expected", "ratio", "pvalue"]
    )
    if family.is_linear:  # Its residuals' law is known.
        rows, _, scores = standardised_residuals(fit, rng)
        predicted = fit.predict(which="fixed").to_numpy()[rows]
        residuals = pd.Series(special.ndtr(scores), fit.index[rows], name="residual")
        return ResidualCheck(residuals, predicted, tests, [_UNTESTED])
    check_repeats(fit.matrices, "check_residuals", 10)
    whole = weights_as_repeats(fit.matrices)
    counts = (whole.frequencies * (whole.response.trials > 0)).astype(np.int64)
    rows = np.repeat(np.arange(len(counts)), counts)
    single = dataclasses.replace(whole.take(rows), frequencies=np.ones(len(rows)))
    simulator, notes = Simulator(single, fit.effects), [_UNTESTED]
    residuals = pd.Series(simulator.quantiles(n, rng), fit.index[rows], name="residual")
    is_binary = family.is_binomial and single.response.trials.max() <= 1
    if family.is_discrete and not (is_binary or family.is_ordinal):
        tests[:] = _tests(simulator, single, int(fit.in_model.sum()), n, rng)
        notes = _advice(fit, tests)
    return ResidualCheck(residuals, simulator.centre, tests, notes)


def _tests(
    simulator: Simulator, rows: Matrices, n_fixed: int, n: int, rng: np.random.Generator
) -> list[list[float]]:
    seen, drawn, y = simulator.observed(), simulator.simulated(n, rng), rows.response.y
    # The fixed effects have followed the data, and do not follow the draws.
    pearson = drawn.pearson * max(1 - n_fixed / len(y), 1 / len(y))
    zeros = [float(np.count_nonzero(y == 0)), float(seen.expected_zeros[0])]
    spread = (zeros[0] - zeros[1]) / seen.zeros[0] if seen.zeros[0] else 0.0
    zeros[1] = max(zeros[1] + spread * float(np.nanmedian(drawn.zeros)), 0.0)
    pairs = [[float(seen.pearson[0]), float(np.nanmean(pearson))], zeros]
    pvalues = _pvalue(seen.pearson[0], pearson), _pvalue(seen.zeros[0], drawn.zeros)
    with np.errstate(divide="ignore", invalid="ignore"):
        return [[a, b, np.divide(a, b), p] for (a, b), p in zip(pairs, pvalues, strict=True)]


def _pvalue(observed: float, draws: Floats) -> float:
    draws = draws[~np.isnan(draws)]
    beyond = min(np.count_nonzero(draws >= observed), np.count_nonzero(draws <= observed))
    return min(2 * (beyond + 1) / (len(draws) + 1), 1.0)


def _advice(fit: MixedFit, tests: pd.DataFrame) -> list[str]:
    family, notes = fit.spec.family, []
    found = np.sign(tests["ratio"] - 1).where(tests["pvalue"] < _LEVEL, 0)
    if found["dispersion"] > 0:
        other = "betabinomial" if family.is_binomial else "negativebinomial"
        remedy = "more terms, or dispersion=" if family.plain.extras else f"family={other!r}"
        notes.append(f"The counts vary more than the model allows. Try {remedy}.")
    if found["dispersion"] < 0:
        notes.append("The counts vary less than the model allows, so its errors may be too large.")
    if found["zeros"] > 0:
        remedy = "more terms in zero_inflation=" if isinstance(family, ZeroInflated) else ""
        first = " Overdispersion gives more zeros too, so mend that first." * int(
            found["dispersion"] > 0
        )
        notes.append(
            "There are more zeros than the model gives. "
            f"Try {remedy or 'zero_inflation=' + repr('~ 1')}.{first}"
        )
    if found["zeros"] < 0:
        notes.append("There are fewer zeros than the model gives, as where none can be recorded.")
    return notes or ["Neither test finds a fault at the 5% level."]
