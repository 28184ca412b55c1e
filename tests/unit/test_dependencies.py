"""Every third-party import is declared in pyproject.toml, and not only installed indirectly."""

import ast
import sys
import tomllib
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OWN_PACKAGES = {"fireyard", "infra"}
# These programs run inside a template, which installs their dependencies itself.
SHIPPED_TO_GUESTS = ROOT / "platform/fireyard/control/builds/shipped"
# Each of these files may import its framework, which only the slow tests install.
FRAMEWORKS = {
    "harbor.py": {"harbor"},
    "inspect.py": {"inspect_ai", "yaml"},
    "deepagents.py": {"deepagents"},
}


def declared_modules(extras: list[str]) -> set[str]:
    """Return the modules that the package and the given extras require directly.

    Files are listed, not top-level names, because several distributions share `opentelemetry`.
    """
    requirements = PROJECT["dependencies"] + [
        requirement for extra in extras for requirement in PROJECT["optional-dependencies"][extra]
    ]
    return {
        ".".join([*file.parts[:-1], file.name.partition(".")[0]]).removesuffix(".__init__")
        for requirement in requirements
        for file in distribution(Requirement(requirement).name).files
        if file.suffix in (".py", ".so")
    }


def undeclared_imports(source: str, declared: set[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports = [(alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imports = [(node.module, f"{node.module}.{alias.name}") for alias in node.names]
        else:
            continue
        for module, member in imports:
            is_ours = module.partition(".")[0] in OWN_PACKAGES | sys.stdlib_module_names
            if not (is_ours or module in declared or member in declared):
                yield module


@pytest.mark.parametrize(
    ("folder", "extras"), [("platform", ["server", "mcp"]), ("infra", ["infra"])]
)
def test_every_third_party_import_is_declared(folder, extras):
    declared = declared_modules(extras)
    files = [
        file for file in (ROOT / folder).rglob("*.py") if SHIPPED_TO_GUESTS not in file.parents
    ]

    undeclared = {
        f"{file.relative_to(ROOT)} imports {module}"
        for file in files
        for module in undeclared_imports(file.read_text(), declared)
        if module.partition(".")[0] not in FRAMEWORKS.get(file.name, ())
    }

    assert files
    assert undeclared == set()


def test_a_package_that_is_installed_only_for_another_is_reported():
    source = "import json, httpx, httpcore\nfrom opentelemetry.proto import version"

    found = undeclared_imports(source, declared_modules(["server"]))

    assert list(found) == ["httpcore", "opentelemetry.proto"]
