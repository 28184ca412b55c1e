"""Pure functions that translate an E2B template's steps to native build steps."""

import re
from typing import Annotated, Literal

from pydantic import Field

from fireyard.control.http.e2b.common.wire import Body, invalid, translating
from fireyard.model.builds import BuildStep, CopyFiles
from fireyard.model.fields import Sha256
from fireyard.model.templates import TemplateVersion

_USER = "user"
_WILDCARD = re.compile(r"[*?\[{]")
# What E2B's clients and their helpers take for granted in any image.
_PREPARE_IMAGE = """\
set -e; test -x /bin/bash || { echo "E2B's clients need /bin/bash in the image."; exit 1; }
id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user \\
    || adduser -D -s /bin/bash user
mkdir -p /home/user /etc/sudoers.d && chown user: /home/user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
for tool in sudo curl git ss pgrep; do
    if ! command -v $tool >/dev/null; then
        { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes \\
            --no-install-recommends sudo curl git iproute2 procps ca-certificates
        } || echo "The image has no $tool, and it could not be installed."
        break
    fi
done
"""
# Commands run in a login shell, and Debian's would replace the template's PATH.
_KEEP_PATH = r"""! test -f /etc/profile || sed -i 's/^\( *\)PATH=".*"$/\1:/' /etc/profile"""


class Step(Body):
    """One instruction of an E2B template."""

    type: Literal["COPY", "ENV", "RUN", "WORKDIR", "USER"]
    args: Annotated[list[str], Field(min_length=1)]
    files_hash: Sha256 | None = None
    force: bool = False
    # These options affect only how the client packs its upload.
    force_upload: bool | None = None
    resolve_symlinks: bool | None = None
    gzip: bool | None = None


def in_login_shell(command: str) -> list[str]:
    """Return the argv that runs a command as E2B does, in a Bash login shell."""
    return ["/bin/bash", "-l", "-c", command]


def preparation(parent: TemplateVersion | None, steps: list[Step]) -> list[BuildStep]:
    """Return the steps that prepare an image for E2B, whose steps run as `user` in its home."""
    if parent and not steps:
        return []
    sets_path = any(step.type == "ENV" and "PATH" in step.args[::2] for step in steps)
    needs_path = parent is None or sets_path or "PATH" in (parent.env or {})
    script = ("" if parent else _PREPARE_IMAGE) + (_KEEP_PATH if needs_path else "")
    user = parent.user if parent else _USER
    prepared = [BuildStep(run=script, user="root")] if script else []
    prepared.append(BuildStep(user=user))
    if not (parent and parent.workdir) and user == _USER:
        prepared.append(BuildStep(workdir=f"/home/{_USER}"))
    return prepared


def translate(steps: list[Step], user: str, contexts: dict[str, str]) -> list[BuildStep]:
    """Translate E2B's steps. `contexts` maps each `filesHash` to the name of its upload."""
    translated = []
    for number, step in enumerate(steps):
        with translating(f"steps.{number}"):
            translated.append(_translate(step, f"steps.{number}", user, contexts))
        user = step.args[0] if step.type == "USER" else user
    return translated


def _translate(step: Step, field: str, user: str, contexts: dict[str, str]) -> BuildStep:
    first, second, owner, mode = [*step.args, "", "", ""][:4]
    match step.type:
        case "RUN":
            return BuildStep(run=in_login_shell(first), user=second or None)
        case "USER":
            return BuildStep(user=first)
        case "WORKDIR":
            return BuildStep(workdir=first)
        case "ENV":
            if len(step.args) % 2:
                raise invalid(field, "ENV takes names and values in turn")
            return BuildStep(env=dict(zip(step.args[::2], step.args[1::2], strict=True)))
    if step.files_hash is None:
        raise invalid(field, "COPY needs a filesHash")
    files = CopyFiles(
        sources=[_above_wildcards(first)],
        destination=second,
        context=contexts[step.files_hash],
        owner=owner or user,
        mode=mode or None,
    )
    return BuildStep(files=files)


def _above_wildcards(source: str) -> str:
    """Return the directory above the first wildcard. The upload holds only the matching files."""
    wildcard = _WILDCARD.search(source)
    return (source[: wildcard.start()].rpartition("/")[0] or ".") if wildcard else source
