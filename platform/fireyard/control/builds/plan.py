"""Turning instructions into stages, with Docker's rules for variables, users and folders."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from fireyard.control.builds.instructions import (
    BuildError,
    Instruction,
    check_flags,
    is_url,
    read_instructions,
    read_steps,
)
from fireyard.control.builds.mounts import MountOptions, read_mount
from fireyard.control.builds.stages import Copy, Download, MakeFolder, Mount, Run, Secret, Stage
from fireyard.control.builds.words import WordError, expand
from fireyard.guest.framing import BUILD_FOLDER, STEP_FOLDER
from fireyard.model import limits
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import InvalidRequestError, NotFoundError
from fireyard.model.ids import derived_id

_PLATFORM = "linux/amd64"
_PREDEFINED = {
    f"{machine}{part}": value
    for machine in ("BUILD", "TARGET")
    for part, value in (
        ("PLATFORM", _PLATFORM),
        ("OS", "linux"),
        ("ARCH", "amd64"),
        ("VARIANT", ""),
    )
}
_DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
_SCRIPT = "/dev/shm/fireyard-step"


class Inputs(Protocol):
    """The lookups that the planner needs."""

    async def base(self, name: str, instruction: Instruction) -> Stage:
        """Return a template or an image as a stage with no steps."""

    async def fingerprint(self, upload: str, sources: list[str]) -> str:
        """Return a hash of the files that `sources` name in the upload."""


class Planner:
    """Plans the target stage, and only the stages that the target depends on."""

    def __init__(self, request: BuildTemplate, inputs: Inputs, build_id: str) -> None:
        self._build_id = build_id
        self._request = request
        self._inputs = inputs
        self._globals = dict(_PREDEFINED)
        self._sections: list[list[Instruction]] = []
        self._planned: dict[int, Stage] = {}

    async def plan(self) -> Stage:
        """Return the target stage, followed by the request's own steps."""
        instructions, steps = read_instructions(self._request), read_steps(self._request)
        for instruction in instructions:
            if instruction.keyword == "FROM":
                self._sections.append([])
            if self._sections:
                self._sections[-1].append(instruction)
            else:
                with _blaming(instruction):
                    self._globals |= self._declare(instruction, self._globals)
        count, target = len(self._sections), self._request.target
        if (last := self._find_section(target, count) if target else count - 1) is None:
            raise BuildError(None, f"target: there is no stage named {target!r}.")
        return _without_caches(await self._apply_all(await self._section(last), steps, last))

    def _find_section(self, name: str, before: int) -> int | None:
        for number, (start, *_) in enumerate(self._sections[:before]):
            if name.lower() in (value.lower() for value in start.values[2:]):
                return number
        return None

    async def _section(self, number: int) -> Stage:
        if number not in self._planned:
            start, *rest = self._sections[number]
            with _blaming(start):
                name, platform = (
                    expand(text, self._globals, start.escape)
                    for text in (start.values[0], start.flags.get("platform", _PLATFORM))
                )
                if not f"{platform}/".startswith((f"{_PLATFORM}/", "linux/x86_64/", "amd64/")):
                    raise BuildError(start, f"Sandboxes are {_PLATFORM}, not {platform}.")
                stage = replace(await self._named(name, start, number), has_own_command=False)
            self._planned[number] = await self._apply_all(stage, rest, number)
        return self._planned[number]

    async def _named(self, name: str, instruction: Instruction, before: int) -> Stage:
        if (earlier := self._find_section(name, before)) is not None:
            return await self._section(earlier)
        if name.isdecimal() and instruction.keyword != "FROM" and int(name[:9]) < before:
            return await self._section(int(name))
        if instruction.keyword != "FROM" and self._find_section(name, len(self._sections)):
            raise BuildError(instruction, f"Stage {name} must come before this one.")
        return await self._inputs.base(name, instruction)

    async def _apply_all(self, stage: Stage, instructions: list[Instruction], number: int) -> Stage:
        for instruction in instructions:
            with _blaming(instruction):
                stage = await self._apply(stage, instruction, number)
                _require_small(stage.args | stage.env)
        return stage

    async def _apply(self, stage: Stage, instruction: Instruction, number: int) -> Stage:
        variables, values = _DEFAULT_ENV | stage.args | stage.env, instruction.values

        def word(text: str) -> str:
            return expand(text, variables, instruction.escape)

        match instruction.keyword:
            case "ARG":
                return replace(stage, args=stage.args | self._declare(instruction, variables))
            case "ENV":
                pairs = zip(map(word, values[::2]), map(word, values[1::2]), strict=True)
                return replace(stage, env=stage.env | dict(pairs))
            case "USER":
                return replace(stage, user=word(values[0]) or "root")
            case "SHELL":
                return replace(stage, shell=values)
            case "CMD":
                return replace(stage, command=_argv(stage, instruction), has_own_command=True)
            case "ENTRYPOINT":
                argv = _argv(stage, instruction)
                command = stage.command if stage.has_own_command else ()
                return replace(stage, entrypoint=argv, command=command)
            case "HEALTHCHECK":
                return replace(stage, health_check=_argv(stage, instruction, skipped=1))
            case "WORKDIR":
                path = _absolute(stage, word(values[0])).rstrip("/") or "/"
                folder = MakeFolder(path, stage.user or "root")
                return replace(stage, workdir=path).with_step(instruction, folder)
            case "RUN":
                return await self._run_with_mounts(stage, instruction, variables, number)
            case "COPY" | "ADD":
                return await self._copy(stage, instruction, variables, number)
        return stage

    def _declare(self, instruction: Instruction, variables: dict[str, str]) -> dict[str, str]:
        declared = {}
        for text in instruction.values:
            name, has_default, default = text.partition("=")
            if name in self._request.args:
                declared[name] = self._request.args[name]
            elif has_default:
                declared[name] = expand(default, variables | declared, instruction.escape)
            elif name in self._globals:
                declared[name] = self._globals[name]
        return declared

    async def _copy(
        self, stage: Stage, instruction: Instruction, variables: dict[str, str], number: int
    ) -> Stage:
        def word(text: str, has_quotes: bool = True) -> str:
            return expand(text, variables, instruction.escape, has_quotes)

        flags = {name: word(value) for name, value in instruction.flags.items()}
        check_flags(instruction, flags)
        *named, destination = instruction.values
        sources = [word(s) for s in named if not (instruction.heredocs and s.startswith("<<"))]
        is_add = instruction.keyword == "ADD"
        urls = [source for source in sources if is_add and is_url(instruction, source)]
        copy = Copy(
            [source for source in sources if source not in urls],
            written={
                document.name: word(document.content, False)
                if document.expands
                else document.content
                for document in instruction.heredocs
            },
            destination=_absolute(stage, word(destination)),
            owner=flags.get("chown") or None,
            mode=flags.get("chmod"),
            unpacks=is_add,
        )
        if "checksum" in flags and (len(urls), len(named)) != (1, 1):
            raise BuildError(instruction, "--checksum needs exactly one source, which is a URL.")
        if urls and len(named) > 1 and not copy.destination.endswith("/"):
            raise BuildError(instruction, "With several sources, end the destination with /.")
        sha256 = flags.get("checksum", "").removeprefix("sha256:") or None
        for url in urls:
            download = Download(url, sha256, copy.destination, copy.owner, copy.mode)
            # Without a checksum, nothing shows that an earlier build's download is still current.
            stage = stage.with_step(instruction, download, content=sha256 or self._build_id)
        if "from" in flags and copy.written:
            raise BuildError(instruction, "A here-document cannot be used with --from.")
        if not copy.sources:
            return stage.with_step(instruction, copy) if copy.written else stage
        return stage.with_step(
            instruction, copy, *await self._origin(instruction, copy, flags, number)
        )

    async def _origin(
        self, instruction: Instruction, copy: Copy, flags: dict[str, str], number: int
    ) -> tuple[Stage | str, str]:
        """Return the stage or the upload that a copy reads, and a hash of what is copied."""
        if "from" in flags:
            other = await self._named(flags["from"], instruction, number)
            return other, other.key
        if not (upload := flags.get("context") or self._request.context):
            raise BuildError(instruction, "The build has no context to copy from.")
        return upload, await self._inputs.fingerprint(upload, copy.sources)

    async def _run_with_mounts(
        self, stage: Stage, instruction: Instruction, variables: dict[str, str], number: int
    ) -> Stage:
        mounts, secrets = [], []
        for place, text in enumerate(instruction.mounts):
            options = read_mount(expand(text, variables, instruction.escape), is_expanded=True)
            values, mount = options.values, _mount(stage, options, f"{STEP_FOLDER}/{place}")
            if options.kind == "secret":
                name = values.get("id") or posixpath.basename(mount.target)
                file = mount if "target" in values or "env" not in values else None
                secrets.append(Secret(name, options.is_set("required"), values.get("env"), file))
            elif options.kind != "ssh":  # As in Docker, a step that gets no agent still runs.
                mounts.append(mount)
            if options.kind == "bind" or "from" in values:
                copy = Copy([values.get("source") or "."], {}, mount.source, None, None, False)
                origin = await self._origin(instruction, copy, values, number)
                stage = stage.with_step(instruction, copy, *origin, only_prepares=True)
        run = replace(_run(stage, instruction), mounts=tuple(mounts), secrets=tuple(secrets))
        return stage.with_step(instruction, run)


@contextmanager
def _blaming(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except (WordError, InvalidRequestError, NotFoundError) as error:
        raise BuildError(instruction, str(error)) from error


def _argv(stage: Stage, instruction: Instruction, skipped: int = 0) -> tuple[str, ...]:
    values = instruction.values[skipped:]
    return values if instruction.is_json or not values else (*stage.shell, " ".join(values))


def _run(stage: Stage, instruction: Instruction) -> Run:
    argv, script = list(_argv(stage, instruction)), None
    if documents := instruction.heredocs:
        if not re.fullmatch(r"<<\S+", instruction.values[0].strip()):
            argv[-1] += "".join(f"\n{document.content}{document.name}" for document in documents)
        elif documents[0].content.startswith("#!"):
            argv, script = [_SCRIPT], documents[0].content
        else:
            argv[-1] = documents[0].content
    user = instruction.flags.get("user") or stage.user or "root"
    return Run(argv, stage.args | stage.env, user, stage.workdir or "/", script)


def _mount(stage: Stage, options: MountOptions, step_path: str) -> Mount:
    """Describe a mount. Only a cache outlasts the step, and only one that starts empty."""
    values = options.values
    target = _absolute(stage, values.get("target") or f"/run/secrets/{values.get('id')}")
    target = target.rstrip("/") or "/"
    if target == "/":
        raise WordError("A mount's target cannot be /. Set a WORKDIR, or use another target.")
    is_kept = options.kind == "cache" and "from" not in values
    return Mount(
        options.kind,
        f"{BUILD_FOLDER}/{derived_id(values.get('id') or target)}" if is_kept else step_path,
        target,
        options.is_read_only,
        mode=int(values.get("mode", "400" if options.kind == "secret" else "755"), 8),
        uid=int(values.get("uid", 0)),
        gid=int(values.get("gid", 0)),
        size_bytes=options.size_bytes,
    )


def _without_caches(stage: Stage) -> Stage:
    """Add a last step that removes the content of cache mounts, if the stage has any."""
    runs = (step.action for step in stage.steps if isinstance(step.action, Run))
    if not any(mount.kind == "cache" for run in runs for mount in run.mounts):
        return stage
    removal = Run(["/.fireyard/busybox", "rm", "-rf", BUILD_FOLDER], {}, "root", "/")
    return stage.with_step(Instruction("RUN", (), "Removing the cache mounts"), removal)


def _absolute(stage: Stage, path: str) -> str:
    """Make a path absolute. The result ends with a slash if `path` was written as a folder."""
    whole = posixpath.normpath("/" + posixpath.join(stage.workdir or "/", path).lstrip("/"))
    is_folder = posixpath.basename(path) in ("", ".", "..")
    return whole.rstrip("/") + "/" if is_folder else whole


def _require_small(variables: dict[str, str]) -> None:
    size = sum(len((name + value).encode()) for name, value in variables.items())
    if size > limits.ENV_BYTES or len(variables) > limits.ENV_ENTRIES:
        most = f"{limits.ENV_ENTRIES} variables, of {limits.ENV_BYTES} bytes in all"
        raise WordError(f"The limit is {most}.")
    if any(not name or "=" in name for name in variables):
        raise WordError("A variable's name must not be empty or contain '='.")
