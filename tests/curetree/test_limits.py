"""Requests that would exhaust time or memory are refused before any work."""

import numpy as np
import pytest

from curetree import mixture_cure
from curetree.datasets import simulate

TABLE = simulate(4, 2000, rng=0)


def fit(right, **options):
    return mixture_cure(f"Surv(time, event) ~ {right}", TABLE, **options).fit()


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda res: res.predict(TABLE, "survival", np.arange(1e6)), "fewer times"),
        (lambda res: res.get_prediction(TABLE, "survival", np.arange(1e6)), "fewer times"),
        (lambda res: res.simulate(10**6), "Lower n"),
        (lambda res: res.roc(cv=500), "Five or ten"),
        (
            lambda res: res.partial_dependence("z1", "z2", "z3", "z4", grid={"z1": range(99)}),
            "fewer",
        ),
        (lambda _: fit("forest(z3, n_trees=10**6) | 1"), "Lower n_trees"),
        (lambda _: fit("boost(z3, n_trees=10**6) | 1"), "Lower n_trees"),
        (lambda _: fit("nn(z3, layers=[10**5, 10**5]) | 1"), "smaller layers"),
        (lambda _: fit("1 | cox(ties='efron')", freq_weights=np.full(2000, 10**6)), "breslow"),
    ],
)
def test_a_request_past_a_limit_is_told_the_remedy(call, remedy):
    with pytest.raises(ValueError, match=f"but the limit is .*{remedy}"):
        call(fit("z1 + z2 + z3 + z4 | z3"))
