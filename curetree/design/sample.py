"""The rows that a model is fitted to, from a formula or from arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.containers import all_as_pandas
from _modelkit.data.values import (
    Values,
    find_levels,
    is_missing,
    is_text,
    listing,
    plain_values,
    read_text,
    refuse_lookalike_labels,
)
from _modelkit.design.arrays import named_matrix, shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome, read_outcome
from _modelkit.design.strata import Strata
from _modelkit.design.table import Table
from _modelkit.formula.syntax import Terms, formula_error, split_call
from _modelkit.formula.tokens import is_name
from _modelkit.numerics.compiled import Bools, Floats
from curetree.design.background import Background, BackgroundColumns
from curetree.design.centres import Centres, RandomTerms
from curetree.design.columns import Columns
from curetree.design.formula import CureFormula
from curetree.design.life_table import LifeTable
from curetree.design.weights import Weighting, read_weights, to_effective_size

_BEYOND_CHANCE = 5  # times as many coincidences
BESIDE = {"incidence": "always", "latency": "shape"}  # the settings that hold further terms


class Sample(NamedTuple):
    """The complete rows of positive weight, in the caller's order."""

    frame: Frame
    outcome: Outcome
    incidence: Columns
    latency: Columns
    centres: Centres | None = None
    background: Background | None = None
    background_hazard: Floats | None = None
    weighting: Weighting | None = None
    case: Floats | None = None  # the weight of each of a row's patients
    frequencies: str | None = None  # the column of `freq_weights`


class RowChoice(NamedTuple):
    """The arguments that choose, weight and group the rows."""

    subset: Any = None
    missing: str = "drop"
    freq_weights: Any = None
    weights: Any = None
    cluster: Any = None
    background: Any = None


class _Rows:
    """The complete rows, with what `choice` says of each."""

    def __init__(
        self, table: Table, codes: list[str], choice: RowChoice, gaps: Mapping[str, Bools]
    ) -> None:
        subset, missing, freq_weights, weights, cluster, background = choice
        gaps, self._cluster = dict(gaps), cluster if isinstance(cluster, str) else "cluster"
        self._labels, self._weights = _labels(table, cluster), None
        if self._labels is not None:
            gaps[self._cluster] = is_missing(self._labels)
        self._background = None if background is None else BackgroundColumns.of(table, background)
        if self._background is not None:
            gaps |= self._background.gaps
        if weights is not None:
            chosen = table.chosen_rows(subset)
            name, values = self._weights = read_weights(table, weights, chosen)
            subset, gaps[name] = chosen & (values != 0), np.isnan(values)
        self._frequencies = freq_weights if isinstance(freq_weights, str) else None
        self.frame = table.frame(
            codes, subset=subset, missing=missing, freq_weights=freq_weights, also_missing=gaps
        )

    def sample(self, outcome: Outcome, z: Columns, x: Columns, centres: Centres | None) -> Sample:
        """`centres` are those of any random effects."""
        frame = self.frame
        centres = centres or _clusters(self._cluster, self._labels, frame)
        _check_follow_up(frame, outcome, centres, bool(z.names) and self._background is None)
        sample = Sample(frame, outcome, z, x, centres, frequencies=self._frequencies)
        if self._background is not None:
            hazard, notes = self._background.hazards(frame, outcome)
            sample = sample._replace(
                outcome=outcome._replace(notes=[*outcome.notes, *notes]),
                background=self._background.background,
                background_hazard=hazard,
            )
        if self._weights is None:
            return sample
        case = to_effective_size(self._weights[1][frame.kept], frame.frequencies)
        weighting = Weighting(self._weights[0], float(frame.frequencies @ case))
        return sample._replace(weighting=weighting, case=case)


def from_table(
    table: Table,
    formula: CureFormula,
    is_regression: bool,
    choice: RowChoice,
    beside: Mapping[str, Any],
) -> Sample:
    """`beside` has each part's setting in `BESIDE`, or None."""
    cluster = choice.cluster
    used = formula.not_covariates(table, *choice[2:])
    more = {
        role: beside_terms(table, BESIDE[role], given, used)
        for role, given in beside.items()
        if given is not None
    }
    always = table.columns_of(more["incidence"].codes) if "incidence" in more else []
    incidence = table.terms(formula.incidence.terms, [*used, *always])
    strata = formula.latency.strata
    latency = table.terms(formula.latency.terms, [*used, *table.columns_of(strata)])
    bars = _random_terms(table, formula, used)
    if (
        bars
        and cluster is not None
        and not (isinstance(cluster, str) and (cluster,) == formula.centre)
    ):
        raise ValueError(
            f"The random effects of {':'.join(formula.centre)!r} already decide the errors, "
            "resamples and folds, so cluster= cannot name other groups. Leave out one of the two."
        )
    codes = [*formula.response, *incidence.codes, *latency.codes, *strata, *formula.centre]
    codes += [
        code for terms in (*(bar.terms for bar in bars), *more.values()) for code in terms.codes
    ]
    rows = _Rows(table, codes, choice, {})
    frame = rows.frame
    outcome = _outcome(frame, formula.entry, formula.time, formula.event)
    x = Columns.from_terms(latency, frame, intercept=False, level_codes=False)
    if strata:
        x = dataclasses.replace(x, strata=Strata.learn(strata, frame))
    z = Columns.from_terms(incidence, frame, intercept=is_regression, level_codes=not is_regression)
    parts = {"incidence": z, "latency": x}
    for role, terms in more.items():
        columns = Columns.from_terms(terms, frame, intercept=False, level_codes=False)
        parts[role] = parts[role].with_beside(columns, role)
    centres = Centres.of_bars(formula.centre, bars, frame, x.strata) if bars else None
    return rows.sample(outcome, parts["incidence"], parts["latency"], centres)


def _beside_names(setting: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise ValueError(
            f"{setting} takes terms in quotes, as in {setting}='arm' or {setting}=['arm', 'age'], "
            f"not {given!r:.60}."
        )
    return list(names)


def beside_terms(table: Table, setting: str, given: Any, used: list[str]) -> Terms:
    """Those of a setting in `BESIDE`."""
    texts = [
        f"Q({text!r})" if text in table and not is_name(text) else text.strip().removeprefix("~")
        for text in _beside_names(setting, given)
    ]
    call = split_call(f"terms({', '.join(texts)})")
    if call is None or call.keywords or any("|" in text for text in texts):
        raise ValueError(
            f"{setting} takes plain terms, as in {setting}='arm + age', not {given!r}."
        )
    return table.terms(" + ".join(call.args) or "1", used)


def _check_follow_up(
    frame: Frame, outcome: Outcome, centres: Centres | None, needs_censoring: bool
) -> None:
    """Refuse follow-up from which the model cannot be fitted."""
    if needs_censoring and outcome.event.all():
        name = outcome.event_name
        raise ValueError(
            f"No row is censored: {name!r} is {find_levels(frame.values(name))[1][0]!r} in every "
            "row, so nobody can be cured. Check its coding, or write 0 as the incidence for an "
            "ordinary survival model."
        )
    if centres and outcome.entry is not None and _are_pieces(outcome.entry, outcome.time, centres):
        raise ValueError(
            f"Most late entries are the exit of another row of the same {centres.design.name!r}, "
            "so these are start-stop rows. A cure model takes one row for each patient, with "
            "delayed entry at most. Keep the time to the first event, or fit recurrent events and "
            "changing covariates with hetglmm.glmm."
        )


def _are_pieces(entry: Floats, time: Floats, centres: Centres) -> bool:
    """Whether most late entries take over from one exit in their centre, far beyond chance.

    Rounded times coincide as often with a neighbouring time, or with the exits of another centre.
    """
    times, ranks = np.unique(np.append(entry, time), return_inverse=True)
    width, is_late = len(times) + 1, entry > entry.min()
    starts, stops = ranks.reshape(2, -1) + width * centres.codes
    starts, stops = (
        keys[counts == 1]
        for keys, counts in (np.unique(own, return_counts=True) for own in (starts[is_late], stops))
    )
    joined, *by_chance = (
        np.isin((starts + shift) % (width * centres.n_centres), stops).sum()
        for shift in (0, -1, 1, width)
    )
    return bool(joined > max(is_late.sum() / 2, _BEYOND_CHANCE * (max(by_chance) + 2)))


def _random_terms(table: Table, formula: CureFormula, used: list[str]) -> list[RandomTerms]:
    found = []
    for role, part in ("incidence", formula.incidence), ("latency", formula.latency):
        for bar in part.bars:
            terms = table.terms(bar.effects, used)
            if not (terms.intercept or terms.terms):
                problem = "This bar has no effects; write (1 | centre)."
                raise formula_error(problem, table.formula, bar.effects)
            found.append(RandomTerms(role, terms, bar.independent))
    return found


def _labels(table: Table, cluster: Any) -> Values | None:
    if cluster is None:
        return None
    if not isinstance(cluster, str) and np.shape(cluster) != (len(table.data),):
        raise ValueError("cluster must be the name of one column, or one label for each row.")
    return read_text(table.vector(cluster, "cluster"))


def _clusters(name: str, labels: Values | None, frame: Frame) -> Centres | None:
    if labels is None:
        return None
    labels = plain_values(labels[frame.kept])
    if is_text(labels):
        refuse_lookalike_labels(labels, name)
    return Centres.of_clusters(name, labels)


def from_arrays(
    arrays: Mapping[str, Any], has_intercept: bool, choice: RowChoice, beside: Mapping[str, Any]
) -> Sample:
    """`arrays` holds the constructor's covariates and response. The rest is as in `from_table`."""
    if isinstance(choice.background, LifeTable):
        raise ValueError(
            "A life table reads the patients' columns by name, so it needs from_formula. From "
            "arrays, give each patient's expected hazard at exit as background."
        )
    arrays = all_as_pandas({**arrays, **dict(list(choice._asdict().items())[2:])})[0]
    index = shared_index(**arrays)
    x, x_names = _covariates(arrays["exog"], "exog", "x", len(index))
    z, z_names = _covariates(arrays["exog_incidence"], "exog_incidence", "z", len(index))
    response = _response(arrays["endog"], arrays["status"]).set_axis(index)
    if arrays["entry"] is not None:
        if np.ndim(arrays["entry"]) != 1:
            raise ValueError("entry must be one column, with a time for each patient.")
        response["entry"] = pd.Series(arrays["entry"]).array
    gaps = {"exog": is_missing(x), "exog_incidence": is_missing(z)}
    choice = choice._replace(**{name: arrays[name] for name in choice._fields[2:]})
    rows = _Rows(Table(response), list(response), choice, gaps)
    frame = rows.frame
    outcome = _outcome(frame, "entry" if "entry" in response else None, "time", "status")
    parts = {
        "incidence": Columns.from_array(z[frame.kept], z_names, intercept=has_intercept),
        "latency": Columns.from_array(x[frame.kept], x_names, intercept=False),
    }
    for role, whole in parts.items():
        if beside[role] is None:
            continue
        names = _beside_names(BESIDE[role], beside[role])
        if not set(names) <= set(whole.names):
            raise ValueError(
                f"{BESIDE[role]} names {listing(names)}, but the columns of the {role} are "
                f"{listing(whole.names, 12)}."
            )
        own = [name for name in whole.names if role == "latency" or name not in names]
        parts[role] = whole.named(own).with_beside(whole.named(names), role)
    return rows.sample(outcome, parts["incidence"], parts["latency"], None)


def _outcome(frame: Frame, entry: str | None, time: str, event: str) -> Outcome:
    outcome = read_outcome(frame, entry, time, event)
    if outcome.entry is None or not outcome.entry.min() > 0:
        return outcome
    note = (
        f"Nobody was observed before {outcome.entry.min():g}: cox() takes it that no event came "
        "earlier, and a parametric latency extrapolates. The cure fraction is that at time 0."
    )
    return outcome._replace(notes=[*outcome.notes, note])


def _response(endog: Any, status: Any) -> pd.DataFrame:
    if status is None and np.shape(endog)[1:] == (2,):
        return pd.DataFrame(endog).set_axis(["time", "status"], axis=1)
    if status is None or np.ndim(endog) != 1 or np.ndim(status) != 1:
        raise ValueError(
            "Give the times as endog and the events as status, or both as two columns of endog."
        )
    return pd.DataFrame({"time": pd.Series(endog).array, "status": pd.Series(status).array})


def _covariates(values: Any, argument: str, prefix: str, n_rows: int) -> tuple[Floats, list[str]]:
    return (np.empty((n_rows, 0)), []) if values is None else named_matrix(values, argument, prefix)
