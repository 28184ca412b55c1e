"""A sandbox: its lifecycle, its commands, and access to its files and ports."""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from fireyard.client.commands import AsyncCommand, CommandOptions, follow, gather
from fireyard.client.events import ACCEPT_EVENTS
from fireyard.client.files import AsyncFiles
from fireyard.client.history import AsyncHistory
from fireyard.client.network import Network
from fireyard.client.platform import AsyncClient
from fireyard.client.ports import AsyncPorts
from fireyard.client.transport import Call, Transport, segment
from fireyard.client.volumes import MountOptions
from fireyard.model.commands import CommandEvent, CommandInfo, CommandResult
from fireyard.model.history import LoggedCommand
from fireyard.model.load import DEFAULT_LOAD_SECONDS, SandboxMetrics
from fireyard.model.network import EgressDecision
from fireyard.model.records import SandboxEvent
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, Batch, Forked, SandboxInfo
from fireyard.model.snapshots import CheckpointInfo

ForkMetadata = Mapping[str, str] | Sequence[Mapping[str, str]]


class IdleOptions(TypedDict, total=False):
    """The seconds without activity until each stage. None turns a stage off."""

    pause_after: int | None
    """Seconds until the sandbox is paused. The default is never."""
    suspend_after: int | None
    """Seconds until the sandbox is suspended. The default is six hours."""
    delete_after: int | None
    """Seconds until the sandbox is deleted. The default is never."""
    wake: bool
    """Whether activity resumes a paused or suspended sandbox. The default is True."""


class SandboxChanges(TypedDict, total=False):
    """The settings of a sandbox that can be changed later."""

    disk_mib: int | None
    """The size of the disk. An existing sandbox's disk can grow, but cannot shrink."""
    env: Mapping[str, str] | None
    """Environment variables for every command."""
    metadata: Mapping[str, str] | None
    """Your own labels, by which `Client.list_sandboxes` can filter."""
    network: Network | None
    """The network policy, such as `{"allow": ["pypi", "api.example.com"]}`. A new sandbox has the
    organisation's default policy, or else no network.
    """
    credentials: Sequence[str] | None
    """The names of the credentials that the sandbox may use. None means all in scope."""
    idle: IdleOptions | None
    """When an idle sandbox is paused, suspended and deleted."""
    lifetime: int | None
    """Seconds from now until the sandbox is deleted, idle or not. None means no limit."""
    checkpoint_every: int | None
    """Seconds between background saves to the checkpoint named `periodic`. The default is 300, and
    None means never.
    """


class SandboxOptions(SandboxChanges, total=False):
    """The settings of a new sandbox. A size that is omitted is the template's."""

    image: str | None
    """An OCI image to start from instead of a template, such as `python:3.12`."""
    checkpoint: str | None
    """The id or name of a checkpoint to start from, instead of a template."""
    vcpus: int | None
    memory_mib: int | None
    volumes: Sequence[MountOptions] | None
    """The volumes to mount, such as `[{"name": "data", "path": "/data"}]`."""
    history: bool | None
    """Save memory and disk after each command, as a step. See `Sandbox.history`."""
    wait: float | None
    """Seconds to queue for quota or capacity, instead of failing. `math.inf` means no limit."""


class ForkOptions(TypedDict, total=False):
    """How a fork's copies differ from the original."""

    metadata: ForkMetadata | None
    """Labels to add: one mapping for all the copies, or a list with one mapping for each copy."""
    step: int | None
    """Copy the state at this step of the history, instead of the current state."""
    network: Network | None
    """Another network policy."""
    history: bool | None
    """Whether the copies have history."""
    lifetime: int | None
    """Seconds until the copies are deleted."""


class AsyncSandbox:
    """A Linux microVM that runs commands and holds files. Get one from `create` or `connect`.

    As a context manager, a sandbox is deleted at the end of the block. Otherwise the sandbox exists
    until `delete`, its lifetime or its idle policy ends it.

    A command or a file call resumes a paused or suspended sandbox. A method raises `NotFoundError`
    if the sandbox was deleted. It raises `ConflictError` if the sandbox has failed, is quarantined,
    or is set not to wake and the call needs it to run.
    """

    def __init__(self, transport: Transport, info: SandboxInfo) -> None:
        self.id = info.id
        """The sandbox's id, which `connect` takes."""
        self.info = info
        """The sandbox's state as of the last call that returned it. `refresh` updates it."""
        self._transport = transport
        self._path = f"/v1/sandboxes/{segment(info.id)}"
        self._commands_path = f"{self._path}/commands"
        self.files = AsyncFiles(transport, self._path)
        """The sandbox's files."""
        self.ports = AsyncPorts(transport, self._path)
        """The sandbox's exposed and forwarded ports."""
        self.history = AsyncHistory(transport, self._path, self.fork)
        """The sandbox's steps, if it was created with `history=True`."""

    @classmethod
    async def create(
        cls,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """Create a sandbox, and return it once it is ready for commands.

        `template` is `name`, `name:tag` or `name@id`. Without `client`, a default client is used.

        Raises `NotFoundError` if the template, image, checkpoint or a volume does not exist,
        `RateLimitError` (`quota_exceeded`) if the organisation's quota is full, and
        `UnavailableError` (`no_capacity`) if no host has room.
        """
        transport = (client or AsyncClient()).transport
        call = _create_call("/v1/sandboxes", {"template": template}, options)
        return cls(transport, await transport.fetch(SandboxInfo, call))

    @classmethod
    async def create_batch(
        cls,
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[SandboxOptions],
    ) -> list[Self]:
        """Create `count` identical sandboxes in one request. Either all are created, or none.

        The other arguments and the errors are those of `create`. To delete the sandboxes together,
        give them `metadata`, and call `Client.delete_sandboxes`.
        """
        transport = (client or AsyncClient()).transport
        call = _create_call("/v1/sandboxes/batch", {"template": template, "count": count}, options)
        return [cls(transport, info) for info in (await transport.fetch(Batch, call)).items]

    @classmethod
    async def connect(
        cls, sandbox_id: str, *, client: AsyncClient | None = None, allow_deleted: bool = False
    ) -> Self:
        """Return an existing sandbox by its id. This does not resume the sandbox.

        With `allow_deleted`, a deleted sandbox is returned too. Its `command_log`, its `history`
        and a `fork` of a step still work.

        Raises `NotFoundError` if the sandbox does not exist, or if the key may not use it.
        """
        transport = (client or AsyncClient()).transport
        query = {"allow_deleted": allow_deleted or None}
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox_id)}", query)
        return cls(transport, await transport.fetch(SandboxInfo, call))

    async def refresh(self) -> SandboxInfo:
        """Fetch the sandbox's current state, store it in `info`, and return it."""
        self.info = await self._transport.fetch(SandboxInfo, Call("GET", self._path))
        return self.info

    async def update(self, **changes: Unpack[SandboxChanges]) -> SandboxInfo:
        """Change the sandbox's settings. Each option that is given replaces the whole old value.

        Connections that a new `network` denies are closed before the call returns.

        Raises `ForbiddenError` (`above_network_ceiling`) if `network` asks for more than the
        organisation's maximum network policy.
        """
        call = Call("PATCH", self._path, json=changes)
        self.info = await self._transport.fetch(SandboxInfo, call)
        return self.info

    async def pause(self) -> SandboxInfo:
        """Stop the sandbox's processors.

        A paused sandbox stays on its host, counts against the quota, and is lost if that host is
        lost.
        """
        return await self._change_state("pause")

    async def suspend(self) -> SandboxInfo:
        """Save the sandbox's memory and disk to the object store, and free its place on the host.

        Processes continue after a resume, but connections to the outside do not.

        After `storage_failed`, the sandbox stays as it was. After `host_unreachable`, the suspend
        is still pending, and finishes when the host returns. `disk_write_failed` means that the
        guest has lost some writes.
        """
        return await self._change_state("suspend")

    async def resume(
        self,
        *,
        recover: bool = False,
        from_disk: bool = False,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
    ) -> SandboxInfo:
        """Run a paused, suspended or failed sandbox again.

        `from_disk=True` boots the sandbox from its disk, which keeps its files but not its
        processes. For a failed sandbox, that is the disk as it was left. `recover=True` instead
        restores a failed sandbox to its last save (`info.saved_at`), and later changes are lost.
        With both, the disk of the last save is booted.

        With `from_disk`, a suspended or failed sandbox can get other `vcpus` and `memory_mib`.
        `disk_mib` grows the disk.

        Raises `ConflictError` (`no_compatible_host`) if no host can restore the snapshot, and the
        same quota and capacity errors as `create`.
        """
        size = {"vcpus": vcpus, "memory_mib": memory_mib, "disk_mib": disk_mib}
        given = {name: value for name, value in size.items() if value is not None}
        return await self._change_state("resume", recover=recover, from_disk=from_disk, **given)

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list[Self]:
        """Create `count` copies of the sandbox, with its memory, processes and files.

        The original is not changed. Either all the copies are created, or none. Each copy must be
        deleted separately.

        Raises the same quota and capacity errors as `create`.
        """
        given = {name: value for name, value in options.items() if value is not None}
        call = Call("POST", f"{self._path}/fork", json={"count": count, **given})
        forked = await self._transport.fetch(Forked, call)
        return [type(self)(self._transport, info) for info in forked.items]

    async def checkpoint(self, name: str | None = None) -> CheckpointInfo:
        """Save the sandbox's memory and disk as a checkpoint, and let the sandbox keep running.

        Pass the checkpoint to `rollback` or to `create`. A checkpoint outlives its sandbox, until
        `Client.delete_checkpoint`.

        Raises `ConflictError` if the sandbox already has a checkpoint with this name.
        """
        call = Call("POST", f"{self._path}/checkpoints", json={"name": name})
        return await self._transport.fetch(CheckpointInfo, call)

    async def rollback(
        self, checkpoint: str | None = None, *, step: int | None = None
    ) -> SandboxInfo:
        """Return the sandbox to the checkpoint with this name or id, or to a step.

        Later changes are lost, but later steps stay in the history. The sandbox keeps its id and
        settings. Its writable volumes are rolled back too, after their newer data is backed up.

        Raises `NotFoundError` if there is no such checkpoint or step.
        """
        return await self._change_state("rollback", checkpoint=checkpoint, step=step)

    async def delete(self) -> None:
        """Delete the sandbox and its files, after saving its volumes. Deleting twice is harmless.

        Raises `ConflictError` (`volume_data_lost`) if a volume may lack the latest writes. The
        sandbox is deleted even then.
        """
        await self._transport.send(Call("DELETE", self._path))

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin_bytes: bytes | None = None,
        max_output_bytes: int | None = None,
        kill_on_cancel: bool = False,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Run a command, wait for it to end, and return its exit code and output.

        `command` is shell text, or a list of a program and its arguments. A non-zero exit code or a
        timeout raises nothing: check the result's `exit_code` and `reason`.

        `stdin_bytes` is binary input of any size. `max_output_bytes` keeps only that much of the
        start and the end of each of stdout and stderr. With `kill_on_cancel`, the command is killed
        if this call is cancelled or interrupted.

        Raises `InvalidRequestError` if the program or the user does not exist. Raises
        `TooLargeError`, and kills the command, if the output passes 8 MiB and there is no
        `max_output_bytes`.
        """
        if stdin_bytes is not None:
            options["stdin"] = True
        events, path = self.stream(command, **options), self._commands_path
        return await gather(
            self._transport, path, events, max_output_bytes, stdin_bytes, kill_on_cancel
        )

    def stream(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> AsyncGenerator[CommandEvent, None]:
        """Run a command, and yield a `CommandInfo`, each `Output` as it comes, and then an `Exit`.

        The arguments are those of `run`, and the output has no size limit. The command starts when
        iteration does, and keeps running if iteration stops early.
        """
        body = _command_body(command, options)
        call = Call("POST", self._commands_path, json=body, headers=ACCEPT_EVENTS)
        return follow(self._transport, self._commands_path, call)

    async def start(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> AsyncCommand:
        """Start a command in the background, and return a handle for its input and output.

        The arguments are those of `run`. A background command does not stop the sandbox from being
        idle, unless `keep_awake=True`.
        """
        body = _command_body(command, options) | {"background": True}
        call = Call("POST", self._commands_path, json=body)
        return self.command((await self._transport.fetch(CommandInfo, call)).id)

    def command(self, command_id: str) -> AsyncCommand:
        """Return a handle for a command that was started earlier. This sends no request."""
        return AsyncCommand(self._transport, self._commands_path, command_id)

    def list_commands(self) -> AsyncGenerator[CommandInfo, None]:
        """Yield the sandbox's running and recently finished commands."""
        return self._transport.each(CommandInfo, self._commands_path)

    def command_log(self) -> AsyncGenerator[LoggedCommand, None]:
        """Yield every command that was run in the sandbox, oldest first, without waking it."""
        return self._transport.each(LoggedCommand, f"{self._path}/command-log")

    def egress(self, *, allowed: bool | None = None) -> AsyncGenerator[EgressDecision, None]:
        """Yield the gateway's decisions about the sandbox's outbound traffic, oldest first.

        `allowed=False` keeps only denials, and `allowed=True` only what was allowed.
        """
        return self._transport.each(EgressDecision, f"{self._path}/egress", allowed=allowed)

    def events(self) -> AsyncGenerator[SandboxEvent, None]:
        """Yield the sandbox's history of state changes and other events, newest first."""
        return self._transport.each(SandboxEvent, f"{self._path}/events")

    async def metrics(self, *, seconds: int = DEFAULT_LOAD_SECONDS) -> SandboxMetrics:
        """Return the sandbox's CPU, memory, disk and network use, without waking the sandbox.

        Rates are averages over the last `seconds`.
        """
        call = Call("GET", f"{self._path}/metrics", {"seconds": seconds})
        return await self._transport.fetch(SandboxMetrics, call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.delete()

    async def _change_state(self, action: str, **body: object) -> SandboxInfo:
        call = Call("POST", f"{self._path}/{action}", json=body)
        self.info = await self._transport.fetch(SandboxInfo, call)
        return self.info


def _create_call(path: str, body: dict[str, object], options: SandboxOptions) -> Call:
    given = {
        name: value
        for name, value in options.items()
        if value is not None or name == "checkpoint_every"
    }
    wait = options.get("wait") or 0
    deadline = time.monotonic() + wait if wait > 0 else None
    return Call("POST", path, json=body | given, waits_until=deadline)


def _command_body(command: str | Sequence[str], options: CommandOptions) -> dict[str, Any]:
    program = {"command": command} if isinstance(command, str) else {"argv": list(command)}
    return {**program, **options}
