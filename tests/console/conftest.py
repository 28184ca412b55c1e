import pytest

from harness.browser import Console, chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def console(browser, platform):
    console = Console(browser, platform)
    yield console
    console.profile.close()
    assert console.faults == []
