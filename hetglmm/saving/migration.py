"""A mixed model's file of format 1 or 2, as a document of the current format."""

import itertools
import math
import re
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from _modelkit.design.collinearity import Aliases
from _modelkit.design.grouping import Grouping
from _modelkit.mixed.integrals import QUADRATURE, Rule
from _modelkit.mixed.satterthwaite import FixedCovariance, Satterthwaite
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.penalties import penalty_shape
from _modelkit.saving.migration import design, printed_facts, shared_estimates
from _modelkit.saving.values import Record
from hetglmm.design.identifiability import Redundant
from hetglmm.design.matrices import Column, factor_slices
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.design.response import Success
from hetglmm.design.specification import Integration, Specification
from hetglmm.inference.containment import Containment, ErrorStratum
from hetglmm.inference.fitted import Resampling
from hetglmm.inference.intervals import Spread
from hetglmm.inference.prediction import Effects
from hetglmm.inference.shares import Shares
from hetglmm.inference.unpenalized import UnpenalizedEstimates
from hetglmm.selection.cholesky import Entries
from hetglmm.tuning.fitted import PenalizedEstimates
from hetglmm.tuning.selector import Selector

_DISPERSED = ("gaussian", "gamma", "negativebinomial")


def migrate(old: Record) -> Record:
    model, rows, is_glmm = old["model"], old["rows"], old["kind"] == "glmm"
    fixed, random = _columns(model["fixed"]), _columns(model["random"])
    screening = rows and rows["screening"]
    if screening:
        screening.setdefault("screen", None)
        for part in screening["fixed"], screening["random"]:
            part["columns"] = _columns(part["columns"])
    spec = Specification(
        formula=old["formula"],
        family=cast(Any, [model["family"], model["link"]]),
        success=_success(model["success"], model["response"]),
        fixed=fixed,
        random=random,
        groupings=tuple(map(_grouping, old["factors"])),
        recipe=_recipe(model["recipe"]),
        screens=old["selects"] if is_glmm else _screens(old),
        redundant=tuple(map(_redundant, model.get("redundant", ()))),
        fixed_intercepts=[column.name for column in fixed[: model["has_intercept"]]],
        event_counts=model.get("event_counts") or _event_counts(old),
        n_incomplete=old["n_incomplete"],
        options=Integration(old["reml"], _rule(old)) if is_glmm else _selector(old),
        **{k: model[k] for k in ("response", "pairs", "notes", "random_intercepts", "has_offset")},
    )
    shared: Record = shared_estimates(old) | {
        "effects": _effects(old, random),
        "separating": old["separating"],
        "is_singular": old["is_singular"],
        "resampling": old["bootstrap"] and _resampling(old, len(fixed)),
        "allows_for_skew": bool(old.get("allows_for_skew")),
        "shares": Shares(old["icc"], old["r_squared"]),
    }
    # The note on groups that were left out follows from the specification.
    notes = shared["recovered_notes"]
    shared["recovered_notes"] = [
        n for n in notes if not n.endswith("group_effects=True) keeps them.")
    ]
    estimates = _unpenalized(old, shared) if is_glmm else _penalized(old, shared)
    return {"spec": spec, "estimates": estimates, "rows": rows}


def _success(text: str | None, response: str) -> Success | None:
    """From a column's name, or `y = level`."""
    if text is None:
        return None
    level = text.removeprefix(f"{response} = ")
    return Success(text) if level == text else Success(response, level)


def _columns(old: list[Record]) -> tuple[Column, ...]:
    return tuple(Column(**one)._replace(pair=one["pair"] and tuple(one["pair"])) for one in old)


def _screens(old: Record) -> bool:
    """A penalized fit does not say, but its rows or its `tsp(...)` term show any given pairs."""
    if screening := old["rows"] and old["rows"]["screening"]:
        return screening["given"] is None
    return old["model"]["pairs"] is not None and not re.search(r"\bpairs\s*=", old["formula"])


def _event_counts(old: Record) -> list[int] | None:
    if (rows := old["rows"]) is None or old["model"]["family"] != "binomial":
        return None
    trials = rows["frequencies"] * rows["trials"]
    return [round(trials @ rows["y"]), round(trials.sum())]


def _grouping(old: Record) -> Grouping:
    name, parts, groups = old["name"], tuple(old["parts"]), old["groups"]
    if groups is None:
        return Grouping(name, parts)
    labels = tuple(map(tuple, groups["labels"]))
    cells = np.ravel_multi_index(tuple(groups["positions"]), tuple(map(len, labels)))
    return Grouping(name, parts, labels, cells)


def _recipe(old: Record) -> FormulaRecipe | ArrayRecipe:
    if old["kind"] == "arrays":
        return ArrayRecipe(
            *(old[k] for k in ("exog", "groups", "random", "exog_re", "takes_offset"))
        )
    designs = dict(enumerate(map(design, [old["fixed"], *old["bars"]]), start=-1))
    factors = {name: tuple(parts) for name, parts in old["factors"].items()}
    return FormulaRecipe(designs, tuple(old["offsets"]), old["parts"], factors)


def _redundant(old: Record) -> Redundant:
    columns = _columns(old["columns"])
    names, n_kept = [column.name for column in columns], len(old["weights"])
    return Redundant(Aliases(names[:n_kept], names[n_kept:], old["weights"], old["slack"]), columns)


def _effects(old: Record, random: tuple[Column, ...]) -> Effects:
    modes = [
        own["groups"]["effects"]
        if own["groups"]
        else np.zeros((own["n_groups"], at.stop - at.start))
        for own, at in zip(old["factors"], factor_slices(random), strict=True)
    ]
    extras = old["params"].tolist()[-1:] if old["model"]["family"] in _DISPERSED else []
    stacked = block_diag(*modes) if modes else np.empty((1, 0))
    return Effects(
        old["fe_params"], old["loadings"], stacked, extras, tuple(m.shape for m in modes)
    )


def _containment(old: Record, each: Floats) -> Containment:
    """Format 1 has only the degrees of freedom of `each` column."""
    if (saved := old.get("containment")) is None:
        return Containment.of_each(each)
    return Containment(**saved | {"strata": [ErrorStratum(**own) for own in saved["strata"]]})


def _resampling(old: Record, p: int) -> Resampling:
    saved = old["bootstrap"]
    return Resampling(
        old["cov_type"].startswith("within"),
        saved["df"],
        _containment(saved, saved["df"].to_numpy()[:p]),
        {name: Spread(**sd) for name, sd in saved["sds"].items()},
        *(saved[name] for name in ("selections", "selection_frequency", "gene_frequency")),
    )


def _rule(old: Record) -> Rule:
    """A file without `points` has `n_quad` along every effect."""
    if old["n_quad"] == 1:
        return Rule()
    points = old.get("points", [old["n_quad"]] * len(old["model"]["random"]))
    return Rule(old.get("integration", QUADRATURE), tuple(points))


def _unpenalized(old: Record, shared: Record) -> UnpenalizedEstimates:
    # A file without degrees of freedom was saved with z tests.
    each = old.get("between_df", np.full(len(old["fe_params"]), np.inf))
    return UnpenalizedEstimates(
        **shared,
        settings={
            "n_quad": "auto" if old.get("chose_points") else old["n_quad"],
            "reml": old["reml"],
        },
        extreme_variance=old["extreme_variance"],
        containment=_containment(old, each),
        satterthwaite=old["satterthwaite"] and Satterthwaite(**old["satterthwaite"]),
        fixed_covariance=old["fixed_covariance"] and FixedCovariance(**old["fixed_covariance"]),
    )


def _selector(old: Record) -> Selector:
    penalty, entries = old["penalty"], old["cholesky_entries"]
    screening = old["rows"] and old["rows"]["screening"]
    shape = "mcp" if penalty in ("auto", "vote") else penalty, old["l1_ratio"], old["concavity"]
    return Selector(
        penalty,
        penalty_shape(*shape),
        old["cov"],
        tuple(old["unpenalized"]),
        is_correlated=entries is not None,
        n_pairs_screened=math.perm(len(screening["genes"]), 2)
        if screening and _screens(old)
        else 0,
        entries=None if entries is None else Entries(*entries),
    )


def _penalized(old: Record, shared: Record) -> PenalizedEstimates:
    facts, lam = printed_facts(old), (old["lam"][0], old["lam"][1])
    printed = {line[0] for line in old["summaries"][0]["tables"][1]["cells"]}
    fixed = _columns(old["model"]["fixed"])
    free = {c.name for c in itertools.compress(fixed, _selector(old).is_unpenalized(fixed))}
    penalized = [name for name in old["selected"] if name not in free]
    hidden = [name for name in penalized if name not in printed]
    rivals = re.search(r"better than the (\d+) that MCP", " ".join(shared["recovered_notes"]))
    same = ("ebic", "icq", "path", "sds", "rank_limit", "selected", "selected_random")
    return PenalizedEstimates(
        **shared,
        **{name: old[name] for name in same},
        settings={
            "criterion": old["criterion"],
            "lam": None if old["tuned"] else lam,
            "method": old["method"],
            "rng": old["seed"],
        },
        penalty=old.get("fitted_penalty") or old["penalty"],
        lam=lam,
        n_factors=old["rank"],
        n_candidates=int(facts["Selected"].split()[2].replace(",", "")),
        by_strength=hidden and hidden + [n for n in penalized if n in printed],
        tuned_on_held_out="held-out" in facts["Method"],
        has_random_intercept=bool(old["model"]["random_intercepts"]),
        judged_signal="Signal" in facts,
        n_rival_pairs=int(rivals[1]) if rivals else 0,
    )
