"""`Surv(...)` and `strata(...)` in a formula."""

import re
from collections.abc import Iterator

from _modelkit.formula.syntax import factors_in, formula_error, split_call

_REMEDIES = {
    "entry": "Without delayed entry, write Surv(time, event).",
    "time": "Name the column of follow-up times.",
    "event": "Name the column that tells events from censoring, as in Surv(days, status == 1).",
}
_TYPES = {2: "right", 3: "counting"}  # by the number of columns
CONSTANT = re.compile(r"-?\.?\d[\d.]*|True|False|TRUE|FALSE|None|'[^']*'|\"[^\"]*\"")


def surv_arguments(left: str, formula: str) -> tuple[str | None, str, str]:
    """The code of the entry if there is one, of the time and of the event."""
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
        if CONSTANT.fullmatch(code):
            problem = f"Surv's {name} is the constant {code}, but must differ between patients. "
            raise formula_error(problem + _REMEDIES[name], formula, left)
    if origin is not None:
        arguments |= {n: f"({c}) - ({origin})" for n, c in arguments.items() if n != "event"}
    return arguments.get("entry"), arguments["time"], arguments["event"]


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


def without_strata(terms: str) -> tuple[str, list[str]]:
    """The other terms, and the arguments of each `strata()` that is added to them."""
    strata = []
    for pattern, args in strata_calls(terms):
        strata += args
        terms = re.sub(rf"(^|\+)\s*{pattern}\s*(?=$|[-+])", r"\1 1 ", terms)
    return terms, list(dict.fromkeys(strata))


def strata_apart(terms: str) -> str:
    """`strata(a, b)` as a sum, which is how `update` holds the old terms."""
    for pattern, args in strata_calls(terms):
        apart = " + ".join(f"strata({arg})" for arg in args)
        terms = f"({apart})".join(re.split(pattern, terms))
    return terms
