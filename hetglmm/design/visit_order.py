"""The order of the visits, on which an autoregressive or Toeplitz correlation depends."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.values import find_levels, is_text, known_codes, listing
from _modelkit.design.frame import Frame
from _modelkit.formula.functions import Factor
from _modelkit.numerics.compiled import Ints, ints

# The hyphen of "V-1" is no sign, but that of "Day -7" is.
_NUMBER = re.compile(r"((?:(?<!\S)-)?\d+(?:\.\d+)?)")


class Schedule(NamedTuple):
    """The visits that occur, first to last."""

    codes: Ints
    labels: tuple[Hashable, ...]
    doubt: str = ""  # about their order or their spacing


def read_schedule(frame: Frame, code: str, kind: str, needs_order: bool) -> Schedule:
    """An order that the labels do not settle is refused, if the structure `needs_order`."""
    values, written = frame.values(code), frame.learn(code)[1]
    codes, labels = find_levels(values)
    if (codes < 0).any() or not {np.inf, -np.inf}.isdisjoint(labels):
        raise ValueError(f"The visit {code!r} is undefined or infinite in some rows. Correct them.")
    if isinstance(written, Factor) and written.levels is not None:
        used, codes = np.unique(known_codes(values, written.levels, code), return_inverse=True)
        return Schedule(ints(codes), tuple(written.levels[k] for k in used))
    if not is_text(values):
        is_plain = needs_order and not isinstance(written, Factor)
        return Schedule(codes, labels, _spacing(labels, labels, code, kind) * is_plain)
    texts = list(map(str, labels))
    order = sorted(range(len(texts)), key=lambda k: _natural(texts[k]))
    is_declared = isinstance(values, pd.Categorical)
    if not is_declared:
        codes, labels = ints(np.argsort(order)[codes]), tuple(labels[k] for k in order)
    if not needs_order or len(labels) < 3:
        return Schedule(codes, labels)
    times, is_alphabetical = _times(labels), texts == sorted(texts)
    how = (
        f"{kind} depends on the order of the visits. Give it, as in "
        "pd.Categorical(values, categories=[first, second, ...], ordered=True), or use numbers."
    )
    if not is_declared and times is None:
        raise ValueError(f"{code!r} is text that tells no order ({listing(labels)}), and {how}")
    if is_declared and (is_jumbled(labels) or (is_alphabetical and order != sorted(order))):
        raise ValueError(
            f"The categories of {code!r} are in an order that their numbers contradict "
            f"({listing(labels, 12)}), and {how}"
        )
    if is_declared and is_alphabetical and times is None and not values.ordered:
        doubt = f"The categories of {code!r} are taken in alphabetical order, and {how}"
        return Schedule(codes, labels, doubt)
    if is_declared:
        return Schedule(codes, labels, _skipped(frame.categories(code), labels, code, kind))
    is_plain = not isinstance(written, Factor)
    return Schedule(codes, labels, _spacing(times or (), labels, code, kind) * is_plain)


def is_jumbled(labels: Sequence[Hashable]) -> bool:
    """Whether the numbers in these labels neither rise nor fall throughout."""
    times = _times(labels)
    return times is not None and bool(np.ptp(np.sign(np.diff(times))) > 0)


def _natural(text: str) -> list[Any]:
    return [float(part) if k % 2 else part for k, part in enumerate(_NUMBER.split(text))]


def _times(labels: Sequence[Hashable]) -> list[float] | None:
    """The numbers of labels that differ in one number only, as "Week 2" and "Week 12" do."""
    parts = [_natural(str(label)) for label in labels]
    decimals = re.findall(r"\d\.(\d+)", " ".join(map(str, labels)))
    if len(set(map(len, decimals))) > 1 and any(d[1:].endswith("0") for d in decimals):
        return None  # "1.10" beside "1.9" may be the tenth visit
    if len({tuple(own[::2]) for own in parts}) > 1:
        return None
    varying = [own for own in zip(*(own[1::2] for own in parts), strict=True) if len(set(own)) > 1]
    return list(varying[0]) if len(varying) == 1 and len(set(varying[0])) == len(labels) else None


def _spacing(times: Sequence[Any], labels: Sequence[Hashable], code: str, kind: str) -> str:
    if len(times) < 3:
        return ""
    steps = np.diff(np.array(times))
    if np.allclose(np.array(steps / steps[0], dtype=float), 1.0, rtol=1e-3):
        return ""
    return (
        f"The visits of {code!r} are unevenly spaced ({listing(labels, 12)}), but {kind} counts "
        "one step from each to the next, as mmrm and SAS do. If that is meant, make them an "
        "ordered categorical. us assumes no spacing."
    )


def _skipped(declared: Sequence[Any], labels: Sequence[Hashable], code: str, kind: str) -> str:
    used = np.flatnonzero(pd.Index(declared).isin(labels))
    gaps = [declared[k] for k in range(used[0], used[-1]) if k not in used] if len(used) else []
    if not gaps:
        return ""
    return (
        f"No fitted row has {listing(gaps)} in {code!r}, so {kind} counts the visits on either "
        "side as one step apart, as mmrm does. If that is meant, remove the unused categories."
    )
