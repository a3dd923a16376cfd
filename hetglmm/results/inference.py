"""The methods by which every fitted mixed model answers further questions."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd

from _modelkit.design.table import caller_scope
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.results.intervals import Prediction
from hetglmm.design.model import MixedModel
from hetglmm.inference import components, posterior
from hetglmm.inference.prediction import Effects, Rows
from hetglmm.inference.prediction_errors import prediction
from hetglmm.inference.residuals import deviance_residuals, pearson_residuals
from hetglmm.inference.simulation import simulate
from hetglmm.results.updating import UNCHANGED, updated_model

if TYPE_CHECKING:
    from hetglmm.results.mixed import MixedResults


class Inference:
    """A part of every fit's results. It stores nothing, and computes what is asked."""

    model: MixedModel
    _effects: Effects
    _allows_for_skew = True  # in the limits of a marginal mean

    @property
    def random_effects_cov(self) -> dict[str, pd.DataFrame]:
        """The covariance of each group's effects given the data and parameters: lme4's condVar.

        ``random_effects_cov[factor].loc[level]`` is one group's matrix.
        """
        return posterior.covariance_tables(self.model, self._effects)

    @property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of `random_effects_cov`, shaped like `random_effects`."""
        return posterior.error_tables(self.model, self._effects)

    @property
    def resid_pearson(self) -> pd.Series:
        """`resid` over the root of the variance function, with the weights but without σ."""
        mean, response = self._whole.fittedvalues, self.model.matrices.response
        values = pearson_residuals(response, mean.to_numpy(), self._effects.extras)
        return pd.Series(values, mean.index)

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed root of each row's deviance, with the weights but without σ."""
        mean, own = self._whole.fittedvalues, self.model.matrices.response
        values = deviance_residuals(own, mean.to_numpy(), self._effects.extras)
        return pd.Series(values, mean.index)

    @property
    def icc(self) -> pd.Series:
        """Each factor's share of the variance that the fixed effects leave, on the link's scale.

        Their sum is the adjusted intraclass correlation. Random slopes count by their mean
        variance over the rows.
        """
        return components.icc(self.model, self._effects)

    @property
    def r_squared(self) -> pd.Series:
        """Nakagawa's R²: `marginal` for the fixed effects, and `conditional` for all effects."""
        return components.r_squared(self.model, self._effects)

    def variance_components(self, alpha: float = 0.05) -> pd.DataFrame:
        """The standard deviations and correlations of the random effects, and any dispersion.

        After `bootstrap`, `ci_lower` and `ci_upper` stand beside each `estimate`.
        """
        return components.variance_components(self._whole, alpha)

    def get_prediction(
        self,
        exog: Any = None,
        which: str = "mean",
        *,
        weights: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        offset: Any = None,
    ) -> Prediction:
        """`predict` with errors and intervals, which `summary_frame()` gives as a table.

        The intervals of "mean" and "linear" are for the row's own group, so a new group's hold
        all the variation between groups. Those of "marginal" and "fixed" hold only the errors of
        the parameters. A linear model adds prediction intervals for a response, except to "fixed".

        Parameters
        ----------
        exog, which, groups, exog_re, offset
            As for `predict`.
        weights : float or array_like, optional
            The prior weight of each row, for prediction intervals. By default 1 for new rows.
        """
        whole = self._whole
        frame, rows = whole._rows(exog, which, groups=groups, exog_re=exog_re, offset=offset)
        if frame is None:
            own, index = self.model.matrices.response.trials, self.model.data.row_labels
            own = own if weights is None else _row_weights(weights, len(own))
            return prediction(whole, rows, which, own, lambda v: pd.Series(v, index, name=which))
        own = _row_weights(1.0 if weights is None else weights, len(frame.kept))[frame.kept]
        return prediction(whole, rows, which, own, lambda v: frame.spread(v, which))

    def simulate(self, n: int = 1, rng: Any = None, *, conditional: bool = False) -> pd.DataFrame:
        """New responses for the fitted rows, with new effects for every group.

        Parameters
        ----------
        n : int
            The number of data sets.
        rng : int or numpy.random.Generator, optional
        conditional : bool
            Keep the groups' fitted effects.

        Returns
        -------
        pandas.DataFrame
            A column for each data set. Binomial responses are numbers of successes. A row with a
            frequency weight appears that many times, and so does a count with a prior weight,
            which must be whole. Outside the binomial family, rows of weight zero are left out.
        """
        return simulate(self.model, self._effects, n, np.random.default_rng(rng), conditional)

    def update(
        self,
        formula: str = UNCHANGED,
        *,
        genes: Any = None,
        eval_env: int | Mapping[str, Any] = 0,
        **changes: Any,
    ) -> Self:
        """Refit with a changed formula, by the same method and on the same table.

        Parameters
        ----------
        formula : str
            A dot stands for what was there, as in ``". ~ . + age - (1 | site)"``.
        genes : list of str or table, optional
            The genes that another platform has, or its table, whose empty columns do not count.
            ``tsp(...)``, or else ``cols(...)``, keeps only those, and screening and tuning are
            repeated. Other names are ignored.
        eval_env : int or mapping
            Where to look for variables that the old formula did not name.
        **changes
            Other arguments of `from_formula` or `fit`, such as `family`, `data` or `reml`.
        """
        scope = caller_scope(eval_env)
        settings = {name: changes.pop(name, value) for name, value in self._fit_settings.items()}
        return updated_model(self.model, formula, genes, scope, changes).fit(**settings)

    @property
    def _whole(self) -> "MixedResults":
        return cast("MixedResults", self)

    @property
    def _fit_settings(self) -> dict[str, Any]:
        """The arguments of `fit` that made these results."""
        raise NotImplementedError

    @property
    def _in_model(self) -> Bools:
        """Which fixed effects were estimated. Where a penalty selects, those that are not 0."""
        return self._effects.beta != 0

    @property
    def _variance_places(self) -> range:
        """The entries of `params` that `_effects_at` reads. Predictions allow for their errors."""
        return range(0)

    @property
    def _fixed_covariances(self) -> list[Floats]:
        """A linear model's covariance of β: at the estimates, then a step along each variance."""
        raise NotImplementedError

    def _posterior_of(self, rows: Rows) -> Iterator[tuple[Floats, Floats]]:
        """As `Posterior.of_rows`: at the estimates, then a step along each variance."""
        yield posterior.Posterior(self.model.matrices, self._effects).of_rows(rows)

    def _effects_at(self, params: Floats) -> Effects:
        """The effects with the variances of other `params`."""
        raise NotImplementedError


def _row_weights(weights: Any, n: int) -> Floats:
    values = np.asarray(weights)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (n,)) or (values <= 0).any():
        raise ValueError(f"weights must be a positive number, or one for each of the {n:,} rows.")
    return np.broadcast_to(values.astype(float), n)
