"""`Surv(time, event) ~ incidence | latency`, read into its pieces before any data is touched."""

import builtins
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from _modelkit.design.table import Table, plain_terms
from _modelkit.formula.functions import KNOWN, NOT_FITTED
from _modelkit.formula.survival import CONSTANT, surv_arguments, without_strata
from _modelkit.formula.syntax import (
    Bar,
    factors_in,
    formula_error,
    sides,
    split_bars,
    split_call,
    split_parts,
)
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES


class Part(NamedTuple):
    """`kind(terms, option=value)`, with the terms as one sum and each value as text."""

    kind: str
    terms: str
    options: dict[str, str]
    strata: list[str]
    bars: list[Bar]


class CureFormula(NamedTuple):
    entry: str | None
    time: str
    event: str
    incidence: Part
    latency: Part
    centre: tuple[str, ...]  # the parts of the grouping factor, if there are bars

    @property
    def response(self) -> list[str]:
        return [code for code in (self.entry, self.time, self.event) if code]

    def not_covariates(self, table: Table, *arguments: Any) -> list[str]:
        """The columns that a dot does not stand for. Any of `arguments` may name one."""
        named = [argument for argument in arguments if isinstance(argument, str)]
        return table.columns_of([*self.response, *self.centre]) + named


def parse(formula: str, scope: Collection[str]) -> CureFormula:
    """`scope` names the caller's variables, whose functions may stand in terms."""
    left, right = sides(formula)
    parts = split_parts(right)
    if len(parts) == 1 and "Surv" not in left and split_bars(right)[1]:
        raise formula_error(
            "This is a mixed model with no survival time: fit it with hetglmm.glmm. The response "
            "of a cure model must be Surv(time, event).",
            formula,
            left,
        )
    response = surv_arguments(left, formula)
    if len(parts) == 1 and split_bars(right)[1]:
        raise formula_error(
            "This is a Cox model with random effects and no cure part: fit it with hetglmm.glmm. "
            "A cure model has two parts, as in 'logit(x, (1 | centre)) | cox(x, (1 | centre))'.",
            formula,
            right,
        )
    if len(parts) != 2:
        raise formula_error(
            "The right side needs two parts with one bar between: who is cured | when the others "
            "have their event, as in 'logit(age) | cox(age)'. A part with no covariates is 1.",
            formula,
            right,
        )
    incidence = _part(parts[0], "incidence", INCIDENCES, formula, scope)
    latency = _part(parts[1], "latency", LATENCIES, formula, scope)
    centre = _grouping_factor([*incidence.bars, *latency.bars], formula)
    return CureFormula(*response, incidence, latency, centre)


def _grouping_factor(bars: list[Bar], formula: str) -> tuple[str, ...]:
    factors: dict[frozenset[str], tuple[str, ...]] = {}
    for bar in bars:
        if not (terms := plain_terms(bar.group).terms):
            raise formula_error("Name a grouping column after the bar.", formula, f"|{bar.group}")
        factors |= {frozenset(term): factors.get(frozenset(term), term) for term in terms}
        if len(factors) > 1:
            raise formula_error(
                "A cure model takes random effects by one factor, but this has "
                f"{' and '.join(repr(':'.join(term)) for term in factors.values())}. Keep one, and "
                "give the other as a term or in strata().",
                formula,
                bar.group,
            )
    return next(iter(factors.values()), ())


def joined_terms(args: list[str], formula: str) -> str:
    """The arguments of a part as one sum."""
    for arg in args:
        if "|" in arg and len(split_parts(arg)) > 1:
            problem = "Put a random effect in parentheses of its own, as in logit(x, (1 | centre))."
            raise formula_error(problem, formula, arg)
    return " + ".join(args) or "1"


def _part(
    text: str, role: str, kinds: Mapping[str, Any], formula: str, scope: Collection[str]
) -> Part:
    call = split_call(text)
    if call is not None and call.name == "exp" and role == "latency":
        problem = f"For that distribution write exponential(); for a term, cox({text.strip()})."
        raise formula_error(f"exp() is ambiguous as a latency. {problem}", formula, text)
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
    terms, bars = joined_terms(args, formula), list[Bar]()
    if "|" in terms and (found := split_bars(terms))[1]:
        terms, bars = found
    strata: list[str] = []
    if call.name == "cox":
        terms, strata = without_strata(terms)
    for code in factors_in(" + ".join([terms, *(bar.effects for bar in bars)])):
        _check_function(code, role, kinds, formula, scope)
    return Part(call.name, terms, options, strata, bars)


def _check_setting(option: str, code: str, formula: str, scope: Collection[str]) -> None:
    """A bare word must be a variable of the caller's."""
    if not code.isidentifier() or code in scope or code in KNOWN or CONSTANT.fullmatch(code):
        return
    remedy = f"If you mean the word itself, put it in quotes: {option}={code!r}."
    if code.capitalize() in ("True", "False", "None"):
        remedy = f"Write {option}={code.capitalize()}."
    elif option == "estimator":
        remedy = "learner() takes a scikit-learn classifier, and then the terms."
    raise formula_error(f"No variable {code!r} is defined. {remedy}", formula, code)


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
