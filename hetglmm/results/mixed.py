"""What every fitted mixed model offers: effects, predictions, the bootstrap and plots."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from _modelkit.design.inherited import NotOffered, check_keywords
from _modelkit.design.table import caller_scope
from _modelkit.results.base import Results, check_removal, restore
from _modelkit.results.intervals import Prediction
from _modelkit.results.means import MarginalMeans
from _modelkit.results.summary import Report
from _modelkit.saving.archive import FilePath
from hetglmm import saving
from hetglmm.design.model import MixedModel
from hetglmm.design.survival import refuse_survival_settings
from hetglmm.inference import components, posterior
from hetglmm.inference.bootstrap import bootstrap
from hetglmm.inference.curves import Query, baseline_survival
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction_errors import prediction
from hetglmm.inference.proportionality import check_ph
from hetglmm.inference.resamples import simulate
from hetglmm.inference.residuals import deviance_residuals, pearson_residuals, raw_residuals
from hetglmm.replication.heterogeneity import Heterogeneity, heterogeneity
from hetglmm.results.checks import ResidualCheck, check_residuals
from hetglmm.results.means import marginal_means
from hetglmm.results.repeated import refuse_own_estimates
from hetglmm.results.summary import summarise
from hetglmm.results.tabulating import tabulate
from hetglmm.results.updating import UNCHANGED, updated_model
from hetglmm.signature import Signature, signature

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def load(
    path: FilePath, *, functions: Mapping[str, Any] | None = None, trusted: Iterable[str] = ()
) -> "MixedResults":
    """Open results that `save` wrote, in this release or any earlier one.

    Parameters
    ----------
    path : str or pathlib.Path
    functions : dict, optional
        Your own functions that the formula used, by name. The file holds no code.
    trusted : list of str
        Terms of the formula that may run although they use more than the known functions.

    Returns
    -------
    GLMMResults or PenalizedGLMMResults
    """
    return restore(saving.FILES.load(path, functions, trusted))


class MixedResults(Results):
    """A fitted mixed model. Each plot draws on `ax` if given, and returns the figure.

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

    model: MixedModel
    record: MixedFit
    load = staticmethod(load)
    _tabulate = staticmethod(tabulate)
    _without_rows = staticmethod(saving.without_rows)

    def __init__(self, model: MixedModel, record: MixedFit) -> None:
        super().__init__(model, record)
        self.pairs = copy.copy(record.spec.pairs)
        self.selections = self.selection_frequency = self.gene_frequency = None
        if (own := record.estimates.resampling) is not None:
            self.bootstrap_df, self.selections = own.df.copy(), copy.copy(own.selections)
            self.selection_frequency = copy.copy(own.selection_frequency)
            self.gene_frequency = copy.copy(own.gene_frequency)

    @property
    def fe_params(self) -> pd.Series:
        """The fixed effects, on the data's own scale."""
        return self.record.fe_params.copy()

    @property
    def bse_fe(self) -> pd.Series:
        """The standard errors of the fixed effects."""
        return self.bse.iloc[: len(self.fe_params)]

    @property
    def df(self) -> pd.Series:
        """The degrees of freedom of each parameter's test and interval; infinite for a z test.

        For the fixed effects of a linear `GLMM` they are Satterthwaite's, or Kenward and Roger's
        after ``fit(df="kenward-roger")``. In other families, an
        effect that is learned from the groups has their number less that of such effects, and
        where σ is estimated the others have the rows that are left. After `bootstrap` they are
        `bootstrap_df`.
        """
        return pd.Series(self.record.each_df, self.params.index, copy=True)

    @property
    def is_singular(self) -> bool:
        """Whether a variance is zero, or a correlation ±1.

        Under a penalty only the random intercept counts, and not the slopes that it dropped.
        """
        return self.record.estimates.is_singular

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, for each grouping factor."""
        spec, tables = self.record.spec, {}
        for grouping, own in zip(spec.groupings, self.record.effects.by_factor(), strict=True):
            labels = spec.random_names[own.columns]
            tables[grouping.name] = pd.DataFrame(own.loadings @ own.loadings.T, labels, labels)
        return tables

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Each group's deviations from the fixed effects: their conditional modes."""
        return self.record.random_effects

    @property
    def random_effects_cov(self) -> dict[str, pd.DataFrame]:
        """The covariance of each group's effects given the data and parameters: lme4's condVar.

        ``random_effects_cov[factor].loc[level]`` is one group's matrix.
        """
        return posterior.covariance_tables(self.record.spec, self.record.posterior())

    @property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of `random_effects_cov`, shaped like `random_effects`."""
        return posterior.error_tables(self.record.spec, self.record.posterior())

    @property
    def fittedvalues(self) -> Any:
        """`predict` of the fitted rows. In a Cox model, each row's expected events."""
        return self.record.predict()

    @property
    def resid(self) -> pd.Series:
        """The response (a proportion, for counts of successes) minus `fittedvalues`.

        In a Cox model these are the martingale residuals. An ordinal response counts as the
        number of its level.
        """
        return self._residuals(raw_residuals)

    @property
    def resid_pearson(self) -> pd.Series:
        """`resid` over the root of the variance function, with the weights but without one σ."""
        return self._residuals(pearson_residuals)

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed root of each row's deviance, with the weights but without one σ."""
        return self._residuals(deviance_residuals)

    def _residuals(self, kind: Callable[..., Any]) -> pd.Series:
        fit = self.record
        return pd.Series(kind(fit.matrices, fit.as_glmm[1], fit.effects.extras), fit.index)

    @property
    def icc(self) -> pd.Series:
        """Each factor's share of the variance that the fixed effects leave, on the link's scale.

        Their sum is the adjusted intraclass correlation. Random slopes count by their mean
        variance over the rows.
        """
        return self.record.shares.icc.copy()

    @property
    def r_squared(self) -> pd.Series:
        """Nakagawa's R²: `marginal` for the fixed effects, and `conditional` for all effects."""
        return self.record.shares.r_squared.copy()

    def variance_components(self, alpha: float = 0.05) -> pd.DataFrame:
        """The standard deviations and correlations of the random effects, and any dispersion.

        After `bootstrap`, `ci_lower` and `ci_upper` stand beside each `estimate`.
        """
        return components.variance_components(self.record, alpha)

    def predict(
        self,
        exog: Any = None,
        which: str | None = None,
        *,
        times: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        offset: Any = None,
        strata: Any = None,
        zero_inflation: Any = None,
        dispersion: Any = None,
        **unknown: Any,
    ) -> Any:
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

            An ordinal response has the probability of each level. A zero-inflated mean counts the
            extra zeros. "zero_inflation" is their probability, and "dispersion" that of each row.

            A Cox model's default is "linear", the log relative hazard. "survival" stands for
            "mean", and "cumhaz" is minus its log. Those, "marginal" and "fixed" are curves.
        times : array_like, optional
            For curves. The default is up to 100 event times, within the follow-up of every row's
            stratum.
        groups, exog_re, offset, strata, zero_inflation, dispersion : array_like, optional
            For a model built from arrays.

        Returns
        -------
        pandas.Series, or a DataFrame of rows by times or by ordinal levels
        """
        check_keywords("predict", unknown)
        arrays = {"groups": groups, "exog_re": exog_re, "offset": offset}
        sides = {"zero_inflation": zero_inflation, "dispersion": dispersion}
        if query := self._query(exog, which, times, strata, arrays):
            return query.predict()
        return self.record.predict(exog, "mean" if which is None else which, **arrays, **sides)

    def _query(
        self, exog: Any, which: str | None, times: Any, strata: Any, arrays: dict[str, Any]
    ) -> Query | None:
        if self.record.spec.survival is None:
            refuse_survival_settings(times=times, strata=strata)
            return None
        which = "linear" if which is None else which
        return Query.of(self.record, exog, which, times, strata, **arrays)

    def get_prediction(
        self,
        exog: Any = None,
        which: str | None = None,
        *,
        times: Any = None,
        weights: Any = None,
        visits: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        offset: Any = None,
        strata: Any = None,
        zero_inflation: Any = None,
        dispersion: Any = None,
    ) -> Prediction:
        """`predict` with errors and intervals, which `summary_frame()` gives as a table.

        The intervals of "marginal" and "fixed" hold only the errors of the parameters and of any
        baseline hazard. The others are for the row's own group, so a new group's also hold all the
        variation between groups. A linear model adds prediction intervals for a response, except
        to "fixed".

        Parameters
        ----------
        exog, which, times, groups, exog_re, offset, strata, zero_inflation, dispersion
            As for `predict`.
        weights : float or array_like, optional
            The prior weight of each row, for prediction intervals. By default 1 for new rows.
        visits : array_like, optional
            Likewise each row's visit, in a model built from arrays whose visits differ in variance.
        """
        arrays = {"groups": groups, "exog_re": exog_re, "offset": offset}
        sides = {"zero_inflation": zero_inflation, "dispersion": dispersion}
        if query := self._query(exog, which, times, strata, arrays):
            if weights is not None:
                raise ValueError("weights= is for the prediction intervals of a linear model.")
            return query.prediction()
        return prediction(
            self.record,
            exog,
            "mean" if which is None else which,
            weights,
            visits,
            **arrays,
            **sides,
        )

    def marginal_means(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        which: str = "response",
        *,
        at: Mapping[str, Any] | None = None,
    ) -> MarginalMeans:
        """The means of emmeans: other factors averaged equally, and covariates at their means.

        The random effects are at zero. Errors and degrees of freedom are those of `t_test`.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data, such as the treatment, whose levels are compared.
        by : str or list of str, optional
            Columns within whose levels they are compared, such as the visit.
        which : {"response", "linear"}
            "response" undoes the link, and a log or a root of the response. It gives an ordinal
            response the probability of each level, and counts any extra zeros. On the "linear"
            scale of a logit model, ``contrasts(ratio=True)`` are odds ratios.
        at : dict, optional
            A value or a list of them for some columns, in place of their mean or all their levels.

        Returns
        -------
        MarginalMeans
            With `summary_frame`, `contrasts` and `plot`.
        """
        return MarginalMeans(marginal_means(self.record, variables, by, which, at or {}))

    def check_residuals(self, n: int = 250, rng: Any = 0) -> ResidualCheck:
        """Simulated quantile residuals, with tests of dispersion and of zeros, and a plot.

        Parameters
        ----------
        n : int
            The number of data sets to draw from the fit.
        rng : int or numpy.random.Generator
            A real fault stays when the seed changes.
        """
        return check_residuals(self.record, n, np.random.default_rng(rng))

    @property
    def baseline_survival(self) -> pd.Series | pd.DataFrame:
        """A Cox model's, at each event time, where every predictor and random effect is 0.

        With strata, it has a column for each, which is NaN beyond that one's follow-up.
        """
        if self.record.spec.survival is None:
            raise NotOffered("Only a Cox model, of Surv(time, event), has a baseline survival.")
        return baseline_survival(self.record)

    def check_ph(self) -> pd.DataFrame:
        """Test a Cox model's hazard ratios for a drift in time, as ``cox.zph`` does.

        The test allows for the random effects, which alone make ratios fade in the population.

        Returns
        -------
        pandas.DataFrame
            `chi2`, `df` and `pvalue` for each term, and for all in `GLOBAL`. A small `pvalue` means
            that the ratio changes: try ``strata()``, or start-stop rows with a term for each
            period. A ridge or a vote is tested as one score.
        """
        return check_ph(self.record)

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
        record = bootstrap(self.record, n, method, rng=rng, n_jobs=n_jobs, progress=progress)
        return type(self)(self.model, record)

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
            A Cox model gives `time`, `event` and any `start`, for one data set below another.
        """
        return simulate(self.record, n, np.random.default_rng(rng), conditional)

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
        asked = self.record.estimates.settings
        settings = {name: changes.pop(name, value) for name, value in asked.items()}
        return updated_model(self.model, formula, genes, scope, changes).fit(**settings)

    def summary(self, alpha: float = 0.05) -> Report:
        """The fixed and random effects, and what is doubtful about them."""
        return summarise(self.record, alpha)

    def save(
        self,
        path: FilePath,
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
        check_removal(rows, remove_data)
        saving.FILES.save(path, saving.describe(self.record, rows, group_effects))

    def signature(self, group: Any = None) -> Signature:
        """The fit as a table from which one sample can be scored by hand, as `predict` would.

        Parameters
        ----------
        group : label, optional
            A group of the fit, whose own effects are then given. The default is a new group.

        Returns
        -------
        pandas.DataFrame
            A row for each column in use: the genes `first` and `second` of a pair, the `effect`,
            its error `se`, and its `sd` between groups. The intercept's `sd` holds where each
            column is at its `centre`. Correlated slopes add `corr(...)` columns. The steps are in
            the attribute `rule`, and print below the table. For a Cox model they give the log
            relative hazard, and a new group has no intercept.
        """
        return signature(self.record, group)

    def heterogeneity(
        self,
        term: str | tuple[str, str],
        *,
        factor: str | None = None,
        adjust: str | bool = "auto",
        method: str = "auto",
        alpha: float = 0.05,
    ) -> Heterogeneity:
        """Each study's own estimate of one effect, unshrunken, and their meta-analysis.

        Parameters
        ----------
        term : str or (str, str)
            A column of the model, selected or not, or a pair of its genes in either order.
        factor : str, optional
            The grouping factor to compare. With several, the default is the one by which the
            term has a random slope.
        adjust : {"auto", "terms", "scores", "none"} or bool
            "terms" refits the model's other terms in each study. "scores" stands two summaries
            of them in their place. "auto" takes "terms" in each study that is large enough.
            "none", or False, gives unadjusted estimates.
        method : {"auto", "knha"}
            "knha" is metafor's ``rma(estimate, sei=std_err, test="knha")``. "auto" departs from
            it where its intervals would fall short of their level: with few or small studies.
        alpha : float
        """
        refuse_own_estimates(self.record)
        return heterogeneity(self.record, term, factor, adjust, method, alpha)

    def plot_survival(
        self,
        exog: Any = None,
        which: str = "survival",
        *,
        alpha: float = 0.05,
        ax: "Axes | None" = None,
        **arrays: Any,
    ) -> "Figure":
        """A Cox model's curves for a few patients, with the pointwise bands of `get_prediction`.

        Parameters
        ----------
        exog : table or array, optional
            Up to 12 patients, labelled by the index if it is text, and otherwise by their values.
            By default, the fitted patients at the 10th, 50th and 90th percentiles of risk.
        which : {"survival", "marginal", "fixed", "cumhaz"}
        alpha : float
            One minus the coverage of the bands.
        ax : matplotlib.axes.Axes, optional
        **arrays
            `groups`, `exog_re`, `offset` and `strata`, for a model built from arrays.
        """
        from hetglmm.plots.curves import curves

        return curves(self.record, exog, which, alpha, ax, arrays)

    def plot_effects(self, ax: Any = None) -> "Figure":
        """Each fixed effect with any 95% interval, and the groups' shrunken effects."""
        from hetglmm.plots.effects import effects

        return effects(self.record, ax)

    def plot_forest(
        self,
        term: str | tuple[str, str],
        ax: "Axes | None" = None,
        *,
        factor: str | None = None,
        adjust: str | bool = "auto",
        method: str = "auto",
        alpha: float = 0.05,
    ) -> "Figure":
        """The forest plot of `heterogeneity`, which explains the arguments."""
        return self.heterogeneity(
            term, factor=factor, adjust=adjust, method=method, alpha=alpha
        ).plot(ax)

    def plot_stability(self, ax: Any = None, *, top: int = 25) -> "Figure":
        """After `bootstrap`, how often subsamples selected each variable, and each gene.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or a list of two, optional
            They get the variables, then the genes.
        top : int
            How many of the most frequent to draw. Those of the fit are added, up to as many again.
        """
        from hetglmm.plots.stability import stability

        return stability(self.record, ax, top)

    def plot_pairs(self, ax: "Axes | None" = None, *, screened: bool = False) -> "Figure":
        """A heat map of the selected gene pairs by sample, under tracks of study and outcome.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        screened : bool
            Show all screened pairs, best first, and not only those with an effect.
        """
        from hetglmm.plots import heatmaps

        return heatmaps.pairs(self.record, screened, ax)

    def plot_effects_by_group(
        self, ax: "Axes | None" = None, *, factor: str | None = None, own: bool = False
    ) -> "Figure":
        """A heat map of the effects that the fit predicts for each group, beside their mean.

        An effect that the fit takes as equal in all groups is marked so, and has only its mean.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        factor : str, optional
            The default is the first grouping factor.
        own : bool
            Show each group's own estimate of every effect instead, as `heterogeneity` gives it.
        """
        from hetglmm.plots import heatmaps

        if own:
            refuse_own_estimates(self.record)
        return heatmaps.effects_by_group(self.record, factor, own, ax)

    def plot_random_effects(
        self, ax: "Axes | None" = None, *, factor: str | None = None
    ) -> "Figure":
        """Each group's deviations, with 95% intervals given the fitted parameters.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        factor : str, optional
            The default is every grouping factor, or on a given `ax` the first that varies.
        """
        from hetglmm.plots import spread

        return spread.random_effects(self.record, factor, ax)

    def plot_diagnostics(self, ax: Any = None, *, rng: Any = 0) -> "Figure":
        """Residuals against the fit, their normality and spread, and the random effects' normality.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or a list of up to four, optional
            They get the panels in that order.
        rng : int or numpy.random.Generator
            Counts and binary responses get randomised quantile residuals, which are normal if the
            model holds. A real pattern stays when the seed changes.
        """
        from hetglmm.plots.diagnostics import diagnostics

        return diagnostics(self.record, ax, np.random.default_rng(rng))

    def plot_heterogeneity(
        self, ax: "Axes | None" = None, *, factor: str | None = None
    ) -> "Figure":
        """Each effect with its fitted SD between groups, and the range of 95% of groups' effects.

        An effect that the fit takes as equal in all groups is marked so, and has no SD.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        factor : str, optional
            The default is the first grouping factor.
        """
        from hetglmm.plots import spread

        return spread.heterogeneity(self.record, factor, ax)
