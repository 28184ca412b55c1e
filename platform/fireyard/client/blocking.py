"""The blocking SDK. Each class and method wraps its asyncio twin, and shares its docstring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, Unpack

from fireyard.client.approvals import AsyncApprovals
from fireyard.client.bridge import (
    Blocking,
    blocking,
    blocking_context,
    blocking_iterator,
    documented_by,
    entered,
    iterate,
    wait,
)
from fireyard.client.commands import AsyncCommand, CommandOptions
from fireyard.client.credentials import AsyncCredentials
from fireyard.client.files import AsyncFiles
from fireyard.client.fleet import AsyncFleet, AsyncPools
from fireyard.client.history import AsyncHistory
from fireyard.client.incidents import AsyncIncidents
from fireyard.client.platform import AsyncClient
from fireyard.client.ports import AsyncPorts
from fireyard.client.sandbox import AsyncSandbox, ForkOptions, SandboxOptions
from fireyard.client.templates import AsyncTemplates, BuildOptions
from fireyard.client.transport import DEFAULT_RETRY_SECONDS
from fireyard.client.volumes import AsyncVolumes
from fireyard.model.builds import BuildInfo, LogEntry
from fireyard.model.files import FileEvent
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, SandboxInfo


@documented_by(AsyncApprovals)
class Approvals(Blocking[AsyncApprovals]):
    """Requests that are held until a person answers."""

    list = blocking_iterator(AsyncApprovals.list)
    get = blocking(AsyncApprovals.get)
    allow = blocking(AsyncApprovals.allow)
    deny = blocking(AsyncApprovals.deny)


@documented_by(AsyncCredentials)
class Credentials(Blocking[AsyncCredentials]):
    """Secrets that the gateway adds to sandboxes' requests."""

    create = blocking(AsyncCredentials.create)
    list = blocking_iterator(AsyncCredentials.list)
    get = blocking(AsyncCredentials.get)
    update = blocking(AsyncCredentials.update)
    revoke = blocking(AsyncCredentials.revoke)
    uses = blocking_iterator(AsyncCredentials.uses)


@documented_by(AsyncPools)
class Pools(Blocking[AsyncPools]):
    """Warm pools of VMs that are started in advance."""

    set = blocking(AsyncPools.set)
    list = blocking_iterator(AsyncPools.list)
    get = blocking(AsyncPools.get)
    delete = blocking(AsyncPools.delete)


@documented_by(AsyncTemplates)
class Templates(Blocking[AsyncTemplates]):
    """Templates and their builds."""

    start_build = blocking(AsyncTemplates.start_build)
    log = blocking_iterator(AsyncTemplates.log)
    wait = blocking(AsyncTemplates.wait)
    get_build = blocking(AsyncTemplates.get_build)
    list_builds = blocking_iterator(AsyncTemplates.list_builds)
    cancel_build = blocking(AsyncTemplates.cancel_build)
    prune = blocking(AsyncTemplates.prune)
    upload = blocking(AsyncTemplates.upload)
    list = blocking_iterator(AsyncTemplates.list)
    get = blocking(AsyncTemplates.get)
    tag = blocking(AsyncTemplates.tag)
    delete = blocking(AsyncTemplates.delete)

    @documented_by(AsyncTemplates.build)
    def build(
        self,
        name: str,
        *,
        on_log: Callable[[LogEntry], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> BuildInfo:
        """Build a template, and wait for the build to finish."""
        # Not a wrapper: `on_log` runs on this thread, so that it can use the blocking SDK too.
        build = self.start_build(name, **options)
        if on_log:
            for entry in self.log(build.id):
                on_log(entry)
        return self.wait(build.id)


@documented_by(AsyncVolumes)
class Volumes(Blocking[AsyncVolumes]):
    """Disks that outlive sandboxes."""

    create = blocking(AsyncVolumes.create)
    clone = blocking(AsyncVolumes.clone)
    list = blocking_iterator(AsyncVolumes.list)
    get = blocking(AsyncVolumes.get)
    save = blocking(AsyncVolumes.save)
    delete = blocking(AsyncVolumes.delete)


@documented_by(AsyncFleet)
class Fleet(Blocking[AsyncFleet]):
    """The hosts and their autoscaler."""

    status = blocking(AsyncFleet.status)
    top = blocking(AsyncFleet.top)
    objectives = blocking(AsyncFleet.objectives)
    demand = blocking_iterator(AsyncFleet.demand)
    set_floor = blocking(AsyncFleet.set_floor)
    remove_floor = blocking(AsyncFleet.remove_floor)
    switch = blocking(AsyncFleet.switch)
    host = blocking(AsyncFleet.host)
    cordon = blocking(AsyncFleet.cordon)
    uncordon = blocking(AsyncFleet.uncordon)
    drain = blocking(AsyncFleet.drain)
    plan_drain = blocking(AsyncFleet.plan_drain)
    recover = blocking(AsyncFleet.recover)
    plan_roll = blocking(AsyncFleet.plan_roll)
    roll = blocking(AsyncFleet.roll)
    pause_roll = blocking(AsyncFleet.pause_roll)
    resume_roll = blocking(AsyncFleet.resume_roll)
    cancel_roll = blocking(AsyncFleet.cancel_roll)
    keys = blocking(AsyncFleet.keys)
    rotate = blocking(AsyncFleet.rotate)


@documented_by(AsyncIncidents)
class Incidents(Blocking[AsyncIncidents]):
    """Responses to a leaked API key or an abusive tenant."""

    find_key = blocking(AsyncIncidents.find_key)
    key_requests = blocking_iterator(AsyncIncidents.key_requests)
    key_effects = blocking_iterator(AsyncIncidents.key_effects)
    undo_key = blocking(AsyncIncidents.undo_key)
    suspend_organisation = blocking(AsyncIncidents.suspend_organisation)
    resume_organisation = blocking(AsyncIncidents.resume_organisation)


@documented_by(AsyncHistory)
class History(Blocking[AsyncHistory]):
    """The steps of a sandbox."""

    list = blocking_iterator(AsyncHistory.list)
    diff = blocking_iterator(AsyncHistory.diff)
    bisect = blocking(AsyncHistory.bisect)
    delete = blocking(AsyncHistory.delete)


@documented_by(AsyncClient)
class Client(Blocking[AsyncClient]):
    """A connection to a Fireyard platform."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        super().__init__(AsyncClient(url, api_key, retry_seconds=retry_seconds))
        self.approvals = Approvals(self._inner.approvals)
        self.credentials = Credentials(self._inner.credentials)
        self.fleet = Fleet(self._inner.fleet)
        self.incidents = Incidents(self._inner.incidents)
        self.pools = Pools(self._inner.pools)
        self.templates = Templates(self._inner.templates)
        self.volumes = Volumes(self._inner.volumes)

    list_sandboxes = blocking_iterator(AsyncClient.list_sandboxes)
    delete_sandboxes = blocking(AsyncClient.delete_sandboxes)
    list_egress = blocking_iterator(AsyncClient.list_egress)
    suggest_network = blocking(AsyncClient.suggest_network)
    list_events = blocking_iterator(AsyncClient.list_events)
    events = blocking_iterator(AsyncClient.events)
    get_metrics = blocking(AsyncClient.get_metrics)
    quarantine = blocking(AsyncClient.quarantine)
    release = blocking(AsyncClient.release)
    list_audit = blocking_iterator(AsyncClient.list_audit)
    usage = blocking(AsyncClient.usage)
    list_usage = blocking_iterator(AsyncClient.list_usage)
    list_checkpoints = blocking_iterator(AsyncClient.list_checkpoints)
    get_checkpoint = blocking(AsyncClient.get_checkpoint)
    delete_checkpoint = blocking(AsyncClient.delete_checkpoint)
    fence_host = blocking(AsyncClient.fence_host)
    list_snapshot_groups = blocking_iterator(AsyncClient.list_snapshot_groups)
    verify_storage = blocking(AsyncClient.verify_storage)
    list_hosts = blocking_iterator(AsyncClient.list_hosts)
    list_hosted = blocking_iterator(AsyncClient.list_hosted)
    discard_unknown_vm = blocking(AsyncClient.discard_unknown_vm)
    identity = blocking(AsyncClient.identity)
    create_key = blocking(AsyncClient.create_key)
    list_keys = blocking_iterator(AsyncClient.list_keys)
    revoke_key = blocking(AsyncClient.revoke_key)
    create_project = blocking(AsyncClient.create_project)
    list_projects = blocking_iterator(AsyncClient.list_projects)
    create_organisation = blocking(AsyncClient.create_organisation)
    list_organisations = blocking_iterator(AsyncClient.list_organisations)
    get_organisation = blocking(AsyncClient.get_organisation)
    set_quota = blocking(AsyncClient.set_quota)
    set_network = blocking(AsyncClient.set_network)


@documented_by(AsyncCommand)
class Command(Blocking[AsyncCommand]):
    """A command in a sandbox."""

    @property
    def id(self) -> str:
        """The command's id, with which any process can attach to the command."""
        return self._inner.id

    info = blocking(AsyncCommand.info)
    events = blocking_iterator(AsyncCommand.events)
    wait = blocking(AsyncCommand.wait)
    write = blocking(AsyncCommand.write)
    close_stdin = blocking(AsyncCommand.close_stdin)
    kill = blocking(AsyncCommand.kill)
    resize = blocking(AsyncCommand.resize)


@documented_by(AsyncFiles)
class Files(Blocking[AsyncFiles]):
    """A sandbox's files."""

    write = blocking(AsyncFiles.write)
    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    stream = blocking_iterator(AsyncFiles.stream)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    list = blocking_iterator(AsyncFiles.list)
    mkdir = blocking(AsyncFiles.mkdir)
    symlink = blocking(AsyncFiles.symlink)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)

    @contextmanager
    @documented_by(AsyncFiles.watch)
    def watch(
        self, path: str, *, recursive: bool = False, user: str | None = None
    ) -> Iterator[Iterator[FileEvent]]:
        """Watch a directory for changes."""
        with entered(self._inner.watch(path, recursive=recursive, user=user)) as changes:
            yield iterate(changes)


@documented_by(AsyncPorts)
class Ports(Blocking[AsyncPorts]):
    """A sandbox's exposed ports."""

    expose = blocking(AsyncPorts.expose)
    list = blocking_iterator(AsyncPorts.list)
    close = blocking(AsyncPorts.close)
    forward = blocking_context(AsyncPorts.forward)
    reverse = blocking_context(AsyncPorts.reverse)


@documented_by(AsyncSandbox)
class Sandbox(Blocking[AsyncSandbox]):
    """A Linux microVM."""

    @classmethod
    @documented_by(AsyncSandbox.create)
    def create(
        cls,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: Client | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """Create a sandbox."""
        return cls(
            wait(AsyncSandbox.create(template, client=(client or Client())._inner, **options))
        )

    @classmethod
    @documented_by(AsyncSandbox.create_batch)
    def create_batch(
        cls,
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: Client | None = None,
        **options: Unpack[SandboxOptions],
    ) -> list[Self]:
        """Create several sandboxes."""
        inner = (client or Client())._inner
        made = wait(AsyncSandbox.create_batch(count, template, client=inner, **options))
        return [cls(box) for box in made]

    @classmethod
    @documented_by(AsyncSandbox.connect)
    def connect(
        cls, sandbox_id: str, *, client: Client | None = None, allow_deleted: bool = False
    ) -> Self:
        """Return an existing sandbox."""
        inner = (client or Client())._inner
        return cls(
            wait(AsyncSandbox.connect(sandbox_id, client=inner, allow_deleted=allow_deleted))
        )

    @property
    def id(self) -> str:
        """The sandbox's id, which `connect` takes."""
        return self._inner.id

    @property
    def info(self) -> SandboxInfo:
        """The sandbox's state as of the last call that returned it. `refresh` updates it."""
        return self._inner.info

    @property
    def files(self) -> Files:
        """The sandbox's files."""
        return Files(self._inner.files)

    @property
    def ports(self) -> Ports:
        """The sandbox's exposed ports."""
        return Ports(self._inner.ports)

    @property
    def history(self) -> History:
        """The sandbox's steps, if it was created with `history=True`."""
        return History(self._inner.history)

    refresh = blocking(AsyncSandbox.refresh)
    update = blocking(AsyncSandbox.update)
    pause = blocking(AsyncSandbox.pause)
    suspend = blocking(AsyncSandbox.suspend)
    resume = blocking(AsyncSandbox.resume)
    checkpoint = blocking(AsyncSandbox.checkpoint)
    rollback = blocking(AsyncSandbox.rollback)
    delete = blocking(AsyncSandbox.delete)
    run = blocking(AsyncSandbox.run)
    stream = blocking_iterator(AsyncSandbox.stream)
    list_commands = blocking_iterator(AsyncSandbox.list_commands)
    command_log = blocking_iterator(AsyncSandbox.command_log)
    egress = blocking_iterator(AsyncSandbox.egress)
    events = blocking_iterator(AsyncSandbox.events)
    metrics = blocking(AsyncSandbox.metrics)

    @documented_by(AsyncSandbox.fork)
    def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list[Self]:
        """Create copies of the sandbox."""
        return [type(self)(child) for child in wait(self._inner.fork(count, **options))]

    @documented_by(AsyncSandbox.start)
    def start(self, command: str | Sequence[str], **options: Unpack[CommandOptions]) -> Command:
        """Start a command in the background."""
        return Command(wait(self._inner.start(command, **options)))

    @documented_by(AsyncSandbox.command)
    def command(self, command_id: str) -> Command:
        """Return a handle for a command that was started earlier."""
        return Command(self._inner.command(command_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.delete()
