"""Renders docs/reference/cli.md from the help of every command."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import typer

from fireyard.cli.main import GROUPS, new_app
from tools.reference import markdown

_INTRODUCTION = """\
`fireyard COMMAND --help` prints the same text as this page.

- The CLI finds its platform through `FIREYARD_URL` and `FIREYARD_API_KEY`, or else uses the
  platform that `fireyard up` started on this machine.
- Results go to stdout, and messages go to stderr. A command whose usage line has `[--json]` can
  print its result as JSON.
- The exit code is 0 for success, 1 for an [error](errors.md), and 2 for wrong usage, unless the
  command says otherwise.
- `fireyard --version` prints the version."""

# Typer ends a parameter's help with notes such as "[default: 30; x>=0; required]".
_TYPER_NOTES = re.compile(r"(.*?)(?:  \[([^\]]*)\])?", re.DOTALL)

# Typer builds on a private copy of Click, so it exports no type for a command or a parameter.
Command = Any
Parameter = Any


def render() -> str:
    """Return the page."""
    root = typer.main.get_command(new_app(GROUPS))
    return markdown.page(
        "CLI reference", "platform/fireyard/cli", [_INTRODUCTION, *_contents("fireyard", root)]
    )


def _contents(name: str, group: Command) -> Iterator[str]:
    """Yield a table of a group's commands, and then a section for each command."""
    commands = {f"{name} {word}": command for word, command in group.commands.items()}
    yield markdown.table(
        ["Command", "Description"],
        (
            [markdown.link(path, f"`{path.split()[-1]}`"), _help(command).split("\n\n")[0]]
            for path, command in commands.items()
        ),
    )
    for path, command in commands.items():
        yield f"{'#' * len(path.split())} {path}"
        yield _help(command)
        if hasattr(command, "commands"):
            yield from _contents(path, command)
        else:
            yield from _usage(path, command)


def _usage(path: str, command: Command) -> Iterator[str]:
    arguments = [it for it in command.params if it.param_type_name == "argument"]
    options = [it for it in command.params if it not in arguments and it.opts != ["--json"]]
    words = [path]
    if options:
        words.append("[OPTIONS]")
    if any(it.opts == ["--json"] for it in command.params):
        words.append("[--json]")
    yield f"```text\n{' '.join([*words, *map(_placeholder, arguments)])}\n```"
    context = command.context_class(command)
    rows = [_row(parameter, context) for parameter in (*arguments, *options)]
    yield markdown.table(["Parameter", "Default", "Description"], rows)


def _row(parameter: Parameter, context: object) -> list[str]:
    label, text = parameter.get_help_record(context)
    parts = _TYPER_NOTES.fullmatch(text)
    assert parts is not None
    description, default = markdown.escape(parts[1]), ""
    for note in filter(None, (parts[2] or "").split("; ")):
        if note.startswith("default: "):
            default = f"`{note.removeprefix('default: ')}`"
        elif note != "required":
            description += f" Range: `{note}`."
        elif parameter.param_type_name == "option":
            default = "required"
    if parameter.param_type_name == "argument":
        choices = re.search(r"<(\S+\|\S+)>", label)
        label = _placeholder(parameter) + (f" {choices[0]}" if choices else "")
    return [f"`{label}`", default, description]


def _placeholder(argument: Parameter) -> str:
    name = str(argument.metavar or argument.name.upper())
    return name if argument.required or name.startswith("[") else f"[{name}]"


def _help(command: Command) -> str:
    return markdown.escape(inspect.cleandoc(command.help))
