"""What every summary says about convergence, dropped rows and failed resamples."""

from _modelkit.numerics.resampling import failure_account
from _modelkit.results.records import Fitted
from _modelkit.results.summary import incomplete_notes

NOT_CONVERGED = "The fit did NOT converge. Do not report these estimates."


def loss_notes(fit: Fitted) -> list[str]:
    """On the rows and the resamples that were lost, if any were."""
    notes, own = incomplete_notes(fit.spec.n_incomplete), fit.estimates
    if own.replicates is not None and (failed := sum(own.failed_resamples.values())):
        notes.append(
            f"{failed} of {failed + len(own.replicates)} resamples failed and are left out "
            f"({failure_account(own.failed_resamples)}), so the errors may be too small."
        )
    return notes
