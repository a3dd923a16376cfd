"""R's `. ~ . + x` for a formula with two parts."""

from collections.abc import Mapping
from typing import Any

from patsy import PatsyError

from _modelkit.design.table import Table
from _modelkit.design.updating import Source, has_dot, new_sides, updated_terms
from _modelkit.formula.bars import updated_bars
from _modelkit.formula.survival import strata_apart
from _modelkit.formula.syntax import Bar, formula_error, sides, split_call, split_parts
from curetree.design.formula import Part, joined_terms, parse
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES
from curetree.design.sample import BESIDE, beside_terms


def updated_formula(old: str, new: str, source: Source, scope: Mapping[str, Any]) -> str:
    """`new`, with each dot written out. A right side with no bar applies to both parts."""
    left, right = new_sides(new)
    texts = split_parts(right)
    if len(texts) > 2:
        raise formula_error("The right side has at most one bar: incidence | latency.", new, right)
    variables = source.over(scope)
    parsed, table = parse(old, variables), Table(source.data, old, variables)
    by_row = (
        source.keywords[name] for name in ("freq_weights", "weights", "cluster", "background")
    )
    used = parsed.not_covariates(table, *by_row)
    bars = [*parsed.incidence.bars, *parsed.latency.bars] if len(texts) == 1 else []
    incidence = _updated_part(texts[0], parsed.incidence, INCIDENCES, table, used, bars)
    if parsed.incidence.terms.strip() == "0":  # Cure comes in only when named, with its intercept.
        cured = parsed.incidence._replace(terms="1")
        is_kept = len(texts) == 1 or incidence == "logit(0)"
        incidence = "0" if is_kept else _updated_part(texts[0], cured, INCIDENCES, table, used, [])
    incidence = "0" if incidence == "logit(0)" else incidence
    latency = _updated_part(texts[-1], parsed.latency, LATENCIES, table, used, bars)
    return f"{sides(old)[0] if left == '.' else left} ~ {incidence} | {latency}"


def _updated_part(
    text: str, old: Part, kinds: Mapping[str, Any], table: Table, used: list[str], either: list[Bar]
) -> str:
    """A part keeps its kind and settings unless `text` names another kind.

    A term that is subtracted leaves `always` and `shape` too.
    A `text` for both parts may subtract any of the bars in `either`.
    """
    call = split_call(text)
    named = call is not None and call.name in kinds and bool(call.args)
    if call is None or call.name not in kinds:
        call = split_call(f"{old.kind}({text})")
    assert call is not None
    settings = (old.options if call.name == old.kind else {}) | call.keywords
    args = list(call.args)
    if "estimator" in kinds[call.name].settings and "estimator" not in call.keywords and named:
        settings["estimator"] = args.pop(0)
    inside = [old.terms, *(f"strata({code})" for code in old.strata)]
    written, kept = joined_terms(args, text), list[str]()
    if (bars := old.bars if has_dot(written) else []) or "|" in written:
        try:
            written, kept = updated_bars(written, bars, text)
        except PatsyError:  # It subtracts one that this part lacks.
            written = updated_bars(written, either or bars, text)[0]
            kept = updated_bars("1", bars, text)[1]
    written = strata_apart(written or "1")
    for name in set(BESIDE.values()).intersection(old.options):
        beside = beside_terms(table, name, table.option(old.options[name]), used)
        if name == "always":
            used = [*used, *table.columns_of(beside.codes)]
        if call.name != old.kind and name == "always":  # They are terms of the incidence too.
            inside.append(updated_terms(".", beside, table))
        elif call.name == old.kind and name not in call.keywords and has_dot(written):
            left = set(map(frozenset, table.terms(updated_terms(written, beside, table)).terms))
            if not left.issuperset(map(frozenset, beside.terms)):
                stay = [term for term in beside.terms if frozenset(term) in left]
                settings[name] = repr(updated_terms(".", beside._replace(terms=tuple(stay)), table))
                settings = {k: v for k, v in settings.items() if stay or k != name}
    terms = updated_terms(written, table.terms(" + ".join(inside), used), table)
    return f"{call.name}({', '.join([terms, *kept, *(f'{k}={v}' for k, v in settings.items())])})"
