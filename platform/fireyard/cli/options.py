"""The options and arguments that several commands share, and their parsers."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fireyard.client.commands import CommandOptions
    from fireyard.client.network import NetworkOptions
    from fireyard.client.volumes import MountOptions

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SandboxId = Annotated[str, typer.Argument(metavar="ID", help="The sandbox's id.")]
Host = Annotated[str, typer.Argument(help="The host's name, from `fireyard fleet status`.")]
Template = Annotated[
    str, typer.Option(help="The template to start from: NAME, NAME:TAG or NAME@VERSION.")
]
Image = Annotated[
    str | None,
    typer.Option(
        metavar="REF", help="An OCI image to start from instead of a template, such as python:3.12."
    ),
]
Checkpoint = Annotated[
    str | None, typer.Option(help="A checkpoint's name or id, to start from instead of a template.")
]
Vcpus = Annotated[int | None, typer.Option(help="The number of vCPUs. Default: the template's.")]
MemoryMib = Annotated[int | None, typer.Option(help="Memory in MiB. Default: the template's.")]
DiskMib = Annotated[int | None, typer.Option(help="Disk size in MiB. Default: the template's.")]
LargerDiskMib = Annotated[int | None, typer.Option(help="Grow the disk to this size in MiB.")]
Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME=VALUE", help="An environment variable. Repeatable."),
]
Metadata = Annotated[
    list[str] | None,
    typer.Option(
        "--metadata", "-m", metavar="NAME=VALUE", help="A label of the sandbox. Repeatable."
    ),
]
History = Annotated[
    bool,
    typer.Option(
        "--history", help="Save a step after each command. See `fireyard sandbox history`."
    ),
]
Mode = Literal["none", "allowlist", "internet"]
Network = Annotated[
    Mode | None,
    typer.Option(
        help="The network mode. Default: `allowlist` with --allow, or else the "
        "organisation's default policy."
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ENTRY",
        help="Allow a host name, *.wildcard, address or CIDR range; some requests, as in 'GET,HEAD "
        "example.com/v1'; or a preset, such as pypi or github:read. Repeatable.",
    ),
]
Deny = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ENTRY", help="Deny a destination, even if it is otherwise allowed. Repeatable."
    ),
]
Ask = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ENTRY",
        help="Hold matching requests until `fireyard approval` answers. Repeatable.",
    ),
]
AskSeconds = Annotated[
    int | None, typer.Option(help="How long a held request waits for an answer. Default: 300.")
]
Passthrough = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Allow a name without inspecting its TLS, for pinned certificates. Repeatable.",
    ),
]
Credential = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="A credential that the sandbox may use. Repeatable. '*', the default, means "
        "all in scope, and '' means none.",
    ),
]
Volume = Annotated[
    list[str] | None,
    typer.Option(
        "--volume",
        "-v",
        metavar="NAME:PATH[:ro]",
        help="Mount a volume at PATH, read-only with :ro. Repeatable.",
    ),
]
User = Annotated[
    str | None,
    typer.Option("--user", "-u", help="The user to act as. Default: the template's user."),
]
Cwd = Annotated[
    str | None,
    typer.Option(
        help="The working directory. Default: the template's WORKDIR, or the user's home."
    ),
]
Timeout = Annotated[float | None, typer.Option(help="Kill the command after this many seconds.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Run the command on a terminal.")]
NoStdin = Annotated[
    bool, typer.Option("--no-stdin", "-n", help="Do not forward piped input to the command.")
]
Words = Annotated[
    list[str],
    typer.Argument(
        metavar="COMMAND...",
        help="The command. One word is shell text; several are a program and its arguments.",
    ),
]


def new_group(description: str) -> typer.Typer:
    """Return a command group with plain help text and no shell completion."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    """Parse the NAME=VALUE items of a repeated option. `option` is named in the error."""
    for pair in pairs or []:
        if "=" not in pair:
            raise typer.BadParameter(f"write {pair!r} as NAME=VALUE", param_hint=option)
    return dict(pair.split("=", 1) for pair in pairs or [])


def parse_command(words: list[str]) -> str | list[str]:
    """Return one word as shell text, and several as a program and its arguments."""
    return words[0] if len(words) == 1 else words


def parse_command_options(
    env: list[str] | None, user: str | None, cwd: str | None, timeout: float | None
) -> "CommandOptions":
    """Combine the options of a command."""
    return {"env": parse_pairs(env, "--env"), "user": user, "cwd": cwd, "timeout": timeout}


def parse_mounts(values: list[str] | None) -> "list[MountOptions] | None":
    """Parse the NAME:PATH[:ro] values of --volume."""
    mounts: list[MountOptions] = []
    for value in values or []:
        name, colon, path = value.removesuffix(":ro").removesuffix(":rw").partition(":")
        if not colon:
            raise typer.BadParameter(f"write {value!r} as NAME:PATH[:ro]", param_hint="--volume")
        mounts.append({"name": name, "path": path, "read_only": value.endswith(":ro")})
    return mounts or None


def split_lists(values: list[str] | None) -> list[str]:
    """Flatten a repeated option whose values may hold items separated by commas or newlines."""
    items = (item.strip() for value in values or [] for item in value.replace("\n", ",").split(","))
    return [item for item in items if item]


def parse_names(values: list[str] | None) -> list[str] | None:
    """Parse the values of --credential. None means every credential in scope."""
    return None if values in (None, ["*"]) else split_lists(values)


def parse_network(
    mode: Mode | None,
    allow: list[str] | None,
    deny: list[str] | None,
    ask: list[str] | None = None,
    passthrough: list[str] | None = None,
    ask_seconds: int | None = None,
) -> "NetworkOptions | None":
    """Combine the options of a network policy. Return None if none was given."""
    if ask_seconds is not None and not ask:
        raise typer.BadParameter("it needs --ask", param_hint="--ask-seconds")
    if not (mode or allow or ask or passthrough):
        if deny:
            raise typer.BadParameter(
                "it needs the mode `internet`, or --allow", param_hint="--deny"
            )
        return None
    policy: NetworkOptions = {
        "mode": mode or "allowlist",
        "allow": _split_entries(allow),
        "deny": _split_entries(deny),
    }
    if ask:
        policy["ask"] = _split_entries(ask)
    if passthrough:
        policy["passthrough"] = _split_entries(passthrough)
    if ask_seconds is not None:
        policy["ask_seconds"] = ask_seconds
    return policy


def _split_entries(values: list[str] | None) -> list[str]:
    """Like `split_lists`, but keep the commas in `GET,HEAD example.com`."""
    from fireyard.model.policy_entries import METHODS

    entries: list[str] = []
    for item in split_lists(values):
        if entries and entries[-1].rpartition(",")[2].upper() in METHODS:
            entries[-1] += f",{item}"
        else:
            entries.append(item)
    return entries
