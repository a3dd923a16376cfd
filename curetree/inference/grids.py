"""The times at which curves are read, to give hazards, areas and quantiles."""

import math

import numpy as np

from _modelkit.numerics.compiled import Floats, floats
from curetree.design.specification import Specification

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)
_MOST_STEPS = 1000  # More event times are thinned, which moves an area by about 1 in 100,000.
_ROUGH = 60  # panels of an area that serves only for its errors
_PANEL_YEARS = 4.0  # under a life table, whose hazard doubles in about eight
_NARROW = 1e-5  # a window that gives a smooth hazard to nine digits, as a share of the time
_AT_ONCE = 1e-200  # stands for time 0
_FARTHEST = 1e3  # times the last event, for limits of a quantile


def windows(spec: Specification, times: Floats) -> Floats:
    """The start and end of a window about each time, in turn.

    A step baseline needs wide ones, which run from one event time to another.
    """
    start, end = np.outer([1 - _NARROW, 1 + _NARROW], np.maximum(times, _AT_ONCE))
    if spec.tail != "parametric":
        edges, half = np.union1d(0.0, spec.event_times), times * math.tanh(spec.bandwidth)
        inside = (times <= edges[-1]) & (len(edges) > 1)
        first = edges.searchsorted(times - half, "right").clip(1, len(edges) - 1) - 1
        last = np.maximum(edges.searchsorted(times + half), first + 1).clip(max=len(edges) - 1)
        start, end = np.where(inside, edges[first], start), np.where(inside, edges[last], end)
    return np.column_stack((start, end)).ravel()


def quadrature(spec: Specification, ends: Floats, rough: bool = False) -> tuple[Floats, Floats]:
    """Times, and their weights in the area up to each of `ends`. An infinite end is a lifetime."""
    events, population = spec.event_times[spec.event_times > 0], spec.population
    events = events if len(events) else np.ones(1)
    if np.isinf(ends).any():
        if population is None:
            raise ValueError(
                "Life-years need background=LifeTable(...), since without one the cured never "
                "die. For the mean time up to a horizon, use which='rmst' with times=."
            )
        ends = np.where(np.isinf(ends), population.mortality.lifetime, ends)
    last, ratio = float(ends.max(initial=0.0)), 2.0 if rough else 1.4
    edges = [ends, _ladder(events[-1], last, ratio)]
    if population is not None:
        span, unit = population.mortality.span, population.mortality.unit
        edges.append(np.arange(0, span, _PANEL_YEARS * (1 + rough) / unit))
    if is_smooth := spec.tail == "parametric":
        early, *later = np.quantile(events, np.linspace(0.05, 1, 4 if rough else 12))
        edges += [floats(later), early / 3.0 ** np.arange(1, 3 if rough else 9)]
        edges.append(_ladder(early, events[-1], ratio**1.5))
    else:
        edges.append(_thinned(events[events < last], _ROUGH if rough else _MOST_STEPS))
        if spec.latency.accelerated:  # Each patient's steps are at times of their own.
            edges.append(
                np.linspace(0, min(last, 3 * events[-1]), _ROUGH if rough else _MOST_STEPS)
            )
    cuts = np.unique(np.concatenate([[0.0, events[-1]], *edges]).clip(max=last))
    middle, half = (cuts[1:] + cuts[:-1]) / 2, np.diff(cuts) / 2
    is_curved = is_smooth | (middle > events[-1])
    times = np.append(middle[~is_curved], middle[is_curved, None] + half[is_curved, None] * _NODES)
    weights = np.append(2 * half[~is_curved], half[is_curved, None] * _WEIGHTS)
    return times, weights[:, None] * (times[:, None] < ends)


def dense_times(spec: Specification) -> Floats:
    """From long before the first event to long after the last."""
    events = spec.event_times[spec.event_times > 0]
    events = events if len(events) else np.ones(1)
    if spec.tail == "parametric":
        early = np.geomspace(events[0] / _FARTHEST, events[0], 40)
        return np.unique([*early, *_ladder(events[0], events[-1] * _FARTHEST, 1.04)])
    late = _ladder(np.nextafter(events[-1], np.inf) * (1 + 1e-7), events[-1] * _FARTHEST, 1.1)
    own = np.geomspace(events[0] / 10, events[-1], 400 * spec.latency.accelerated)
    return np.unique([0.0, *_thinned(events, _MOST_STEPS // 2), *late, *own])


def _ladder(first: float, last: float, ratio: float) -> Floats:
    steps = math.ceil(math.log(max(last / first, 1.0)) / math.log(ratio))
    return first * ratio ** np.arange(steps + 1)


def _thinned(times: Floats, most: int) -> Floats:
    """All of them, or some that are even in rank and some that are even in time."""
    if len(times) <= most:
        return times
    by_time = times.searchsorted(np.linspace(0, times[-1], most // 2))
    return times[np.union1d(np.linspace(0, len(times) - 1, most // 2).astype(int), by_time)]
