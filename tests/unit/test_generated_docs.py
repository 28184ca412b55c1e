"""The generated CLI and SDK references are current and complete."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import fireyard
from fireyard.cli.main import GROUPS, new_app
from tools.reference import cli, sdk

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
TWINS = [name for name in fireyard.__all__ if f"Async{name}" in fireyard.__all__]


def commands(path="fireyard", command=None):
    command = command or typer.main.get_command(new_app(GROUPS))
    for word, child in getattr(command, "commands", {}).items():
        yield f"{path} {word}", child
        yield from commands(f"{path} {word}", child)


def sections(page):
    _, *parts = re.split(r"^#+ (.*)\n", (REFERENCE / page).read_text("utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def methods(kind):
    return {name: it for name, it in inspect.getmembers(kind, inspect.isroutine) if name[0] != "_"}


@pytest.mark.parametrize(("page", "render"), [("cli.md", cli.render), ("sdk.md", sdk.render)])
def test_the_checked_in_page_is_current(page, render):
    assert (REFERENCE / page).read_text("utf-8") == render(), "run scripts/generate-docs"


def test_every_command_and_parameter_has_help_and_is_on_the_page():
    page = sections("cli.md")

    for path, command in commands():
        assert command.help, path
        assert not command.get_short_help_str(limit=62).endswith("..."), f"{path} is cut short"
        for parameter in command.params:
            assert parameter.help, f"{path}: {parameter.name}"
            flags = [flag for flag in parameter.opts if flag.startswith("-")]
            assert [flag for flag in flags if flag not in page[path]] == []


@pytest.mark.parametrize("name", TWINS)
def test_blocking_and_async_classes_share_their_methods_arguments_and_docstrings(name):
    def describe(kind):
        return {
            method: (function.__doc__, list(inspect.signature(function).parameters))
            for method, function in methods(kind).items()
        }

    blocking, twin = getattr(fireyard, name), getattr(fireyard, f"Async{name}")

    assert describe(blocking) == describe(twin)
    assert {f"{name}.{method}" for method in methods(blocking)} <= sections("sdk.md").keys()


def test_every_exported_name_is_on_the_page():
    page = sections("sdk.md")
    classes = {name.removeprefix("Async") for name in fireyard.__all__} - {"FireyardError"}

    assert [name for name in classes - page.keys() if f"`{name}`" not in page["Errors"]] == []
