"""One seed gives one result: serially and on a cluster of two processes."""

import os
import time

import distributed
import joblib
import numpy as np
import pandas as pd
import pytest

import curetree
import hetglmm
from _modelkit.numerics.parallel import parallel_map
from curetree.datasets import simulate
from hetglmm.datasets import simulate_expression
from hetglmm.validation.leave_out import leave_one_study_out

CURE = "Surv(time, event) ~ z1 + z2 | z1 + z2"


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    # Without this the scheduler still serves its status pages, on a fixed port.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=quiet, **local
        ) as cluster,
        distributed.Client(cluster) as connected,
    ):
        yield connected


def screening(n_jobs):
    table = simulate_expression(120, 600, 3, 2, rng=0)
    formula, scope = "basal ~ tsp(genes, top=4) + (1 | study)", {"genes": table.attrs["genes"]}
    return hetglmm.glmm(formula, table, n_jobs=n_jobs, eval_env=scope).pairs


def mixed_resamples(n_jobs):
    table = simulate_expression(240, 12, 3, 2, effect=3.0, rng=0)
    formula, scope = "basal ~ tsp(genes, top=3) + (1 | study)", {"genes": table.attrs["genes"]}
    fit = hetglmm.PenalizedGLMM.from_formula(formula, table, eval_env=scope).fit()
    resampled = fit.bootstrap(4, rng=0, n_jobs=n_jobs)
    return pd.concat([resampled.replicates, resampled.selections], axis=1, keys=["fit", "chosen"])


def study_folds(n_jobs):
    table = simulate_expression(240, 12, 3, 2, effect=3.0, rng=0)
    formula, scope = "basal ~ tsp(genes, top=3) + (1 | study)", {"genes": table.attrs["genes"]}
    return leave_one_study_out(
        formula, table, ["pooled"], n_jobs=n_jobs, eval_env=scope
    ).predictions


def cure_resamples(n_jobs):
    fit = curetree.mixture_cure(CURE, simulate(1, 200, 0)).fit()
    return fit.bootstrap(6, rng=0, n_jobs=n_jobs).replicates


def cure_folds(n_jobs):
    return curetree.cross_validate(
        {"logit": CURE}, simulate(1, 200, 0), rng=0, n_jobs=n_jobs
    ).scores


@pytest.mark.parametrize(
    "job", [screening, study_folds, mixed_resamples, cure_resamples, cure_folds]
)
def test_a_cluster_gives_the_serial_result(job, client):
    serial = job(1)
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        spread = job(None)
    assert stream.data
    pd.testing.assert_frame_equal(spread, serial, check_exact=True)


class Parcel:
    """Data that are marked anew each time they arrive in a process."""

    def __init__(self):
        self.values = np.zeros(1_000_000)

    def __setstate__(self, state):
        self.__dict__.update(state, arrival=(os.getpid(), os.urandom(8)))


def test_the_data_reach_each_worker_once(client):
    parcel = Parcel()

    def work(_):
        time.sleep(0.05)
        return parcel.arrival

    with joblib.parallel_config(backend="dask"):
        arrivals = set(parallel_map(work, range(40), label=""))
    assert len(arrivals) == len({process for process, _ in arrivals}) == 2


def test_one_job_stays_in_this_process(client):
    with joblib.parallel_config(backend="dask"):
        processes = parallel_map(lambda _: os.getpid(), range(3), label="", n_jobs=1)
        assert set(processes) == {os.getpid()}
