"""`fireyard credential`.

A value is never an argument, because other users and the shell's history would see it.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, new_group, split_lists
from fireyard.model.text import decode_unicode

if TYPE_CHECKING:
    from fireyard.client.credentials import CredentialChanges

app = new_group("Manage secrets that are added to sandboxes' requests.")

NameOrId = Annotated[str, typer.Argument(metavar="NAME|ID", help="The credential's name or id.")]
ValueFile = Annotated[
    Path | None, typer.Option(help="Read the value from this file. Default: stdin, or a prompt.")
]
SecretId = Annotated[
    str | None, typer.Option(help="Use this AWS Secrets Manager name or ARN instead of a value.")
]
SecretKey = Annotated[
    str | None, typer.Option(help="With --secret-id: the member of the secret's JSON to use.")
]

_FILE_BYTES = 64 * 1024


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="A name for the credential.")],
    host: Annotated[
        list[str],
        typer.Option(help="A host name or wildcard to send the credential to. Repeatable."),
    ],
    path_prefix: Annotated[
        str, typer.Option(help="Send the credential only for paths under this prefix.")
    ] = "/",
    method: Annotated[
        list[str] | None,
        typer.Option(
            help="Send it only with this HTTP method. Repeatable. Default: all but TRACE."
        ),
    ] = None,
    header: Annotated[
        str, typer.Option(help="The header that carries the value.")
    ] = "Authorization",
    text: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="The header's content, such as 'token {value}'. Default: 'Bearer {value}' "
            "in Authorization, and the bare value in any other header.",
        ),
    ] = None,
    username: Annotated[
        str | None,
        typer.Option(help="Use basic authentication, with the value as this user's password."),
    ] = None,
    env: Annotated[
        str | None,
        typer.Option(
            help="A variable to set to a placeholder in the sandbox, for tools that need a token."
        ),
    ] = None,
    scope: Annotated[
        Literal["organisation", "project", "sandbox"] | None,
        typer.Option(
            help="NameOrId sandboxes may use it. Default: project, or sandbox with --sandbox."
        ),
    ] = None,
    project: Annotated[
        str | None, typer.Option(help="The project, if not your key's project. For admins.")
    ] = None,
    sandbox: Annotated[
        str | None, typer.Option(help="The id of the only sandbox that may use the credential.")
    ] = None,
    uses_per_minute: Annotated[
        int, typer.Option(help="The rate limit, for all sandboxes together.")
    ] = 600,
    value_file: ValueFile = None,
    secret_id: SecretId = None,
    secret_key: SecretKey = None,
    as_json: AsJson = False,
) -> None:
    """Store a credential, name_or_id sandboxes can use but not read.

    The value is read from stdin, a prompt or --value-file. For example: `echo "$TOKEN" | fireyard
    credential create github --host api.github.com`
    """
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
    revoked: Annotated[
        bool, typer.Option("--revoked", help="Include revoked credentials.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the credentials that your key can see."""
    found = sorted(fireyard.Client().credentials.list(revoked=revoked), key=lambda c: c.name)
    show_table(found, "id name scope project sandbox hosts path_prefix version revoked_at", as_json)


@app.command("show")
def show_credential(name_or_id: NameOrId, as_json: AsJson = False) -> None:
    """Show a credential's settings, without its value."""
    show(fireyard.Client().credentials.get(_find(name_or_id)), as_json)


@app.command()
def rotate(
    name_or_id: NameOrId,
    value_file: ValueFile = None,
    secret_id: SecretId = None,
    secret_key: SecretKey = None,
    as_json: AsJson = False,
) -> None:
    """Replace a credential's value.

    The next request from any sandbox uses the new value.
    """
    credential_id = _find(name_or_id)
    source = _source(value_file, secret_id, secret_key)
    show(fireyard.Client().credentials.update(credential_id, **source), as_json)


@app.command()
def limit(
    name_or_id: NameOrId,
    uses_per_minute: Annotated[
        int, typer.Argument(help="The new limit, for all sandboxes together.")
    ],
    as_json: AsJson = False,
) -> None:
    """Change a credential's rate limit."""
    changed = fireyard.Client().credentials.update(
        _find(name_or_id), uses_per_minute=uses_per_minute
    )
    show(changed, as_json)


@app.command()
def revoke(name_or_id: NameOrId) -> None:
    """Erase a credential's value permanently.

    Connections that have used the credential are closed.
    """
    fireyard.Client().credentials.revoke(_find(name_or_id))


@app.command()
def uses(
    name_or_id: NameOrId,
    newest: Annotated[int, typer.Option(min=1, help="How many uses to show.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List the uses of a credential, newest first."""
    found = zip(range(newest), fireyard.Client().credentials.uses(_find(name_or_id)), strict=False)
    show_table((use for _, use in found), "at outcome sandbox version method host path", as_json)


def _find(name_or_id: str) -> str:
    """Return the id of the credential with this name. Any other text is taken as an id."""
    named = [
        found
        for found in fireyard.Client().credentials.list(revoked=True)
        if found.name == name_or_id
    ]
    named = [found for found in named if not found.revoked_at] or named
    if len(named) > 1:
        choices = ", ".join(f"{found.id} ({found.scope})" for found in named)
        raise typer.BadParameter(f"several credentials have this name. Give an id: {choices}")
    return named[0].id if named else name_or_id


def _source(file: Path | None, secret_id: str | None, key: str | None) -> "CredentialChanges":
    """Return the credential's value, or its reference in Secrets Manager."""
    if (secret_id and file) or (key and not secret_id):
        raise typer.BadParameter(
            "give either a value or --secret-id; --secret-key needs --secret-id"
        )
    if secret_id:
        return {"secret": {"id": secret_id, "key": key}}
    if file is None and sys.stdin.isatty():
        return {"value": typer.prompt("Value", hide_input=True, err=True)}
    with file.open("rb") if file else sys.stdin.buffer as source:
        raw = source.read(_FILE_BYTES)  # Enough for the server to reject a value as too long.
    try:
        return {"value": decode_unicode(raw)}
    except UnicodeDecodeError:
        raise typer.BadParameter(
            "the value is not UTF-8 or UTF-16 text. Save it as UTF-8"
        ) from None
