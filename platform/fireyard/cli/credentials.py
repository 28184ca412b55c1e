"""`fireyard credential`. A value is never an argument, which other users and history would see."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, new_group, split_lists

if TYPE_CHECKING:
    from fireyard.client.credentials import CredentialChanges

app = new_group("Secrets that the gateway adds to sandboxes' requests.")

Which = Annotated[str, typer.Argument(metavar="NAME|ID")]
ValueFile = Annotated[
    Path | None, typer.Option(help="Read the value from here. By default, from stdin or a prompt.")
]
SecretId = Annotated[
    str | None, typer.Option(help="Instead of a value: a name or ARN in AWS Secrets Manager.")
]
SecretKey = Annotated[str | None, typer.Option(help="The member to take from that secret's JSON.")]

_FILE_BYTES = 64 * 1024


@app.command()
def create(
    name: str,
    host: Annotated[list[str], typer.Option(help="Where it may be sent. Repeatable.")],
    path_prefix: str = "/",
    method: Annotated[list[str] | None, typer.Option(help="Repeatable. By default, any.")] = None,
    header: str = "Authorization",
    text: Annotated[str | None, typer.Option("--format", help="Such as 'token {value}'.")] = None,
    username: Annotated[str | None, typer.Option(help="Use basic authentication.")] = None,
    env: Annotated[str | None, typer.Option(help="A variable to hold a placeholder.")] = None,
    scope: Annotated[
        Literal["organisation", "project", "sandbox"] | None,
        typer.Option(help="By default the project, or the sandbox if one is named."),
    ] = None,
    project: str | None = None,
    sandbox: str | None = None,
    uses_per_minute: int = 600,
    value_file: ValueFile = None,
    secret_id: SecretId = None,
    secret_key: SecretKey = None,
    as_json: AsJson = False,
) -> None:
    """Store a credential: echo "$TOKEN" | fireyard credential create NAME --host HOST"""
    source = _source(value_file, secret_id, secret_key)
    created = fireyard.Client().credentials.create(
        name,
        hosts=split_lists(host),
        path_prefix=path_prefix,
        methods=split_lists(method) or None,
        header=header,
        format=text,
        username=username,
        env=env,
        scope=scope,
        project=project,
        sandbox=sandbox,
        uses_per_minute=uses_per_minute,
        value=source.get("value"),
        secret=source.get("secret"),
    )
    show(created, as_json)


@app.command("list")
def list_credentials(
    revoked: Annotated[bool, typer.Option("--revoked", help="Include revoked ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the credentials that your key can see."""
    found = sorted(fireyard.Client().credentials.list(revoked=revoked), key=lambda c: c.name)
    show_table(found, "id name scope project sandbox hosts path_prefix version revoked_at", as_json)


@app.command("show")
def show_credential(which: Which, as_json: AsJson = False) -> None:
    """Show one credential, without its value."""
    show(fireyard.Client().credentials.get(_find(which)), as_json)


@app.command()
def rotate(
    which: Which,
    value_file: ValueFile = None,
    secret_id: SecretId = None,
    secret_key: SecretKey = None,
    as_json: AsJson = False,
) -> None:
    """Replace its value. The next request from any sandbox has the new one."""
    credential_id = _find(which)
    source = _source(value_file, secret_id, secret_key)
    show(fireyard.Client().credentials.update(credential_id, **source), as_json)


@app.command()
def limit(which: Which, uses_per_minute: int, as_json: AsJson = False) -> None:
    """Change how often all sandboxes together may use it."""
    changed = fireyard.Client().credentials.update(_find(which), uses_per_minute=uses_per_minute)
    show(changed, as_json)


@app.command()
def revoke(which: Which) -> None:
    """Erase its value, and cut the connections that have used it."""
    fireyard.Client().credentials.revoke(_find(which))


@app.command()
def uses(
    which: Which, newest: Annotated[int, typer.Option(min=1)] = 100, as_json: AsJson = False
) -> None:
    """Show its audit record, newest first."""
    found = zip(range(newest), fireyard.Client().credentials.uses(_find(which)), strict=False)
    show_table((use for _, use in found), "at outcome sandbox version method host path", as_json)


def _find(which: str) -> str:
    named = [
        found for found in fireyard.Client().credentials.list(revoked=True) if found.name == which
    ]
    named = [found for found in named if not found.revoked_at] or named
    if len(named) > 1:
        choices = ", ".join(f"{found.id} ({found.scope})" for found in named)
        raise typer.BadParameter(f"several have this name. Give an id: {choices}")
    return named[0].id if named else which


def _source(file: Path | None, secret_id: str | None, key: str | None) -> "CredentialChanges":
    if (secret_id and file) or (key and not secret_id):
        raise typer.BadParameter("give a value, or --secret-id with perhaps --secret-key")
    if secret_id:
        return {"secret": {"id": secret_id, "key": key}}
    if file is None and sys.stdin.isatty():
        return {"value": typer.prompt("Value", hide_input=True, err=True)}
    with file.open("rb") if file else sys.stdin.buffer as source:
        raw = source.read(_FILE_BYTES)  # Enough to be refused, if it is too long.
    try:
        return {"value": raw.decode(json.detect_encoding(raw))}  # PowerShell writes UTF-16.
    except UnicodeDecodeError:
        raise typer.BadParameter(
            "the value is not UTF-8 or UTF-16 text. Save it as UTF-8"
        ) from None
