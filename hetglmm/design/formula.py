"""A mixed-model formula as terms: the response, fixed effects, bars, offsets and `tsp`."""

import itertools
from typing import NamedTuple

from _modelkit.design.table import Table, plain_terms
from _modelkit.formula.survival import surv_arguments, without_strata
from _modelkit.formula.syntax import (
    Call,
    Terms,
    factors_in,
    formula_error,
    sides,
    split_bars,
    split_call,
    split_parts,
)
from _modelkit.limits import refuse_over
from hetglmm.design.residual_syntax import ResidualTerm, refuse_pasted

MAX_FACTORS = 50
_CURE_PARTS = ("logit", "probit", "cloglog", "tree", "cox", "weibull", "lognormal", "loglogistic")


class RandomTerms(NamedTuple):
    """The effects of one bar."""

    terms: Terms
    independent: bool
    factor: str  # the name of its grouping factor


class MixedFormula(NamedTuple):
    """Each entry is the code of a factor, or terms made of such codes."""

    response: str
    counts: tuple[str, ...]  # the successes and failures of cbind, if the response is that
    fixed: Terms
    offsets: tuple[str, ...]
    bars: tuple[RandomTerms, ...]
    factors: dict[str, tuple[str, ...]]  # the parts of each grouping factor, by its name
    pairs: str | None  # the tsp(...) factor, under which a bare `tsp` is also filed
    genes: list[str] | None  # the table's own columns that it reads, unless it brings a table
    survival: tuple[str, ...] = ()  # any start, the stop and the event, if the response is Surv
    strata: tuple[str, ...] = ()
    repeated: tuple[str, ...] = ()  # the visit, the subject and any arm of correlated residuals

    @property
    def outcome(self) -> list[str]:
        """The factors that make up the response."""
        return list(self.counts or self.survival or [self.response])

    @property
    def group(self) -> list[str]:
        """Every part of a grouping factor."""
        return _parts(self.factors)

    @property
    def codes(self) -> list[str]:
        """Every factor that is evaluated on the table's rows."""
        parts = [self.fixed, *(bar.terms for bar in self.bars)]
        predictors = [code for part in parts for code in part.codes if code != self.pairs]
        return [
            *self.outcome,
            *predictors,
            *self.offsets,
            *self.group,
            *self.strata,
            *self.repeated,
        ]


def read_formula(
    table: Table, also_used: list[str], residual: ResidualTerm | None = None
) -> MixedFormula:
    """The table's formula. `also_used` names columns that `.` must leave out."""
    formula = table.formula
    response, right = sides(formula)
    survival = _survival(response, right, formula)
    refuse_pasted(right, formula)
    fixed_text, bars = split_bars(right)
    fixed_text, strata = without_strata(fixed_text) if survival else (fixed_text, [])
    counts = _counts(response, formula)
    factors, factors_of_bars = _grouping_factors([bar.group for bar in bars], formula)
    group = tuple(_parts(factors))
    texts = [fixed_text, *(bar.effects for bar in bars)]
    pairs = _pair_factor(texts, formula)
    outcome = table.columns_of(counts or survival or [response])
    genes = _gene_columns(pairs, table) if pairs else None
    used = [*outcome, *table.columns_of([*group, *strata]), *also_used, *(genes or [])]
    used += table.columns_of(residual.subject if residual else ())

    fixed, *effects = (table.terms(text, used) for text in texts)
    offsets = tuple(code for code in fixed.codes if _call_of("offset", code))
    fixed = fixed._replace(terms=tuple(t for t in fixed.terms if t[0] not in offsets or t[1:]))
    # The baseline is a Cox model's intercept, so factors are coded beside one, as in coxph.
    fixed = fixed._replace(intercept=fixed.intercept or bool(survival))
    effects = [_with_pairs_named(terms, pairs) for terms in effects]
    itself = [] if counts or len(outcome) > 1 else outcome
    itself = [survival[-2], *table.columns_of(survival[-1:])] if survival else itself
    for terms in [fixed, *effects, Terms(False, (group,))]:
        _refuse_misplaced(terms, itself, formula)
    for terms, bar in zip(effects, bars, strict=True):
        if not (terms.intercept or terms.terms):
            raise formula_error("This bar has no effects; write (1 | group).", formula, bar.effects)
    random = tuple(
        RandomTerms(terms, bar.independent, name)
        for terms, bar, names in zip(effects, bars, factors_of_bars, strict=True)
        for name in names
    )
    return MixedFormula(
        response, counts, fixed, offsets, random, factors, pairs, genes, survival, tuple(strata)
    )._replace(repeated=tuple(residual.codes) if residual else ())


def pair_arguments(code: str, formula: str) -> dict[str, str]:
    """The arguments of `tsp(...)` by name, as text."""
    call = _call_of("tsp", code)
    names = ("genes", "top", "disjoint", "pairs", "screen")
    arguments = {**dict(zip(names, call.args, strict=False)), **call.keywords} if call else {}
    wrong = not call or len(arguments) != len(call.args) + len(call.keywords)
    if wrong or not set(arguments) <= set(names) or not {"genes", "pairs"} & set(arguments):
        raise formula_error(
            "Write tsp(genes), where genes is a list of column names or a samples-by-genes table. "
            "The options are top, disjoint, pairs and screen.",
            formula,
            code,
        )
    return arguments


def _call_of(name: str, code: str) -> Call | None:
    call = split_call(code) if code.startswith(name) else None
    return call if call and call.name == name else None


def _survival(response: str, right: str, formula: str) -> tuple[str, ...]:
    if not _call_of("Surv", response):
        return ()
    parts = split_parts(right)
    if len(parts) == 2 or any(_call_of(kind, part) for kind in _CURE_PARTS for part in parts):
        raise formula_error(
            "A right side of the form 'incidence | latency' is a cure model: fit it with "
            "curetree.mixture_cure. For a Cox model, put each random effect in parentheses: "
            "Surv(time, event) ~ x + (1 | group).",
            formula,
            right,
        )
    return tuple(code for code in surv_arguments(response, formula) if code)


def _counts(response: str, formula: str) -> tuple[str, ...]:
    call = _call_of("cbind", response)
    if call is None:
        return ()
    counts = (*call.args, *call.keywords.values())
    if len(set(counts)) != 2 or len(counts) != 2 or len(call.keywords) == 1:
        raise formula_error("Write cbind(successes, failures).", formula, response)
    return counts


def _grouping_factors(
    groups: list[str], formula: str
) -> tuple[dict[str, tuple[str, ...]], list[list[str]]]:
    """The parts of each factor by its name, and the names of the factors after each bar."""
    factors: dict[str, tuple[str, ...]] = {}
    names: dict[frozenset[str], str] = {}  # `a:b` and `b:a` are one factor
    of_bars = []
    for group in groups:
        terms = plain_terms(group).terms
        if not terms:
            raise formula_error("Name a grouping column after the bar.", formula, f"|{group}")
        # lme4 writes a/b/c out as c:(b:a), b:a and a.
        is_nested = len(terms) > 1 and all(a == b[:-1] for a, b in itertools.pairwise(terms))
        for term in terms[::-1] if is_nested else terms:
            name = _nested_name(term) if is_nested else ":".join(term)
            if names.setdefault(frozenset(term), name) == name:
                factors[name] = term[::-1] if is_nested else term
        of_bars.append([names[frozenset(term)] for term in terms])
    refuse_over(MAX_FACTORS, len(factors), "grouping factors", "Group by fewer variables.")
    return factors, of_bars


def _nested_name(term: tuple[str, ...]) -> str:
    return ":".join(term[::-1]) if len(term) < 3 else f"{term[-1]}:({_nested_name(term[:-1])})"


def _parts(factors: dict[str, tuple[str, ...]]) -> list[str]:
    return list(dict.fromkeys(part for parts in factors.values() for part in parts))


def _pair_factor(texts: list[str], formula: str) -> str | None:
    codes = (code for text in texts if "tsp" in text for code in factors_in(text))
    found = list(dict.fromkeys(code for code in codes if _call_of("tsp", code)))
    if len(found) > 1:
        raise formula_error(
            "A formula has one tsp(...) term. Inside a bar, write tsp alone for the same pairs.",
            formula,
            found[1],
        )
    return found[0] if found else None


def _gene_columns(pairs: str, table: Table) -> list[str] | None:
    code = pair_arguments(pairs, table.formula).get("genes")
    if code is None:
        return None
    value = None if code.isidentifier() and code not in table.scope else table.option(code)
    return None if hasattr(value, "columns") else table.column_names(code, pairs)


def _with_pairs_named(terms: Terms, pairs: str | None) -> Terms:
    named = (tuple(pairs if pairs and code == "tsp" else code for code in t) for t in terms.terms)
    return terms._replace(terms=tuple(dict.fromkeys(named)))


def _refuse_misplaced(terms: Terms, outcome: list[str], formula: str) -> None:
    for code in terms.codes:
        if _call_of("offset", code):
            raise formula_error("offset() stands alone among the fixed effects.", formula, code)
        if _call_of("strata", code):
            problem = "strata() stands alone among the fixed effects of Surv(time, event)."
            raise formula_error(f"{problem} Anywhere else, use C().", formula, code)
        if code in outcome:
            raise formula_error(
                f"{code!r} is the response, so it cannot be a predictor too.", formula, code
            )
