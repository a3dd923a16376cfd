"""The text of `residual=`, such as `us(visit | id)`, and the same pasted into a formula."""

from typing import Any, NamedTuple

from _modelkit.design.table import plain_terms
from _modelkit.formula.syntax import formula_error, sides, split_bars, split_call, summands
from _modelkit.mixed.linear.structure import KINDS

# The other structures of mmrm and glmmTMB.
_NOT_FITTED = ("ad", "adh", "sp_exp", "ou")
_GLMMTMB = {"homcs": "cs", "homtoep": "toep", "hetar1": "ar1h"}
_CHOICES = f"{', '.join(KINDS[:-1])} and {KINDS[-1]}"


class ResidualTerm(NamedTuple):
    """Each entry but the first is the code of a factor."""

    kind: str
    visit: str
    subject: tuple[str, ...]
    arm: str | None = None  # each of whose levels has a covariance of its own

    @property
    def codes(self) -> list[str]:
        return [self.visit, *self.subject, *filter(None, [self.arm])]

    def __str__(self) -> str:
        groups = " / ".join(filter(None, [self.arm, ":".join(self.subject)]))
        return f"{self.kind}({self.visit} | {groups})"


def read_residual(text: Any) -> ResidualTerm | None:
    if text is None:
        return None
    if not isinstance(text, str):
        raise TypeError(f"residual must be text such as 'us(visit | id)', not {text!r}.")
    written = sides(f"_ ~ {text.strip().removeprefix('~') or 1}")[1]
    call = split_call(written)
    if call is None or len(call.args) != 1 or call.keywords or "|" not in written:
        raise ValueError(
            f"residual={text!r} must name one structure with the visit and the subject, as in "
            f"'us(visit | id)'. The structures are {_CHOICES}."
        )
    check_kind(call.name)
    if (term := _term(call.name, call.args[0])) is None:
        raise ValueError(
            f"residual={text!r} needs one column of visits before the bar, and the subjects after "
            f"it: '{call.name}(visit | id)', or '{call.name}(visit | arm / id)' for a covariance "
            "in each arm."
        )
    return term


def array_term(kind: Any, visits: Any, subjects: Any) -> ResidualTerm | None:
    """From the arguments of `GLMM`."""
    if kind is None and visits is None and subjects is None:
        return None
    if not isinstance(kind, str) or "(" in kind or visits is None or subjects is None:
        raise ValueError(
            "From arrays, correlated residuals need all of residual= (a name such as 'us'), and "
            "visits= and subjects= with a label for each row."
        )
    check_kind(kind)
    return ResidualTerm(kind, "visits", ("subjects",))


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"The residual structure {kind!r} is not fitted. Use one of {_CHOICES}.")


def pasted_terms(right: str) -> list[ResidualTerm]:
    """The summands of a formula that read as residual structures."""
    found = []
    for _, text in summands(right):
        if "|" in text and text.partition("(")[0].strip() in (*KINDS, *_NOT_FITTED, *_GLMMTMB):
            call = split_call(text)
            found += [_term(call.name, call.args[0])] if call and call.args else []
    return [term._replace(kind=_GLMMTMB.get(term.kind, term.kind)) for term in found if term]


def refuse_pasted(right: str, formula: str) -> None:
    """`us(x | g)` is also a random effect, so only the rows can tell what it means."""
    for term in pasted_terms(right) if "|" in right else ():
        if term.kind != "us":
            check_kind(term.kind)
            raise formula_error(remedy(term), formula, term.kind)


def remedy(term: ResidualTerm) -> str:
    return (
        f"{term.kind}() is a covariance structure that is not fitted inside the formula. For "
        "correlated residuals in a linear model, take it out and write "
        f'glmm(formula, data, residual="{term}").'
    )


def _term(kind: str, inside: str) -> ResidualTerm | None:
    rest, bars = split_bars(f"({inside})")
    if rest != "1" or len(bars) != 1 or bars[0].independent:
        return None
    visits, groups = plain_terms(bars[0].effects).terms, plain_terms(bars[0].group).terms
    if len(visits) != 1 or len(visits[0]) != 1:
        return None
    if len(groups) == 1:
        return ResidualTerm(kind, visits[0][0], groups[0])
    if len(groups) == 2 and groups[1][:1] == groups[0]:
        return ResidualTerm(kind, visits[0][0], groups[1][1:], groups[0][0])
    return None
