import os

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped((yield))


def failed_if_skipped(report):
    """A skip would hide a missing check. Windows may skip, for it lacks POSIX's signals."""
    if report.skipped and os.name == "posix" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may skip. {report.longrepr[2]}"
    return report
