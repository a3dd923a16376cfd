"""The held-out predictions of a validation as plain data, and the tables that follow from them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha, check_choice
from _modelkit.families import Family, Ordinal
from hetglmm.validation.calibration import calibration, classification
from hetglmm.validation.comparators import NULL
from hetglmm.validation.estimates import Estimate, over_studies
from hetglmm.validation.samples import HeldOut
from hetglmm.validation.scores import SCORINGS, Score, Scoring

_COLUMNS = ["estimate", "ci_lower", "ci_upper"]


def score_table(family: Family, samples: Mapping[Any, HeldOut], index: pd.Index) -> pd.DataFrame:
    """Every score, for each method and study of `index`."""
    scores = SCORINGS[family.name].scores
    values = [[s.value(samples[study], name) for s in scores.values()] for name, study in index]
    return pd.DataFrame(values, index, list(scores))


@dataclasses.dataclass(repr=False, eq=False)
class HeldOutStudies:
    """The data and tables of `StudyValidation`, which its summary and plots read."""

    scores: pd.DataFrame
    predictions: pd.DataFrame
    fits: pd.DataFrame
    signatures: dict[Any, Any]
    formula: str
    family: Family
    success: str | None
    samples: dict[Any, HeldOut]
    notes: list[str]
    horizon: float | None = None
    risk_scores: pd.DataFrame | None = None
    time_name: str | None = None
    probabilities: pd.DataFrame | None = None

    @property
    def methods(self) -> list[str]:
        """The labels of the methods, with "null" last."""
        return list(self.fits.index.unique("method"))

    @property
    def scoring(self) -> Scoring:
        return SCORINGS[self.family.name]

    def intervals(
        self, alpha: float = 0.05, *, by_study: bool = False, new_studies: bool = True
    ) -> pd.DataFrame:
        """Each score with its interval."""
        return self.intervals_of(self.scoring.scores, alpha, by_study, new_studies)

    def intervals_of(
        self, scores: Mapping[str, Score], alpha: float, by_study: bool, new_studies: bool = True
    ) -> pd.DataFrame:
        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return {name: score.estimate(sample, method, alpha) for name, score in scores.items()}

        def bounds(name: str) -> tuple[float, float]:
            return scores[name].bounds

        return self._table(measure, self.methods, alpha, by_study, new_studies, bounds, scores)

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
        scores, ranking = self.scoring.scores, self.scoring.ranking

        def measure(sample: HeldOut, method: str) -> dict[str, Estimate]:
            return {n: s.difference(sample, method, reference, alpha) for n, s in scores.items()}

        def bounds(name: str) -> tuple[float, float]:
            least, most = scores[name].bounds
            if (own := self.scores[name][reference]).nunique() == 1 and name == ranking:
                return least - own.max(), most - own.max()
            return least - most, most - least

        others = [method for method in self.methods if method != reference]
        return self._table(measure, others, alpha, by_study, new_studies, bounds, scores)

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
        self.require_binary("classification")
        if not (isinstance(cutoff, int | float | np.number) and 0 <= cutoff <= 1):
            raise ValueError(f"cutoff must be a probability, from 0 to 1, not {cutoff!r}.")
        measure = functools.partial(classification, cutoff=float(cutoff), alpha=alpha)
        return self._table(
            measure, self.methods, alpha, by_study, new_studies, lambda _: (0.0, 1.0)
        )

    def calibration(self, alpha: float = 0.05, *, by_study: bool = False) -> pd.DataFrame:
        """The calibration `intercept`, ideally 0, and `slope`, ideally 1, on the link's scale.

        A positive intercept means that the predictions are too low, and a slope under 1 that they
        are too extreme. The means weight the studies as a random-effects meta-analysis does.
        For survival the scale is that of the log cumulative hazard at the horizon. An ordinal
        response is judged at one threshold, by ``at_least(level).calibration()``.
        """
        self.refuse_levels("calibration")
        return self.calibration_of(self.methods, alpha, by_study)

    def calibration_of(self, methods: list[str], alpha: float, by_study: bool) -> pd.DataFrame:
        self.require_horizon("Calibration")
        measure = functools.partial(calibration, self.family, alpha=alpha)
        # A study whose predictions hardly vary can have any slope, so precision has to count.
        return self._table(measure, methods, alpha, by_study, True, by_precision=True)

    def sizes(self, score: Score | None) -> np.ndarray | None:
        """What the studies count for in the mean of a score, or None if they count equally."""
        if score is None or score.weight is None:
            return None
        return np.array([score.weight(sample) for sample in self.samples.values()])

    def require_horizon(self, what: str) -> None:
        if self.time_name is not None and self.horizon is None:
            raise ValueError(
                f"{what} judges the risk by a horizon, which start-stop rows do not have. Use "
                "plot_scores() and plot_risk_groups()."
            )

    def refuse_levels(self, what: str) -> None:
        if isinstance(self.family, Ordinal):
            raise ValueError(
                f"{what} judges an ordinal response at one threshold. Name it first, as in "
                f"at_least({self.family.levels[-1]!r}).{what}()."
            )

    def require_binary(self, what: str) -> None:
        self.refuse_levels(what)
        if not self.family.is_binomial:
            raise ValueError(
                f"{what} needs a binary response, but this one is {self.family.name}. Use "
                "intervals() and plot_calibration()."
            )

    def _table(
        self,
        measure: Callable[[HeldOut, str], Mapping[str, Estimate]],
        methods: list[str],
        alpha: float,
        by_study: bool,
        new_studies: bool,
        bounds: Callable[[str], tuple[float, float]] = lambda _: (-math.inf, math.inf),
        scores: Mapping[str, Score] | None = None,
        by_precision: bool = False,
    ) -> pd.DataFrame:
        check_alpha(alpha)
        rows: list[tuple] = []
        for method in methods:
            found = [measure(sample, method) for sample in self.samples.values()]
            for name in found[0]:
                each = [estimates[name] for estimates in found]
                if by_study:
                    for study, own in zip(self.samples, each, strict=True):
                        rows.append((method, name, study, *np.clip(own[:3], *bounds(name))))
                else:
                    sizes = self.sizes((scores or {}).get(name))
                    mean, count = over_studies(each, alpha, new_studies, by_precision, sizes)
                    rows.append((method, name, *np.clip(mean[:3], *bounds(name)), count))
        keys = ["method", "score", *["study"] * by_study]
        table = pd.DataFrame(rows, columns=[*keys, *_COLUMNS, *["n_studies"] * (not by_study)])
        # With its levels in the rows' order, pandas takes the index as sorted and does not warn.
        codes, levels = zip(*(pd.factorize(table.pop(key)) for key in keys), strict=True)
        return table.set_axis(pd.MultiIndex(levels, codes, names=keys))
