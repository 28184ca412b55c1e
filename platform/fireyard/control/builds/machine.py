"""Doing a step's work in a build's sandbox."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fireyard.control.builds.attempt import Site
from fireyard.control.builds.stages import Copy, MakeFolder, Run
from fireyard.control.egress.credential_choice import placeholders
from fireyard.control.guest import commands, files
from fireyard.control.guest.streams import Stream
from fireyard.control.sandboxes.save import save_now
from fireyard.model.commands import Exit, RunCommand
from fireyard.model.errors import Code, GuestError, UnavailableError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.store.egress import decisions
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.system.programs import last_lines

_COPYING = (*commands.DRIVE_PYTHON, "-m", "fireyard_agent.copying")
_TAIL_BYTES = 3000
_ENDINGS = {"out_of_memory": " It ran out of memory; raise `memory_mib`."}


class Machine:
    """Its methods raise GuestError if the step fails."""

    def __init__(self, site: Site, sandbox: SandboxRow) -> None:
        self._site = site
        self._services = site.services
        self._sandbox = sandbox

    async def run(self, action: Run) -> None:
        async with self._stream() as stream:
            if action.script is not None:
                script = files.all_at_once(action.script.encode())
                await files.upload(stream, action.argv[0], "root", "755", None, script)
            credentials = await self._services.egress.credentials_of(stream.guest.sandbox)
            request = _command(action.argv, action.user, action.workdir, action.env)
            command = await commands.start(
                stream.guest, request, placeholders(credentials), None, stream
            )
            try:
                async for data in _output(stream, command.id, stdout_is_data=False):
                    await self._site.log.output(data)
            except GuestError as error:
                raise GuestError(error.code, error.detail + await self._refusals()) from error
            # As with Docker, nothing that it started lives on.
            await commands.send_signal(stream.guest, command.id, "SIGKILL", None)

    async def make_folder(self, action: MakeFolder) -> None:
        async for _ in self._copying("mkdir", path=action.path, user=action.user):
            pass

    def pack(self, action: Copy) -> AsyncIterator[bytes]:
        return self._copying("pack", sources=action.sources)

    async def unpack(self, action: Copy, tar: AsyncIterator[bytes]) -> None:
        options = {"destination": action.destination, "owner": action.owner, "mode": action.mode}
        async for _ in self._copying("unpack", tar, **options):
            pass

    async def save(self) -> str:
        """Returns the snapshot's id. Its disk is whole without its memory."""
        guest = await self._services.guests.reach(await self._latest())
        await guest.call(MachineFlush())
        return str(
            (
                await save_now(self._services.database, self._services.executor, guest.sandbox)
            ).snapshot_id
        )

    async def _copying(
        self, action: str, stdin: AsyncIterator[bytes] | None = None, **options: object
    ) -> AsyncIterator[bytes]:
        request = _command([*_COPYING, action, json.dumps(options)], "root", "/", {})
        async with self._stream() as stream:
            request = request.model_copy(update={"stdin": stdin is not None})
            command = await commands.start(stream.guest, request, {}, None, stream)
            if stdin:
                await commands.feed(stream, command.id, stdin)
            async for data in _output(stream, command.id, stdout_is_data=True):
                yield data

    @asynccontextmanager
    async def _stream(self) -> AsyncIterator[Stream]:
        guest = await self._services.guests.reach(await self._latest())
        async with self._services.streams.open(guest, self._site.caller) as stream:
            yield stream

    async def _latest(self) -> SandboxRow:
        return await self._services.executor.get(self._sandbox.id)

    async def _refusals(self) -> str:
        with suppress(UnavailableError):
            await self._services.workers.deliver_decisions(await self._latest())
        refused = await decisions.list_after(
            self._services.database, self._sandbox.id, False, 0, 20
        )
        hosts = ", ".join(sorted({item.decision.host for item in refused}))
        return hosts and f"\nThe gateway refused {hosts}. The build's `network` can allow more."


def _command(argv: list[str], user: str, workdir: str, env: dict[str, str]) -> RunCommand:
    """A Dockerfile may say more than the API takes, such as a user with a group."""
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
                ending = f"It exited with {code}.{_ENDINGS.get(reason, '')}"
                said = last_lines(tail)
                detail = said if stdout_is_data and said else f"{ending}\n{said}".strip()
                raise GuestError(Code.BUILD_FAILED, detail)
