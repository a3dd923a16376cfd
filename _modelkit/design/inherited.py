"""What statsmodels' base classes offer and these models do not, each with what to use instead."""

from collections.abc import Mapping
from typing import Any, NoReturn

_OWN_SEARCH = "the fit chooses its own start, optimizer and stopping rule, so leave it out"
_REMEDIES = {
    **dict.fromkeys(
        ["start_params", "method", "maxiter", "tol", "fargs", "skip_hessian"], _OWN_SEARCH
    ),
    **dict.fromkeys(["callback", "retall"], "use the results' fit_history"),
    **dict.fromkeys(["cov_type", "cov_kwds"], "use the results' bootstrap() for other errors"),
    "use_t": "use it in the results' t_test",
    "transform": "use a table of the formula's variables as exog, and leave it out",
    "drop_cols": "leave the terms out of the formula",
    "fname": "use path=",
}
# Fits print nothing and always keep their record, so these have nothing to change.
_HARMLESS = ("disp", "full_output")


class NotOffered(AttributeError, TypeError):
    """Asked of a name that has no meaning here. To `hasattr` the name is absent."""


def check_keywords(method: str, keywords: Mapping[str, Any]) -> None:
    """Refuse the keywords that `method` has no parameter for, unless they ask for what it does."""
    for name, value in keywords.items():
        if (method == "fit" and name in _HARMLESS) or (name == "transform" and value is True):
            continue
        remedy = _REMEDIES.get(name, "use help() to see those that it does take")
        raise TypeError(f"{method}() takes no argument {name!r}: {remedy}.")


def refuse_anova(_: object) -> NoReturn:
    """Not offered: use `wald_test_terms`, or `compare`."""
    raise NotOffered(
        "anova_lm needs a least-squares fit: use results.wald_test_terms(), a mixed model's "
        "anova(), or compare() for two."
    )
