"""The test and the interval of each parameter by itself, and the table of them."""

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_alpha
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import percentile_limits, percentile_pvalues
from _modelkit.results.records import Fitted


def tvalues(fit: Fitted) -> pd.Series:
    errors = fit.estimates.bse
    return fit.estimates.params / errors.where((errors > 0) & ~fit.estimates.untested)


def pvalues(fit: Fitted) -> pd.Series:
    statistics = tvalues(fit)
    if fit.by_percentiles:
        own = pd.Series(percentile_pvalues(draws(fit)), statistics.index).where(statistics.notna())
    else:
        own = 2 * special.stdtr(fit.each_df, -statistics.abs())
    if not fit.rivals:
        return own
    return np.maximum(own, rival_pvalues(fit, np.eye(len(own)), np.zeros(len(own))))


def conf_int(fit: Fitted, alpha: float = 0.05) -> pd.DataFrame:
    check_alpha(alpha)
    params, replicates = fit.estimates.params, fit.estimates.replicates
    if replicates is None:
        limits = _student_limits(fit, fit.each_df, alpha)
    else:
        limits = bootstrap_limits(fit, replicates.columns, alpha).reindex(params.index)
    if fit.rivals:
        limits[:] = widened(
            limits.to_numpy(), fit.rivals.contrast_limits(np.eye(len(params)), alpha)
        )
    return limits


def bootstrap_limits(fit: Fitted, names: pd.Index, alpha: float) -> pd.DataFrame:
    """Of these columns of the replicates, which need not be parameters."""
    replicates = fit.estimates.replicates
    assert replicates is not None
    if fit.by_percentiles:
        return pd.DataFrame(percentile_limits(replicates[names], alpha).T, index=names)
    limits = _student_limits(fit, fit.each_df.clip(max=len(replicates) - 1), alpha).reindex(names)
    if own := fit.spread_limits(names, alpha):
        limits.loc[list(own)] = list(own.values())
    return limits


def summary_frame(fit: Fitted, exponentiate: bool = False, alpha: float = 0.05) -> pd.DataFrame:
    limits, is_t = conf_int(fit, alpha), fit.shows_df and fit.use_t
    law, ends = "t" if is_t else "z", [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
    frame = pd.DataFrame(
        {
            "coef": fit.estimates.params,
            "std err": fit.estimates.bse,
            law: tvalues(fit),
            **({"df": fit.each_df} if is_t else {}),
            f"P>|{law}|": pvalues(fit),
            ends[0]: limits[0],
            ends[1]: limits[1],
        }
    ).loc[fit.coefficient_names]
    if exponentiate:
        with np.errstate(over="ignore"):
            frame[["coef", *ends]] = np.exp(frame[["coef", *ends]])
        frame = frame.rename(columns={"coef": "exp(coef)"})
    return frame


def draws(fit: Fitted) -> Floats:
    """The replicates of `params`, with NaN for a parameter that has none."""
    assert fit.estimates.replicates is not None
    return fit.estimates.replicates.reindex(columns=fit.estimates.params.index).to_numpy()


def rival_pvalues(fit: Fitted, contrasts: Floats, values: Floats) -> Floats:
    """The largest that any rival gives each hypothesis, and 0 where they give none."""
    assert fit.rivals
    down, up = special.chdtrc(1, fit.rivals.single_statistics(contrasts, values))
    # The interval has no holes, so it matters only how far it reaches towards the value.
    return np.nan_to_num(np.where(contrasts @ fit.estimates.values > values, down, up))


def widened(own: Floats, others: Floats) -> Floats:
    """`own` has the limits in its columns, and `others` in its rows."""
    return np.column_stack((np.minimum(own[:, 0], others[0]), np.maximum(own[:, 1], others[1])))


def withheld(fit: Fitted) -> Bools:
    """The estimated effects whose tests would not keep their level, since they were chosen."""
    return fit.estimates.untested & ~fit.spreads & (fit.estimates.values != 0)


def why_withheld(fit: Fitted) -> str:
    if fit.estimates.replicates is None:
        return (
            "These same data chose the terms, so the usual tests and intervals would overstate "
            "the evidence, and none are given. bootstrap() gives those that it can."
        )
    return (
        "Effects that are shrunk together, or that screening may have found by luck, have no "
        "valid test or interval. Judge them on studies that were left out."
    )


def _student_limits(fit: Fitted, df: Floats, alpha: float) -> pd.DataFrame:
    estimates = fit.estimates
    margin = -special.stdtrit(df, alpha / 2) * estimates.bse.mask(estimates.untested)
    return pd.DataFrame({0: estimates.params - margin, 1: estimates.params + margin})
