"""`fireyard template`: build, tag and delete templates."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import show, show_table, tell
from fireyard.cli.options import AsJson, new_group, parse_names, parse_network, parse_pairs
from fireyard.cli.signals import handling_stop_signals

if TYPE_CHECKING:
    from fireyard.client.templates import BuildOptions

app = new_group("Build and manage the templates that sandboxes start from.")

PASSWORD_VARIABLE = "FIREYARD_REGISTRY_PASSWORD"

Reference = Annotated[
    str, typer.Argument(metavar="NAME[:TAG|@VERSION]", help="A template, by tag or by version.")
]
Tagged = Annotated[
    str, typer.Argument(metavar="NAME[:TAG]", help="The template's name, with an optional tag.")
]
BuildId = Annotated[
    str, typer.Argument(metavar="BUILD_ID", help="The build's id, from `fireyard template builds`.")
]
Shared = Annotated[
    bool,
    typer.Option(
        "--shared", help="Act on the templates that every organisation shares. For operators."
    ),
]


def _option(description: str, *names: str, metavar: str | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, help=description, metavar=metavar)
    return option


@app.command()
def build(
    name: Tagged,
    context: Annotated[
        Path | None,
        typer.Argument(
            help="The build context: a folder or a tar. Default for a Dockerfile: this folder."
        ),
    ] = None,
    dockerfile: Annotated[
        Path | None,
        _option("The Dockerfile. Default: the context's Dockerfile.", "--dockerfile", "-f"),
    ] = None,
    image: Annotated[str | None, _option("Build from this image in a registry.")] = None,
    archive: Annotated[
        Path | None, _option("Build from an OCI archive, or an archive from `docker save`.")
    ] = None,
    parent: Annotated[str | None, _option("Build on this existing template.")] = None,
    checkpoint: Annotated[str | None, _option("Build from this checkpoint's files.")] = None,
    recipe: Annotated[
        str | None, _option("Build a bundled recipe: `browser`, `code-interpreter-v1` or `docker`.")
    ] = None,
    compose: Annotated[
        list[Path] | None,
        _option("A Compose file, whose project is healthy in every new sandbox. Repeatable."),
    ] = None,
    arg: Annotated[
        list[str] | None,
        _option(
            "A value for a Dockerfile's ARG. Repeatable.",
            "--arg",
            "--build-arg",
            metavar="NAME=VALUE",
        ),
    ] = None,
    target: Annotated[
        str | None, _option("The Dockerfile stage to build. Default: the last stage.")
    ] = None,
    env: options.Env = None,
    run: Annotated[
        list[str] | None, _option("A shell command to run as a step after the source. Repeatable.")
    ] = None,
    init: Annotated[
        Literal["systemd", "auto", "none"] | None,
        _option("The init system. `auto` is systemd if the image has it. Default: the parent's."),
    ] = None,
    start_image_command: Annotated[
        bool,
        _option(
            "Use the image's ENTRYPOINT and CMD as the start command.", "--start-image-command"
        ),
    ] = False,
    start: Annotated[
        str | None,
        _option("A command that is already running in every new sandbox. '' means none."),
    ] = None,
    ready: Annotated[
        str | None, _option("A command that succeeds once the start command is ready.")
    ] = None,
    ready_port: Annotated[
        int | None, _option("A port that the start command listens on once it is ready.")
    ] = None,
    ready_seconds: Annotated[
        int | None, _option("How long the start command may take to be ready. Default: 60.")
    ] = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    credential: options.Credential = None,
    login: Annotated[
        str | None,
        _option(
            f"Log in to a registry. The password is read from ${PASSWORD_VARIABLE} or stdin.",
            metavar="USER[@REGISTRY]",
        ),
    ] = None,
    tag: Annotated[
        list[str] | None, _option("Another tag for the new version. Repeatable.", "--tag", "-t")
    ] = None,
    shared: Shared = False,
    no_cache: Annotated[
        bool, _option("Run every step, even if its result is cached.", "--no-cache")
    ] = False,
    timeout: Annotated[
        int | None, _option("Seconds until the build is stopped. Default: 3600.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build a template, and print NAME@VERSION.

    Give one source: a Dockerfile, --image, --archive, --parent, --checkpoint, --recipe or
    --compose. With none, the source is ./Dockerfile. The log goes to stderr, and Ctrl-C cancels the
    build. The network and credential options apply to the build's steps.
    """
    variables = [{"env": parse_pairs(env, "--env")}] if env else []
    has_source = any((context, image, archive, parent, checkpoint, recipe, compose))
    build_options: BuildOptions = {
        "context": context if has_source else Path(),
        "dockerfile": dockerfile,
        "image": image,
        "archive": archive,
        "parent": parent,
        "checkpoint": checkpoint,
        "recipe": recipe,
        "compose": compose,
        "init": init,
        "start_image_command": start_image_command,
        "args": parse_pairs(arg, "--arg"),
        "target": target,
        "steps": [*variables, *({"run": command} for command in run or [])],
        "logins": _read_login(login, image) if login else None,
        "start": start,
        "ready": ready,
        "ready_port": ready_port,
        "ready_seconds": ready_seconds,
        "vcpus": vcpus,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "network": parse_network(network, allow, deny, ask, passthrough, ask_seconds),
        "credentials": parse_names(credential),
        "tags": tag,
        "shared": shared,
        "no_cache": no_cache,
        "timeout": timeout,
    }
    templates = fireyard.Client().templates
    started = templates.start_build(name, **build_options)
    try:
        with handling_stop_signals(signal.default_int_handler):
            log(started.id)
    except KeyboardInterrupt:
        templates.cancel_build(started.id)
    built = templates.wait(started.id)
    if as_json:
        show(built, as_json)
    else:
        print(f"{name.partition(':')[0]}@{built.release_id}")


@app.command("list")
def list_templates(
    name: Annotated[str | None, typer.Argument(help="List only this template's tags.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the project's and the shared templates, by tag."""
    found = fireyard.Client().templates.list(name)
    show_table(found, "name tag release_id shared vcpus memory_mib disk_mib created_at", as_json)


@app.command("show")
def show_template(reference: Reference, as_json: AsJson = False) -> None:
    """Show a template version's settings."""
    show(fireyard.Client().templates.get(reference), as_json)


@app.command("tag")
def tag_template(
    target: Reference, name: Tagged, shared: Shared = False, as_json: AsJson = False
) -> None:
    """Point a tag at a template version.

    The second argument is the tag to set, and the first is the version to point it at.
    """
    show(fireyard.Client().templates.tag(target, name, shared=shared), as_json)


@app.command()
def delete(name: Tagged, shared: Shared = False) -> None:
    """Delete one tag of a template, or all its tags.

    NAME:TAG deletes that tag, and NAME deletes every tag. Existing sandboxes are not affected.
    """
    fireyard.Client().templates.delete(name, shared=shared)


@app.command()
def builds(
    name: Annotated[str | None, typer.Argument(help="List only this template's builds.")] = None,
    as_json: AsJson = False,
) -> None:
    """List builds, newest first.

    RELEASE_ID is the template version that a build produced.
    """
    found = fireyard.Client().templates.list_builds(name)
    show_table(found, "id name status release_id steps_run steps_cached created_at", as_json)


@app.command()
def log(build_id: BuildId) -> None:
    """Print a build's log on stderr, until the build ends."""
    unfinished = ""
    for entry in fireyard.Client().templates.log(build_id):
        if entry.kind == "output":
            lines, _, unfinished = (unfinished + entry.text).rpartition("\n")
            text = lines.expandtabs()
        else:
            marked = f"==> {entry.text}" if entry.kind == "step" else entry.text
            text, unfinished = f"{unfinished}\n{marked}".lstrip("\n"), ""
        if text:
            tell(text)
    if unfinished:
        tell(unfinished)


@app.command()
def cancel(build_id: BuildId) -> None:
    """Stop a build.

    The steps that have finished stay in the cache.
    """
    print(fireyard.Client().templates.cancel_build(build_id).status)


@app.command()
def prune() -> None:
    """Empty the project's build cache.

    The cache holds the results of steps, imported images and uploads.
    """
    fireyard.Client().templates.prune()


def _read_login(login: str, image: str | None) -> dict[str, dict[str, str]]:
    """Parse --login, and read its password.

    With --image, the registry is the image's, so any other @ is part of the user name.
    """
    from fireyard.model.destinations import trim
    from fireyard.model.image_references import registry_of
    from fireyard.model.text import decode_unicode

    username, _, registry = login.rpartition("@")
    if image and registry.lower() != registry_of(image):
        username, registry = login, registry_of(image)
    if not username:
        raise typer.BadParameter("write it as USER@REGISTRY", param_hint="--login")
    password = os.environ.get(PASSWORD_VARIABLE, "")
    if not password and not sys.stdin.isatty():
        try:
            password = decode_unicode(sys.stdin.buffer.read())
        except UnicodeDecodeError:
            advice = "the password is not UTF-8 or UTF-16 text. Save it as UTF-8"
            raise typer.BadParameter(advice, param_hint="--login") from None
    if not (password := trim(password)):
        advice = f"put its password in {PASSWORD_VARIABLE}, or on stdin"
        raise typer.BadParameter(advice, param_hint="--login")
    return {registry.lower(): {"username": username, "password": password}}
