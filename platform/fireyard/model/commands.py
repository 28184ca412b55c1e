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
}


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
    cols: Annotated[int, Field(ge=1, le=limits.TERMINAL_CELLS)] = 80
    rows: Annotated[int, Field(ge=1, le=limits.TERMINAL_CELLS)] = 24


class RunCommand(Request):
    command: ShellText | None = Field(None, description="Text for bash. Give this or `argv`.")
    argv: Argv | None = Field(None, description="A program and its arguments, with no shell.")
    env: Environment = Field(default_factory=dict)
    cwd: GuestPath | None = None
    user: UserName | None = None
    timeout: Annotated[float, Field(gt=0, le=limits.TIMEOUT_SECONDS)] | None = Field(
        None, description="Seconds until the command and all its processes are killed."
    )
    stdin: Annotated[str | bool, BeforeValidator(_check_stdin)] = Field(
        False, description="The whole input as text, or `true` to keep it open for later writes."
    )
    pty: TerminalSize | None = None
    background: bool = Field(False, description="Model as soon as the command has started.")
    keep_awake: bool = Field(False, description="The sandbox is not idle while this runs.")

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if (self.command is None) == (self.argv is None):
            raise ValueError("give exactly one of `command` and `argv`")
        return self


class SendSignal(Request):
    signal: SignalName = "SIGKILL"


class Exit(Model):
    exit_code: int = Field(description="128 plus the signal's number if one ended the command.")
    reason: str = Field(description="`exited`, `signalled`, `timed_out` or `out_of_memory`.")


class CommandInfo(Model):
    id: str
    pid: int
    command: str = Field(description="The first 256 characters of it.")
    user: str
    pty: bool
    started_at: datetime
    exit: Exit | None


def _as_text(data: bytes) -> tuple[str, str | None]:
    """The text, and the exact bytes in base64 if the text had to replace some."""
    try:
        return data.decode(), None
    except UnicodeDecodeError:
        return data.decode(errors="replace"), base64.b64encode(data).decode()


def _as_bytes(text: str, exact: str | None) -> bytes:
    return text.encode() if exact is None else base64.b64decode(exact)


class Output(Model):
    """A piece of stdout or stderr."""

    source: Literal["stdout", "stderr"]
    text: str
    base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")

    @classmethod
    def of(cls, source: Literal["stdout", "stderr"], data: bytes) -> Self:
        text, exact = _as_text(data)
        return cls(source=source, text=text, base64=exact)

    @property
    def data(self) -> bytes:
        return _as_bytes(self.text, self.base64)


class Gap(Model):
    """Output that was dropped while nobody was reading."""

    dropped_bytes: int


CommandEvent = CommandInfo | Output | Gap | Exit


class CommandResult(Exit):
    id: str
    stdout: str
    stderr: str
    stdout_base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")
    stderr_base64: str | None = Field(None, description="The exact bytes, if they are not UTF-8.")
    dropped_bytes: int = Field(0, description="Output that was dropped while nobody was reading.")

    @property
    def stdout_bytes(self) -> bytes:
        return _as_bytes(self.stdout, self.stdout_base64)

    @property
    def stderr_bytes(self) -> bytes:
        return _as_bytes(self.stderr, self.stderr_base64)


class OutputBuffer:
    """Gathers a command's output into its result, up to the limit."""

    def __init__(self, command_id: str) -> None:
        self.command_id = command_id
        self.dropped_bytes = 0
        self._output = {"stdout": bytearray(), "stderr": bytearray()}

    def add(self, source: Literal["stdout", "stderr"], data: bytes) -> None:
        """Past the limit this raises, and the caller must kill the command."""
        self._output[source] += data
        if sum(map(len, self._output.values())) > limits.BUFFERED_OUTPUT_BYTES:
            raise TooLargeError(
                Code.OUTPUT_TOO_LARGE,
                f"Command {self.command_id} wrote more than {limits.BUFFERED_OUTPUT_BYTES} bytes, "
                "the limit for buffered output, and was killed. Stream its output, or send it to "
                "a file.",
            )

    def result(self, ending: Exit) -> CommandResult:
        stdout, exact_stdout = _as_text(bytes(self._output["stdout"]))
        stderr, exact_stderr = _as_text(bytes(self._output["stderr"]))
        return CommandResult(
            id=self.command_id,
            exit_code=ending.exit_code,
            reason=ending.reason,
            stdout=stdout,
            stderr=stderr,
            stdout_base64=exact_stdout,
            stderr_base64=exact_stderr,
            dropped_bytes=self.dropped_bytes,
        )
