"""A cure model's older file, as a document of the current format."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from _modelkit.design.collinearity import Aliases
from _modelkit.design.strata import Strata
from _modelkit.numerics.penalties import penalty_shape
from _modelkit.saving.migration import design, printed_facts, shared_estimates, variable
from _modelkit.saving.values import Record
from curetree.design.columns import Columns, Relations
from curetree.design.latencies import WITHDRAWN_TAILS
from curetree.design.specification import PartDesign, Specification
from curetree.incidence.tree.conditions import Membership, Range
from curetree.incidence.tree.rules import Branch, Tree
from curetree.inference.fitted import CureEstimates, Observed
from curetree.inference.sensitivity import Sensitivity
from curetree.likelihood.scaling import Scaling
from curetree.likelihood.sparsity import PenaltyPath, Sparsity
from curetree.likelihood.uncertainty import Spread

_BASELINES = {
    "weibull": ("Intercept", "log_shape"),
    "lognormal": ("Intercept", "log_scale"),
    "loglogistic": ("Intercept", "log_scale"),
}
_ACCELERATED = ("aft", "lognormal", "loglogistic")


def migrate(old: Record) -> Record:
    model, rows = old["model"], old["rows"]
    incidence, latency = _part(old, "incidence"), _part(old, "latency")
    # Format 1 left Breslow's rule unsaid, and had two tails that a new fit no longer takes.
    if rows is not None and latency.kind == "cox":
        rows["latency_options"].setdefault("ties", "breslow")
    spec = Specification(
        old["formula"],
        model["response"],
        incidence,
        latency,
        "auto" if rows is not None and model["tail"] in WITHDRAWN_TAILS else model["tail"],
        model["event_times"],
        old["n_incomplete"],
        [] if rows is None else rows["notes"],
    )
    same = ("tail", "cure_fraction", "cure_fraction_se", "icq", "unsettled", "refits")
    estimates = CureEstimates(
        **shared_estimates(old),
        **{name: old[name] for name in same},
        parts=old["fit"],
        spread=Spread(old["covariance_root"], old["flat_directions"]),
        sensitivity=old.get("sensitivity") and _sensitivity(old["sensitivity"]),
        has_errors=not old["cov_type"].startswith("none"),
        tree=old["tree"] and _tree(old["tree"], incidence.columns),
        path=old["path"] and _path(old["path"], old["flat_directions"]),
        observed=_observed(old) if rows is None else None,
        widened=old.get("widened", not incidence.is_regression),
    )
    return {"spec": spec, "estimates": estimates, "rows": rows}


def _observed(old: Record) -> Observed:
    """As printed. The other facts serve only the notes, which are recovered whole."""
    plateau = old["summaries"][0]["tables"][1]["cells"][1][1]
    return Observed(int(printed_facts(old)["Events"].replace(",", "")), float(plateau))


def _part(old: Record, role: str) -> PartDesign:
    part = old["model"][role]
    kind, names, scaling = part["kind"], part["names"], part["scaling"]
    if strata := part["strata"]:
        combinations = pd.MultiIndex.from_arrays(list(strata["combinations"].T))
        variables = list(map(variable, strata["variables"]))
        strata = Strata(variables, combinations, np.empty(0, dtype=np.int64))
    if relations := part.get("relations"):
        aliases = Aliases(*(relations[k] for k in ("kept", "left_out", "weights", "slack")))
        relations = Relations(aliases, relations["levels"])
    # Only the notes need the penalty, and only with the rows are they ever written afresh.
    options, sparsity = old["rows"][f"{role}_options"] if old["rows"] else {}, None
    if options.get("penalty"):
        flags = old["path"]["penalized"]
        own = flags[: len(names)] if role == "incidence" else flags[len(flags) - len(names) :]
        shape = penalty_shape(options["penalty"], concavity=options.get("concavity"))
        sparsity = Sparsity(shape, own, options.get("lam"))
    columns = Columns(
        np.empty((0, len(names))),
        names,
        part["offered"],
        part["design"] and design(part["design"]),
        tuple(part["left_out"]),
        strata,
        relations,
    )
    scaling = scaling and Scaling(scaling["centre"], scaling["spread"], scaling["has_intercept"])
    baseline = _BASELINES.get(kind, ())
    return PartDesign(
        kind, part["title"], columns, scaling, sparsity, baseline, kind in _ACCELERATED
    )


def _sensitivity(old: Record) -> Sensitivity:
    same = ("z", "level", "level_error", "params", "typical", "summit", "alone", "is_profile")
    return Sensitivity(
        **{name: old[name] for name in same},
        roots=old["covariance_roots"],
        parts=old["fits"],
        spread=Spread(old["typical_root"], old["typical_root"][:, :0]),
    )


def _tree(old: Record, columns: Columns) -> Tree:
    """Older files have only the words of a rule. One that cannot be read back stays as words."""
    name = _any_of(variable.label for variable in columns.variables)
    level = _any_of(one for variable in columns.variables for one in variable.levels or ())
    term = rf" ([-+]) (\S+) \* (?:\[({name}) = ({level})\]|({name}))"

    def read(rule: str) -> Iterator[Range | Membership]:
        for text in re.split(rf" and (?=(?:\S+ < )?(?:{name}) )", rule):
            if found := re.fullmatch(rf"({name}) (?:= (.*)|in \{{(.*)\}})", text):
                values = re.findall(rf"({level})(?:, |$)", found[3]) if found[3] else [found[2]]
                yield Membership(found[1], tuple(values))
            elif found := re.fullmatch(
                r"(?:([-+.e\d]+) < )?(.*) (?:<= ([-+.e\d]+)|> ([-+.e\d]+))", text
            ):
                subject = tuple(
                    (float(sign + weight), plain or Membership(factor, (value,)))
                    for sign, weight, factor, value, plain in re.findall(term, f" + 1 * {found[2]}")
                )
                low, high = found[1] or found[4] or -math.inf, found[3] or math.inf
                yield Range(subject, float(low), float(high))

    def recovered(branch: Branch) -> Branch:
        conditions = tuple(read(branch.rule))
        is_same = " and ".join(map(str, conditions)) == branch.rule
        return branch._replace(conditions=conditions) if is_same else branch

    fields = ("node", "depth", "condition", "rule", "blend", "size", "cure_rate", "cure_limit")
    plain = (Branch._make([*map(b.get, fields), tuple(b["within"]), ()]) for b in old["branches"])
    branches = tuple(recovered(branch) if branch.depth else branch for branch in plain)
    return Tree(branches, tuple(old["params"]), old["is_typical"])


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _path(old: Record, flat: np.ndarray) -> PenaltyPath:
    fields = "lam sizes llf ebic converged coef chosen penalized dropped cut_short"
    return PenaltyPath._make([*(old[name] for name in fields.split()), flat])
