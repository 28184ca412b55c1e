"""`fireyard key`, `fireyard project` and `fireyard org`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import show, show_table, tell
from fireyard.cli.key_activity import activity, revoke
from fireyard.cli.options import AsJson, new_group

if TYPE_CHECKING:
    from fireyard.client.platform import QuotaOptions

keys = new_group("Create, list, trace and revoke API keys. For admins.")
projects = new_group("Create and list an organisation's projects. For admins.")
organisations = new_group("Manage organisations, their quotas and network policies.")

Organisation = Annotated[
    str | None,
    typer.Option("--org", help="The organisation, if not your key's organisation. For operators."),
]
OrganisationName = Annotated[str, typer.Argument(help="The organisation's name.")]


def _limit(description: str) -> Any:
    return typer.Option(metavar="N|none", help=description)


MaxSandboxes = Annotated[str | None, _limit("Sandboxes that are creating, running or paused.")]
MaxVcpus = Annotated[str | None, _limit("The total vCPUs of those sandboxes.")]
MaxMemoryMib = Annotated[str | None, _limit("The total memory of those sandboxes.")]
MaxStoredMib = Annotated[str | None, _limit("Stored snapshots, volumes, templates and builds.")]
RequestRate = Annotated[str | None, _limit("API requests, from all the organisation's keys.")]


@keys.command("create")
def create_key(
    name: Annotated[str, typer.Argument(help="A label for the key.")],
    role: Annotated[
        Literal["user", "admin"],
        typer.Option(help="A user key acts on its project, and an admin key on its organisation."),
    ] = "user",
    can_approve: Annotated[
        bool, typer.Option("--can-approve", help="Let a user key answer its project's approvals.")
    ] = False,
    project: Annotated[str, typer.Option(help="The project that the key belongs to.")] = "default",
    organisation: Organisation = None,
    as_json: AsJson = False,
) -> None:
    """Create an API key, and print it.

    The key cannot be shown again.
    """
    made = fireyard.Client().create_key(
        name, role=role, can_approve=can_approve, project=project, organisation=organisation
    )
    if as_json:
        show(made, as_json)
    else:
        tell(f"Key {made.id}, for {made.organisation}/{made.project}. It is shown only this once:")
        print(made.key)


@keys.command("list")
def list_keys(organisation: Organisation = None, as_json: AsJson = False) -> None:
    """List an organisation's API keys."""
    found = fireyard.Client().list_keys(organisation=organisation)
    show_table(found, "id name role project hint created_at revoked_at", as_json)


keys.command()(activity)
keys.command()(revoke)


@projects.command("create")
def create_project(
    name: Annotated[str, typer.Argument(help="A name for the project.")],
    organisation: Organisation = None,
    as_json: AsJson = False,
) -> None:
    """Create a project."""
    show(fireyard.Client().create_project(name, organisation=organisation), as_json)


@projects.command("list")
def list_projects(organisation: Organisation = None, as_json: AsJson = False) -> None:
    """List an organisation's projects."""
    found = fireyard.Client().list_projects(organisation=organisation)
    show_table(found, "name organisation created_at", as_json)


@organisations.command("create")
def create_organisation(
    name: OrganisationName,
    max_sandboxes: MaxSandboxes = None,
    max_vcpus: MaxVcpus = None,
    max_memory_mib: MaxMemoryMib = None,
    max_stored_mib: MaxStoredMib = None,
    requests_per_second: RequestRate = None,
    as_json: AsJson = False,
) -> None:
    """Create an organisation. For operators.

    The organisation gets a project named `default`. The options set its quota, which has no limits
    by default.
    """
    quota = _quota(max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second)
    show(fireyard.Client().create_organisation(name, **quota), as_json)


@organisations.command("quota")
def set_quota(
    name: OrganisationName,
    max_sandboxes: MaxSandboxes = None,
    max_vcpus: MaxVcpus = None,
    max_memory_mib: MaxMemoryMib = None,
    max_stored_mib: MaxStoredMib = None,
    requests_per_second: RequestRate = None,
    as_json: AsJson = False,
) -> None:
    """Change an organisation's limits. For operators.

    Limits that you do not give are kept, and `none` removes a limit. Lowering a limit stops no
    running sandbox.
    """
    quota = _quota(max_sandboxes, max_vcpus, max_memory_mib, max_stored_mib, requests_per_second)
    show(fireyard.Client().set_quota(name, **quota), as_json)


@organisations.command("network")
def set_network(
    which: Annotated[
        Literal["default", "ceiling"],
        typer.Argument(
            help="`default` is the policy of sandboxes that name no policy. `ceiling` is the "
            "most that any sandbox may reach."
        ),
    ],
    mode: Annotated[
        options.Mode | None,
        typer.Argument(help="The policy's mode. Default with --allow: `allowlist`."),
    ] = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the policy.")] = False,
    organisation: Organisation = None,
    as_json: AsJson = False,
) -> None:
    """Set the default or the maximum network policy."""
    policy = options.parse_network(mode, allow, deny, ask, passthrough, ask_seconds)
    if remove == (policy is not None):
        raise typer.BadParameter("give either a policy (a mode or --allow) or --remove")
    client = fireyard.Client()
    name = organisation or client.identity().organisation
    if which == "default":
        show(client.set_network(name, default=policy), as_json)
    else:
        show(client.set_network(name, ceiling=policy), as_json)


@organisations.command()
def suspend(
    name: OrganisationName,
    reason: Annotated[
        str, typer.Option(help="Why. The organisation's users can read the reason.")
    ] = "none",
    as_json: AsJson = False,
) -> None:
    """Lock an organisation out, without changing its settings. For operators.

    Its keys and exposed ports stop working. Its sandboxes keep running, with no network.
    """
    suspended = fireyard.Client().incidents.suspend_organisation(name, reason)
    if as_json:
        show(suspended, as_json)
    else:
        tell(
            f"Suspended {suspended.name}. To undo this, run `fireyard org resume {suspended.name}`."
        )


@organisations.command()
def resume(name: OrganisationName, as_json: AsJson = False) -> None:
    """Let a suspended organisation back in. For operators."""
    resumed = fireyard.Client().incidents.resume_organisation(name)
    if as_json:
        show(resumed, as_json)
    else:
        tell(f"Resumed {resumed.name}.")


@organisations.command("list")
def list_organisations(as_json: AsJson = False) -> None:
    """List every organisation. For operators."""
    found = fireyard.Client().list_organisations()
    columns = "name used_sandboxes max_sandboxes used_memory_mib max_memory_mib suspension"
    show_table(found, columns, as_json)


@organisations.command("show")
def show_organisation(
    name: Annotated[
        str | None, typer.Argument(help="The organisation. Default: your key's organisation.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an organisation's quota and current usage."""
    client = fireyard.Client()
    show(client.get_organisation(name or client.identity().organisation), as_json)


def _quota(*values: str | None) -> "QuotaOptions":
    names = (
        "max_sandboxes",
        "max_vcpus",
        "max_memory_mib",
        "max_stored_mib",
        "requests_per_second",
    )
    quota: dict[str, int | None] = {}
    for name, text in zip(names, values, strict=True):
        if text is None:
            continue
        if text.lower() != "none" and not text.isdecimal():
            option = "--" + name.replace("_", "-")
            raise typer.BadParameter("give a whole number, or `none`", param_hint=option)
        quota[name] = int(text) if text.isdecimal() else None
    return cast("QuotaOptions", quota)
