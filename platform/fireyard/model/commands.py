"""Commands that run in a sandbox: the request, the events and the result."""

import base64
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.errors import Code, TooLargeError
from fireyard.model.fields import (
    Environment,
    GuestPath,
    Model,
    Request,
    ShellText,
    UserName,
    byte_length,
    within_bytes,
)

SignalName = Literal[
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGCONT", "SIGSTOP"
]


AGENT_LIMITS = {
    "retained_output_bytes": limits.RETAINED_OUTPUT_BYTES,
    "running_commands": limits.RUNNING_COMMANDS,
    "finished_commands": limits.FINISHED_COMMANDS,
    "finished_output_bytes": limits.FINISHED_OUTPUT_BYTES,
    "summary_bytes": limits.STEP_OUTPUT_BYTES,
}
"""The limits that the guest agent applies, in the form that the agent receives them."""


def _check_argv(argv: list[str]) -> list[str]:
    within_bytes(sum(map(byte_length, argv)), limits.COMMAND_BYTES)
    if not argv[0]:
        raise ValueError("the program's name must not be empty")
    return argv


def _check_stdin(stdin: object) -> str | bool:
    if isinstance(stdin, str):
        byte_length(stdin.replace("\0", ""))
    elif not isinstance(stdin, bool):
        raise ValueError("must be text, true or false")
    return stdin


Argv = Annotated[
    list[str], Field(min_length=1, max_length=limits.ARGV_ITEMS), AfterValidator(_check_argv)
]


class TerminalSize(Request):
    """The size of a terminal, in characters."""

    cols: Annotated[int, Field(ge=1, le=limits.TERMINAL_CELLS)] = 80
    rows: Annotated[int, Field(ge=1, le=limits.TERMINAL_CELLS)] = 24


class RunCommand(Request):
    """A request to run a command. Set either `command` or `argv`."""

    command: ShellText | None = Field(None, description="Shell text, which bash runs.")
    argv: Argv | None = Field(None, description="A program and its arguments, with no shell.")
    env: Environment = Field(
        default_factory=dict,
        description="Variables to add to the sandbox's environment for this command.",
    )
    cwd: GuestPath | None = Field(
        None,
        description="The working directory. The default is the template's WORKDIR, or the user's "
        "home.",
    )
    user: UserName | None = Field(
        None, description="The user to run as. The default is the template's user."
    )
    timeout: Annotated[float, Field(gt=0, le=limits.TIMEOUT_SECONDS)] | None = Field(
        None, description="Seconds until the command and all its processes are killed."
    )
    stdin: Annotated[str | bool, BeforeValidator(_check_stdin)] = Field(
        False,
        description="The command's whole input as text, or `true` to keep stdin open for later "
        "writes.",
    )
    pty: TerminalSize | None = Field(
        None, description="Run the command on a terminal of this size. All output is then `stdout`."
    )
    max_output_bytes: Annotated[int, Field(ge=1, le=limits.BUFFERED_OUTPUT_BYTES // 2)] | None = (
        Field(
            None,
            description="Keep at most this much of the start and the end of each of stdout and "
            "stderr, instead of killing a command that writes too much. Streams ignore this.",
        )
    )
    background: bool = Field(False, description="Reply as soon as the command has started.")
    keep_awake: bool = Field(
        False,
        description="Count the sandbox as active while the command, or any process that it left, "
        "runs.",
    )

    @model_validator(mode="after")
    def _check_one_program(self) -> Self:
        if (self.command is None) == (self.argv is None):
            raise ValueError("give exactly one of `command` and `argv`")
        return self


class SendSignal(Request):
    """A request to signal a command and every process that the command started."""

    signal: SignalName = "SIGKILL"
    wake: bool = Field(
        True, description="If false, a sandbox that is asleep gets no signal and stays asleep."
    )


class Exit(Model):
    """How a command ended."""

    exit_code: int = Field(
        description="The exit code. If a signal ended the command, 128 plus the signal's number."
    )
    reason: str = Field(description="`exited`, `signalled`, `timed_out` or `out_of_memory`.")


class CommandInfo(Model):
    """A running or recently finished command."""

    id: str
    pid: int = Field(description="The id of the command's first process, inside the sandbox.")
    command: str = Field(description="The first 256 characters of the command line.")
    user: str
    pty: bool = Field(description="Whether the command runs on a terminal.")
    started_at: datetime
    exit: Exit | None = Field(description="How the command ended. Null while the command runs.")
    ended_at: datetime | None = None


def _as_text(data: bytes) -> tuple[str, str | None]:
    """Decode `data`. If `data` is not UTF-8, also return its exact bytes in base64."""
    try:
        return data.decode(), None
    except UnicodeDecodeError:
        return data.decode(errors="replace"), base64.b64encode(data).decode()


def _as_bytes(text: str, exact: str | None) -> bytes:
    return text.encode() if exact is None else base64.b64decode(exact)


class Output(Model):
    """A piece of a command's stdout or stderr."""

    source: Literal["stdout", "stderr"]
    text: str = Field(description="The output as text. Bytes that are not UTF-8 become U+FFFD.")
    base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")

    @classmethod
    def of(cls, source: Literal["stdout", "stderr"], data: bytes) -> Self:
        """Make an event from raw output."""
        text, exact = _as_text(data)
        return cls(source=source, text=text, base64=exact)

    @property
    def data(self) -> bytes:
        """The exact bytes of the output."""
        return _as_bytes(self.text, self.base64)


class Gap(Model):
    """Output that was dropped because no client was attached to read it."""

    dropped_bytes: int


CommandEvent = CommandInfo | Output | Gap | Exit


class CommandResult(Exit):
    """A finished command's exit code and output."""

    id: str = Field(description="The command's id.")
    stdout: str
    stderr: str
    stdout_base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")
    stderr_base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")
    dropped_bytes: int = Field(
        0, description="How much output was dropped while no client was attached."
    )
    cut_bytes: int = Field(0, description="How much output `max_output_bytes` left out.")

    @property
    def stdout_bytes(self) -> bytes:
        """The exact bytes of stdout."""
        return _as_bytes(self.stdout, self.stdout_base64)

    @property
    def stderr_bytes(self) -> bytes:
        """The exact bytes of stderr."""
        return _as_bytes(self.stderr, self.stderr_base64)


class OutputBuffer:
    """Collects a command's output in memory.

    With `max_bytes`, each stream keeps only its start and its end. Without, the output may not pass
    `limits.BUFFERED_OUTPUT_BYTES`.
    """

    def __init__(self, command_id: str, max_bytes: int | None = None) -> None:
        self.command_id = command_id
        self.dropped_bytes = 0
        self._max_bytes = max_bytes
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._cut = {"stdout": 0, "stderr": 0}

    def add(self, source: Literal["stdout", "stderr"], data: bytes) -> None:
        """Append output. Past the limit, raise TooLargeError; the caller must kill the command."""
        kept = self._output[source]
        kept += data
        if self._max_bytes:
            if (excess := len(kept) - self._max_bytes) > 0:
                del kept[self._max_bytes // 2 : self._max_bytes // 2 + excess]
                self._cut[source] += excess
        elif sum(map(len, self._output.values())) > limits.BUFFERED_OUTPUT_BYTES:
            raise TooLargeError(
                Code.OUTPUT_TOO_LARGE,
                f"Command {self.command_id} wrote more than {limits.BUFFERED_OUTPUT_BYTES} bytes, "
                "the limit for buffered output, and was killed. Set `max_output_bytes` to keep "
                "only the start and the end, stream the output, or send it to a file.",
            )

    def result(self, outcome: Exit) -> CommandResult:
        """Combine the collected output with the command's exit."""
        stdout, exact_stdout = _as_text(self._with_gap_marked("stdout"))
        stderr, exact_stderr = _as_text(self._with_gap_marked("stderr"))
        return CommandResult(
            id=self.command_id,
            exit_code=outcome.exit_code,
            reason=outcome.reason,
            stdout=stdout,
            stderr=stderr,
            stdout_base64=exact_stdout,
            stderr_base64=exact_stderr,
            dropped_bytes=self.dropped_bytes,
            cut_bytes=sum(self._cut.values()),
        )

    def _with_gap_marked(self, source: str) -> bytes:
        kept, middle = self._output[source], (self._max_bytes or 0) // 2
        mark = f"\n[{self._cut[source]} bytes cut]\n".encode() if self._cut[source] else b""
        return bytes(kept[:middle] + mark + kept[middle:])
