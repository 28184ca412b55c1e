"""`fireyard template`."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import show, show_table, tell
from fireyard.cli.options import AsJson, new_group, parse_names, parse_network, parse_pairs
from fireyard.cli.signals import handling_stop_signals

if TYPE_CHECKING:
    from fireyard.client.templates import BuildOptions

app = new_group("What sandboxes start from: build, tag and delete templates.")

PASSWORD_VARIABLE = "FIREYARD_REGISTRY_PASSWORD"

Reference = Annotated[str, typer.Argument(metavar="NAME[:TAG|@RELEASE]")]
Tagged = Annotated[str, typer.Argument(metavar="NAME[:TAG]")]
BuildId = Annotated[str, typer.Argument(metavar="BUILD_ID")]
Shared = Annotated[bool, typer.Option("--shared", help="For every organisation; for operators.")]


def _option(description: str, *names: str, metavar: str | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, help=description, metavar=metavar)
    return option


@app.command()
def build(
    name: Tagged,
    context: Annotated[
        Path | None, typer.Argument(help="A folder or a tar. With no source, this folder.")
    ] = None,
    dockerfile: Annotated[
        Path | None, _option("By default, the context's Dockerfile.", "--dockerfile", "-f")
    ] = None,
    image: Annotated[str | None, _option("An image in a registry.")] = None,
    archive: Annotated[Path | None, _option("An OCI archive, or one from `docker save`.")] = None,
    parent: Annotated[str | None, _option("A template.")] = None,
    recipe: Annotated[str | None, _option("`browser` or `code-interpreter-v1`.")] = None,
    arg: Annotated[
        list[str] | None, _option("Repeatable.", "--arg", "--build-arg", metavar="NAME=VALUE")
    ] = None,
    target: Annotated[str | None, _option("The stage to build. By default, the last.")] = None,
    env: options.Env = None,
    run: Annotated[list[str] | None, _option("A step to follow the source. Repeatable.")] = None,
    start: Annotated[str | None, _option("A command that each sandbox has running.")] = None,
    ready: Annotated[str | None, _option("A command that succeeds once that is up.")] = None,
    ready_port: Annotated[int | None, _option("A port that it listens on once it is up.")] = None,
    ready_seconds: Annotated[int | None, _option("How long that may take; by default, 60.")] = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    credential: options.Credential = None,
    login: Annotated[
        str | None,
        _option(f"The password is in {PASSWORD_VARIABLE}, or on stdin.", metavar="USER[@REGISTRY]"),
    ] = None,
    tag: Annotated[list[str] | None, _option("Another tag. Repeatable.", "--tag", "-t")] = None,
    shared: Shared = False,
    no_cache: Annotated[bool, _option("Run every step again.", "--no-cache")] = False,
    timeout: Annotated[int | None, _option("Seconds; by default, 3600.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build a template, and print its name and release. An interrupt cancels the build."""
    variables = [{"env": parse_pairs(env, "--env")}] if env else []
    asked: BuildOptions = {
        "context": context if context or image or archive or parent or recipe else Path(),
        "dockerfile": dockerfile,
        "image": image,
        "archive": archive,
        "parent": parent,
        "recipe": recipe,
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
        "network": parse_network(network, allow, deny),
        "credentials": parse_names(credential),
        "tags": tag,
        "shared": shared,
        "no_cache": no_cache,
        "timeout": timeout,
    }
    templates = fireyard.Client().templates
    begun = templates.start_build(name, **asked)
    try:
        with handling_stop_signals(signal.default_int_handler):
            log(begun.id)
    except KeyboardInterrupt:
        templates.cancel_build(begun.id)
    built = templates.wait(begun.id)
    if as_json:
        show(built, as_json)
    else:
        print(f"{name.partition(':')[0]}@{built.release_id}")


@app.command("list")
def list_templates(
    name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """List the project's templates and the shared ones, with a line for each tag."""
    found = fireyard.Client().templates.list(name)
    show_table(found, "name tag release_id shared vcpus memory_mib disk_mib created_at", as_json)


@app.command("show")
def show_template(reference: Reference, as_json: AsJson = False) -> None:
    """Show one template."""
    show(fireyard.Client().templates.get(reference), as_json)


@app.command("tag")
def tag_template(
    target: Reference, name: Tagged, shared: Shared = False, as_json: AsJson = False
) -> None:
    """Make the second name mean the release that the first now does."""
    show(fireyard.Client().templates.tag(target, name, shared=shared), as_json)


@app.command()
def delete(name: Tagged, shared: Shared = False) -> None:
    """Delete one tag; or, by a bare name, all of them. Sandboxes are not affected."""
    fireyard.Client().templates.delete(name, shared=shared)


@app.command()
def builds(name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """List builds, newest first, with the release that each made."""
    found = fireyard.Client().templates.list_builds(name)
    show_table(found, "id name status release_id steps_run steps_cached created_at", as_json)


@app.command()
def log(build_id: BuildId) -> None:
    """Print a build's log on stderr, and follow it until the build ends."""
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
    """Stop a build. The steps that it has finished stay cached."""
    print(fireyard.Client().templates.cancel_build(build_id).status)


@app.command()
def prune() -> None:
    """Forget the project's cached steps, images and uploads."""
    fireyard.Client().templates.prune()


def _read_login(login: str, image: str | None) -> dict[str, dict[str, str]]:
    """With an image, the registry is that image's, and an @ is part of the user's name."""
    from fireyard.model.images import registry_of

    username, _, registry = login.rpartition("@")
    if image and registry.lower() != registry_of(image):
        username, registry = login, registry_of(image)
    if not username:
        raise typer.BadParameter("write it as USER@REGISTRY", param_hint="--login")
    password = os.environ.get(PASSWORD_VARIABLE) or ("" if sys.stdin.isatty() else sys.stdin.read())
    if not (password := password.removeprefix("\ufeff").strip()):
        advice = f"put its password in {PASSWORD_VARIABLE}, or on stdin"
        raise typer.BadParameter(advice, param_hint="--login")
    return {registry.lower(): {"username": username, "password": password}}
