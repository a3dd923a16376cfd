"""Marginal means and their contrasts, from the little that any model must say of them."""

import itertools
import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag

from _modelkit.arguments import check_alpha, check_choice
from _modelkit.data.values import listing
from _modelkit.design.collinearity import clean_product, estimable_contrasts
from _modelkit.limits import refuse_over
from _modelkit.numerics.compiled import Floats
from _modelkit.results.multiplicity import ADJUSTMENTS, adjusted
from _modelkit.results.records import Rivals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CONTRASTS = 5_000
_STEP = 1e-5
_OPEN = (
    "A mean is NaN where the fitted rows do not determine it, as when it needs an empty cell. Some "
    "of its contrasts may still be known."
)
_DEFAULT_ADJUSTMENTS = {"pairwise": "tukey", "control": "dunnett"}


class Scale(NamedTuple):
    """One on which limits are normal. The means run along the last axis."""

    forward: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    derivative: Callable[[Floats], Floats] | None = None  # of `inverse`, if the scale has units

    def of(self, values: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.forward(values)

    def slope(self, values: Floats) -> Floats:
        """Of the means in this scale; 0 at the end of their range."""
        centre = self.of(values)
        if self.derivative is not None:
            return self.derivative(centre)
        step = _STEP * (1 + np.abs(np.nan_to_num(centre, posinf=0.0, neginf=0.0)))
        return (self.inverse(centre + step) - self.inverse(centre - step)) / (2 * step)

    def stretch(self, values: Floats) -> Floats:
        """What turns an error of a mean into one on this scale."""
        slope = self.slope(values)
        return np.divide(1.0, slope, out=0 * slope, where=np.abs(slope) > 1e-150)


IDENTITY, LOG = Scale(np.positive, np.positive), Scale(np.log, np.exp)


class Means(NamedTuple):
    """A mean for each of `levels` in each of `blocks`, with the levels changing fastest."""

    levels: pd.DataFrame  # what is compared; one row and no columns for a single mean
    blocks: pd.DataFrame  # within which it is compared
    values: Floats  # NaN for what cannot be estimated
    covariance: Floats  # NaN for a mean with no error
    scale: Scale
    df: Callable[[Floats], Floats]  # of functions of the means, from a row of slopes for each
    title: str
    cov_type: str
    notes: Sequence[str] = ()
    rivals: Callable[[Scale], Rivals] | None = None  # whose parameters are the means on a scale
    only_rivals: bool = False  # whether a mean's own error is too vague to count in its limits
    curve_over: str | None = None  # a column of `blocks` along which a plot draws curves
    # The means' slopes in redundant columns, and the moves of those that the rows cannot see. Such
    # a mean has an arbitrary value, which may cancel from a contrast.
    aliased: tuple[Floats, Floats] | None = None
    log_base: float | None = None  # if the means are logs: what makes them natural ones, or NaN
    reference: int = 0  # the level that is the control, unless the caller names another


class _Tests(NamedTuple):
    """Of linear functions of the means on some scale."""

    estimate: Floats
    covariance: Floats
    df: Floats
    weights: Floats
    rivals: Rivals | None

    @classmethod
    def of(cls, means: Means, scale: Scale, weights: Floats) -> "_Tests":
        centre, used = scale.of(means.values), weights != 0
        slopes = weights * np.nan_to_num(scale.stretch(means.values))
        with np.errstate(invalid="ignore"):
            estimate = np.where(used, weights * np.where(used, centre, 0.0), 0.0).sum(axis=1)
        covariance = slopes @ np.nan_to_num(means.covariance) @ slopes.T
        lacking = used @ (np.isnan(means.covariance.diagonal()) | ~np.isfinite(centre))
        df = means.df(slopes)
        if means.aliased is not None:
            is_open = ~estimable_contrasts(slopes, clean_product(*means.aliased))
            estimate[is_open], df[is_open], lacking = np.nan, np.nan, lacking | is_open
        covariance[lacking] = np.nan
        rivals = None if means.rivals is None else means.rivals(scale)
        return cls(estimate, covariance, df, weights, rivals)

    @property
    def error(self) -> Floats:
        return np.sqrt(self.covariance.diagonal().clip(min=0.0))

    def limits(self, alpha: Floats, only_rivals: bool = False) -> Floats:
        """Each at its own level. They reach as far as any rival's."""
        margin = -special.stdtrit(self.df, alpha / 2) * self.error * (not only_rivals)
        lower, upper = self.estimate - margin, self.estimate + margin
        for level in np.unique(alpha[~np.isnan(margin)]) if self.rivals else ():
            assert self.rivals
            own = (alpha == level) & ~np.isnan(margin)
            least, most = self.rivals.contrast_limits(self.weights[own], float(level))
            lower[own], upper[own] = np.fmin(lower[own], least), np.fmax(upper[own], most)
        return np.array([lower, upper])

    def pvalues(self) -> Floats:
        """The level at which a limit reaches zero."""
        error = np.where(self.error > 0, self.error, np.nan)
        own = 2 * special.stdtr(self.df, -np.abs(self.estimate) / error)
        if self.rivals is None:
            return own
        down, up = special.chdtrc(1, self.rivals.single_statistics(self.weights, 0 * self.estimate))
        others = np.nan_to_num(np.where(self.estimate > 0, down, up))
        return np.maximum(own, others)


class MarginalMeans:
    """What `marginal_means` returns. Printing it shows `summary_frame` and the `notes`.

    Attributes
    ----------
    cov_type : str
        Where the errors come from.
    notes : list of str
        How to read these means.
    """

    def __init__(self, means: Means) -> None:
        self._means, self.cov_type, self.notes = means, means.cov_type, list(means.notes)
        self._is_open = np.zeros(len(means.values), dtype=bool)
        if means.aliased is not None:
            self._is_open = ~estimable_contrasts(*means.aliased)
        self.notes += [_OPEN] * bool(self._is_open.any())

    def __repr__(self) -> str:
        notes = [textwrap.fill(note, 100) for note in self.notes]
        table = self.summary_frame().to_string(float_format="{:.4g}".format)
        return "\n".join([self._means.title, table, *notes])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """`estimate`, `std_err`, `df`, `ci_lower` and `ci_upper`, indexed by the levels.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.
        """
        check_alpha(alpha)
        means, size = self._means, len(self._means.values)
        tests = _Tests.of(means, means.scale, np.eye(size))
        limits = tests.limits(np.full(size, alpha), means.only_rivals)
        lower, upper = np.sort(means.scale.inverse(limits), axis=0)
        error = np.sqrt(means.covariance.diagonal().clip(min=0.0))
        lower, upper = np.where(error == 0, means.values, [lower, upper])  # as at time 0
        columns = {"estimate": means.values, "std_err": error, "df": tests.df}
        columns |= {"ci_lower": lower, "ci_upper": upper}
        table = pd.DataFrame(columns, self._index(means.levels), copy=True)
        table[self._is_open] = np.nan
        return table

    def contrasts(
        self,
        method: str | Mapping[str, Any] = "pairwise",
        adjust: str | None = None,
        ratio: bool = False,
        *,
        reference: Any = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Compare the levels, within each group and time.

        Parameters
        ----------
        method : {"pairwise", "control"} or dict
            Each later level less each earlier one; or each less the `reference`; or named lists
            of a weight for each level, or dicts of weights by level.
        adjust : {"tukey", "dunnett", "holm", "bonferroni", "sidak", "none"}, optional
            For the comparisons within one group and time. By default Tukey's for pairs, Dunnett's
            against a control, and none for your own. Holm's limits are Bonferroni's.
        ratio : bool
            Give ratios of the means in place of differences. Their limits are normal in the log.
            Of log-odds or other logs, it gives odds ratios and their like.
        reference : optional
            The control's level; by default the model's reference, or else the first.
        alpha : float
            One minus the coverage of the intervals.

        Returns
        -------
        pandas.DataFrame
            The columns of `summary_frame`, and `pvalue`.
        """
        check_alpha(alpha)
        means = self._means
        names, family = self._family(method, reference, "/" if ratio else "-")
        own = method if isinstance(method, str) else ""
        adjust = _DEFAULT_ADJUSTMENTS.get(own, "none") if adjust is None else adjust
        check_choice("adjust", adjust, ADJUSTMENTS)
        if adjust == "tukey" and own != "pairwise" and len(family) > 1:
            raise ValueError("Tukey's adjustment is for all pairs. Use 'dunnett' or 'holm'.")
        scale = measured = LOG if ratio else IDENTITY
        if ratio and means.log_base is not None:
            if np.isnan(means.log_base):
                raise ValueError(
                    "These means have no ratio. Use which='response', and write a transformed "
                    "response as log(...) alone."
                )
            measured, family = IDENTITY, means.log_base * family
        tests = _Tests.of(means, measured, block_diag(*[family] * len(means.blocks)))
        pvalues, error = tests.pvalues(), tests.error
        levels = np.full(len(pvalues), alpha)
        for block in np.arange(len(pvalues)).reshape(-1, len(family)):
            if len(block := block[~np.isnan(pvalues[block])]):
                correlation = tests.covariance[np.ix_(block, block)] / np.outer(*[error[block]] * 2)
                about = pvalues[block], tests.df[block], correlation, alpha
                pvalues[block], levels[block] = adjusted(adjust, *about)
        with np.errstate(over="ignore", invalid="ignore"):
            estimate, (lower, upper) = map(scale.inverse, (tests.estimate, tests.limits(levels)))
            columns = {"estimate": estimate, "std_err": error * (estimate if ratio else 1.0)}
        columns |= {"df": tests.df, "ci_lower": lower, "ci_upper": upper, "pvalue": pvalues}
        return pd.DataFrame(columns, self._index(pd.DataFrame({"contrast": names})))

    def plot(self, ax: "Axes | None" = None, alpha: float = 0.05) -> "Figure":
        """Draw the means with their intervals, and return the figure. Many times make curves."""
        from _modelkit.mean_plots import plot_means

        means = self._means
        labels = _crossed(means.levels, means.blocks)
        table = self.summary_frame(alpha)[["estimate", "ci_lower", "ci_upper"]].to_numpy()
        return plot_means(labels, table, means.curve_over, means.title, alpha, ax)

    def _index(self, within: pd.DataFrame) -> pd.Index:
        labels = _crossed(within, self._means.blocks)
        if labels.shape[1] > 1:
            return pd.MultiIndex.from_frame(labels)
        return pd.Index(labels.iloc[:, 0]) if labels.shape[1] else pd.Index(["all"])

    def _family(self, method: Any, reference: Any, sign: str) -> tuple[list[Hashable], Floats]:
        """The names and weights of the comparisons within one block."""
        levels = self._means.levels
        if (count := len(levels)) < 2:
            raise ValueError(
                "Contrasts need a variable with two levels or more: name one, and list the values "
                "of a number in at=."
            )
        labels = list(map(_label, levels.itertuples(index=False)))
        if reference is not None and method != "control":
            raise ValueError("Only contrasts('control') takes a reference.")
        if isinstance(method, Mapping):
            weights = [_in_order(own, labels) for own in method.values()]
            if not method or any(np.shape(own) != (count,) for own in weights):
                raise ValueError(f"Each contrast needs a weight for each of {listing(labels, 12)}.")
            return list(method), np.array(weights, dtype=float)
        check_choice("method", method, _DEFAULT_ADJUSTMENTS)
        n_pairs = count - 1 if method == "control" else count * (count - 1) // 2
        remedy = "Compare fewer levels, or each with a control."
        refuse_over(MAX_CONTRASTS, n_pairs * len(self._means.blocks), "contrasts", remedy)
        pairs = list(itertools.combinations(range(count), 2))
        if method == "control":
            wanted = labels[self._means.reference] if reference is None else _label(reference)
            if wanted not in labels:
                raise ValueError(
                    f"reference is {reference!r}, but the levels are {listing(labels)}."
                )
            pairs = [(labels.index(wanted), k) for k in range(count) if labels[k] != wanted]
        unit = np.eye(count)
        names: list[Hashable] = [f"{labels[b]} {sign} {labels[a]}" for a, b in pairs]
        return names, np.array([unit[b] - unit[a] for a, b in pairs])


def _crossed(within: pd.DataFrame, blocks: pd.DataFrame) -> pd.DataFrame:
    """The columns of both, with the rows of `within` changing fastest."""
    outer, inner = np.divmod(np.arange(len(blocks) * len(within)), len(within))
    parts = within.iloc[inner].reset_index(drop=True), blocks.iloc[outer].reset_index(drop=True)
    return pd.concat(parts, axis=1)


def _in_order(weights: Any, labels: list[str]) -> Any:
    """Weights that name their levels, as a list. A level that they leave out has none."""
    places = list(map(str, range(len(labels))))
    has_plain_index = isinstance(weights, pd.Series) and list(map(str, weights.index)) == places
    if has_plain_index and sorted(labels) != places:  # Its index is no list of the levels.
        return weights.tolist()
    if not isinstance(weights, Mapping | pd.Series):
        return weights
    named = {_label(level): weight for level, weight in weights.items()}
    if unknown := [level for level in named if level not in labels]:
        raise ValueError(
            f"A contrast names {listing(unknown)}, but the levels are {listing(labels)}."
        )
    return [named.get(label, 0.0) for label in labels]


def _label(level: Any) -> str:
    parts = level if isinstance(level, tuple) else (level,)
    return ", ".join(f"{part:.12g}" if isinstance(part, float) else str(part) for part in parts)
