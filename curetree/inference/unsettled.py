"""Which answers rest on a parameter with no finite estimate, and so have no error."""

from collections.abc import Callable
from typing import cast

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats
from curetree.inference.delta import needs_rows, slope_along
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import Ingredients, Query
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit

LEANING = 1e-4  # a prediction with this slope along a flat direction has no error
_ROUNDED = 25.0  # on the unbounded scale, beyond which rounding hides that slope

Measure = Callable[[Query, Ingredients], Floats]


def flat_slopes(fitted: FittedCure, query: Query, measure: Measure) -> list[Floats]:
    """Along each direction that the data do not settle, with a baseline following if it can."""
    fit, flat, profiled = fitted.estimates.parts, fitted.estimates.spread.flat, None
    if flat.size and needs_rows(query, fit) and fitted.rows is not None:
        profiled = expand(fitted.rows.rows, cast(CureFit, fit))
    return [slope_along(step, query, fit, profiled, measure) for step in flat.T]


def lacks_excess(fitted: FittedCure, query: Query, measure: Measure) -> Bools:
    """Which answers are the life table's alone, so that no slope of theirs can be seen."""
    own = query.ingredients(fitted.estimates.parts)
    healthy = own._replace(survived=np.zeros_like(own.survived), reached=np.zeros_like(own.reached))
    return np.isclose(measure(query, own), measure(query, healthy), 1e-6, 0.0)


def is_rounded_off(values: Floats, times: Floats | None) -> Bools:
    """Which unbounded `values` are as good as certain, though time has passed."""
    return (np.abs(values) > _ROUNDED) & (times is None or times > 0)
