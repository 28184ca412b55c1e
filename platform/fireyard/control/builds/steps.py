"""Running RUN, COPY, ADD and WORKDIR steps inside a build's sandbox."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace

from fireyard.control.builds.sandboxes import BuildSandbox
from fireyard.control.builds.stages import Copy, Download, MakeFolder, Run
from fireyard.control.egress.credential_choice import placeholder, placeholders
from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest import commands, files
from fireyard.control.guest.access import GuestAccess
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream, Streams
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import save_now
from fireyard.control.workers.client import Workers
from fireyard.model.commands import Exit, RunCommand
from fireyard.model.credentials import CredentialInfo
from fireyard.model.errors import Code, GuestError, UnavailableError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.store.database import Database
from fireyard.store.egress import decisions
from fireyard.system.programs import last_lines

_TAIL_BYTES = 3000
_EXIT_ADVICE = {"out_of_memory": " The sandbox ran out of memory. Raise `memory_mib`."}


@dataclass(frozen=True)
class StepRunner:
    """Runs steps through the guest agent. Every method raises `GuestError` if its step fails."""

    database: Database
    executor: Executor
    workers: Workers
    egress: Egress
    guests: GuestAccess
    streams: Streams

    async def run(self, sandbox: BuildSandbox, action: Run) -> None:
        """Run a command with its mounts, and copy its output to the build's log."""
        credentials = await self.egress.credentials_of((await self._guest(sandbox)).sandbox)
        action = with_secrets(action, credentials)
        if action.mounts:
            mounts = json.dumps({"mounts": list(map(asdict, action.mounts))})
            await self._call_program(sandbox, "mounting", "mount", mounts)
        async with self._stream(sandbox) as stream, self._naming_denials(sandbox):
            if action.script is not None:
                script = files.all_at_once(action.script.encode())
                await files.upload(stream, action.argv[0], "root", "755", None, script)
            request = _command(action.argv, action.user, action.workdir, action.env)
            command = await commands.start(
                stream.guest, request, placeholders(credentials), None, stream
            )
            async for data in _output(stream, command.id, stdout_is_data=False):
                await sandbox.attempt.log.output(data)
            # As in Docker, a step's background processes end with the step.
            await commands.send_signal(stream.guest, command.id, "SIGKILL", None)
        if action.mounts:
            await self._call_program(sandbox, "mounting", "unmount")

    async def download(self, sandbox: BuildSandbox, action: Download) -> None:
        """Download a URL inside the sandbox."""
        async with self._naming_denials(sandbox):
            await self._call_program(sandbox, "downloading", json.dumps(asdict(action)))

    async def make_folder(self, sandbox: BuildSandbox, action: MakeFolder) -> None:
        """Create a folder and its parents, unless the folder exists."""
        await self._call_program(sandbox, "copying", "mkdir", json.dumps(asdict(action)))

    def pack(self, sandbox: BuildSandbox, action: Copy) -> AsyncIterator[bytes]:
        """Yield a tar of the files that `COPY --from` takes from this sandbox."""
        return self._run_program(
            sandbox, "copying", "pack", json.dumps({"sources": action.sources})
        )

    async def unpack(self, sandbox: BuildSandbox, action: Copy, tar: AsyncIterator[bytes]) -> None:
        """Unpack a tar at the COPY's destination."""
        options = {"destination": action.destination, "owner": action.owner, "mode": action.mode}
        await self._call_program(sandbox, "copying", "unpack", json.dumps(options), stdin=tar)

    async def save(self, sandbox: BuildSandbox) -> str:
        """Take a snapshot whose disk is usable without its memory, and return the snapshot's id."""
        guest = await self._guest(sandbox)
        await guest.call(MachineFlush())
        saved = await save_now(self.database, self.executor, guest.sandbox)
        return str(saved.snapshot_id)

    async def _call_program(
        self, sandbox: BuildSandbox, *arguments: str, stdin: AsyncIterator[bytes] | None = None
    ) -> None:
        async for _ in self._run_program(sandbox, *arguments, stdin=stdin):
            pass

    async def _run_program(
        self,
        sandbox: BuildSandbox,
        module: str,
        *arguments: str,
        stdin: AsyncIterator[bytes] | None = None,
    ) -> AsyncIterator[bytes]:
        """Run one of the programs on the agent's drive as root, and yield its stdout."""
        argv = [*commands.DRIVE_PYTHON, "-m", f"fireyard_agent.{module}", *arguments]
        request = _command(argv, "root", "/", {})
        async with self._stream(sandbox) as stream:
            request = request.model_copy(update={"stdin": stdin is not None})
            command = await commands.start(stream.guest, request, {}, None, stream)
            if stdin:
                await commands.feed(stream, command.id, stdin)
            async for data in _output(stream, command.id, stdout_is_data=True):
                yield data

    async def _guest(self, sandbox: BuildSandbox) -> Guest:
        return await self.guests.reach(await self.executor.get(sandbox.id))

    @asynccontextmanager
    async def _stream(self, sandbox: BuildSandbox) -> AsyncIterator[Stream]:
        async with self.streams.open(await self._guest(sandbox), sandbox.attempt.caller) as stream:
            yield stream

    @asynccontextmanager
    async def _naming_denials(self, sandbox: BuildSandbox) -> AsyncIterator[None]:
        """Add the hosts that the gateway has denied to the block's error."""
        try:
            yield
        except GuestError as error:
            with suppress(UnavailableError):
                await self.workers.deliver_decisions(await self.executor.get(sandbox.id))
            denials = await decisions.list_after(self.database, sandbox.id, False, 0, 20)
            hosts = ", ".join(sorted({item.decision.host for item in denials}))
            advice = hosts and f"\nThe gateway denied {hosts}. Allow more in the build's `network`."
            raise GuestError(error.code, error.detail + advice) from error


def with_secrets(action: Run, credentials: list[CredentialInfo]) -> Run:
    """Give each of a step's secrets the placeholder of the credential with the same name."""
    by_name = {credential.name: credential for credential in credentials}
    for secret in action.secrets:
        if credential := by_name.get(name := secret.id.lower()):
            value = placeholder(credential)
            mounts = (replace(secret.mount, content=value),) if secret.mount else ()
            env = {secret.env: value} if secret.env else {}
            action = replace(action, mounts=action.mounts + mounts, env=action.env | env)
        elif secret.is_required:
            detail = (
                f"The step needs the secret {secret.id[:100]!r}, and the build has no credential "
                f"with that name. Run `fireyard credential create {name[:100]}`."
            )
            raise GuestError(Code.BUILD_FAILED, detail)
    return action


def _command(argv: list[str], user: str, workdir: str, env: dict[str, str]) -> RunCommand:
    """Skip the API's validation, because a Dockerfile allows more, such as `user:group`."""
    fields = {"argv": argv, "user": user, "cwd": workdir, "env": env}
    return RunCommand(argv=["-"]).model_copy(update=fields)


async def _output(stream: Stream, command_id: str, stdout_is_data: bool) -> AsyncIterator[bytes]:
    tail = b""
    async for _, event in commands.follow(stream, command_id, offset=0):
        match event:
            case commands.Chunk(source, data):
                if source == "stdout" or not stdout_is_data:
                    yield data
                if source == "stderr" or not stdout_is_data:
                    tail = (tail + data)[-_TAIL_BYTES:]
            case Exit(exit_code=code, reason=reason) if code:
                status = f"The command exited with {code}.{_EXIT_ADVICE.get(reason, '')}"
                printed = last_lines(tail)
                detail = printed if stdout_is_data and printed else f"{status}\n{printed}".strip()
                raise GuestError(Code.BUILD_FAILED, detail)
