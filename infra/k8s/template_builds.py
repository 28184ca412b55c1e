"""From the declared templates to the commands that build them, and the files that those read."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from fireyard.client.contexts import pack_context, read_text
from fireyard.model.errors import InvalidRequestError
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import bare_name
from infra.config.reader import ConfigError
from infra.config.schema import TemplateConfig

FILES_DIR = "/etc/fireyard/templates"

_FILES_BYTES = 1_000_000  # They travel in one Kubernetes Secret, which holds a MiB.
_SOURCE = re.compile(r"(?:^\s*FROM\s+(?:--\S+\s+)*|--from=)(\S+)", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Build:
    command: list[str]
    files: dict[str, bytes]
    password_file: str | None
    rests_on: set[str]


def plan_builds(templates: Mapping[str, TemplateConfig]) -> list[Build]:
    """Each comes after those that it is built on."""
    builds = {}
    for name, template in sorted(templates.items()):
        try:
            builds[name] = _plan(name, template)
        except (InvalidRequestError, OSError, ValueError) as error:
            raise ConfigError([f"fireyard:templates.{name}: {error}"]) from None
    size = sum(len(content) for build in builds.values() for content in build.files.values())
    if size > _FILES_BYTES:
        mistake = (
            f"their Dockerfiles and contexts take {size} bytes, and the limit is {_FILES_BYTES}"
        )
        raise ConfigError([f"fireyard:templates: {mistake}. Push a larger one as an image."])
    graph = {name: sorted(it.rests_on & builds.keys() - {name}) for name, it in builds.items()}
    try:
        return [builds[name] for name in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        circle = ", ".join(error.args[1][1:])
        raise ConfigError([f"fireyard:templates: {circle} are built on each other."]) from None


def _plan(name: str, template: TemplateConfig) -> Build:
    if name == DEFAULT_TEMPLATE:
        raise ValueError("that one comes with each release. Choose another name.")
    options = template.model_dump(
        exclude={"dockerfile", "context", "password", "args"}, exclude_none=True
    )
    options["arg"] = [f"{key}={value}" for key, value in sorted(template.args.items())]
    command = ["fireyard", "template", "build", name, "--shared"]
    for option, given in options.items():
        values = given if isinstance(given, list) else [given]
        command += [f"--{option.replace('_', '-')}={value}" for value in values]

    files, sources = {}, [template.parent or ""]
    if dockerfile := template.dockerfile:
        text, packed = read_text(dockerfile), io.BytesIO()
        # Without times, another checkout of the same files is no change.
        pack_context(template.context or dockerfile.parent, dockerfile, packed, keeps_times=False)
        files = {f"{name}.dockerfile": text.encode(), f"{name}.context": packed.getvalue()}
        command += [f"--dockerfile={FILES_DIR}/{name}.dockerfile", f"{FILES_DIR}/{name}.context"]
        sources = _SOURCE.findall(text)
    password_file = f"{name}.password" if template.password else None
    if template.password:
        files[str(password_file)] = template.password.get_secret_value().encode()
    return Build(command, files, password_file, set(map(bare_name, sources)))
