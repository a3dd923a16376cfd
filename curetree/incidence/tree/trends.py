"""What still moves the prediction among the patients of one leaf, which its rule cannot show."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from _modelkit.numerics.compiled import Floats
from curetree.incidence.tree.conditions import Membership
from curetree.incidence.tree.covariates import SplitVariable, quantile_positions

VISIBLE = 0.02  # the least difference in cure rate that is reported
MOST = 3  # covariates for one leaf
_PATIENTS = 1000  # evenly spaced, to stand for a larger leaf


def trends(
    cure: Callable[[Floats], Floats], z: Floats, weight: Floats, variables: Sequence[SplitVariable]
) -> tuple[str, ...]:
    """The mean cure rate of the rows of `z` with one covariate set to each of a few values."""
    order = np.lexsort(z.T)
    size = int(min(weight.sum(), _PATIENTS))
    sample = z[order[quantile_positions(weight[order], (np.arange(size) + 0.5) / size)]]
    found = []
    for j, variable in enumerate(variables):
        values = np.unique(sample[:, j])
        if not variable.levels and len(values) > 2:
            values = np.unique(np.quantile(sample[:, j], [0.05, 0.95], method="inverted_cdf"))
        column = np.arange(z.shape[1]) == j
        rates = np.array([cure(np.where(column, value, sample)).mean() for value in values])
        if np.ptp(rates) >= VISIBLE:
            found.append((-np.ptp(rates), ", ".join(_phrases(variable, values, rates))))
    return tuple(text for _, text in sorted(found)[:MOST])


def _phrases(variable: SplitVariable, values: Floats, rates: Floats) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for value, rate in zip(values, rates, strict=True):
        label = variable.levels[int(value)] if variable.levels else _rounded(value, np.ptp(values))
        alike.setdefault(f"{rate:.2f}", []).append(label)
    for text, labels in alike.items():
        yield f"{text} at {Membership(variable.label, tuple(labels))}"


def _rounded(value: float, spread: float) -> str:
    return f"{round(value, 2 - int(np.floor(np.log10(spread)))) + 0.0:.12g}"
