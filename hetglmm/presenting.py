"""The methods that turn a fitted mixed model into a rule and into figures."""

from typing import TYPE_CHECKING, Any

import numpy as np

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

    def plot_effects_by_group(self, ax: "Axes | None" = None) -> "Figure":
        """A heat map of each group's own effects, beside their mean."""
        from hetglmm.plots import heatmaps

        return heatmaps.effects_by_group(self, ax)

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

    def plot_heterogeneity(self, ax: "Axes | None" = None) -> "Figure":
        """Each effect with its SD between groups, and the range of 95% of groups' effects."""
        from hetglmm.plots import spread

        return spread.heterogeneity(self, ax)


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
