"""LangChain's own checks of a deepagents back end, and the types of all three integrations."""

import re

import pytest

from harness import frameworks
from harness.platform import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

CHECKS = """
import pytest
from langchain_tests import integration_tests
from fireyard import Sandbox
from fireyard.integrations.deepagents import FireyardSandbox

class TestFireyard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox.create(lifetime=3600) as box:
            yield FireyardSandbox(box)
"""


def test_langchains_sandbox_tests_pass(world, tmp_path):
    (tmp_path / "test_checks.py").write_text(CHECKS)

    output = frameworks.run(world, tmp_path, "pytest", "-q", "--tb=short", "--asyncio-mode=auto")

    assert int(re.search(r"^(\d+) passed(, \d+ warnings?)? in", output, re.MULTILINE)[1]) >= 80


def test_the_integrations_match_the_frameworks_types(world, tmp_path):
    options = ("--strict", "--follow-imports=silent", "--follow-untyped-imports")
    package = REPOSITORY / "platform/fireyard/integrations"

    assert "no issues found" in frameworks.run(world, tmp_path, "mypy", *options, package)
