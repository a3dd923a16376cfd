"""One effect across studies: their own estimates, the pooled one, and how far they differ."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_alpha, check_choice
from _modelkit.data.values import listing
from _modelkit.design.grouping import NO_GROUPS
from _modelkit.results.summary import Report, section
from hetglmm.inference.fitted import MixedFit
from hetglmm.pairs.association import group_means
from hetglmm.pairs.levels import ridits
from hetglmm.replication import firth_cox
from hetglmm.replication.own import (
    CONSTANT,
    EMPTY,
    EVENTS_PER_COEFFICIENT,
    NOTHING,
    SCORES,
    TERMS,
    Regressions,
)
from hetglmm.replication.pooling import Pooled
from hetglmm.replication.terms import Term, find_factor, find_term
from hetglmm.replication.weighting import SMOOTHED, steady_weighting, usual_weighting
from hetglmm.selection.luck import luck

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RATIOS = {"logit": "Odds ratio", "cloglog": "Hazard ratio", "log": "Ratio of means"}
_DIFFERENCES = {"probit": "Effect on the probit", "inverse": "Effect on the reciprocal of the mean"}
_METHODS = {"auto": steady_weighting, "knha": usual_weighting}
_LIMITS = ["estimate", "ci_lower", "ci_upper"]
_AT_POOLED = "Weights are those at the pooled effect."
_LUCK = "has no interval, since screening could have found as good a pair in noise"
_MOST_PRINTED = 60
_FEW_STUDIES, _RARE = 5, 5


@dataclass(frozen=True, repr=False, eq=False)
class Heterogeneity:
    """What `heterogeneity` returns. Its numbers are on the scale of the linear predictor.

    Attributes
    ----------
    term : str
    studies : pandas.DataFrame
        For each group its `rows`, any `trials` and `events`, and its own `estimate` with `std_err`,
        `df`, `ci_lower` and `ci_upper`. `variance` is what it was pooled by, and `weight` its
        share. `adjusted_for` is "terms", "scores" or "none". `note` says why an estimate is NaN.
    pooled : pandas.DataFrame
        The rows "pooled" and "new study", with `estimate`, `std_err`, `df`, `ci_lower`, `ci_upper`
        and `pvalue`. The p-value is NaN if these studies also chose the model's terms, and so are
        the limits of a pair that screening could have found in noise.
    spread : pandas.DataFrame
        The rows "tau" and "i_squared", with `estimate`, `ci_lower` and `ci_upper`.
    q, q_pvalue : float
        Cochran's test that all groups have one effect.
    measure : str
        What `summary` and `plot` show, such as "Odds ratio".
    alpha : float
    notes : list of str
    """

    term: str
    studies: pd.DataFrame
    pooled: pd.DataFrame
    spread: pd.DataFrame
    q: float
    q_pvalue: float
    measure: str
    alpha: float
    notes: list[str]
    _is_ratio: bool
    _caption: list[str]  # the notes that a plot must carry too

    @property
    def tau(self) -> float:
        """The standard deviation of the groups' true effects, by REML."""
        return float(self.spread.loc["tau", "estimate"])

    @property
    def i_squared(self) -> float:
        """The share, from 0 to 1, of the estimates' variance that lies between the groups."""
        return float(self.spread.loc["i_squared", "estimate"])

    @property
    def prediction_interval(self) -> tuple[float, float]:
        """The limits for a new study's true effect."""
        lower, upper = self.pooled.loc["new study", ["ci_lower", "ci_upper"]]
        return lower, upper

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def summary(self) -> Report:
        """The tables, as ratios where the link gives ratios. `as_latex` and `as_csv` export it."""
        studies, notes = self.studies, list(self.notes)
        if len(studies) > _MOST_PRINTED:
            studies = studies.loc[studies["weight"].nlargest(_MOST_PRINTED // 2).index]
            notes.append(f"These {len(studies)} groups weigh most. The attribute studies has all.")
        own = studies.filter(["rows", "trials", "events"]).join(self._shown(studies))
        own["weight"] = studies["weight"]
        remarks = studies["note"].astype(object)
        if (studies["adjusted_for"] == TERMS).any():
            remarks = remarks.mask(studies["adjusted_for"] == SCORES, "by scores")
        if any(remarks):
            own["note"] = remarks
        pooled = self._shown(self.pooled).set_axis(["Pooled", "New study (prediction)"])
        if self.pooled["pvalue"].notna().any():
            pooled["P>|t|"] = self.pooled["pvalue"].to_numpy()
        tau, share = self.spread.to_numpy()
        level = f"{100 * (1 - self.alpha):g}% CI"
        facts = {
            "Groups pooled": f"{self.studies['estimate'].count()} of {len(self.studies)}",
            "Equal effects": self._cochran,
            f"tau ({level})": "{:.3g} ({:.3g} to {:.3g})".format(*tau),
            f"I² ({level})": "{:.0%} ({:.0%} to {:.0%})".format(*share),
        }
        formats = {"weight": ".1%"} | dict.fromkeys(pooled.columns[:3], "#.4g")
        tables = [section("Own estimates", own, formats), section("", pooled, formats)]
        return Report(f"{self.term} by {self.studies.index.name}", None, facts, tables, notes)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """The forest plot. Over 60 groups are drawn in order of their estimates, without labels."""
        from hetglmm.replication.forest import Forest, forest

        spread = (
            f"τ = {self.tau:.3g}{' (log scale)' * self._is_ratio}, I² = {self.i_squared:.0%}, "
            f"{self._cochran}. New study: prediction interval."
        )
        shown, caption = (self.term, self.studies, self.pooled), [spread, *self._caption]
        return forest(Forest(*shown, self.measure, self._is_ratio, self.alpha, caption), ax)

    def _shown(self, table: pd.DataFrame) -> pd.DataFrame:
        """The estimates and limits in the units of `measure`."""
        with np.errstate(over="ignore"):
            values = np.exp(table[_LIMITS]) if self._is_ratio else table[_LIMITS]
        name = self.measure.lower() if self._is_ratio else "estimate"
        return values.set_axis([name, f"[{self.alpha / 2:g}", f"{1 - self.alpha / 2:g}]"], axis=1)

    @property
    def _cochran(self) -> str:
        p = "p < 0.0001" if self.q_pvalue < 1e-4 else f"p = {self.q_pvalue:.2g}"
        return f"Q = {self.q:.2f} on {self.studies['estimate'].count() - 1} df, {p}"


def heterogeneity(
    fit: MixedFit, term: Any, factor: str | None, adjust: Any, method: str, alpha: float
) -> Heterogeneity:
    """See `MixedResults.heterogeneity`."""
    check_alpha(alpha)
    check_choice("method", method, _METHODS)
    if isinstance(adjust, bool):
        adjust = "auto" if adjust else NOTHING
    check_choice("adjust", adjust, ["auto", TERMS, SCORES, NOTHING])
    if not fit.spec.groupings:
        raise ValueError(NO_GROUPS)
    term = find_term(fit, term)
    own = Regressions(fit, term, find_factor(fit, term, factor), adjust)
    studies, usable = own.table(alpha), [study for study in own.fits if study.fit]
    if studies["note"].isin([CONSTANT, EMPTY]).all():
        raise ValueError(
            f"{term.name!r} is constant within each level of {studies.index.name!r}, so none can "
            "estimate its effect alone. It compares groups with each other: see summary()."
        )
    if len(usable) < 2:
        raise ValueError(
            f"Pooling needs two groups with their own estimate of {own.term.name!r}, but "
            f"{len(usable)} of {len(studies)} have one ({_reasons(studies)}). "
            + ("Try adjust='none', or see" if own.others else "See")
            + " the model's estimate in summary()."
        )
    pooled, narrow, wide, weighting = _METHODS[method](usable)
    shares = {"variance": pooled.variances, "weight": pooled.weights / pooled.weights.sum()}
    for name, values in shares.items():
        column = pd.Series(values, studies.index[studies["note"] == ""])
        studies.insert(studies.columns.get_loc("adjusted_for"), name, column)
    table = _pooled_table(pooled, wide, method, alpha, *own.shared_variance(shares["weight"]))
    if selection := _selection(fit, own.term):
        table["pvalue"] = np.nan
    if _may_be_luck(fit, own.term):
        table[["std_err", "ci_lower", "ci_upper"]] = np.nan
        selection = selection.replace("has no p-value", _LUCK)
    most = max(version.quantile(1 - alpha / 2).tau2 for version in wide)
    ends = [pooled, pooled.at(narrow.quantile(alpha / 2).tau2), pooled.at(most)]
    spread = {"tau": [end.tau2**0.5 for end in ends], "i_squared": [end.i_squared for end in ends]}
    link, q = fit.spec.family.link, pooled.at(0.0).q
    is_ratio = link in _RATIOS and not own.is_baseline
    measure = _RATIOS[link] if is_ratio else _DIFFERENCES.get(link, "Effect")
    measure = "Hazard ratio" if fit.spec.survival else measure
    adjustment = _adjustment(own, studies)
    notes = [selection, adjustment, *_notes(fit, own, studies, is_ratio, method), *weighting]
    return Heterogeneity(
        own.term.name,
        studies,
        table,
        pd.DataFrame.from_dict(spread, "index", columns=_LIMITS),
        q,
        float(special.chdtrc(pooled.df, narrow.at(0.0).q)),
        "Linear predictor" if own.is_baseline else measure,
        alpha,
        list(filter(None, notes)),
        is_ratio,
        [adjustment, _AT_POOLED * (SMOOTHED in weighting), selection],
    )


def _pooled_table(
    pooled: Pooled, wide: list[Pooled], method: str, alpha: float, shared: float, shared_df: float
) -> pd.DataFrame:
    """`shared` is the variance that the groups' common errors add."""
    mean, df = pooled.mean, min(pooled.df, shared_df)
    error = np.sqrt(pooled.std_err(floored=method == "auto") ** 2 + shared)
    t = special.stdtrit(df, alpha / 2) * np.array([1, -1])
    lower, upper = mean + t * np.sqrt(error**2 + pooled.tau2)
    if method == "auto":  # Taking τ as known holds too few new studies, above all when it is 0.
        averaged = np.array([version.new_study(alpha) for version in wide])
        lower, upper = min(lower, averaged.min()), max(upper, averaged.max())
    pvalue = 2 * special.stdtr(df, -abs(mean) / error) if error else np.nan
    return pd.DataFrame(
        [
            [mean, error, df, *(mean + t * error), pvalue],
            [mean, np.nan, np.nan, lower, upper, np.nan],
        ],
        ["pooled", "new study"],
        ["estimate", "std_err", "df", "ci_lower", "ci_upper", "pvalue"],
    )


def _selection(fit: MixedFit, term: Term) -> str:
    """What to say if the response had a say in the model's terms."""
    if not fit.selects:
        return ""
    column, forced = term.column, getattr(fit.spec.options, "unpenalized", None)
    is_forced = not column.pair if forced is None else {column.name, column.term} & set(forced)
    if column.name not in fit.shown:
        cause = "These same studies chose the model and left this term out, which may bias it."
    elif is_forced or np.ptp(term.values) == 0:
        cause = "These same studies chose the model's other terms."
    else:
        cause = (
            "These same studies chose this term, so its effects are overstated, their intervals "
            "are too hopeful, and their agreement is not independent replication."
        )
    return f"{cause} The pooled effect has no p-value. To validate, use leave_one_study_out."


def _may_be_luck(fit: MixedFit, term: Term) -> bool:
    """Whether screening kept this pair, and its test within groups falls short of that search."""
    rows, searched = fit.matrices, fit.matrices.unscreened.n_pairs_screened
    if not (searched and term.column.pair and term.column.name in rows.fixed.names):
        return False
    weights = rows.frequencies * rows.response.trials
    if times := rows.response.times:  # the likelihood ratio, with a baseline for each group
        times = times._replace(stratum=times.stratum * (rows.groups.max() + 1) + rows.groups)
        sample = firth_cox.CoxRows.of(
            times, rows.response.y, weights, term.values[:, None], 0 * weights
        )
        best, null = firth_cox.fit(sample), firth_cox.CoxFit.of(sample, np.zeros(1))
        return best is None or bool(2 * (best.loglik - null.loglik) <= luck(searched))
    centred = term.values - group_means(term.values, weights, rows.groups)
    y = rows.response.y
    if rows.response.family.is_ordinal:
        y = ridits(y, weights, rows.groups)
        spread = group_means((y - 0.5) ** 2, weights, rows.groups)
    else:
        rate = group_means(y, weights, rows.groups)
        spread = rate * (1.0 - rate)
    variance = (weights * spread) @ centred**2
    return bool(((weights * y) @ centred) ** 2 <= variance * luck(searched))


def _adjustment(own: Regressions, studies: pd.DataFrame) -> str:
    if not own.others:
        return "Not adjusted for other terms."
    others = f"Adjusted for {listing(own.others, 3)}"
    if n_scored := (studies["adjusted_for"] == SCORES).sum():
        n_fitted = (studies["note"] == "").sum()
        return f"{others}, through two summary scores in {n_scored} of {n_fitted} groups."
    return f"{others}, refitted in each group."


def _reasons(studies: pd.DataFrame) -> str:
    counts = Counter(filter(None, studies["note"]))
    return "; ".join(f"{reason}: {count}" for reason, count in counts.items())


def _notes(
    fit: MixedFit, own: Regressions, studies: pd.DataFrame, is_ratio: bool, method: str
) -> list[str]:
    spec, term, fitted = fit.spec, own.term, studies[studies["note"] == ""]
    notes, events = [], "rows outside the commonest level" if spec.family.is_ordinal else "events"
    if (fitted["adjusted_for"] == SCORES).any():
        notes.append(
            "The scores are what the other terms predict of the response and of this term, with "
            "weights from all groups." + f" They serve groups with under {EVENTS_PER_COEFFICIENT} "
            f"{events if spec.family.is_discrete else 'rows'} for each coefficient."
            * (own.adjust == "auto")
        )
    if term.name != term.column.name:
        notes.append(f"This is the model's {term.column.name} reversed, so a tie counts as 1.")
    if own.absorbed:
        notes.append(f"A group's own effect includes its share of {listing(own.absorbed)}.")
    if len(spec.groupings) > 1:
        others = listing(g.name for g in spec.groupings if g.name != studies.index.name)
        notes.append(
            f"Own estimates average over {others}, and their errors allow for clustering by it. "
            "If groups share its levels, tau, I² and Q are understated."
        )
    if len(fitted) < len(studies):
        notes.append(f"Groups without an estimate are not pooled ({_reasons(studies)}).")
    if spec.family.is_discrete and np.median([s.events for s in own.fits if s.fit]) < _RARE:
        notes.append(
            f"Most groups have under {_RARE} {events}, which hides variation between them, so "
            "the interval for a new study may be too short."
        )
    if len(fitted) < _FEW_STUDIES:
        notes.append(f"{len(fitted)} groups say little about tau, I² or a new study.")
    notes.append(
        "Each group has its own baseline hazard. " * bool(spec.survival)
        + "Each group has its own thresholds, and a positive effect favours the higher levels. "
        * spec.family.is_ordinal
        + "Own estimates have Firth's correction. " * spec.family.is_discrete
        + "Pooled by REML, with Knapp and Hartung's interval"
        + (", never narrower than Wald's." if method == "auto" else ".")
        + " tau is on the log scale." * is_ratio
    )
    return notes
