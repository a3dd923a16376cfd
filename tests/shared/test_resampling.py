import pytest

from _modelkit.resampling import ResampleFailed, resample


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
