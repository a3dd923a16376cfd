import io
import sys

import joblib
import pytest

from _modelkit.numerics.parallel import parallel_map
from _modelkit.numerics.resampling import ResampleFailed, resample


def uniform(rng):
    return rng.random()


def upper_half(rng):
    if (value := rng.random()) < 0.5:
        raise ResampleFailed("were low")
    return value


def test_one_seed_gives_one_result_whatever_the_number_of_jobs():
    assert resample(uniform, 20, rng=3, n_jobs=2) == resample(uniform, 20, rng=3)
    assert resample(uniform, 20, rng=4) != resample(uniform, 20, rng=3)


def test_failures_are_counted_and_never_redrawn():
    high = {i: v for i, v in resample(uniform, 40, rng=0).replicates.items() if v >= 0.5}
    assert resample(upper_half, 40, rng=0) == (high, {"were low": 40 - len(high)})


def test_no_success_is_an_error():
    def fail(rng):
        raise ResampleFailed("had no events")

    with pytest.raises(ValueError, match="5 had no events"):
        resample(fail, 5)


def closed():
    stream = io.TextIOWrapper(io.BytesIO())
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [None, closed()])
@pytest.mark.parametrize("progress", [None, True])
def test_standard_streams_may_be_absent(stream, progress, monkeypatch):
    expected = resample(uniform, 6, rng=3)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        found = resample(uniform, 6, rng=3, n_jobs=2, progress=progress, prefer="processes")
    assert found == expected


def test_processes_start_without_standard_streams(monkeypatch):
    with monkeypatch.context() as patch, joblib.parallel_config("loky"):
        patch.setattr(sys, "stdout", None)
        patch.setattr(sys, "stderr", None)
        found = list(parallel_map(abs, [-1, -2], label="", n_jobs=2))
        assert sys.stdout is sys.stderr is None
    assert found == [1, 2]


def test_the_multiprocessing_backend_takes_local_functions():
    with joblib.parallel_config("multiprocessing"):
        found = resample(lambda rng: upper_half(rng), 12, rng=0, n_jobs=2)
    assert found == resample(upper_half, 12, rng=0)
