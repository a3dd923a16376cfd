"""Follow-up times and event codes, checked and put in plain form."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.values import as_numbers, find_levels, listing, plain_values
from _modelkit.design.frame import Frame
from _modelkit.numerics.compiled import Floats, floats

# As in R's survival: times that differ by less than this share of a typical time are one time.
_ROUNDING = float(np.sqrt(np.finfo(float).eps))
_DEFAULT_TIMES = 100


class Outcome(NamedTuple):
    """`event` is 1 or 0. `notes` says how the caller's codes and units were read."""

    time: Floats
    event: Floats
    time_name: str
    event_name: str
    notes: list[str]
    entry: Floats | None = None  # None unless some row enters late


def read_outcome(frame: Frame, entry_name: str | None, time_name: str, event_name: str) -> Outcome:
    """Refuse follow-up that is impossible, or has no events."""
    time, event, index = frame.values(time_name), frame.values(event_name), frame.index
    notes = [f"{time_name} is counted in days."] if time.dtype.kind == "m" else []
    if time.dtype.kind == "b":
        raise ValueError(f"{time_name!r} is True or False. The order is Surv(time, event).")
    time = as_numbers(time, time_name, index)
    _refuse_negative(time, time_name, index)
    codes, levels = find_levels(event)
    if (codes < 0).any():
        raise ValueError(
            f"{event_name!r} is undefined in rows {listing(index[codes < 0])}. Correct or remove "
            "those rows."
        )
    if not (set(levels) <= {0, 1} or set(levels) <= {1, 2}):
        remedy = f"Say which value is the event, as in {event_name} == {levels[-1]!r}."
        if np.isin(time, (0, 1, 2)).all() and len(levels) > 3:
            remedy = "The order is Surv(time, event)."
        raise ValueError(
            f"{event_name!r} holds {listing(levels)}, but events are coded 0/1, False/True or 1/2. "
            + remedy
        )
    if 2 in levels:
        notes.append(f"{event_name} is coded 1/2: as in R, 2 is the event and 1 is censoring.")
    event = floats([level == (2 if 2 in levels else 1) for level in levels])[codes]
    if not event.any():
        raise ValueError(
            f"There are no events: {event_name!r} is {levels[0]!r} in every row. Check its coding."
        )
    outcome = Outcome(time, event, time_name, event_name, notes)
    if entry_name:
        return _with_entry(frame.numbers(entry_name), entry_name, outcome, index)
    return outcome


def _with_entry(entry: Floats, entry_name: str, outcome: Outcome, index: pd.Index) -> Outcome:
    """Add the times of entry, refusing impossible ones."""
    _refuse_negative(entry, entry_name, index)
    if (after_exit := entry > outcome.time).any():
        raise ValueError(
            f"Entry ({entry_name!r}) is after exit ({outcome.time_name!r}) in rows "
            f"{listing(index[after_exit])}. The order is Surv(entry, time, event), with both times "
            "on one clock: correct or remove those rows."
        )
    _refuse_events_at_entry(outcome._replace(entry=entry), index)
    return outcome._replace(entry=entry) if entry.any() else outcome


def with_ties(outcome: Outcome, index: pd.Index) -> Outcome:
    """Times that differ only by rounding error, as `stop - start` leaves them, become the least."""
    times = outcome.time if outcome.entry is None else np.append(outcome.time, outcome.entry)
    distinct = np.unique(times)
    typical = np.median(np.unique(outcome.time[outcome.event > 0]))
    apart = np.diff(distinct) > _ROUNDING * np.maximum(distinct[1:], typical)
    if apart.all():
        return outcome
    least = distinct[np.append(True, apart)]
    time, entry = np.split(least[least.searchsorted(times, "right") - 1], [len(outcome.time)])
    outcome = outcome._replace(time=time, entry=None if outcome.entry is None else entry)
    _refuse_events_at_entry(outcome, index)
    return outcome


def on_event_times(times: Floats, event_times: Floats) -> Floats:
    """`times`, with those that miss an event time only by rounding error moved onto it."""
    place = event_times.searchsorted(times * (1 - _ROUNDING)).clip(max=len(event_times) - 1)
    return np.where(np.isclose(event_times[place], times, _ROUNDING, 0), event_times[place], times)


def read_times(values: Any, name: str = "times") -> Floats:
    """Those at which to predict."""
    if np.ndim(values) > 1:
        raise ValueError(f"{name} must be one time or a list of times.")
    series = pd.Series([values] if np.ndim(values) == 0 else values)
    times = as_numbers(plain_values(series.array), name, series.index)
    if (times < 0).any():
        raise ValueError(f"{name} cannot be negative, but holds {listing(times[times < 0])}.")
    return times


def default_times(times: Floats) -> Floats:
    """Some of the event times, evenly by their rank."""
    positions = np.linspace(0, len(times) - 1, min(len(times), _DEFAULT_TIMES))
    return floats(times[positions.round().astype(int)])


def refuse_instant_events(outcome: Outcome, index: pd.Index) -> None:
    """For a latency that takes the log of time."""
    if (instant := (outcome.time == 0) & (outcome.event > 0)).any():
        raise ValueError(
            f"Rows {listing(index[instant])} have their event at {outcome.time_name} = 0, but this "
            "latency takes the log of time. Give them a small positive time, or use cox()."
        )


def _refuse_events_at_entry(outcome: Outcome, index: pd.Index) -> None:
    if (unseen := (outcome.entry == outcome.time) & (outcome.time * outcome.event > 0)).any():
        raise ValueError(
            f"The event ({outcome.time_name!r}) is at the very time of entry in rows "
            f"{listing(index[unseen])}, but a patient must be event-free to enter. Move their "
            "entry a little earlier, or remove those rows."
        )


def _refuse_negative(time: Floats, name: str, index: pd.Index) -> None:
    if (time < 0).any():
        raise ValueError(
            f"{name!r} is negative in rows {listing(index[time < 0])}. Follow-up starts at 0: "
            "correct or remove those rows."
        )
