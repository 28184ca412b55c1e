from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from fireyard.client.commands import AsyncCommand, CommandOptions, follow, gather
from fireyard.client.events import ACCEPT_EVENTS
from fireyard.client.files import AsyncFiles
from fireyard.client.network import Network
from fireyard.client.platform import AsyncClient
from fireyard.client.ports import AsyncPorts
from fireyard.client.transport import Call, Transport, segment
from fireyard.client.volumes import MountOptions
from fireyard.model.commands import CommandEvent, CommandInfo, CommandResult
from fireyard.model.network import EgressDecision
from fireyard.model.records import SandboxEvent
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, Forked, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo


class IdleOptions(TypedDict, total=False):
    """Seconds without activity until each stage. None leaves a stage out."""

    pause_after: int | None
    suspend_after: int | None
    """By default, six hours."""
    delete_after: int | None
    wake: bool


class SandboxChanges(TypedDict, total=False):
    env: Mapping[str, str] | None
    metadata: Mapping[str, str] | None
    network: Network | None
    """Such as {"allow": ["pypi", "api.example.com"]}. At first, the organisation's, or none."""
    credentials: Sequence[str] | None
    """The names of those that it may use. None means all of its project's and organisation's."""
    idle: IdleOptions | None
    lifetime: int | None
    """Seconds from now until it is deleted, whatever it is doing."""
    checkpoint_every: int | None


class SandboxOptions(SandboxChanges, total=False):
    checkpoint: str | None
    """The id or name of one to start from, instead of a template."""
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    volumes: Sequence[MountOptions] | None
    """Such as [{"name": "data", "path": "/data"}], each perhaps with "read_only": True."""


class AsyncSandbox:
    """A microVM. Leaving `async with` deletes it; otherwise it lives until `delete`."""

    def __init__(self, transport: Transport, info: SandboxInfo) -> None:
        self.id = info.id
        self.info = info
        """As it was in the last reply that described it. `refresh` asks again."""
        self._transport = transport
        self._path = f"/v1/sandboxes/{segment(info.id)}"
        self._commands_path = f"{self._path}/commands"
        self.files = AsyncFiles(transport, self._path)
        self.ports = AsyncPorts(transport, self._path)

    @classmethod
    async def create(
        cls,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        transport = (client or AsyncClient()).transport
        given = {name: value for name, value in options.items() if value is not None}
        call = Call("POST", "/v1/sandboxes", json={"template": template, **given})
        return cls(transport, await transport.fetch(SandboxInfo, call))

    @classmethod
    async def connect(cls, sandbox_id: str, *, client: AsyncClient | None = None) -> Self:
        transport = (client or AsyncClient()).transport
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox_id)}")
        return cls(transport, await transport.fetch(SandboxInfo, call))

    async def refresh(self) -> SandboxInfo:
        self.info = await self._transport.fetch(SandboxInfo, Call("GET", self._path))
        return self.info

    async def update(self, **changes: Unpack[SandboxChanges]) -> SandboxInfo:
        """Replace what is given. Flows that `network` does not allow are cut before it returns."""
        call = Call("PATCH", self._path, json=changes)
        self.info = await self._transport.fetch(SandboxInfo, call)
        return self.info

    async def pause(self) -> SandboxInfo:
        """Stop its processors. It stays on its host."""
        return await self._change_state("pause")

    async def suspend(self) -> SandboxInfo:
        """Store its memory and disk, and free its host."""
        return await self._change_state("suspend")

    async def resume(self, *, recover: bool = False, from_disk: bool = False) -> SandboxInfo:
        """Run a paused, suspended or failed sandbox again.

        `from_disk` boots the sandbox from its disk, which keeps its files but not its processes.
        For a failed sandbox, that is the disk as it was left. `recover` instead takes a failed
        sandbox back to its `saved_at`; with `from_disk` too, it boots the disk of that save.
        """
        return await self._change_state("resume", recover=recover, from_disk=from_disk)

    async def fork(self, count: int = 1) -> list[Self]:
        """New sandboxes with its memory, processes and files. It carries on too."""
        call = Call("POST", f"{self._path}/fork", json={"count": count})
        forked = await self._transport.fetch(Forked, call)
        return [type(self)(self._transport, info) for info in forked.items]

    async def checkpoint(self, name: str | None = None) -> CheckpointInfo:
        call = Call("POST", f"{self._path}/checkpoints", json={"name": name})
        return await self._transport.fetch(CheckpointInfo, call)

    async def rollback(self, checkpoint: str) -> SandboxInfo:
        """Go back to the checkpoint with this name or id."""
        return await self._change_state("rollback", checkpoint=checkpoint)

    async def delete(self) -> None:
        await self._transport.send(Call("DELETE", self._path))

    async def run(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> CommandResult:
        """Run shell text, or a program with its arguments. A failing exit code is no exception."""
        return await gather(self._transport, self._commands_path, self.stream(command, **options))

    def stream(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> AsyncGenerator[CommandEvent, None]:
        """Run a command, yielding its description, all of its output, and its exit."""
        body = _describe(command, options)
        call = Call("POST", self._commands_path, json=body, headers=ACCEPT_EVENTS)
        return follow(self._transport, self._commands_path, call)

    async def start(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> AsyncCommand:
        """Run a command in the background."""
        body = _describe(command, options) | {"background": True}
        call = Call("POST", self._commands_path, json=body)
        return self.command((await self._transport.fetch(CommandInfo, call)).id)

    def command(self, command_id: str) -> AsyncCommand:
        return AsyncCommand(self._transport, self._commands_path, command_id)

    def list_commands(self) -> AsyncGenerator[CommandInfo, None]:
        """Running commands and recently finished ones."""
        return self._transport.each(CommandInfo, self._commands_path)

    def egress(self, *, allowed: bool | None = None) -> AsyncGenerator[EgressDecision, None]:
        """What the gateway allowed and refused, oldest first."""
        return self._transport.each(EgressDecision, f"{self._path}/egress", allowed=allowed)

    def events(self) -> AsyncGenerator[SandboxEvent, None]:
        """Its timeline, newest first."""
        return self._transport.each(SandboxEvent, f"{self._path}/events")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.delete()

    async def _change_state(self, action: str, **body: object) -> SandboxInfo:
        call = Call("POST", f"{self._path}/{action}", json=body)
        self.info = await self._transport.fetch(SandboxInfo, call)
        return self.info


def _describe(command: str | Sequence[str], options: CommandOptions) -> dict[str, Any]:
    program = {"command": command} if isinstance(command, str) else {"argv": list(command)}
    return {**program, **options}
