"""`StudyValidation`: the scores of held-out studies, with their intervals, summary and plots."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.data.values import listing
from _modelkit.families import Ordinal
from _modelkit.results.summary import Report
from hetglmm.design.response import BINOMIAL
from hetglmm.validation import recurrence
from hetglmm.validation.comparators import NULL
from hetglmm.validation.held_out import HeldOutStudies, score_table
from hetglmm.validation.samples import MOST_RISK_GROUPS, chance_from
from hetglmm.validation.summary import sides, summarise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 24


class StudyValidation(HeldOutStudies):
    """What `leave_one_study_out` found.

    The methods that return tables give `estimate`, `ci_lower` and `ci_upper` by method and score.
    These are means over the `n_studies` in which the score is defined, and their intervals are for
    the mean in new studies like these. With ``new_studies=False`` they are for the mean in these
    very studies, and so are narrower. With ``by_study=True`` there is a row for each study instead,
    whose interval is for that fold's fit in patients like that study's.

    Attributes
    ----------
    scores : pandas.DataFrame
        By method and held-out study. Binomial: `brier`, `log_loss`, `auc` (NaN for a study with
        one outcome) and `median_error`, the median absolute error of the probability. Poisson:
        the mean `deviance`, `mae` and `correlation`. Gaussian: `mse`, `mae` and `correlation`.
        Survival: Harrell's `concordance`, and the censoring-weighted `brier` score at the
        `horizon`. Their means weight the studies by events and by size. Ordinal: the ranked
        probability score `rps`, `log_loss` (NaN for a study with a level that no other has), and
        the `concordance` of the predicted mean level.
    predictions : pandas.DataFrame
        For each row used: its `study`, the `observed` response, and each method's probability or
        mean from the fit that left that study out. For survival, these are of an event by the
        `horizon`, and `observed` is NaN for a patient who was censored before then. Ordinal levels
        count as 0, 1, and so on.
    probabilities : pandas.DataFrame or None
        For an ordinal response, the same rows by method and level.
    risk_scores : pandas.DataFrame or None
        For survival, the `study` and each method's log relative hazard, or your function's score.
    horizon : float or None
        For survival, unless the rows are start-stop.
    fits : pandas.DataFrame
        Indexed as `scores`: `n_selected`, the number of variables used (NaN for your own
        functions), and `converged`, which is also False if a term separates the outcomes.
    signatures : dict
        By held-out study, the `signature()` of the "glmm" fit without it. If that method was not
        run, those of "glmm_ridge", or else of "pooled".
    formula : str
    """

    def __repr__(self) -> str:
        return self.summary().as_text()

    def beats_null(self, alpha: float = 0.05, *, new_studies: bool = True) -> pd.Series:
        """For each method, whether its whole interval in `differences` favours it over "null".

        The judge is the Brier or ranked probability score, the deviance or the mean squared error.
        For a method that has no Brier score of survival, it is the concordance.
        """
        side = sides(self, self.differences(NULL, alpha, new_studies=new_studies))
        return side["better"].where(side["scored"], side["ranks"]).rename(None)

    def at_least(self, level: Any) -> "StudyValidation":
        """The same predictions of an ordinal response, for whether it is `level` or higher.

        Nothing is refitted. The result has all that a binary response has, such as `calibration`,
        `classification`, `plot_calibration` and `plot_roc`.
        """
        if not isinstance(self.family, Ordinal) or self.probabilities is None:
            raise ValueError(f"at_least needs an ordinal response, not a {self.family.name} one.")
        levels = list(self.family.levels)
        if level not in levels[1:]:
            raise ValueError(f"level must be one of {listing(levels[1:], 12)}, not {level!r}.")
        k, samples = levels.index(level), {}
        shown = {study: set(own.y[own.counts > 0] >= k) for study, own in self.samples.items()}
        for study, own in self.samples.items():
            elsewhere = set().union(*(seen for other, seen in shown.items() if other != study))
            samples[study] = own.at_least(k, shown[study] <= elsewhere)
        above = {name: chance_from(k, self.probabilities[name].to_numpy()) for name in self.methods}
        predictions = self.predictions.assign(observed=1.0 * (self.predictions["observed"] >= k))
        predictions[self.methods] = np.transpose(list(above.values()))
        return dataclasses.replace(
            self,
            scores=score_table(BINOMIAL, samples, self.scores.index),
            predictions=predictions,
            family=BINOMIAL,
            success=f"{self.probabilities.columns.names[1]} = {level} or higher",
            samples=samples,
            probabilities=None,
        )

    def recurrence(self, of: str = "variable") -> pd.DataFrame:
        """How often each variable, or each gene, is in the `signatures`.

        Parameters
        ----------
        of : {"variable", "gene"}
            A pair is a variable, and "pair" means the same.

        Returns
        -------
        pandas.DataFrame
            The number of `folds` and their `share`, commonest first. Then a column for each
            held-out study, with the variable's effect, or whether the gene is in some pair.
        """
        check_choice("of", of, ["variable", "pair", "gene"])
        if not self.signatures:
            raise ValueError("No method made a signature. Add 'glmm' to methods.")
        count = recurrence.gene_recurrence if of == "gene" else recurrence.variable_recurrence
        return count(self.signatures)

    def summary(self, alpha: float = 0.05, *, cutoff: float | None = None) -> Report:
        """The mean scores, and whether any method beats the base rate.

        With a `cutoff`, also sensitivity, specificity and the predictive values.
        """
        return summarise(self, alpha, cutoff)

    def plot(self, ax: Any = None) -> "Figure":
        """Box plots of the held-out absolute errors, by study and method.

        For survival, whose errors are censored, it is `plot_scores` for every method.
        """
        from hetglmm.validation.plots import held_out_errors

        if self.time_name is not None:
            return self.plot_scores(ax, methods=self.methods[:-1] or None)
        return held_out_errors(self, ax)

    def plot_scores(
        self,
        ax: Any = None,
        *,
        score: str | None = None,
        methods: str | Iterable[str] | None = None,
        reference: str | None = None,
        alpha: float = 0.05,
    ) -> "Figure":
        """A forest plot of one score: its interval in each held-out study, and for the mean.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        score : str, optional
            A column of `scores`, by default the first.
        methods : str or list of str, optional
            By default the first method and "null".
        reference : str, optional
            Show the differences from this method.
        alpha : float
        """
        from hetglmm.validation.plots import score_forest

        score = next(iter(self.scoring.scores)) if score is None else score
        check_choice("score", score, self.scoring.scores)
        others = [method for method in self.methods if method != reference]
        shown = self._chosen(methods, others[:1] + [NULL] * (reference is None), others)
        return score_forest(self, score, shown, reference, alpha, ax)

    def plot_roc(
        self, ax: Any = None, *, methods: str | Iterable[str] | None = None, alpha: float = 0.05
    ) -> "Figure":
        """The ROC curve of each held-out study, and their average, whose area is the mean AUC.

        The default is the first method. Of several `methods`, only the averages are drawn. For
        survival, the outcome is an event by the horizon, and studies count by their events.
        """
        from hetglmm.validation.plots import roc_curves

        self.require_horizon("plot_roc")
        if self.horizon is None:
            self.require_binary("plot_roc")
        shown = self._chosen(methods, self.methods[:1], self.methods)
        return roc_curves(self, shown, alpha, ax)

    def plot_calibration(
        self, ax: Any = None, *, method: str | None = None, alpha: float = 0.05
    ) -> "Figure":
        """Observed against predicted in each held-out study, by default for the first method."""
        from hetglmm.validation.plots import calibration_curves

        self.refuse_levels("plot_calibration")
        method = self.methods[0] if method is None else method
        check_choice("method", method, self.methods)
        return calibration_curves(self, method, alpha, ax)

    def plot_risk_groups(
        self,
        ax: Any = None,
        *,
        method: str | None = None,
        n_groups: int = 2,
        studies: Any = None,
        cuts: str | None = None,
    ) -> "Figure":
        """Kaplan–Meier curves by predicted risk in each held-out study, with numbers at risk.

        Each panel gives the hazard ratio of the highest group to the lowest, with its 95% interval.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            For one study.
        method : str, optional
            By default the first.
        n_groups : int
            From 2 to 6.
        studies : label or list of labels, optional
            By default all, which may be up to 24.
        cuts : {"training", "own"}, optional
            Whose quantiles of the risk score part the groups: the training studies', by default,
            or the held-out study's own. Your own functions have only the second.
        """
        from hetglmm.validation.risk_groups import risk_group_curves

        if self.time_name is None:
            raise ValueError("plot_risk_groups needs the response Surv(time, event).")
        method = self.methods[0] if method is None else method
        check_choice("method", method, self.methods)
        if n_groups not in range(2, MOST_RISK_GROUPS + 1):
            raise ValueError(f"n_groups must be from 2 to {MOST_RISK_GROUPS}, not {n_groups!r}.")
        named = studies if pd.api.types.is_list_like(studies) else [studies]
        named = list(self.samples if studies is None else named)
        if not named or any(study not in self.samples for study in named):
            raise ValueError(f"studies must be among {listing(self.samples)}, not {studies!r}.")
        if len(named) > (most := _MOST_PANELS if ax is None else 1):
            raise ValueError(f"There is room for {most} of {len(named)} studies. Use studies=.")
        has_cuts = self.samples[named[0]].survival.rankings[method].cuts is not None
        check_choice("cuts", cuts := cuts or ["own", "training"][has_cuts], ["training", "own"])
        if cuts == "training" and not has_cuts:
            raise ValueError(f"{method!r} does not score the training rows. Use cuts='own'.")
        shown = {study: self.samples[study] for study in named}
        return risk_group_curves(shown, method, int(n_groups), cuts == "own", self.time_name, ax)

    @staticmethod
    def _chosen(methods: Any, default: list[str], known: list[str]) -> list[str]:
        names = default if methods is None else [methods] if isinstance(methods, str) else methods
        names = list(dict.fromkeys(names))
        for name in names or [""]:
            check_choice("methods", name, known)
        return names
