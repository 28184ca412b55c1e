"""Running RUN, COPY and WORKDIR steps inside a build's sandbox."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fireyard.control.builds.sandboxes import BuildSandbox
from fireyard.control.builds.stages import Copy, MakeFolder, Run
from fireyard.control.egress.credential_choice import placeholders
from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest import commands, files
from fireyard.control.guest.access import GuestAccess
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream, Streams
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import save_now
from fireyard.control.workers.client import Workers
from fireyard.model.commands import Exit, RunCommand
from fireyard.model.errors import Code, GuestError, UnavailableError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.store.database import Database
from fireyard.store.egress import decisions
from fireyard.system.programs import last_lines

_COPY_PROGRAM = (*commands.DRIVE_PYTHON, "-m", "fireyard_agent.copying")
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
        """Run a command, and copy its output to the build's log."""
        async with self._stream(sandbox) as stream:
            if action.script is not None:
                script = files.all_at_once(action.script.encode())
                await files.upload(stream, action.argv[0], "root", "755", None, script)
            credentials = await self.egress.credentials_of(stream.guest.sandbox)
            request = _command(action.argv, action.user, action.workdir, action.env)
            command = await commands.start(
                stream.guest, request, placeholders(credentials), None, stream
            )
            try:
                async for data in _output(stream, command.id, stdout_is_data=False):
                    await sandbox.attempt.log.output(data)
            except GuestError as error:
                denials = await self._describe_denials(sandbox)
                raise GuestError(error.code, error.detail + denials) from error
            # As in Docker, a step's background processes end with the step.
            await commands.send_signal(stream.guest, command.id, "SIGKILL", None)

    async def make_folder(self, sandbox: BuildSandbox, action: MakeFolder) -> None:
        """Create a folder and its parents, unless the folder exists."""
        async for _ in self._run_copy_program(sandbox, "mkdir", path=action.path, user=action.user):
            pass

    def pack(self, sandbox: BuildSandbox, action: Copy) -> AsyncIterator[bytes]:
        """Yield a tar of the files that `COPY --from` takes from this sandbox."""
        return self._run_copy_program(sandbox, "pack", sources=action.sources)

    async def unpack(self, sandbox: BuildSandbox, action: Copy, tar: AsyncIterator[bytes]) -> None:
        """Unpack a tar at the COPY's destination."""
        options = {"destination": action.destination, "owner": action.owner, "mode": action.mode}
        async for _ in self._run_copy_program(sandbox, "unpack", tar, **options):
            pass

    async def save(self, sandbox: BuildSandbox) -> str:
        """Take a snapshot whose disk is usable without its memory, and return the snapshot's id."""
        guest = await self._guest(sandbox)
        await guest.call(MachineFlush())
        saved = await save_now(self.database, self.executor, guest.sandbox)
        return str(saved.snapshot_id)

    async def _run_copy_program(
        self,
        sandbox: BuildSandbox,
        action: str,
        stdin: AsyncIterator[bytes] | None = None,
        **options: object,
    ) -> AsyncIterator[bytes]:
        request = _command([*_COPY_PROGRAM, action, json.dumps(options)], "root", "/", {})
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

    async def _describe_denials(self, sandbox: BuildSandbox) -> str:
        with suppress(UnavailableError):
            await self.workers.deliver_decisions(await self.executor.get(sandbox.id))
        denials = await decisions.list_after(self.database, sandbox.id, False, 0, 20)
        hosts = ", ".join(sorted({item.decision.host for item in denials}))
        return hosts and f"\nThe gateway denied {hosts}. Allow more in the build's `network`."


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
