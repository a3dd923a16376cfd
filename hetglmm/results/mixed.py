"""What every fitted mixed model offers: effects, predictions, the bootstrap and plots."""

import functools
import os
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from _modelkit.arguments import check_choice
from _modelkit.design.collinearity import Aliases
from _modelkit.design.frame import Frame
from _modelkit.design.inherited import check_keywords
from _modelkit.design.matrix import Design
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import resample
from _modelkit.results.summary import Report
from hetglmm.design.matrices import Column, Matrices
from hetglmm.design.model import RESIDUAL_SD, MixedModel
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.inference import bootstrap, intervals
from hetglmm.inference.containment import Containment
from hetglmm.inference.degrees_of_freedom import StudentResults
from hetglmm.inference.prediction import KINDS, Effects, Rows, fitted_rows, predict_rows, read_rows
from hetglmm.inference.resamples import SCHEMES, check_scheme
from hetglmm.results import summary as report
from hetglmm.results.inference import Inference
from hetglmm.results.presenting import Presenting

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MixedResults(Presenting, Inference, StudentResults):
    """A fitted mixed model.

    Attributes
    ----------
    scale : float
        The residual variance of a Gaussian model, the squared coefficient of variation of a gamma
        one, and otherwise 1.
    pairs : pandas.DataFrame or None
        The pairs of a ``tsp`` term with their screening scores, best first.
    selection_frequency, gene_frequency : pandas.Series or None
        After `bootstrap` of a fit that screens or selects, the share of subsamples that selected
        each variable, and some pair with each gene.
    selections : pandas.DataFrame or None
        What each of those subsamples selected.
    bootstrap_df : pandas.Series
        After `bootstrap`, the degrees of freedom of each parameter's test and interval.
    """

    _package = "hetglmm"
    model: MixedModel
    selections: pd.DataFrame | None = None
    selection_frequency: pd.Series | None = None
    gene_frequency: pd.Series | None = None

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
        self.pairs = model.pairs
        super().__init__(
            model,
            params,
            covariance,
            nobs=model.matrices.nobs,
            df_model=int(np.count_nonzero(effects.beta)) - model.k_constant,
            scale=model.family.scale(effects.extras),
            **facts,
        )
        if cause := self._failure():
            kind = PerfectSeparationWarning if separating else ConvergenceWarning
            warnings.warn(cause, kind, stacklevel=4)

    def initialize(self, model: MixedModel, params: Floats | pd.Series, **kwargs: Any) -> None:
        """statsmodels' hook. Labels cost a tenth of a small fit, so they wait until needed."""
        self.model, self.k_constant, self._values = model, model.k_constant, np.array(params)

    @functools.cached_property
    def params(self) -> pd.Series:
        """The fixed effects, the parameters of the covariance, and any dispersion."""
        return pd.Series(self._values, self.model.param_names, copy=True)

    @functools.cached_property
    def fe_params(self) -> pd.Series:
        """The fixed effects, on the data's own scale."""
        return pd.Series(self._effects.beta, self.model.matrices.fixed.names, copy=True)

    @property
    def bse_fe(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        return self.bse.iloc[: len(self.fe_params)]

    @property
    def is_singular(self) -> bool:
        """Whether the random effects' covariance lies on its boundary."""
        raise NotImplementedError

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, for each grouping factor."""
        names, tables = self.model.matrices.random.names, {}
        for grouping, own in zip(self.model.groupings, self._effects.by_factor(), strict=True):
            labels = names[own.columns]
            tables[grouping.name] = pd.DataFrame(own.loadings @ own.loadings.T, labels, labels)
        return tables

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Each group's deviations from the fixed effects: their conditional modes."""
        return self._effects_of([grouping.name for grouping in self.model.groupings])

    @property
    def _labelled_factors(self) -> list[str]:
        """The factors whose groups are known. A saved file may leave some out."""
        return [grouping.name for grouping in self.model.groupings if grouping.is_known]

    def _effects_of(self, factors: list[str]) -> dict[str, pd.DataFrame]:
        names = self.model.matrices.random.names
        return {
            grouping.name: pd.DataFrame(own.modes, grouping.levels, names[own.columns], copy=True)
            for grouping, own in zip(self.model.groupings, self._effects.by_factor(), strict=True)
            if grouping.name in factors
        }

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
        **unknown: Any,
    ) -> pd.Series:
        """Predict each row by itself.

        An incomplete row gets NaN. So does one that the fitted rows do not determine, such as an
        empty cell of an interaction, and a warning says why.

        Parameters
        ----------
        exog : table or array, optional
            New rows, which need only the variables in use. The default is the fitted rows.
        which : {"mean", "marginal", "fixed", "linear"}
            "mean" uses a known group's effects, and averages over the effects for a new group
            or if there is no group column, factor by factor. "marginal" always averages. "fixed"
            sets the effects to zero. "linear" is the linear predictor, with a known group's.
        groups, exog_re, offset : array_like, optional
            For a model built from arrays.
        """
        check_keywords("predict", unknown)
        frame, rows = self._rows(exog, which, groups=groups, exog_re=exog_re, offset=offset)
        values = predict_rows(self.model.family, self._effects, rows, which)
        if frame is None:
            return pd.Series(values, index=self.model.data.row_labels, name=which)
        return frame.spread(values, which)

    def bootstrap(
        self,
        n: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        *,
        method: str = "parametric",
        progress: bool | None = None,
    ) -> Self:
        """New results whose errors and intervals come from refitting resamples.

        Screening and tuning are repeated in each. Intervals are Student's, on the degrees of
        freedom in `bootstrap_df`, which are few for an effect that varies between few groups.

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
            so its errors hold for these groups only. With nested factors, those two take the
            outermost and the innermost groups. Crossed factors need "parametric".
        progress : bool, optional
        """
        check_choice("method", method, SCHEMES)
        if not self.converged:
            raise ValueError("The fit did not converge, so there is no estimate to resample.")
        check_scheme(method, self.model)
        effects, mean = self._effects, self.fittedvalues.to_numpy()
        if self._selects and self.model.grouping and not self._is_diffuse:
            effects = intervals.with_dropped_slopes(self.model.matrices, effects, mean)
        refit = bootstrap.Refit(self.model, effects, self._refit, method, self._selects)
        done = resample(refit, n, rng=rng, n_jobs=n_jobs, progress=progress, prefer="processes")
        table = pd.DataFrame([r.values for r in done.replicates.values()], list(done.replicates))
        table = table.reindex(columns=self.params.index.union(table.columns, sort=False))
        resampled = self._with_replicates(table.fillna(0.0), done.failures, f"{method} bootstrap")
        resampled._allow_for_groups(effects, mean, len(table), across=method != "within")
        if choices := {i: r.chosen for i, r in done.replicates.items() if r.chosen is not None}:
            resampled._count_selections(choices)
        return resampled

    def summary(self, alpha: float = 0.05) -> Report:
        """The fixed and random effects, and what is doubtful about them."""
        return report.glmm_summary(self, alpha)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        rows: bool = False,
        group_effects: bool = False,
        remove_data: bool | None = None,
    ) -> None:
        """Write a file of plain data, which `hetglmm.load` opens in this and every later release.

        A failure leaves any earlier file at `path` whole.

        Parameters
        ----------
        path : str or pathlib.Path
        rows : bool
            Keep the patients' rows too, for resampling, residuals and plots of the data. Rows name
            their groups, so this keeps the groups' effects as well.
        group_effects : bool
            Keep the groups' labels and effects. Without them the loaded fit treats every group as
            new. If the groups are patients, they tell each one's identifier and mean response.
        remove_data : bool, optional
            statsmodels' name for the opposite of `rows`. Only `rows=True` keeps them.
        """
        self._check_removal(rows, remove_data)
        self._saving().write(self, path, rows, group_effects)

    def plot_effects(self, ax: Any = None) -> "Figure":
        """Each fixed effect with any 95% interval, and the groups' shrunken effects."""
        from hetglmm.plots.effects import effects

        return effects(self, ax)

    def _rows(self, exog: Any, which: str, **given: Any) -> tuple[Frame | None, Rows]:
        """The rows that `predict`'s arguments describe. The fitted ones have no frame."""
        check_choice("which", which, KINDS)
        arrays = {name: value for name, value in given.items() if value is not None}
        if exog is not None:
            in_use = self._in_model, np.count_nonzero(self._effects.loadings, axis=1) > 0
            return read_rows(self.model, exog, which, arrays, *in_use)
        if arrays:
            raise ValueError(f"{next(iter(arrays))}= describes new rows, so give exog too.")
        return None, fitted_rows(self.model.matrices)

    @property
    def _selects(self) -> bool:
        """Whether the response had a say in which columns are in the model."""
        return self.model.unscreened.screens

    @property
    def _is_diffuse(self) -> bool:
        """Whether many effects are shrunk together, so that none stands for itself."""
        return False

    def _failure(self) -> str | None:
        """What makes the estimates unusable, if that is known."""
        return report.separation_note(self._separating) if self._separating else None

    def _term_columns(self) -> dict[str, list[str]]:
        terms: dict[str, list[str]] = {}
        shown = set(self._shown)
        for column in self.model.matrices.fixed.about:
            if column.name in shown:
                terms.setdefault(column.term, []).append(column.name)
        return terms

    def _designs(self) -> dict[str, Design]:
        recipe = self.model.recipe
        return {"": recipe.designs[-1]} if isinstance(recipe, FormulaRecipe) else {}

    def _aliases(self) -> list[Aliases]:
        return [own.aliases for own in self.model.redundant if own.columns[-1].bar < 0]

    def _left_out_terms(self) -> dict[str, str]:
        lost = (c for own in self.model.redundant for c in own.columns[len(own.aliases.kept) :])
        return {column.name: column.term for column in lost if column.bar < 0}

    @property
    def _spreads_among_params(self) -> Bools:
        return np.arange(len(self.params)) >= len(self._effects.beta)

    @functools.cached_property
    def _untested(self) -> Bools:
        untested = self._spreads_among_params
        if self._selects:
            untested[: len(self._effects.beta)] = self.replicates is None or self._beyond_bootstrap
        return untested

    @property
    def _beyond_bootstrap(self) -> Bools:
        """The fixed effects that not even resampling can test.

        A resample takes a pair's estimate for the truth, and so cannot tell that it was luck.
        """
        is_pair = np.array([c.pair is not None for c in self.model.matrices.fixed.about], bool)
        return is_pair & self.model.unscreened.screens

    def _coefficient_names(self) -> list[str]:
        return list(self.fe_params.index)

    def _with_replicates(
        self, replicates: pd.DataFrame, failures: dict[str, int], cov_type: str
    ) -> Self:
        resampled = super()._with_replicates(replicates, failures, cov_type)
        resampled.selections = resampled.selection_frequency = resampled.gene_frequency = None
        if self._selects:
            # About the estimate: an effect that resamples seldom find has a small spread about 0.
            misses = (replicates[self.params.index] - self.params).to_numpy()
            kept = np.where(self.params != 0, 1.0, np.nan)
            resampled._covariance = misses.T @ misses / len(misses) * np.outer(kept, kept)
        return resampled

    def _allow_for_groups(
        self, drawn: Effects, mean: Floats, n_resamples: int, across: bool
    ) -> None:
        """Set the degrees of freedom, which the groups limit if the errors are `across` them."""
        model, effects, matrices = self.model, self._effects, self.model.matrices
        df, p = pd.Series(n_resamples - 1.0, self.params.index), len(effects.beta)
        sds = np.linalg.norm(effects.loadings, axis=1)
        noise = intervals.group_noise(matrices, mean, effects)
        limit = np.full(len(df), np.inf)
        contained = self._contained(drawn, mean) if across else Containment.of_each(limit[:p])
        self._bootstrap_containment = contained
        if across:
            fitted = np.flatnonzero(self._in_model)
            limit[fitted] = contained.each_df(1.0 * (fitted[:, None] == np.arange(p)))
            for grouping, share in zip(model.groupings, drawn.by_factor(), strict=True):
                is_its_own = df.index.str.endswith(f" | {grouping.name})")
                limit[is_its_own] = len(share.modes) - 1
            df = df.clip(upper=limit)
        self._spreads = {RESIDUAL_SD: intervals.Spread(np.sqrt(self.scale))}
        for k, (own, share) in enumerate(zip(matrices.by_factor(), drawn.by_factor(), strict=True)):
            n_groups = len(share.modes) if across else np.inf
            names = [] if self._is_diffuse else own.random.names
            for j, name in enumerate(names, start=share.columns.start):
                label = model._label("sd", name, factor=k)
                self._spreads[label] = intervals.Spread(
                    self.params.get(label, sds[j]), noise[j], n_groups, model.reml
                )
        self.bootstrap_df = df

    def _contained(self, effects: Effects, mean: Floats) -> Containment:
        return Containment.of_columns(self.model.matrices, effects, mean, self._in_model)

    def _count_selections(self, choices: dict[int, list[Column]]) -> None:
        fixed = self.model.matrices.fixed
        self.selections = bootstrap.selections(choices, fixed)
        frequency = self.selections.mean()
        self.selection_frequency = frequency.sort_values(ascending=False, kind="stable")
        if self.pairs is not None:
            self.gene_frequency = bootstrap.gene_frequency(list(choices.values()), fixed)

    def _bootstrap_limits(self, replicates: pd.DataFrame, alpha: float) -> pd.DataFrame:
        limits = self._student_limits(alpha).reindex(replicates.columns)
        extras = self.params.index[len(self.params) - len(self.model.family.extras) :]
        for last in extras.intersection(limits.index):
            reach = special.stdtrit(self.bootstrap_df[last], alpha / 2) * self.bse[last]
            limits.loc[last] = max(self.params[last] + reach, 0.0), self.params[last] - reach
        for name in replicates.columns.intersection(list(self._spreads)):
            limits.loc[name] = self._spreads[name].limits(replicates[name].to_numpy(), alpha)
        return limits

    def _refit(self, matrices: Matrices) -> pd.Series:
        """One replicate, or `ResampleFailed`."""
        raise NotImplementedError

    def _replicate(self, matrices: Matrices, params: Floats, loadings: Floats) -> pd.Series:
        """`params` by name, and the standard deviation of each effect that has none among them."""
        values = dict(zip(self.model._parameter_names(matrices), params, strict=True))
        for column, sd in zip(matrices.random.about, np.linalg.norm(loadings, axis=1), strict=True):
            values.setdefault(self.model._label("sd", column.name, factor=column.factor), sd)
        return pd.Series(values)
