"""`Surv(time, event) ~ incidence | latency`, read into its pieces before any data is touched."""

import builtins
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from _modelkit.design.table import Table
from _modelkit.formula.functions import KNOWN, NOT_FITTED
from _modelkit.formula.syntax import factors_in, formula_error, sides, split_call, split_parts
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES

_REMEDIES = {
    "entry": "Without delayed entry, write Surv(time, event).",
    "time": "Name the column of follow-up times.",
    "event": "Name the column that tells events from censoring, as in Surv(days, status == 1).",
}
_TYPES = {2: "right", 3: "counting"}  # by the number of columns
_CONSTANT = re.compile(r"-?\.?\d[\d.]*|True|False|TRUE|FALSE|None|'[^']*'|\"[^\"]*\"")


class Part(NamedTuple):
    """`kind(terms, option=value)`, with the terms as one sum and each value as text."""

    kind: str
    terms: str
    options: dict[str, str]
    strata: list[str]


class CureFormula(NamedTuple):
    entry: str | None
    time: str
    event: str
    incidence: Part
    latency: Part

    @property
    def response(self) -> list[str]:
        return [code for code in (self.entry, self.time, self.event) if code]

    def not_covariates(self, table: Table, freq_weights: Any) -> list[str]:
        """The columns that a dot does not stand for."""
        return table.columns_of(self.response) + [freq_weights] * isinstance(freq_weights, str)


def parse(formula: str, scope: Collection[str]) -> CureFormula:
    """`scope` names the caller's variables, whose functions may stand in terms."""
    left, right = sides(formula)
    response = _response(left, formula)
    parts = split_parts(right)
    if len(parts) != 2:
        raise formula_error(
            "The right side needs two parts with one bar between: who is cured | when the others "
            "have their event, as in 'logit(age) | cox(age)'. A part with no covariates is 1.",
            formula,
            right,
        )
    incidence = _part(parts[0], "incidence", INCIDENCES, formula, scope)
    return CureFormula(*response, incidence, _part(parts[1], "latency", LATENCIES, formula, scope))


def _response(left: str, formula: str) -> tuple[str | None, str, str]:
    call = split_call(left)
    if call is None or call.name != "Surv":
        raise formula_error("The response must be Surv(time, event).", formula, left)
    keywords = dict(call.keywords)
    kind, origin = keywords.pop("type", "").strip("'\""), keywords.pop("origin", None)
    count = len(call.args) + len(keywords)
    # R calls the columns of delayed entry time, time2 and event.
    is_r = count == 3 and "entry" not in keywords and ("time2" in keywords or not call.args)
    names = ("time", "time2", "event") if is_r else tuple(_REMEDIES)[-count:]
    if count not in (2, 3) or not set(keywords) <= set(names):
        raise formula_error(
            "Surv takes the time and the event, as in Surv(days, status == 1), or for delayed "
            "entry Surv(entry, time, event).",
            formula,
            left,
        )
    if not _TYPES[count].startswith(kind):
        raise formula_error(
            f"Surv's type={kind!r} is not fitted with these columns: only right censoring is, as "
            "Surv(time, event), or with delayed entry as Surv(entry, time, event).",
            formula,
            left,
        )
    unnamed = [name for name in names if name not in keywords]
    given = {**dict(zip(unnamed, call.args, strict=True)), **keywords}
    arguments = {
        own: given[name] for own, name in zip(tuple(_REMEDIES)[-count:], names, strict=True)
    }
    for name, code in arguments.items():
        if _CONSTANT.fullmatch(code):
            problem = f"Surv's {name} is the constant {code}, but must differ between patients. "
            raise formula_error(problem + _REMEDIES[name], formula, left)
    if origin is not None:
        arguments |= {n: f"({c}) - ({origin})" for n, c in arguments.items() if n != "event"}
    return arguments.get("entry"), arguments["time"], arguments["event"]


def _part(
    text: str, role: str, kinds: Mapping[str, Any], formula: str, scope: Collection[str]
) -> Part:
    call = split_call(text)
    if call is None or call.name not in kinds:
        call = split_call(f"{next(iter(kinds))}({text})")
    assert call is not None
    for option in call.keywords:
        if option not in kinds[call.name].settings:
            known = ", ".join(kinds[call.name].settings)
            raise formula_error(
                f"{call.name}() has no setting {option!r}. It takes "
                + (f"terms and {known}." if known else "terms only."),
                formula,
                option,
            )
    args, options = list(call.args), dict(call.keywords)
    if "estimator" in kinds[call.name].settings and "estimator" not in options and args:
        options["estimator"] = args.pop(0)
    for option, code in options.items():
        _check_setting(option, code, formula, scope)
    terms = " + ".join(args) or "1"
    strata: list[str] = []
    if call.name == "cox":
        terms, strata = _without_strata(terms)
    for code in factors_in(terms):
        _check_function(code, role, kinds, formula, scope)
    return Part(call.name, terms, options, strata)


def _check_setting(option: str, code: str, formula: str, scope: Collection[str]) -> None:
    """A bare word must be a variable of the caller's."""
    if not code.isidentifier() or code in scope or code in KNOWN or _CONSTANT.fullmatch(code):
        return
    remedy = f"If you mean the word itself, put it in quotes: {option}={code!r}."
    if code.capitalize() in ("True", "False", "None"):
        remedy = f"Write {option}={code.capitalize()}."
    elif option == "estimator":
        remedy = "learner() takes a scikit-learn classifier, and then the terms."
    raise formula_error(f"No variable {code!r} is defined. {remedy}", formula, code)


def strata_calls(terms: str) -> Iterator[tuple[str, list[str]]]:
    """For each `strata(a, b)` in `terms`, a pattern for it in any spacing, and its arguments."""
    for code in factors_in(terms):
        call = split_call(code)
        if call is not None and call.name == "strata":
            # The other settings of R's only word the labels.
            if call.keywords.keys() - {"na.group", "shortlabel", "sep"} or not call.args:
                raise formula_error("strata() takes variables, as in strata(site).", terms, code)
            keeps_gaps = call.keywords.get("na.group") in ("TRUE", "T", "True")
            args = [f"addNA({arg})" if keeps_gaps else arg for arg in call.args]
            yield r"\b" + r"\s*".join(map(re.escape, "".join(code.split()))), args


def _without_strata(terms: str) -> tuple[str, list[str]]:
    """The other terms, and the arguments of each `strata()` that is added to them."""
    strata = []
    for pattern, args in strata_calls(terms):
        strata += args
        terms = re.sub(rf"(^|\+)\s*{pattern}\s*(?=$|[-+])", r"\1 1 ", terms)
    return terms, list(dict.fromkeys(strata))


def _check_function(
    code: str, role: str, kinds: Collection[str], formula: str, scope: Collection[str]
) -> None:
    call = split_call(code)
    if call is None:
        return
    if call.name == "offset":
        problem = "Cure models take no offset. Give the variable as a term."
    elif call.name == "strata":
        problem = (
            "strata() must be a term by itself in cox(), as in cox(age, strata(site)). Anywhere "
            "else, use C() for a categorical variable."
        )
    elif call.name in kinds:
        problem = f"{call.name}() must be the whole {role}: put every term inside it."
    elif call.name in (*KNOWN, "Q", "cols") or call.name in scope or hasattr(builtins, call.name):
        return
    elif call.name in NOT_FITTED:
        problem = f"{call.name}() {NOT_FITTED[call.name]}"
    else:
        problem = (
            f"{call.name}() is neither a model for the {role} nor a known function. The "
            f"{role} models are {', '.join(f'{kind}()' for kind in kinds)}, and the formula reads "
            "'Surv(time, event) ~ incidence | latency'."
        )
    raise formula_error(problem, formula, code)
