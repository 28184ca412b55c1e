import importlib
from contextlib import ExitStack, nullcontext

import pytest

from harness.e2b_clients import OLDEST, aimed_at, oldest_sdk


@pytest.fixture
def newest(platform):
    with aimed_at(platform):
        yield importlib.import_module("e2b")


@pytest.fixture(params=[OLDEST, "newest"])
def e2b(request, newest):
    with oldest_sdk() if request.param == OLDEST else nullcontext(newest) as sdk:
        yield sdk


@pytest.fixture
def create(request, newest):
    """Makes sandboxes with the test's own SDK, and kills them afterwards."""
    sdk = request.getfixturevalue("e2b") if "e2b" in request.fixturenames else newest
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(sdk.Sandbox.create(*args, **options))
