"""The methods that turn a fitted mixed model into a rule, evidence of replication, and figures."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hetglmm.replication.heterogeneity import Heterogeneity, heterogeneity, own_estimates
from hetglmm.signature import Signature, signature

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Presenting:
    """A part of every fit's results. Each plot draws on `ax` if given, and returns the figure."""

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
            the attribute `rule`, and print below the table.
        """
        return signature(self, group)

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
        return heterogeneity(self, term, factor, adjust, method, alpha)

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
        return heterogeneity(self, term, factor, adjust, method, alpha).plot(ax)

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

        return stability(self, ax, top)

    def plot_pairs(self, ax: "Axes | None" = None, *, screened: bool = False) -> "Figure":
        """A heat map of the selected gene pairs by sample, under tracks for study and outcome.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        screened : bool
            Show all screened pairs, best first, and not only those with an effect.
        """
        from hetglmm.plots import heatmaps

        return heatmaps.pairs(self, screened, ax)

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
        from hetglmm.plots import common, heatmaps

        factor = common.grouping_factor(self, factor)
        estimates = own_estimates(self, common.shown_slopes(self), factor) if own else None
        return heatmaps.effects_by_group(self, factor, estimates, ax)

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

        return spread.random_effects(self, factor, ax)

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

        return diagnostics(self, ax, np.random.default_rng(rng))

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

        return spread.heterogeneity(self, factor, ax)


class PresentingPath:
    """A part of a penalized fit's results."""

    def plot_criterion(self, ax: "Axes | None" = None, *, criterion: str | None = None) -> "Figure":
        """The criterion over the penalties tried, less its lowest value, and the chosen point.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        criterion : str, optional
            A column of `path`. The default is the criterion that chose the fit.
        """
        from hetglmm.plots import heatmaps

        return heatmaps.criterion_surface(self, criterion, ax)
