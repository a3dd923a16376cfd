"""What every summary says about convergence, dropped rows and failed resamples."""

from _modelkit.numerics.resampling import failure_account
from _modelkit.results.records import Fitted

NOT_CONVERGED = "The fit did NOT converge. Do not report these estimates."


def incomplete_notes(count: int) -> list[str]:
    """What a summary says of the rows that lacked a value, if any did."""
    rows = "1 row was" if count == 1 else f"{count:,} rows were"
    return [f"{rows} dropped for missing values."] if count else []


def loss_notes(fit: Fitted) -> list[str]:
    """On the rows and the resamples that were lost, if any were."""
    notes, own = incomplete_notes(fit.spec.n_incomplete), fit.estimates
    if own.replicates is not None and (failed := sum(own.failed_resamples.values())):
        notes.append(
            f"{failed} of {failed + len(own.replicates)} resamples failed and are left out "
            f"({failure_account(own.failed_resamples)}), so the errors may be too small."
        )
    return notes
