"""scikit-survival's conventions, which the estimators of both packages follow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.utils.validation import check_consistent_length

from _modelkit.data.containers import as_pandas
from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.scoring import concordant_pairs


@dataclass(frozen=True, eq=False)
class StepFunction:
    """One patient's curve, which steps to `y` at each of the times `x`.

    Values are worked out when asked for: stored, they would fill a table of rows by event times.
    """

    x: Floats
    _at: Callable[[Floats], Floats] = field(repr=False)  # the values at some of `x`
    _before: float = field(repr=False)  # the value until the first

    @property
    def y(self) -> Floats:
        return self(self.x)

    def __call__(self, times: Any) -> Any:
        reached = self.x.searchsorted(times, "right")
        values = self._at(self.x[np.ravel(reached) - 1]).reshape(np.shape(reached))
        return np.where(reached > 0, values, self._before)[()]


def events_and_times(X: Any, y: Any) -> tuple[Bools, Floats]:
    """The two fields of `y`, which has a record for each row of `X`."""
    fields = y.dtype.names if isinstance(y, np.ndarray) else None
    if fields is None or len(fields) != 2 or y.dtype[0].kind != "b":
        raise ValueError(
            "y must be a structured array of two fields: True or False for an event, then the "
            "time. Make one with np.rec.fromarrays([status == 1, time])."
        )
    check_consistent_length(as_pandas(X), y)
    return np.asarray(y[fields[0]]), floats(y[fields[1]])


def concordance(event: Bools, time: Floats, risk: Floats, weight: Any = None) -> float:
    """Harrell's. A pair counts by the product of any weights."""
    if weight is not None:
        check_consistent_length(time, weight := floats(np.asarray(weight)))
        if not (np.isfinite(weight) & (weight >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative.")
    rows = sort_rows(time, floats(event), weight)
    concordant, pairs = concordant_pairs(rows, risk[rows.source])
    if not pairs:
        raise ValueError("Concordance needs an event that comes before another row's time.")
    return float(concordant / pairs)
