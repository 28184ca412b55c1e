"""The commands and input files that build the templates declared in a stack's settings."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from fireyard.client.contexts import find_ignore_file, name_in_context, pack_context, read_text
from fireyard.model.errors import InvalidRequestError
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import bare_name
from infra.config.platform import TemplateConfig
from infra.config.reader import ConfigError
from infra.k8s.containers import secret_folder

FILES_FOLDER = "templates"
FILES_DIR = secret_folder(FILES_FOLDER)

_MAX_FILES_BYTES = 1_000_000  # All files share one Kubernetes Secret, of at most 1 MiB.
_SOURCE = re.compile(r"(?:^\s*FROM\s+(?:--\S+\s+)*|--from=)(\S+)", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class BuildCommand:
    """One `fireyard template build` command, and the files that the command reads."""

    command: list[str]
    files: dict[str, bytes]
    password_file: str | None
    depends_on: set[str]


def plan_builds(templates: Mapping[str, TemplateConfig]) -> list[BuildCommand]:
    """Return the builds, each after the templates that it depends on, or raise ConfigError."""
    builds = {}
    for name, template in sorted(templates.items()):
        try:
            builds[name] = _plan(name, template)
        except (InvalidRequestError, OSError, ValueError) as error:
            raise ConfigError([f"fireyard:templates.{name}: {error}"]) from None
    size = sum(len(content) for build in builds.values() for content in build.files.values())
    if size > _MAX_FILES_BYTES:
        problem = (
            f"the Dockerfiles and contexts take {size} bytes, and the limit is {_MAX_FILES_BYTES}"
        )
        raise ConfigError(
            [
                f"fireyard:templates: {problem}. "
                "Push a large template to a registry, and set its `image`."
            ]
        )
    graph = {name: sorted(it.depends_on & builds.keys() - {name}) for name, it in builds.items()}
    try:
        return [builds[name] for name in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        cycle = ", ".join(error.args[1][1:])
        raise ConfigError(
            [
                f"fireyard:templates: {cycle} are built on each other. "
                "Change a parent or a FROM line to break the cycle."
            ]
        ) from None


def _plan(name: str, template: TemplateConfig) -> BuildCommand:
    if name == DEFAULT_TEMPLATE:
        raise ValueError("this name belongs to the built-in template. Choose another name.")
    options = template.model_dump(
        exclude={"dockerfile", "compose", "context", "password", "args", "start_image_command"},
        exclude_none=True,
    )
    options["arg"] = [f"{key}={value}" for key, value in sorted(template.args.items())]
    command = ["fireyard", "template", "build", name, "--shared"]
    for option, given in options.items():
        values = given if isinstance(given, list) else [given]
        command += [f"--{option.replace('_', '-')}={value}" for value in values]
    command += ["--start-image-command"] if template.start_image_command else []

    files, sources = {}, [template.parent or ""]
    if dockerfile := template.dockerfile:
        text, packed = read_text(dockerfile), io.BytesIO()
        # Leaving out file times makes every checkout produce the same archive.
        context = template.context or dockerfile.parent
        pack_context(context, find_ignore_file(context, dockerfile), packed, keeps_times=False)
        files = {f"{name}.dockerfile": text.encode(), f"{name}.context": packed.getvalue()}
        command += [f"--dockerfile={FILES_DIR}/{name}.dockerfile", f"{FILES_DIR}/{name}.context"]
        sources = _SOURCE.findall(text)
    if compose := template.compose:
        context, packed = template.context or compose.parent, io.BytesIO()
        pack_context(context, None, packed, keeps_times=False)
        files = {f"{name}.context": packed.getvalue()}
        command += [f"--compose={name_in_context(compose, context)}", f"{FILES_DIR}/{name}.context"]
    password_file = f"{name}.password" if template.password else None
    if template.password:
        files[str(password_file)] = template.password.get_secret_value().encode()
    return BuildCommand(command, files, password_file, set(map(bare_name, sources)))
