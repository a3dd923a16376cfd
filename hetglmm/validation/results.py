"""`StudyValidation`: the scores of held-out studies, with their intervals, summary and plots."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha, check_choice
from _modelkit.families import Family
from _modelkit.results.summary import Report
from hetglmm.validation import calibration, curves, recurrence
from hetglmm.validation import summary as validation_report
from hetglmm.validation.comparators import NULL
from hetglmm.validation.estimates import Estimate, over_studies
from hetglmm.validation.scores import SCORINGS, HeldOut, Scoring

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ["estimate", "ci_lower", "ci_upper"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StudyValidation:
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

    scores: pd.DataFrame
    predictions: pd.DataFrame
    fits: pd.DataFrame
    signatures: dict[Any, Any]
    formula: str
    _family: Family
    _success: str | None
    _samples: dict[Any, HeldOut]
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        return self.summary().as_text()

    @property
    def methods(self) -> list[str]:
        """The labels of the methods, with "null" last."""
        return list(self.fits.index.unique("method"))

    def intervals(
        self, alpha: float = 0.05, *, by_study: bool = False, new_studies: bool = True
    ) -> pd.DataFrame:
        """Each score with its interval."""
        scores = self._scoring.scores

        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return {name: score.estimate(sample, method, alpha) for name, score in scores.items()}

        return self._table(
            measure, self.methods, alpha, by_study, new_studies, lambda name: scores[name].bounds
        )

    def differences(
        self,
        reference: str = NULL,
        alpha: float = 0.05,
        *,
        by_study: bool = False,
        new_studies: bool = True,
    ) -> pd.DataFrame:
        """Each method's scores less those of the method `reference`, paired by study and patient.

        The intervals are not adjusted for the number of comparisons.
        """
        check_choice("reference", reference, self.methods)
        scores, ranking = self._scoring.scores, self._scoring.ranking

        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return {n: s.difference(sample, method, reference, alpha) for n, s in scores.items()}

        def bounds(name: str) -> tuple[float, float]:
            least, most = scores[name].bounds
            if (own := self.scores[name][reference]).nunique() == 1 and name == ranking:
                return least - own.max(), most - own.max()
            return least - most, most - least

        others = [method for method in self.methods if method != reference]
        return self._table(measure, others, alpha, by_study, new_studies, bounds)

    def beats_null(self, alpha: float = 0.05, *, new_studies: bool = True) -> pd.Series:
        """For each method, whether its whole interval in `differences` favours it over "null".

        The judge is the Brier score, the deviance or the mean squared error.
        """
        differences = self.differences(NULL, alpha, new_studies=new_studies)
        return validation_report.sides(self, differences)["better"].rename(None)

    def classification(
        self,
        cutoff: float = 0.5,
        alpha: float = 0.05,
        *,
        by_study: bool = False,
        new_studies: bool = True,
    ) -> pd.DataFrame:
        """`sensitivity`, `specificity`, `ppv` and `npv`, if `cutoff` or more counts as positive.

        Choose the cut-off beforehand: one that is tuned on these predictions flatters them.
        """
        self._require_binary("classification")
        if not (isinstance(cutoff, int | float | np.number) and 0 <= cutoff <= 1):
            raise ValueError(f"cutoff must be a probability, from 0 to 1, not {cutoff!r}.")

        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return calibration.classification(sample, method, float(cutoff), alpha)

        return self._table(
            measure, self.methods, alpha, by_study, new_studies, lambda _: (0.0, 1.0)
        )

    def calibration(self, alpha: float = 0.05, *, by_study: bool = False) -> pd.DataFrame:
        """The calibration `intercept`, ideally 0, and `slope`, ideally 1, on the link's scale.

        A positive intercept means that the predictions are too low, and a slope under 1 that they
        are too extreme. The means weight the studies as a random-effects meta-analysis does.
        """
        return self._calibration(self.methods, alpha, by_study)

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
        return validation_report.summary(self, alpha, cutoff)

    def plot(self, ax: Any = None) -> "Figure":
        """Box plots of the held-out absolute errors, by study and method."""
        from hetglmm.plots.validation import held_out_errors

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
        from hetglmm.plots.validation import score_forest

        score = self._scoring.overall if score is None else score
        check_choice("score", score, self._scoring.scores)
        others = [method for method in self.methods if method != reference]
        shown = self._chosen(methods, others[:1] + [NULL] * (reference is None), others)
        return score_forest(self, score, shown, reference, alpha, ax)

    def plot_roc(
        self, ax: Any = None, *, methods: str | Iterable[str] | None = None, alpha: float = 0.05
    ) -> "Figure":
        """The ROC curve of each held-out study, and their average, whose area is the mean AUC.

        The default is the first method. Of several `methods`, only the averages are drawn.
        """
        from hetglmm.plots.validation_curves import roc_curves

        self._require_binary("plot_roc")
        shown = self._chosen(methods, self.methods[:1], self.methods)
        studies = self.scores["auc"].dropna().index.unique("study")
        if not len(studies):
            raise ValueError("No study has both outcomes, so none has a ROC curve.")
        points = {m: {k: curves.roc(self._samples[k], m) for k in studies} for m in shown}
        return roc_curves(self, points, alpha, ax)

    def plot_calibration(
        self, ax: Any = None, *, method: str | None = None, alpha: float = 0.05
    ) -> "Figure":
        """Observed against predicted in each held-out study, by default for the first method."""
        from hetglmm.plots.validation_curves import calibration_curves

        method = self.methods[0] if method is None else method
        check_choice("method", method, self.methods)
        check_alpha(alpha)
        is_binary = self._family.is_binomial
        points = {k: curves.binned(s, method, is_binary, alpha) for k, s in self._samples.items()}
        return calibration_curves(self, method, points, alpha, ax)

    @property
    def _scoring(self) -> Scoring:
        return SCORINGS[self._family]

    @staticmethod
    def _chosen(methods: Any, default: list[str], known: list[str]) -> list[str]:
        names = default if methods is None else [methods] if isinstance(methods, str) else methods
        names = list(dict.fromkeys(names))
        for name in names or [""]:
            check_choice("methods", name, known)
        return names

    def _require_binary(self, what: str) -> None:
        if not self._family.is_binomial:
            raise ValueError(
                f"{what} needs a binary response, but this one is {self._family.name}. Use "
                "intervals() and plot_calibration()."
            )

    def _calibration(self, methods: list[str], alpha: float, by_study: bool) -> pd.DataFrame:
        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return calibration.calibration(self._family, sample, method, alpha)

        # A study whose predictions hardly vary can have any slope, so precision has to count.
        return self._table(measure, methods, alpha, by_study, True, by_precision=True)

    def _table(
        self,
        measure: Callable[[HeldOut, str], Mapping[str, Estimate]],
        methods: list[str],
        alpha: float,
        by_study: bool,
        new_studies: bool,
        bounds: Callable[[str], tuple[float, float]] = lambda _: (-math.inf, math.inf),
        by_precision: bool = False,
    ) -> pd.DataFrame:
        check_alpha(alpha)
        rows: list[tuple] = []
        for method in methods:
            found = [measure(sample, method) for sample in self._samples.values()]
            for name in found[0]:
                each = [estimates[name] for estimates in found]
                if by_study:
                    for study, own in zip(self._samples, each, strict=True):
                        rows.append((method, name, study, *np.clip(own[:3], *bounds(name))))
                else:
                    mean, count = over_studies(each, alpha, new_studies, by_precision)
                    rows.append((method, name, *np.clip(mean[:3], *bounds(name)), count))
        keys = ["method", "score", *["study"] * by_study]
        table = pd.DataFrame(rows, columns=[*keys, *_COLUMNS, *["n_studies"] * (not by_study)])
        # With its levels in the rows' order, pandas takes the index as sorted and does not warn.
        codes, levels = zip(*(pd.factorize(table.pop(key)) for key in keys), strict=True)
        return table.set_axis(pd.MultiIndex(levels, codes, names=keys))
