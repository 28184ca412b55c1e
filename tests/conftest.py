import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness.platform import SHORT_LIMITS, Platform, free_metrics_ports

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests must never reach a platform that the developer happens to be using.
for name in ("URL", "API_KEY", "DATA_DIR", "DATABASE_URL"):
    os.environ.pop(f"FIREYARD_{name}", None)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow suites")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.xdist_group(folder))  # A folder's tests share a platform.
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def platform(tmp_path_factory):
    """One platform for most tests. Its server time limits are short, so tests can outlast them."""
    settings = SHORT_LIMITS | {"metrics_port": free_metrics_ports()}
    with Platform(tmp_path_factory.mktemp("shared"), **settings).cleaned_up() as platform:
        platform.up()
        yield platform
    platform.assert_clean_logs("control", "gateway-1")


@pytest.fixture
def spare_platform(tmp_path):
    """Makes platforms that are not yet up, and takes them down afterwards."""
    with ExitStack() as stack:

        def make(name="data", **options):
            return stack.enter_context(Platform(tmp_path / name, **options).cleaned_up())

        yield make


@pytest.fixture
def api(platform):
    with platform.http() as client:
        yield client


@pytest.fixture
def box(platform):
    with platform.create() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shared_box(platform):
    """For tests that leave nothing behind that another could notice."""
    with platform.create() as sandbox:
        yield sandbox
