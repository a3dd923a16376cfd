"""What every fitted mixed model offers: effects, predictions, the bootstrap and plots."""

import functools
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from _modelkit.compiled import Floats
from _modelkit.model import check_choice
from _modelkit.resampling import ResampleFailed, resample
from _modelkit.results import Results
from _modelkit.summary import Report
from hetglmm import report
from hetglmm.matrices import Matrices
from hetglmm.model import MixedModel
from hetglmm.prediction import KINDS, Effects, predict_new_rows, predict_rows
from hetglmm.resamples import SCHEMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MixedResults(Results):
    """A fitted mixed model.

    Attributes
    ----------
    fe_params : pandas.Series
        The fixed effects, on the data's own scale.
    scale : float
        The residual variance of a Gaussian model, and otherwise 1.
    pairs : pandas.DataFrame or None
        The pairs of a ``tsp`` term with their screening scores, best first.
    """

    model: MixedModel

    def __init__(
        self,
        model: MixedModel,
        effects: Effects,
        params: Floats,
        covariance: Floats | None,
        *,
        separating: tuple[int, ...],
        **facts: Any,
    ) -> None:
        fixed = model.matrices.fixed
        self._effects = effects
        self._separating = [fixed.names[j] for j in separating]
        if separating:
            note = report.separation_note(self._separating)
            warnings.warn(note, PerfectSeparationWarning, stacklevel=4)
        self.fe_params = pd.Series(effects.beta, index=fixed.names, copy=True)
        self.pairs = model.pairs
        super().__init__(
            model,
            pd.Series(params, index=model.param_names, copy=True),
            covariance,
            nobs=model.matrices.nobs,
            df_model=np.count_nonzero(effects.beta) - model.k_constant,
            scale=effects.dispersion,
            **facts,
        )

    @property
    def bse_fe(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        return self.bse.iloc[: len(self.fe_params)]

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values: Wald's, or the bootstrap's own if it repeated a selection."""
        if self.replicates is None or not self._selects:
            return super().pvalues
        # An effect that is seldom selected has a small spread, so z would call it certain.
        draws = self.replicates[self.params.index]
        crossings = (draws * np.sign(self.params) <= 0).sum()
        return (2 * (crossings + 1) / (len(draws) + 1)).clip(upper=1.0)

    @property
    def is_singular(self) -> bool:
        """Whether the random effects' covariance lies on its boundary."""
        raise NotImplementedError

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, for each grouping factor."""
        names, loadings = self.model.matrices.random.names, self._effects.loadings
        grouping = self.model.grouping
        return (
            {grouping.name: pd.DataFrame(loadings @ loadings.T, names, names)} if grouping else {}
        )

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Each group's deviations from the fixed effects: their conditional modes."""
        names, grouping = self.model.matrices.random.names, self.model.grouping
        if not grouping:
            return {}
        return {grouping.name: pd.DataFrame(self._effects.modes, grouping.levels, names, copy=True)}

    @property
    def fittedvalues(self) -> pd.Series:
        """The mean response of each fitted row, with its group's effects."""
        return self.predict()

    @property
    def resid(self) -> pd.Series:
        """The response (a proportion, for counts of successes) minus `fittedvalues`."""
        return (self.model.matrices.response.y - self.fittedvalues).rename(None)

    def predict(
        self,
        exog: Any = None,
        which: str = "mean",
        *,
        groups: Any = None,
        exog_re: Any = None,
        offset: Any = None,
    ) -> pd.Series:
        """Predict each row by itself. An incomplete row gets NaN.

        Parameters
        ----------
        exog : table or array, optional
            New rows, which need only the variables in use. The default is the fitted rows.
        which : {"mean", "marginal", "fixed", "linear"}
            "mean" uses a known group's effects, and averages over the effects for a new group
            or if there is no group column. "marginal" always averages. "fixed" sets the effects
            to zero. "linear" is the linear predictor, with a known group's effects.
        groups, exog_re, offset : array_like, optional
            For a model built from arrays.
        """
        check_choice("which", which, KINDS)
        model = self.model
        given = {"groups": groups, "exog_re": exog_re, "offset": offset}
        arrays = {name: value for name, value in given.items() if value is not None}
        if exog is not None:
            return predict_new_rows(model, self._effects, exog, which, arrays)
        if arrays:
            raise ValueError(f"{next(iter(arrays))}= describes new rows, so give exog too.")
        m = model.matrices
        rows = m.fixed.values, m.random.values, m.groups, m.offset
        values = predict_rows(model.family, self._effects, *rows, which)
        return pd.Series(values, index=model.data.row_labels, name=which)

    def bootstrap(
        self,
        n: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        *,
        method: str = "parametric",
        progress: bool | None = None,
    ) -> Self:
        """New results whose errors and percentile intervals come from refitting resamples.

        Screening and tuning are repeated in each. An effect that a resample leaves out counts
        as zero there.

        Parameters
        ----------
        n : int
            The number of resamples.
        rng : int or numpy.random.Generator, optional
        n_jobs : int, optional
            The results do not depend on it.
        method : {"parametric", "groups", "within"}
            "parametric" draws new group effects and responses from the fit. "groups" resamples
            whole groups, and needs dozens of them. "within" resamples rows inside each group,
            so its errors hold for these groups only.
        progress : bool, optional
        """
        check_choice("method", method, SCHEMES)
        if not self.converged:
            raise ValueError("The fit did not converge, so there is no estimate to resample.")
        if method == "groups" and not self.model.grouping:
            raise ValueError("The model has no groups to resample. Use method='within'.")
        refit = functools.partial(self._resample_once, method)
        done = resample(refit, n, rng=rng, n_jobs=n_jobs, progress=progress)
        table = pd.DataFrame(list(done.replicates.values()), index=list(done.replicates))
        table = table.reindex(columns=self.params.index.union(table.columns, sort=False))
        table = table.fillna(0.0)
        resampled = self._with_replicates(table, done.failures, f"{method} bootstrap")
        # An error of zero would call certain an estimate that no resample found again.
        never = ((self.params != 0) & ~table[self.params.index].any()).to_numpy()
        resampled._covariance[never] = resampled._covariance[:, never] = np.nan
        return resampled

    def summary(self, alpha: float = 0.05) -> Report:
        """The fixed and random effects, and what is doubtful about them."""
        return report.glmm_summary(self, alpha)

    def plot_effects(self, ax: Any = None) -> "Figure":
        """Each fixed effect with its 95% interval, and the groups' own effects where it varies."""
        from hetglmm import plots

        return plots.effects(self, ax)

    @property
    def _shown(self) -> list[str]:
        """The fixed effects that summaries and plots show."""
        return list(self.fe_params.index)

    @property
    def _selects(self) -> bool:
        """Whether the response had a say in which columns are in the model."""
        return self.model.unscreened.screens

    def _term_columns(self) -> dict[str, list[str]]:
        terms: dict[str, list[str]] = {}
        shown = set(self._shown)
        for column in self.model.matrices.fixed.about:
            if column.name in shown:
                terms.setdefault(column.term, []).append(column.name)
        return terms

    def _coefficient_names(self) -> list[str]:
        return list(self.fe_params.index)

    def _resample_once(self, method: str, rng: np.random.Generator) -> pd.Series:
        matrices = SCHEMES[method](self.model, self._effects, rng)
        if not matrices.response.varies:
            raise ResampleFailed("had only one outcome")
        return self._refit(matrices.screened(n_jobs=1)[0])

    def _refit(self, matrices: Matrices) -> pd.Series:
        """One replicate, or `ResampleFailed`."""
        raise NotImplementedError

    def _replicate(self, matrices: Matrices, params: Floats, loadings: Floats) -> pd.Series:
        """`params` by name, and the standard deviation of each effect that has none among them."""
        values = dict(zip(self.model._parameter_names(matrices), params, strict=True))
        for name, sd in zip(matrices.random.names, np.linalg.norm(loadings, axis=1), strict=True):
            values.setdefault(self.model._label("sd", name), sd)
        return pd.Series(values)
