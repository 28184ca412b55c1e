"""Parsing a build request into instructions, and rejecting unsupported instructions."""

import re
import shlex
from dataclasses import dataclass, field, replace

from fireyard.control.builds.mounts import read_mount
from fireyard.control.builds.words import WordError
from fireyard.model import limits
from fireyard.model.builds import BuildStep, BuildTemplate
from fireyard.model.errors import Code, InvalidRequestError

_SHOWN_CHARACTERS = 200
# Each instruction's flags, and its minimum and maximum number of arguments.
_GRAMMAR: dict[str, tuple[tuple[str, ...], int, int | None]] = {
    "FROM": (("platform",), 1, 3),
    "RUN": (("network", "mount", "security"), 1, None),
    "COPY": (("from", "chown", "chmod", "link"), 2, None),
    "ADD": (("chown", "chmod", "link", "checksum"), 2, None),
    "ENV": ((), 2, None),
    "ARG": ((), 1, None),
    "USER": ((), 1, 1),
    "WORKDIR": ((), 1, 1),
    "SHELL": ((), 1, None),
    "CMD": ((), 0, None),
    "ENTRYPOINT": ((), 0, None),
    "HEALTHCHECK": (("interval", "timeout", "start-period", "start-interval", "retries"), 1, None),
    # These are accepted and ignored, because they have no meaning for a sandbox.
    **dict.fromkeys(("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"), ((), 0, None)),
}
_SYMBOLIC_MODE = "[ugoa]*([-+=][rwxXst]*)+"
# A step is root in its own VM, so the VM's own network and every privilege are always there.
_FLAG_FORMATS = {
    "network": "default|host",
    "security": "sandbox|insecure",
    "checksum": "sha256:[0-9a-f]{64}",
    "chmod": f"0?[0-7]{{1,4}}|{_SYMBOLIC_MODE}(,{_SYMBOLIC_MODE})*",
}
_ESCAPE_DIRECTIVE = re.compile(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*`", re.IGNORECASE)
_HEREDOC_MARK = re.compile(r"<<(-?)([\"']?)([^\s\"'<]+)\2")


@dataclass(frozen=True)
class Heredoc:
    """A here-document. Its variables are expanded unless its delimiter was quoted."""

    name: str
    content: str
    expands: bool


@dataclass(frozen=True)
class Instruction:
    """One Dockerfile instruction or request step, before variables are expanded."""

    keyword: str
    values: tuple[str, ...]
    text: str
    is_json: bool = False
    flags: dict[str, str] = field(default_factory=dict)
    mounts: tuple[str, ...] = ()
    """The value of each --mount, which unlike other flags may be repeated."""
    heredocs: tuple[Heredoc, ...] = ()
    escape: str = "\\"
    line: int | None = None
    step: int | None = None
    """The position in the request's `steps`, if the instruction came from there."""

    def __str__(self) -> str:
        place = f"line {self.line}" if self.line else f"step {self.step}" if self.step else ""
        text = self.text.strip().partition("\n")[0][:_SHOWN_CHARACTERS]
        return f"{place}: {text}" if place else text


class BuildError(Exception):
    """A build failed. `instruction` is the instruction at fault, if there is one."""

    def __init__(self, instruction: Instruction | None, cause: str) -> None:
        super().__init__(f"{instruction}\n{cause}" if instruction else cause)
        self.instruction = instruction
        self._cause = cause

    def __reduce__(self) -> tuple[type["BuildError"], tuple[Instruction | None, str]]:
        return BuildError, (self.instruction, self._cause)


def read_instructions(request: BuildTemplate) -> list[Instruction]:
    """Return the Dockerfile's instructions, or a single FROM if there is no Dockerfile."""
    if request.dockerfile is None:
        source = request.image or request.parent or request.checkpoint or "archive"
        return [Instruction("FROM", (source,), f"FROM {source}")]
    try:
        return _parse(request.dockerfile)
    except BuildError as error:
        detail = "Dockerfile " + str(error).replace("\n", ": ", 1)
        raise InvalidRequestError(Code.INVALID_DOCKERFILE, detail, "dockerfile") from None


def read_steps(request: BuildTemplate) -> list[Instruction]:
    """Return the request's `steps` as instructions."""
    numbered = enumerate(request.steps, start=1)
    return [replace(_as_instruction(step), step=number) for number, step in numbered]


def check_flags(instruction: Instruction, flags: dict[str, str]) -> None:
    """Raise unless each flag has a supported value. Variables must already be expanded."""
    for flag, value in flags.items():
        if flag in _FLAG_FORMATS and not re.fullmatch(_FLAG_FORMATS[flag], value):
            detail = f"{instruction.keyword} --{flag}={value[:80]} is not supported."
            raise BuildError(instruction, detail)


def is_url(instruction: Instruction, source: str) -> bool:
    """Return whether ADD must download a source. Raise if ADD cannot, as for a Git repository."""
    is_http = source.lower().startswith(("http://", "https://"))
    if re.search(r"\.git(#|$)", source) if is_http else re.match(r"\w+://|git@", source):
        raise BuildError(instruction, "ADD supports only HTTP and HTTPS files. Use RUN git clone.")
    return is_http


def _parse(text: str) -> list[Instruction]:
    import dockerfile  # The import starts Go's runtime, which only a reader process needs.

    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    escape = "`" if _ESCAPE_DIRECTIVE.match(text) else "\\"
    try:
        commands = dockerfile.parse_string(text)
    except dockerfile.GoParseError as error:
        raise BuildError(None, f"{_find_bad_line(text, str(error))}: {error}.") from None
    if len(commands) > limits.BUILD_INSTRUCTIONS:
        raise BuildError(None, f"has over {limits.BUILD_INSTRUCTIONS} instructions, the limit.")
    instructions = []
    for command in commands:
        marks = {mark[3]: mark for mark in _HEREDOC_MARK.finditer(" ".join(command.value))}
        flags = [flag.removeprefix("--").partition("=") for flag in command.flags]
        instruction = Instruction(
            keyword=command.cmd.upper(),
            values=command.value,
            text=command.original,
            is_json=command.json,
            flags={name: value for name, _, value in flags},
            mounts=tuple(value for name, _, value in flags if name == "mount"),
            heredocs=tuple(
                _heredoc(h.name, h.content, marks.get(h.name)) for h in command.heredocs
            ),
            escape=escape,
            line=command.start_line,
        )
        instructions.append(_checked(instruction))
    first = next((i for i in instructions if i.keyword != "ARG"), instructions[0])
    if first.keyword != "FROM":
        raise BuildError(first, "only ARG may come before the first FROM.")
    return instructions


def _find_bad_line(text: str, message: str) -> str:
    """Find a parse error's line by bisection, because the parser does not report the line."""
    import dockerfile

    lines = text.splitlines(keepends=True)
    good, bad = 0, len(lines)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            dockerfile.parse_string("".join(lines[:middle]))
            good = middle
        except dockerfile.GoParseError as error:
            good, bad = (good, middle) if str(error) == message else (middle, bad)
    return f"line {max(bad, 1)}"


def _heredoc(name: str, content: str, mark: re.Match[str] | None) -> Heredoc:
    if mark and mark[1]:
        content = re.sub(r"^\t+", "", content, flags=re.MULTILINE)
    return Heredoc(name, content, expands=not (mark and mark[2]))


def _checked(instruction: Instruction) -> Instruction:
    keyword, values = instruction.keyword, instruction.values
    if keyword not in _GRAMMAR:
        raise BuildError(instruction, f"{keyword[:50]} is not a supported instruction.")
    flags, least, most = _GRAMMAR[keyword]
    if unknown := [flag for flag in instruction.flags if flag not in flags]:
        raise BuildError(instruction, f"{keyword} --{unknown[0][:50]} is not supported.")
    check_flags(instruction, {k: v for k, v in instruction.flags.items() if "$" not in v})
    try:
        for mount in instruction.mounts:
            read_mount(mount, is_expanded=False)
    except WordError as error:
        raise BuildError(instruction, str(error)) from None
    is_misnamed = keyword == "FROM" and values[1:] and [v.upper() for v in values[1:-1]] != ["AS"]
    if not least <= len(values) <= (most or len(values)) or is_misnamed:
        raise BuildError(instruction, f"{keyword} has the wrong number of arguments.")
    if keyword == "SHELL" and not instruction.is_json:
        raise BuildError(instruction, 'write SHELL as a list, like ["/bin/bash", "-c"].')
    for source in values[:-1] if keyword == "ADD" else ():
        is_url(instruction, source)
    return instruction


def _as_instruction(step: BuildStep) -> Instruction:
    """Convert a step. RUN's `user` flag and COPY's `context` flag exist only for steps."""
    if isinstance(step.run, str | list):
        is_json = isinstance(step.run, list)
        values = tuple(step.run) if is_json else (str(step.run),)
        text = f"RUN {shlex.join(values) if is_json else step.run}"
        return Instruction("RUN", values, text, is_json, {"user": step.user} if step.user else {})
    if files := step.files:
        flags = {"context": files.context, "chown": files.owner, "chmod": files.mode}
        paths = (*files.sources, files.destination)
        given = {name: _literal(value) for name, value in flags.items() if value}
        text = f"COPY {shlex.join(paths)}"
        return Instruction("COPY", tuple(map(_literal, paths)), text, flags=given)
    if step.env is not None:
        pairs = (
            (_literal(name), re.sub(r"""[\\"']""", r"\\\g<0>", v)) for name, v in step.env.items()
        )
        return Instruction("ENV", sum(pairs, ()), f"ENV {' '.join(step.env)}")
    keyword, value = ("WORKDIR", step.workdir) if step.workdir else ("USER", str(step.user))
    return Instruction(keyword, (_literal(value),), f"{keyword} {value}")


def _literal(text: str) -> str:
    return re.sub(r"""[\\"'$]""", r"\\\g<0>", text)
