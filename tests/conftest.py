import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness.platform import SHORT_LIMITS, Platform, free_metrics_ports
from harness.postgres import running_postgres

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


# These folders need no root and no VM.
FAST_FOLDERS = ("unit", "store", "control", "gateway")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow suites")
    parser.addoption("--fast", action="store_true", help="run only what needs no root and no VM")


def is_fast(path):
    return any(path.is_relative_to(Path(__file__).with_name(name)) for name in FAST_FOLDERS)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--fast") and not is_fast(collection_path):
        return collection_path != Path(__file__).parent
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        # One process runs a whole group. The tests of a folder with VMs share a platform.
        group = f"{folder}-{item.path.stem}" if is_fast(item.path) else folder
        item.add_marker(pytest.mark.xdist_group(group))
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


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
async def database_url(postgres):
    """A new database with the current schema."""
    async with postgres.new_database() as url:
        yield url
