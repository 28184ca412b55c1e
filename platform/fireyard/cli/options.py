"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fireyard.client.network import NetworkOptions
    from fireyard.client.volumes import MountOptions

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SandboxId = Annotated[str, typer.Argument(metavar="ID", help="The sandbox.")]
Template = Annotated[str, typer.Option(help="The template to start from.")]
Checkpoint = Annotated[str | None, typer.Option(help="A name or id to start from instead.")]
Vcpus = Annotated[int | None, typer.Option(help="By default, the template's.")]
MemoryMib = Annotated[int | None, typer.Option(help="By default, the template's.")]
DiskMib = Annotated[int | None, typer.Option(help="By default, the template's.")]
Env = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Repeatable.")
]
Metadata = Annotated[
    list[str] | None, typer.Option("--metadata", "-m", metavar="NAME=VALUE", help="Repeatable.")
]
Mode = Literal["none", "allowlist", "internet"]
Network = Annotated[
    Mode | None, typer.Option(help="By default `allowlist` with --allow; else the organisation's.")
]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="ENTRY", help="A name, *.wildcard, address, CIDR or preset. Repeatable."),
]
Deny = Annotated[list[str] | None, typer.Option(metavar="ENTRY", help="It wins over --allow.")]
Credential = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Repeatable. '*', the default, is all in its scope; '' none."
    ),
]
Volume = Annotated[
    list[str] | None, typer.Option("--volume", "-v", metavar="NAME:PATH[:ro]", help="Repeatable.")
]
User = Annotated[str | None, typer.Option("--user", "-u", help="By default, the template's.")]
Cwd = Annotated[str | None, typer.Option(help="By default, the WORKDIR, or the user's home.")]
Timeout = Annotated[float | None, typer.Option(help="Kill the command after this many seconds.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Run it on a terminal.")]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Do not pass on piped input.")]
Words = Annotated[
    list[str],
    typer.Argument(metavar="COMMAND...", help="One word is shell text; more are an argv."),
]


def new_group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    for pair in pairs or []:
        if "=" not in pair:
            raise typer.BadParameter(f"write {pair!r} as NAME=VALUE", param_hint=option)
    return dict(pair.split("=", 1) for pair in pairs or [])


def parse_mounts(values: list[str] | None) -> "list[MountOptions] | None":
    mounts: list[MountOptions] = []
    for value in values or []:
        name, colon, path = value.removesuffix(":ro").removesuffix(":rw").partition(":")
        if not colon:
            raise typer.BadParameter(f"write {value!r} as NAME:PATH[:ro]", param_hint="--volume")
        mounts.append({"name": name, "path": path, "read_only": value.endswith(":ro")})
    return mounts or None


def split_lists(values: list[str] | None) -> list[str]:
    """An option may be repeated, or hold several items with commas or line breaks between."""
    items = (item.strip() for value in values or [] for item in value.replace("\n", ",").split(","))
    return [item for item in items if item]


def parse_names(values: list[str] | None) -> list[str] | None:
    return None if values in (None, ["*"]) else split_lists(values)


def parse_network(
    mode: Mode | None, allow: list[str] | None, deny: list[str] | None
) -> "NetworkOptions | None":
    if deny and not (mode or allow):
        raise typer.BadParameter(
            "give the mode `internet` with it, or --allow", param_hint="--deny"
        )
    if not (mode or allow):
        return None
    return {"mode": mode or "allowlist", "allow": split_lists(allow), "deny": split_lists(deny)}
