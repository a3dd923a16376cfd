"""What the stargazer package reads from our results, to set several fits side by side."""

from typing import Any

from stargazer.label import Label
from stargazer.stargazer import RESULTS_CLASSES

from _modelkit.results.summary import escape_html, escape_latex


class _Name(str, Label):
    """Compares as the plain name, and prints escaped for the format that is being rendered."""

    def __init__(self, name: str) -> None:
        versions = {None: name, "html": escape_html(name), "LaTeX": escape_latex(name)}
        Label.__init__(self, versions)

    def __str__(self) -> str:
        return Label.__repr__(self)

    def __radd__(self, before: str) -> str:
        return before + str(self)


class _Withheld:
    """Stargazer prints the brackets of an error whatever stands in them."""

    def __format__(self, spec: str) -> str:
        return "-"


def register(results_class: type) -> None:
    """Let `Stargazer` take results of this class and its subclasses."""
    RESULTS_CLASSES[results_class] = _table_entries


def _table_entries(results: Any) -> dict[str, Any]:
    limits, response = results.conf_int(), results.model.endog_names
    pvalues = results.pvalues
    spreads = {
        "cov_std_err": results.bse.where(pvalues.notna()),
        "conf_int_low_values": limits[0],
        "conf_int_high_values": limits[1],
    }
    entries = {
        key: dict(c.astype(object).where(c.notna(), _Withheld())) for key, c in spreads.items()
    }
    title = response if isinstance(response, str) else ", ".join(response)
    return entries | {
        "cov_values": dict(results.params),
        # Stargazer gives a p-value of NaN three stars.
        "p_values": dict(pvalues.astype(object).where(pvalues.notna(), None)),
        "cov_names": [_Name(name) for name in results.record.shown],
        "dependent_variable": _Name(title + ("" if results.converged else " (NOT converged)")),
        "nobs": results.nobs,
        "resid_std_err": None,
        "f_statistic": None,
    }
