"""A response of times and events, with the strata of its baseline hazard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.arguments import check_choice
from _modelkit.design.frame import Frame
from _modelkit.design.grouping import Grouping
from _modelkit.design.outcome import read_outcome, with_ties
from _modelkit.design.strata import Strata
from _modelkit.families import Family
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.hazard import TIES, Times
from hetglmm.design.response import COX, Response

_STUDY_EVENTS = 5
_WIDEST_OFFSET = 100.0
_NO_EVENTS = "Those rows say nothing about the effects, and their predicted survival is 1."


class Survival(NamedTuple):
    """What a Cox model keeps of its response, once the rows are gone."""

    time_name: str
    ties: str
    strata: Strata | None  # without its codes
    n_events: int


def read_survival(
    frame: Frame,
    name: str,
    codes: Sequence[str],
    strata: Sequence[str],
    family: Family | None,
    has_weights: bool,
    ties: str | None,
) -> tuple[Response, Survival, list[str]]:
    """With notes on how it was read. `codes` are those of any start, the stop and the event."""
    if family not in (None, COX):
        raise ValueError(f"{name} is fitted by Cox's model, so leave out family= and link=.")
    if has_weights:
        raise ValueError(
            "A Cox model takes no weights=, whose errors would need a sandwich. For rows that "
            "stand for several patients, use freq_weights=."
        )
    check_choice("ties", ties := TIES[0] if ties is None else ties, TIES)
    start, stop, event = [None, *codes][-3:]
    outcome = with_ties(read_outcome(frame, start, str(stop), str(event)), frame.index)
    own, stratum, notes = None, np.zeros(len(frame), dtype=np.int64), outcome.notes
    if strata:
        own = Strata.learn(strata, frame)
        stratum, notes = own.codes, [*notes, *own.notes(outcome.event, _NO_EVENTS)]
        own = own._replace(codes=stratum[:0])
    times = Times(outcome.time, outcome.entry, stratum, ties)
    response = Response(name, COX, outcome.event, np.ones(len(frame)), times=times)
    n_events = int(frame.frequencies @ outcome.event)
    if ties == "efron":
        remedy = "Use ties='breslow'."
        limits.refuse_over(limits.EFRON_EVENTS, n_events, "events under Efron's rule", remedy)
    return response, Survival(outcome.time_name, ties, own, n_events), notes


def check_offset(response: Response, offset: Floats, name: str) -> None:
    """Refuse one under which some rows would fill every risk set to the last digit."""
    if response.times is not None and np.ptp(offset) > _WIDEST_OFFSET:
        raise ValueError(
            f"{name} spans {np.ptp(offset):.4g}, but an offset is a log hazard ratio, and the "
            f"limit is {_WIDEST_OFFSET:g}. Take its log, or give the variable as a term."
        )


def eventless_notes(
    response: Response, groupings: Sequence[Grouping], codes: Sequence[Ints]
) -> list[str]:
    """Where groups are studies and not patients, one without events may have been miscoded."""
    notes = []
    for grouping, own in zip(groupings, codes, strict=False) if response.times else ():
        events = np.bincount(own, response.y)
        if events.mean() >= _STUDY_EVENTS and not events.all():
            notes.append(
                f"{np.sum(events == 0):,} of the {len(events):,} levels of {grouping.name!r} had "
                "no event, which counts as a low hazard. If their events went unrecorded, leave "
                "them out."
            )
    return notes


def survival_columns(endog: Any, name: str = "endog") -> dict[str, Any]:
    """From two or three columns, or from scikit-survival's records of the event and the time."""
    if fields := getattr(getattr(endog, "dtype", None), "names", None):
        flags = [name for name in fields if endog.dtype[name].kind == "b"]
        columns = [endog[name] for name in sorted(fields, key=flags.__contains__)]
    else:
        columns = [own for _, own in pd.DataFrame(endog).items()] if np.ndim(endog) == 2 else []
        if not isinstance(endog, pd.DataFrame):  # whose rows have no labels to be aligned by
            columns = [own.to_numpy() for own in columns]
    if len(columns) not in (2, 3):
        raise ValueError(
            f"For a Cox model, {name} has the columns time and event, or start, stop and event."
        )
    names = ["time", "event"] if len(columns) == 2 else ["start", "stop", "event"]
    return dict(zip(names, columns, strict=True))


def is_survival(endog: Any, family: Family | None) -> bool:
    """Records have no other meaning, but two columns may be successes and failures."""
    return family == COX or bool(getattr(getattr(endog, "dtype", None), "names", None))


def refuse_survival_settings(**given: Any) -> None:
    """For any other response."""
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name}= is for Cox models, whose response is Surv(time, event).")
