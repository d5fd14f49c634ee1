import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=50, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate])
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Each full collection walks all of scapy, Polars and the collected tests, so collect seldom, as the command does.
gc.set_threshold(100_000)


@pytest.fixture
def namespace():
    """A network namespace of the test's own, with a veth pair."""
    from support.veth import make_namespace

    with make_namespace() as made:
        yield made


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has everything that the tests need, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("IBWIRE_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which CI does not allow: {report.longrepr[2]}"
    return report
