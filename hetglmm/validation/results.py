"""`StudyValidation`: the scores of held-out studies, with their intervals, summary and plots."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.results.summary import Report
from hetglmm.validation import recurrence
from hetglmm.validation.comparators import NULL
from hetglmm.validation.held_out import HeldOutStudies
from hetglmm.validation.summary import sides, summarise

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    predictions : pandas.DataFrame
        For each row used: its `study`, the `observed` response, and each method's probability or
        mean from the fit that left that study out.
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

        The judge is the Brier score, the deviance or the mean squared error.
        """
        differences = self.differences(NULL, alpha, new_studies=new_studies)
        return sides(self, differences)["better"].rename(None)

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
        """Box plots of the held-out absolute errors, by study and method."""
        from hetglmm.validation.plots import held_out_errors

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

        score = self.scoring.overall if score is None else score
        check_choice("score", score, self.scoring.scores)
        others = [method for method in self.methods if method != reference]
        shown = self._chosen(methods, others[:1] + [NULL] * (reference is None), others)
        return score_forest(self, score, shown, reference, alpha, ax)

    def plot_roc(
        self, ax: Any = None, *, methods: str | Iterable[str] | None = None, alpha: float = 0.05
    ) -> "Figure":
        """The ROC curve of each held-out study, and their average, whose area is the mean AUC.

        The default is the first method. Of several `methods`, only the averages are drawn.
        """
        from hetglmm.validation.plots import roc_curves

        self.require_binary("plot_roc")
        shown = self._chosen(methods, self.methods[:1], self.methods)
        return roc_curves(self, shown, alpha, ax)

    def plot_calibration(
        self, ax: Any = None, *, method: str | None = None, alpha: float = 0.05
    ) -> "Figure":
        """Observed against predicted in each held-out study, by default for the first method."""
        from hetglmm.validation.plots import calibration_curves

        method = self.methods[0] if method is None else method
        check_choice("method", method, self.methods)
        return calibration_curves(self, method, alpha, ax)

    @staticmethod
    def _chosen(methods: Any, default: list[str], known: list[str]) -> list[str]:
        names = default if methods is None else [methods] if isinstance(methods, str) else methods
        names = list(dict.fromkeys(names))
        for name in names or [""]:
            check_choice("methods", name, known)
        return names
