"""What every model has, on top of statsmodels' base class."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np
import pandas as pd
from statsmodels.base.data import PandasData
from statsmodels.base.model import LikelihoodModel

from _modelkit.design.inherited import NotOffered, refuse_anova
from _modelkit.design.updating import Source
from _modelkit.numerics.compiled import Floats, floats

Kept = TypeVar("Kept")


def needed(rows: Kept | None) -> Kept:
    """The way to the fitted rows, or to anything of them, which a loaded fit may lack."""
    if rows is None:
        raise ValueError(
            "This needs the fitted rows, which these results no longer hold. Use the original "
            "results, or save them with save(path, rows=True). predict(new_rows) and summary() "
            "work without them."
        )
    return rows


class _Data(PandasData):
    """What reads a formula's terms from here, as `anova_lm` does, is told what to use."""

    design_info = model_spec = property(refuse_anova)


class Model(LikelihoodModel):
    """A model whose rows are already clean. Subclasses do the intake and supply the likelihood."""

    formula: str | None = None
    source: Source | None = None  # for `update`
    n_incomplete = 0

    def __init__(
        self,
        rows: tuple[Floats, Floats, pd.Index] | None,
        ynames: list[str],
        xnames: list[str],
        has_constant: bool,
    ) -> None:
        """Sets what statsmodels' constructor does, but leaves the labelled tables until needed.

        `rows` are the response, the columns and their labels.
        """
        endog, exog, index = rows or (None, None, None)
        self.endog, self.exog, self.k_constant = endog, exog if xnames else None, int(has_constant)
        self._labels = index, ynames, xnames
        self._data_attr = ["exog", "endog", "data.exog", "data.endog"]
        self._data_attr += ["data.orig_endog", "data.orig_exog"]
        self._init_keys = ["hasconst"]

    @functools.cached_property
    def data(self) -> PandasData:
        """statsmodels' record of the rows and their labels."""
        index, ynames, xnames = self._labels
        names = getattr(self, "param_names", None)
        if self.endog is None:
            response = ynames[0] if len(ynames) == 1 else ynames
            return SimpleNamespace(ynames=response, xnames=xnames or None, param_names=names)
        endog = pd.DataFrame(self.endog, index, ynames, copy=False)
        exog = pd.DataFrame(self.exog, index, xnames, copy=False) if xnames else None
        # Saying whether there is a constant spares statsmodels a rank computation.
        data = _Data(
            endog if self.endog.ndim == 2 else endog.iloc[:, 0], exog, hasconst=self.k_constant > 0
        )
        data.param_names = names
        return data

    def __getstate__(self) -> dict[str, Any]:
        # The caller's whole table may hold names and other columns that the model never read.
        return {name: value for name, value in vars(self).items() if name != "source"}

    def recall(self, changes: Mapping[str, Any]) -> tuple[str, Source]:
        """The formula and the table for `update`, whose keywords `changes` may bring new data."""
        if self.formula is None:
            raise ValueError("update needs a model that was built by from_formula.")
        if self.source is None:
            raise ValueError(
                "Results that were saved or pickled do not keep the table, so they cannot be "
                "updated. Build the model again with from_formula."
            )
        return self.formula, self.source.with_data(changes.get("data"))

    def predict(self, *args: Any, **keywords: Any) -> NoReturn:
        """Not offered: use the results' `predict`."""
        raise NotOffered("Predictions need more of a fit than its params: use fit().predict(rows).")

    def information(self, params: Any) -> Floats:
        """The observed information: minus the Hessian of the log-likelihood."""
        return -self.hessian(params)


def parameter_vector(params: Any, names: Sequence[str]) -> Floats:
    """`params` as floats in the order of `names`, for `loglike`, `score` and `hessian`."""
    if isinstance(params, pd.Series) and set(params.index) == set(names):
        params = params[list(names)]
    if np.shape(params) != (len(names),):
        raise ValueError(f"params needs {len(names)} values, one for each of {list(names)}.")
    return floats(params)
