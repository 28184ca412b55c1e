"""Calls that start, read and control commands."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from fireyard.model.commands import CommandInfo, Exit, SignalName
from fireyard.model.fields import Model, Page
from fireyard.model.guest_protocol.call import Call, DataReply, EmptyReply


class OutputExcerpt(DataReply):
    """Part of a command's output. `chunks` gives the source and length of each piece of `data`."""

    offset: NonNegativeInt
    """Where `data` starts. It is past the requested offset if output was dropped."""
    chunks: Annotated[
        list[tuple[Literal["stdout", "stderr"], NonNegativeInt]], Field(max_length=4096)
    ]
    exit: Exit | None
    """Set only in the last excerpt."""


class RunningCommand(CommandInfo):
    """A command that has not exited."""

    pid: Annotated[int, Field(ge=1, lt=2**32)]
    note: dict[str, Any]
    """`CommandStart.note`, as the guest returns it. Validate it with `parse_untrusted`."""
    written: NonNegativeInt
    """The length of the output so far."""


class KeepAwakeStatus(Model):
    """Whether a command is keeping the sandbox awake."""

    is_keeping_awake: bool = False


class OutputSummary(Model):
    """The start and the end of a command's output."""

    text: str


class UnreadEnds(Model):
    """How many commands have ended with no client reading their exit."""

    count: int


@dataclass(frozen=True, kw_only=True)
class CommandStart(Call[CommandInfo], method="command.start"):
    """Start a command. Repeating the call with the same id and fingerprint starts nothing."""

    command_id: str
    fingerprint: str
    program: str | list[str]
    """Text for the shell, or an argv."""
    user: str
    cwd: str | None
    env: dict[str, str]
    timeout: float | None
    stdin: Literal["none", "open", "given"]
    """With `given`, `data` is the whole input. With `open`, `CommandInput` supplies the input."""
    pty: dict[str, int] | None
    """The terminal's `cols` and `rows`."""
    limits: dict[str, int]
    """See `model.commands.AGENT_LIMITS`."""
    keep_awake: bool = False
    note: dict[str, Any] | None = None
    """JSON that the agent stores for the caller. `CommandSelect` matches its `tag`."""
    stream: str | None = None
    """A stream to attach before the command writes, so that no output is dropped."""
    lease_seconds: float = 0
    data: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, kw_only=True)
class CommandWarmUp(Call[EmptyReply], method="command.warm_up"):
    """Run a hidden, trivial command, so that the first real command starts quickly."""

    command_id: str
    user: str
    cwd: str | None
    timeout: float
    limits: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class CommandRead(Call[OutputExcerpt], method="command.read"):
    """Acknowledge the output before `offset`, and wait up to `wait` seconds for more."""

    command_id: str
    stream: str
    lease_seconds: float
    offset: int
    wait: float


@dataclass(frozen=True, kw_only=True)
class CommandDescribe(Call[CommandInfo], method="command.describe"):
    """Get the status of a running or recently finished command."""

    command_id: str


@dataclass(frozen=True, kw_only=True)
class CommandSummarise(Call[OutputSummary], method="command.summarise"):
    """Get the start and the end of a command's output, without the values of these variables."""

    command_id: str
    hidden_names: list[str]


@dataclass(frozen=True, kw_only=True)
class CommandAwaitUnreadEnd(Call[UnreadEnds], method="command.await_unread_end"):
    """Wait up to `wait` seconds until the count of unread ends differs from `seen`."""

    seen: int | None
    wait: float


@dataclass(frozen=True, kw_only=True)
class CommandList(Call[Page[CommandInfo]], method="command.list"):
    """List running and recently finished commands."""


@dataclass(frozen=True, kw_only=True)
class CommandListRunning(Call[Page[RunningCommand]], method="command.list_running"):
    """List running commands, with their notes."""


@dataclass(frozen=True, kw_only=True)
class CommandSelect(Call[RunningCommand], method="command.select"):
    """Find a running command by its process id, or by the `tag` in its note."""

    pid: int | None
    tag: str | None


@dataclass(frozen=True, kw_only=True)
class CommandIsKeepingAwake(Call[KeepAwakeStatus], method="command.is_keeping_awake"):
    """Ask whether any process of a `keep_awake` command is still running."""


@dataclass(frozen=True, kw_only=True)
class CommandInput(Call[EmptyReply], method="command.input"):
    """Write `data` to a command's stdin, waiting up to `wait` seconds for room."""

    command_id: str
    close: bool
    wait: float
    data: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, kw_only=True)
class CommandSignal(Call[EmptyReply], method="command.signal"):
    """Send a signal to every process of a command."""

    command_id: str
    name: SignalName


@dataclass(frozen=True, kw_only=True)
class CommandResize(Call[EmptyReply], method="command.resize"):
    """Resize a command's terminal."""

    command_id: str
    cols: int
    rows: int
