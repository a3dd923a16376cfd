"""The parts and options that do not go together."""

from collections.abc import Mapping
from typing import Any

from _modelkit.design.matrix import INTERCEPT
from curetree.centres.laws import LINK_LAWS, TIME_LAWS
from curetree.design.centres import CentreDesign
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES, ParametricKind
from curetree.design.sample import Sample

_INSTEAD = "For errors, resamples and folds by centre, leave the bar out and pass cluster={!r}."

Kinds = Mapping[str, tuple[str, Mapping[str, Any]]]  # each part's, with its settings


def check_combination(sample: Sample, kinds: Kinds, is_mixture: Any) -> None:
    if is_mixture not in (True, False):
        raise ValueError(f"mixture must be True or False, not {is_mixture!r}.")
    (incidence, settings), (latency, _) = kinds.values()
    variants = {
        "background mortality": sample.background is not None,
        "mixture=False": not is_mixture,
    }
    for variant in filter(variants.get, variants):
        if not isinstance(LATENCIES[latency], ParametricKind):
            raise ValueError(
                f"A model with {variant} needs a parametric latency, and not {latency}(). For a "
                "hazard of any shape, use flexible()."
            )
    is_learned = not INCIDENCES[incidence].is_regression and incidence != "tree"
    if not is_mixture and (
        is_learned or settings.get("penalty") or settings.get("splits") == "cart"
    ):
        raise ValueError(
            "mixture=False takes a regression without a penalty, or a soft or hard tree, as its "
            "incidence. Leave it out to use any other."
        )
    if sample.centres is not None and sample.centres.design.names:
        variants |= {
            "weights": sample.weighting is not None,
            "shape=": sample.latency.beside is not None,
            "nobody cured": not sample.incidence.names,
        }
        _check_random(sample.centres.design, kinds, next(filter(variants.get, variants), None))


def _check_random(design: CentreDesign, kinds: Kinds, refused: str | None) -> None:
    for (kind, settings), laws in zip(kinds.values(), (LINK_LAWS, TIME_LAWS), strict=True):
        refused = refused or (f"{kind}()" if kind not in laws else None)
        refused = refused or ("a penalty" if settings.get("penalty") else None)
        refused = refused or ("splits='cart'" if settings.get("splits") == "cart" else None)
    if refused:
        raise ValueError(
            f"A model with {refused} takes no random effects. {_INSTEAD.format(design.name)}"
        )
    slopes = set(design.names[: design.split]) - {f"incidence:{INTERCEPT}"}
    if kinds["incidence"][0] == "tree" and slopes:
        raise ValueError(
            f"A tree has no slopes to vary, and takes only (1 | {design.name}). For a random "
            f"slope, use logit(). {_INSTEAD.format(design.name)}"
        )
