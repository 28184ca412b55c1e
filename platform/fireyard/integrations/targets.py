"""Where a framework's commands and files go: a sandbox itself, or a container in a sandbox."""

import errno
import json
import os
import posixpath
import shlex
from abc import ABC, abstractmethod
from asyncio import CancelledError, shield
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fireyard.client.sandbox import AsyncSandbox
from fireyard.model import limits
from fireyard.model.builds import COMPOSE_UP
from fireyard.model.commands import CommandResult
from fireyard.model.errors import Code, FireyardError, GuestError
from fireyard.model.ids import new_id

_FILE_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOSPC, errno.EROFS)
# Killing `docker exec` does not end its command, so the command is found by this variable.
_MARK = "FIREYARD_EXEC_ID"
_KILL_MARKED = 'grep -lsz "^$0$" /proc/[0-9]*/environ | cut -d / -f 3 | xargs -r kill -9'
_WRITE = 'mkdir -p -- "$(dirname -- "$0")" && cat >"$0"'


@dataclass(frozen=True)
class Execution:
    """A command, and how to run it. None means the target's default."""

    argv: list[str]
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    timeout: float | None = None
    stdin: bytes | None = None
    max_output_bytes: int = 64 * limits.MIB


class Target(ABC):
    """Runs commands and moves files. A file operation raises `OSError`, as for a local file."""

    def __init__(self, box: AsyncSandbox) -> None:
        self.box = box

    async def run(self, execution: Execution) -> CommandResult:
        """Run a command of any length to its end. A timeout or a cancellation kills the command."""
        words = [*execution.argv, *execution.env, *execution.env.values()]
        if sum(len(word.encode()) + 1 for word in words) > limits.COMMAND_BYTES // 2:
            script = f"/tmp/fireyard-{new_id()}.sh"
            exports = [f"export {shlex.quote(f'{k}={v}')}\n" for k, v in execution.env.items()]
            text = f'/bin/rm -f "$0"\n{"".join(exports)}exec {shlex.join(execution.argv)}\n'
            await self.write(script, text.encode(), execution.user)
            execution = replace(execution, argv=["/bin/sh", script], env={})
        return await self._run(execution)

    async def download(self, remote: str, local: Path) -> None:
        """Copy a file, or the contents of `folder/.`. Links that lead out of the copy are dropped.

        The framework reads what is downloaded, and must not be led to this machine's own files.
        """
        try:
            await self._download(remote, local)
        finally:
            root = local.resolve()
            for path in list(local.rglob("*")) if local.is_dir() else ():
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                    path.unlink()

    @abstractmethod
    async def read(self, path: str, max_bytes: int, user: str | None) -> bytes:
        """Return the start of a file, up to `max_bytes`."""

    @abstractmethod
    async def write(self, path: str, content: bytes, user: str | None) -> None:
        """Create or overwrite a file, and create its parent directories."""

    @abstractmethod
    async def upload(self, local: str, remote: str) -> None:
        """Copy a file, or the contents of `folder/.`, as root."""

    @abstractmethod
    async def _download(self, remote: str, local: Path) -> None: ...

    @abstractmethod
    async def _run(self, execution: Execution) -> CommandResult: ...


class Machine(Target):
    """The sandbox itself."""

    async def read(self, path: str, max_bytes: int, user: str | None) -> bytes:
        """Return the start of a file, up to `max_bytes`."""
        content = bytearray()
        with as_os_errors(path):
            async with aclosing(self.box.files.stream(path, user=user)) as parts:
                async for part in parts:
                    content += part
                    if len(content) >= max_bytes:
                        break
        return bytes(content[:max_bytes])

    async def write(self, path: str, content: bytes, user: str | None) -> None:
        """Create or overwrite a file, and create its parent directories."""
        with as_os_errors(path):
            await self.box.files.write(path, content, user=user)

    async def upload(self, local: str, remote: str) -> None:
        """Copy a file, or the contents of `folder/.`, as root."""
        with as_os_errors(remote):
            await self.box.files.upload(local, remote, user="root")

    async def _download(self, remote: str, local: Path) -> None:
        with as_os_errors(remote):
            await self.box.files.download(remote, local, user="root")

    async def _run(self, execution: Execution) -> CommandResult:
        return await self.box.run(
            execution.argv,
            cwd=execution.cwd,
            env=execution.env,
            user=execution.user,
            timeout=execution.timeout,
            stdin_bytes=execution.stdin,
            max_output_bytes=execution.max_output_bytes,
            kill_on_cancel=True,
        )


class Container(Target):
    """One service of the Compose project in a sandbox."""

    def __init__(self, box: AsyncSandbox, name: str, workdir: str) -> None:
        super().__init__(box)
        self.name = name
        self._workdir = workdir
        self._machine = Machine(box)

    async def read(self, path: str, max_bytes: int, user: str | None) -> bytes:
        """Return the start of a file, up to `max_bytes`."""
        head = ["head", "-c", str(max_bytes), "--", path]
        result = await self._run(Execution(head, user=user, max_output_bytes=max_bytes))
        return _require_file_done(result, path).stdout_bytes

    async def write(self, path: str, content: bytes, user: str | None) -> None:
        """Create or overwrite a file, and create its parent directories."""
        writing = Execution(["/bin/sh", "-c", _WRITE, path], user=user, stdin=content)
        _require_file_done(await self._run(writing), path)

    async def upload(self, local: str, remote: str) -> None:
        """Copy a file, or the contents of `folder/.`, as root."""
        remote = posixpath.join(self._workdir, remote)
        await self._run(Execution(["mkdir", "-p", posixpath.dirname(remote)], user="root"))
        async with self._staging() as staged:
            await self._machine.upload(local, staged)
            source = f"{staged}/." if os.path.isdir(local) else staged
            await self._copy(source, f"{self.name}:{remote}", remote)

    async def stop(self) -> None:
        """Stop the container. Its files can still be downloaded."""
        await _docker(self.box, "docker", "stop", self.name)

    async def _download(self, remote: str, local: Path) -> None:
        async with self._staging() as staged:
            await self._copy(f"{self.name}:{posixpath.join(self._workdir, remote)}", staged, remote)
            await self._machine.download(f"{staged}/." if remote.endswith("/.") else staged, local)

    async def _run(self, execution: Execution) -> CommandResult:
        mark = f"{_MARK}={new_id()}"
        variables = [mark, *(f"{name}={value}" for name, value in execution.env.items())]
        argv = [
            *("docker", "exec", *(f"--env={variable}" for variable in variables)),
            *(["--interactive"] if execution.stdin is not None else []),
            *([f"--user={execution.user}"] if execution.user else []),
            f"--workdir={posixpath.join(self._workdir, execution.cwd or '')}",
            *(self.name, *execution.argv),
        ]
        kill = ["/bin/sh", "-c", _KILL_MARKED, mark]
        try:
            result = await self._machine._run(
                replace(execution, argv=argv, cwd="/", env={}, user="root")
            )
        except CancelledError:
            await shield(self.box.run(kill, user="root"))
            raise
        if result.reason == "timed_out":
            await self.box.run(kill, user="root")
        return result

    async def _copy(self, source: str, destination: str, path: str) -> None:
        argv = ["docker", "cp", "--follow-link", "--", source, destination]
        _require_file_done(await self.box.run(argv, user="root"), path)

    @asynccontextmanager
    async def _staging(self) -> AsyncIterator[str]:
        path = f"/var/tmp/fireyard-{new_id()}"
        try:
            yield path
        finally:
            await self.box.run(["rm", "-rf", path], user="root")


async def start_compose_project(box: AsyncSandbox) -> dict[str, Container]:
    """Wait until the sandbox's Compose project is healthy, and return its containers by service.

    Services that the template has already started keep running, unless their settings have changed.
    """
    await _docker(box, "sh", "-c", COMPOSE_UP)
    listing = await _docker(box, "sh", "-c", "docker inspect $(docker compose ps --all --quiet)")
    return {
        found["Config"]["Labels"]["com.docker.compose.service"]: Container(
            box, found["Name"].lstrip("/"), found["Config"]["WorkingDir"] or "/"
        )
        for found in json.loads(listing)
    }


@contextmanager
def as_os_errors(path: str) -> Iterator[None]:
    """Raise an error about a path in a sandbox as the `OSError` that a local path would cause."""
    try:
        yield
    except FireyardError as error:
        if error.code in (Code.FILE_NOT_FOUND, Code.PERMISSION_DENIED, Code.INVALID_PATH):
            raise _os_error(error.detail, path) from error
        raise


async def _docker(box: AsyncSandbox, *argv: str) -> str:
    result = await box.run(argv, user="root", max_output_bytes=limits.BUFFERED_OUTPUT_BYTES)
    if result.exit_code:
        detail = f"`{argv[-1]}` failed in sandbox {box.id}:\n{result.stderr[-3000:]}"
        raise GuestError(Code.GUEST_ERROR, detail)
    return result.stdout


def _require_file_done(result: CommandResult, path: str) -> CommandResult:
    if result.exit_code:
        raise _os_error(result.stderr.strip() or result.stdout.strip(), path)
    return result


def _os_error(message: str, path: str) -> OSError:
    """Find the error's number from its text, which is all that a program in a sandbox reports."""
    cause = message.replace(path, "").lower()
    for number in _FILE_ERRORS:
        if os.strerror(number).lower() in cause:
            return OSError(number, os.strerror(number), path)
    return OSError(message)
