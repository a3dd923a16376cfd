"""`C()`, with patsy's contrasts and R's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import patsy
from patsy.contrasts import code_contrast_matrix

from _modelkit.formula.functions.calling import Factor, count
from _modelkit.formula.functions.factors import check_listed

# R's C() reads these words as contrasts, whatever else they may name.
SHORT_NAMES = ("helmert", "poly", "sum", "treatment", "SAS")


def with_contrast(data: Any, contrast: Any = None, levels: Any = None) -> Factor:
    """patsy's `C`."""
    check_listed(levels)
    factor = data if isinstance(data, Factor) else Factor(data)
    return factor._replace(
        contrast=factor.contrast if contrast is None else contrast,
        levels=factor.levels if levels is None else list(levels),
    )


class Contrast(NamedTuple):
    """One of R's `contr.*`: bare, or called with the number of levels."""

    make: Callable[..., Any]  # patsy's contrast, from the levels and the settings
    settings: dict[str, Any]
    n_levels: int | None = None
    n_columns: int | None = None

    def __call__(self, n: Any = None, *args: Any, **settings: Any) -> "Contrast":
        if n is None:  # patsy calls whatever it can
            return self._replace(settings=self.settings | settings)
        given = dict(zip(self.settings, args, strict=bool(args))) | settings
        n_levels = int(n) if isinstance(n, int | float) else len(n)
        return self._replace(settings=self.settings | given, n_levels=n_levels)

    def code_with_intercept(self, levels: Sequence[Any]) -> patsy.ContrastMatrix:
        """As in R, a term that needs every level gets plain indicators."""
        return patsy.Treatment().code_with_intercept(levels)

    def code_without_intercept(self, levels: Sequence[Any]) -> patsy.ContrastMatrix:
        if self.n_levels not in (None, len(levels)):
            raise ValueError(f"It is for {self.n_levels} levels, but there are {len(levels)}.")
        coded = code_contrast_matrix(False, levels, self.make(levels, **self.settings))
        first = slice(self.n_columns)
        return patsy.ContrastMatrix(coded.matrix[:, first], coded.column_suffixes[first])


def _treatment(levels: Sequence[Any], base: Any) -> patsy.Treatment:
    return patsy.Treatment(levels[count(base, "base", 1) - 1])


CONTRASTS = {
    "contr_treatment": Contrast(_treatment, {"base": 1}),
    "contr_SAS": Contrast(lambda levels: patsy.Treatment(levels[-1]), {}),
    "contr_sum": Contrast(lambda levels: patsy.Sum, {}),
    "contr_helmert": Contrast(lambda levels: patsy.Helmert, {}),
    "contr_poly": Contrast(lambda levels, scores: patsy.Poly(scores), {"scores": None}),
}


def either_c(
    data: Any,
    contrast: Any = None,
    levels: Any = None,
    *,
    contr: Any = None,
    how_many: Any = None,
    **settings: Any,
) -> Factor:
    """patsy's `C(data, contrast, levels)`, or R's `C(object, contr, how.many, ...)`."""
    contrast = contrast if contr is None else contr
    if isinstance(contrast, str):
        contrast = CONTRASTS.get(contrast.replace(".", "_"), contrast)
    if isinstance(levels, int | float):
        levels, how_many = None, levels
    if contrast is None and (settings or how_many is not None):
        is_ordered = isinstance(data, Factor) and data.ordered
        contrast = CONTRASTS["contr_poly" if is_ordered else "contr_treatment"]
    if not isinstance(contrast, Contrast):
        if settings or how_many is not None:
            raise TypeError("how.many and other settings go with R's contrasts, such as contr.sum.")
        return with_contrast(data, contrast, levels)
    if unknown := settings.keys() - contrast.settings.keys():
        raise TypeError(f"This contrast has no setting {min(unknown)!r}.")
    n_columns = None if how_many is None else count(how_many, "how.many", 1)
    contrast = contrast._replace(settings=contrast.settings | settings, n_columns=n_columns)
    return with_contrast(
        data if isinstance(data, Factor) else Factor(data, collated=True), contrast, levels
    )
