"""`fireyard key`, `fireyard project` and `fireyard org`."""

import sys
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import show, show_table, tell
from fireyard.cli.options import AsJson, new_group

if TYPE_CHECKING:
    from fireyard.client.platform import QuotaOptions

keys = new_group("API keys.")
projects = new_group("An organisation's projects.")
organisations = new_group("Organisations and their quotas.")

Organisation = Annotated[
    str | None, typer.Option("--org", help="For operators. By default, your key's own.")
]
Ceiling = Annotated[str | None, typer.Option(metavar="N|none")]


@keys.command("create")
def create_key(
    name: str,
    role: Literal["user", "admin"] = "user",
    project: str = "default",
    organisation: Organisation = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    made = fireyard.Client().create_key(name, role=role, project=project, organisation=organisation)
    if as_json:
        show(made, as_json)
    else:
        tell(f"Key {made.id}, for {made.organisation}/{made.project}. It is shown only this once:")
        print(made.key)


@keys.command("list")
def list_keys(organisation: Organisation = None, as_json: AsJson = False) -> None:
    """List an organisation's keys."""
    found = fireyard.Client().list_keys(organisation=organisation)
    show_table(found, "id name role project hint created_at revoked_at", as_json)


@keys.command("revoke")
def revoke_key(
    id_or_key: Annotated[
        str,
        typer.Argument(
            metavar="ID_OR_KEY", help="A key's id, the key itself, or - to read either from stdin."
        ),
    ],
) -> None:
    """Revoke a key, for good."""
    key = fireyard.Client().revoke_key(sys.stdin.readline() if id_or_key == "-" else id_or_key)
    tell(f"Revoked key {key.id} ({key.name!r}) of {key.organisation}/{key.project}.")


@projects.command("create")
def create_project(name: str, organisation: Organisation = None, as_json: AsJson = False) -> None:
    """Add a project."""
    show(fireyard.Client().create_project(name, organisation=organisation), as_json)


@projects.command("list")
def list_projects(organisation: Organisation = None, as_json: AsJson = False) -> None:
    """List an organisation's projects."""
    found = fireyard.Client().list_projects(organisation=organisation)
    show_table(found, "name organisation created_at", as_json)


@organisations.command("create")
def create_organisation(
    name: str,
    max_sandboxes: Ceiling = None,
    max_vcpus: Ceiling = None,
    max_memory_mib: Ceiling = None,
    max_stored_mib: Ceiling = None,
    requests_per_second: Ceiling = None,
    as_json: AsJson = False,
) -> None:
    """Add an organisation, with a project named `default`."""
    quota = _quota(max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second)
    show(fireyard.Client().create_organisation(name, **quota), as_json)


@organisations.command("quota")
def set_quota(
    name: str,
    max_sandboxes: Ceiling = None,
    max_vcpus: Ceiling = None,
    max_memory_mib: Ceiling = None,
    max_stored_mib: Ceiling = None,
    requests_per_second: Ceiling = None,
    as_json: AsJson = False,
) -> None:
    """Change the limits that are given."""
    quota = _quota(max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second)
    show(fireyard.Client().set_quota(name, **quota), as_json)


@organisations.command("network")
def set_network(
    which: Literal["default", "ceiling"],
    mode: Annotated[options.Mode | None, typer.Argument(help="With --allow, `allowlist`.")] = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    remove: Annotated[bool, typer.Option("--remove", help="Have none.")] = False,
    organisation: Organisation = None,
    as_json: AsJson = False,
) -> None:
    """Set the network policy that sandboxes get by default, or the most that any may have."""
    policy = options.parse_network(mode, allow, deny)
    if remove == (policy is not None):
        raise typer.BadParameter("give a mode or --allow; or else --remove")
    client = fireyard.Client()
    name = organisation or client.identity().organisation
    if which == "default":
        show(client.set_network(name, default=policy), as_json)
    else:
        show(client.set_network(name, ceiling=policy), as_json)


@organisations.command("list")
def list_organisations(as_json: AsJson = False) -> None:
    """List every organisation."""
    found = fireyard.Client().list_organisations()
    show_table(found, "name used_sandboxes max_sandboxes used_memory_mib max_memory_mib", as_json)


@organisations.command("show")
def show_organisation(
    name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """Show an organisation's quota and use: by default, your key's own."""
    client = fireyard.Client()
    show(client.get_organisation(name or client.identity().organisation), as_json)


def _quota(*ceilings: str | None) -> "QuotaOptions":
    names = (
        "max_sandboxes",
        "max_vcpus",
        "max_memory_mib",
        "max_stored_mib",
        "requests_per_second",
    )
    quota: dict[str, int | None] = {}
    for name, text in zip(names, ceilings, strict=True):
        if text is None:
            continue
        if text.lower() != "none" and not text.isdecimal():
            option = "--" + name.replace("_", "-")
            raise typer.BadParameter("give a whole number, or `none`", param_hint=option)
        quota[name] = int(text) if text.isdecimal() else None
    return cast("QuotaOptions", quota)
