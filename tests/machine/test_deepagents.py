"""LangChain's own checks of a deepagents back end, and the types of all three integrations."""

import pytest

from harness import frameworks
from harness.platform import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# These contradict deepagents' own protocol. The guide explains how.
OUTDATED = """write_existing_file_fails glob glob_basic_pattern glob_with_directories
    glob_hidden_files_explicitly glob_with_character_class glob_with_question_mark"""
CONFTEST = f"""
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.removeprefix("test_") in {OUTDATED.split()}:
            item.add_marker(pytest.mark.xfail(raises=AssertionError, strict=True))
"""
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
    (tmp_path / "conftest.py").write_text(CONFTEST)

    output = frameworks.run(world, tmp_path, "pytest", "-q", "--tb=short", "--asyncio-mode=auto")

    assert "79 passed, 7 xfailed" in output


def test_the_integrations_match_the_frameworks_types(world, tmp_path):
    options = ("--strict", "--follow-imports=silent", "--follow-untyped-imports")
    package = REPOSITORY / "platform/fireyard/integrations"

    assert "no issues found" in frameworks.run(world, tmp_path, "mypy", *options, package)
