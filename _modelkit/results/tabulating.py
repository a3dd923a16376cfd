"""Coefficients as the rows of a journal's table, with the notes that those rows need."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_count
from _modelkit.design.labels import Label
from _modelkit.results.coefficients import conf_int, pvalues
from _modelkit.results.journal import P_VALUE, JournalTable
from _modelkit.results.records import Fitted

_MOST_EXTRA_DIGITS = 5
_KEY = {
    "unit": "A numeric variable's estimate is for an increase of 1, unless another step is given.",
    "pair": "A > B compares samples in which gene A is expressed above gene B with the others.",
    "average": "The average is that of the levels, unweighted, on the scale of the coefficients.",
    "contrast": "A trend or contrast is per unit of its coding, and compares no two levels.",
    "curve": "A spline or polynomial is adjusted for, but has no single estimate to show.",
    "of ratios": "The ratio of an interaction (×) is a ratio of ratios.",
    "of differences": "The coefficient of an interaction (×) is a difference of differences.",
    "partner": (
        "A main effect holds where the variables that it interacts with are 0 or at their "
        "reference (their average, if they have no reference)."
    ),
    "pooled": "Levels that are not listed are pooled with the reference.",
}


class Measure(NamedTuple):
    """What a table gives for a coefficient."""

    name: str
    is_ratio: bool
    baseline: str = ""  # what it is where nothing is compared, as without an intercept


COEFFICIENT = Measure("Coefficient", False)


class Row(NamedTuple):
    part: str
    variable: str
    level: str
    estimate: str
    pvalue: str = ""


class Sheet:
    """Gathers the rows of one fit's table."""

    def __init__(self, fit: Fitted, alpha: float, digits: int) -> None:
        check_count("digits", digits, 0)
        self.estimates, self.alpha, self.digits = fit.estimates, alpha, digits
        self.limits, self.pvalues = conf_int(fit, alpha), pvalues(fit)
        self.coverage = f"{100 * (1 - alpha):.10g}% CI"
        self.rows: list[Row] = []
        self.has_intervals = False
        self.n_tested = self.n_untested = 0
        self._kinds: set[str] = set()

    def add(
        self,
        labels: Mapping[str, Label],
        measure: Measure,
        infinite: Collection[str],
        part: str = "",
    ) -> None:
        """The rows of these `params`. Those in `infinite` have no finite estimate."""
        if measure.is_ratio:
            labels = {name: one for name, one in labels.items() if "intercept" not in one.kinds}
        before = None
        for name, label in sorted(labels.items(), key=lambda item: item[1].order):
            variable, is_baseline = label.variable, "baseline" in label.kinds
            is_first, before = (label.factors, variable) != before, (label.factors, variable)
            if "curve" in label.kinds:
                self.rows += [Row(part, variable, "", "not shown")] * is_first
                continue
            if is_first and label.reference is not None:
                neutral = f"{measure.is_ratio:d} (reference)"
                self.rows.append(Row(part, variable, label.reference, neutral))
            if is_baseline and measure.baseline:
                variable += f" ({measure.baseline}, not a comparison)"
            cells = ("not estimable", "") if name in infinite else self._cells(name, measure)
            # That a baseline's odds or rate is 1 is nobody's hypothesis.
            pvalue = "" if is_baseline and measure.is_ratio else cells[1]
            self.rows.append(Row(part, variable, label.level, cells[0], pvalue))
        self._explain(labels, measure)

    def table(self, measure: str, notes: Sequence[str], closing: Sequence[str]) -> JournalTable:
        """`notes` come before the key to the rows, and `closing` after it."""
        heading = measure + f" ({self.coverage})" * self.has_intervals
        heading += "" if self.estimates.converged else ", NOT converged"
        frame = pd.DataFrame(self.rows, columns=["Part", "Variable", "Level", heading, P_VALUE])
        unused = [name for name in ("Part", P_VALUE) if not any(frame[name])]
        index = [name for name in ("Part", "Variable", "Level") if name not in unused]
        table = JournalTable(frame.drop(columns=unused).set_index(index))
        key = " ".join(text for kind, text in _KEY.items() if kind in self._kinds)
        table.notes = [note for note in (*notes, key, *closing) if note]
        return table

    def method_note(self) -> str:
        """Where the intervals come from, if from resamples."""
        replicates = self.estimates.replicates
        if replicates is None or not self.has_intervals:
            return ""
        return f"Intervals are from {len(replicates):,} resamples ({self.estimates.cov_type})."

    def untested_note(self, cause: str) -> str:
        """Why some estimates stand alone, if any do."""
        which = "Some estimates have no" if self.n_tested else "The estimates have no"
        what = "P value" if self.has_intervals and not self.n_tested else "interval or P value"
        return f"{which} {what}: {cause}" if self.n_untested else ""

    def _cells(self, name: str, measure: Measure) -> tuple[str, str]:
        values = np.array([self.estimates.params[name], *self.limits.loc[name]], dtype=float)
        pvalue = float(self.pvalues[name])
        self.has_intervals |= not np.isnan(values).any()
        self.n_untested += math.isnan(pvalue)
        self.n_tested += not math.isnan(pvalue)
        with np.errstate(over="ignore"):
            values = np.exp(values) if measure.is_ratio else values
        estimate = with_interval(values, self.digits, float(measure.is_ratio))
        return estimate, p_value(pvalue, self.alpha)

    def _explain(self, labels: Mapping[str, Label], measure: Measure) -> None:
        shown = [label for label in labels.values() if "curve" not in label.kinds]
        kinds = {kind for label in shown for kind in label.kinds}
        kinds |= {"curve"} if len(shown) < len(labels) else set()
        terms = {label.factors for label in labels.values() if label.factors}
        products = [term for term in terms if len(term) > 1]
        if any(label.factors and label.factors < term for label in shown for term in products):
            kinds.add("partner")
        listed = Counter(label.factors for label in shown)
        if any(listed[label.factors] < label.n_compared for label in shown):
            kinds.add("pooled")
        if "interaction" in kinds:
            kinds.add("of ratios" if measure.is_ratio else "of differences")
        self._kinds |= kinds


def with_interval(values: Sequence[float] | np.ndarray, digits: int, null: float = 0.0) -> str:
    """`1.52 (1.10 to 2.09)`, with more decimals where these would hide that the figures differ."""
    if math.isnan(values[0]):
        return "not estimable"
    has_limits = not np.isnan(values).any() and len(values) > 1
    apart = set(values if has_limits else [values[0], null])
    for decimals in range(digits, digits + _MOST_EXTRA_DIGITS + 1):
        if len({figure(value, decimals) for value in apart}) == len(apart):
            break
    else:
        decimals = digits
    estimate, *limits = (figure(value, decimals) for value in values)
    return f"{estimate} ({' to '.join(limits)})" if has_limits else estimate


def figure(value: float, decimals: int) -> str:
    """A number too small for its decimals keeps two digits, and a vast one gets an exponent."""
    size = abs(value)
    if math.isinf(value):
        return "-∞" if value < 0 else "∞"
    if size >= 1e7 or 0 < size < min(1e-4, 10.0**-decimals):
        return f"{value:.1e}"
    if 0 < size < 10.0**-decimals:
        return f"{value:#.2g}"
    return f"{value + 0.0:,.{decimals}f}"


def p_value(p: float, alpha: float) -> str:
    """Three decimals below 0.1 and two above, or more where rounding would cross `alpha`."""
    if math.isnan(p):
        return ""
    if p < 0.001 or p > 0.99:
        return "<0.001" if p < 0.001 else ">0.99"
    decimals = 3 if p < 0.0995 else 2
    while (round(p, decimals) < alpha) != (p < alpha) and decimals < 6:
        decimals += 1
    return f"{p:.{decimals}f}"


def reworded(text: str, words: Mapping[str, str]) -> str:
    """`text` with each of the names in `words` replaced where it stands whole."""
    names = sorted((name for name in words if name in text), key=len, reverse=True)
    pattern = rf"(?<![\w.])(?:{'|'.join(map(re.escape, names))})(?!\w|\.\w)"
    return re.sub(pattern, lambda match: words[match[0]], text) if names else text


def without_syntax(notes: Sequence[str], labels: Mapping[str, str]) -> Iterator[str]:
    """A summary's notes with labels for coefficients. A plain name might be any word of them."""
    words = {name: label for name, label in labels.items() if not name.isidentifier()}
    return (reworded(note, words) for note in notes)


def counted(count: int, noun: str) -> str:
    """`1,934 patients`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
