"""Connects this process's input, output and signals to a command in a sandbox."""

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from fireyard.cli.display import tell
from fireyard.cli.signals import handling_stop_signals
from fireyard.client import Command, CommandInfo, Exit, FireyardError, Gap, Output, Sandbox
from fireyard.client.commands import CommandOptions
from fireyard.model import limits
from fireyard.model.commands import CommandEvent, SignalName
from fireyard.model.errors import Code

_STDIN = 0
_EXIT_MESSAGES = {
    "timed_out": "fireyard: the command reached its time limit, and was killed.",
    "out_of_memory": "fireyard: the command ran out of memory.",
}


def run_attached(
    box: Sandbox,
    command: str | list[str],
    options: CommandOptions,
    on_terminal: bool,
    pass_stdin: bool,
) -> int:
    """Run a command as if it were local, and return its exit code."""
    has_input = on_terminal or (pass_stdin and not os.isatty(_STDIN) and not _is_null(_STDIN))
    options = options | {"stdin": has_input}
    if on_terminal:
        cols, rows = _terminal_size()
        term = {"TERM": os.environ["TERM"]} if os.environ.get("TERM") else {}
        options |= {"pty": {"cols": cols, "rows": rows}, "env": {**term, **options.get("env", {})}}
    return relay(box, box.stream(command, **options), has_input, owns_command=True)


def relay(box: Sandbox, events: Iterator[CommandEvent], has_input: bool, owns_command: bool) -> int:
    """Print a command's events until its exit, and return its exit code.

    With `owns_command`, signals and the end of input are forwarded, and the command is killed if
    its input or output breaks.
    """
    started = cast(CommandInfo, next(events))
    command = box.command(started.id)
    with ExitStack() as stack:
        if owns_command:
            stack.enter_context(_forwarding_signals(command))
        if started.pty and os.isatty(_STDIN):
            stack.enter_context(_raw_terminal(command))
        if has_input or started.pty:
            _in_background(lambda: _forward_input(command, owns_command))
        try:
            outcome = _print_until_exit(events)
        except BrokenPipeError:
            if owns_command:
                command.kill()
            return 128 + signal.SIGPIPE
    if outcome.reason in _EXIT_MESSAGES:
        tell(_EXIT_MESSAGES[outcome.reason])
    return outcome.exit_code


def _print_until_exit(events: Iterator[CommandEvent]) -> Exit:
    while not isinstance(event := next(events), Exit):
        if isinstance(event, Gap):
            tell(
                f"fireyard: {event.dropped_bytes} bytes were dropped while no client was attached."
            )
        elif isinstance(event, Output):
            descriptor = (sys.stdout if event.source == "stdout" else sys.stderr).fileno()
            unwritten = memoryview(event.data)
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
    return event


def _forward_input(command: Command, owns_command: bool) -> None:
    try:
        with suppress(OSError):  # A terminal that has hung up reads as an error.
            while data := os.read(_STDIN, limits.BODY_BYTES):
                command.write(data)
        if owns_command:
            command.close_stdin()
    except FireyardError as error:
        if error.code != Code.STDIN_CLOSED:
            tell(f"fireyard: input no longer reaches the command. {error}")
            # The command must neither treat partial input as complete nor wait for ever.
            if owns_command:
                command.kill()


@contextmanager
def _forwarding_signals(command: Command) -> Iterator[None]:
    """Forward the first stop signal. The second kills the command, and the third exits."""
    received = 0

    def forward(number: int, frame: object) -> None:
        nonlocal received
        received += 1
        if received > 2:
            raise KeyboardInterrupt
        name = cast(SignalName, signal.Signals(number).name) if received == 1 else "SIGKILL"
        _in_background(lambda: command.kill(name))

    with handling_stop_signals(forward):
        yield


@contextmanager
def _raw_terminal(command: Command) -> Iterator[None]:
    def resize(*_: object) -> None:
        _in_background(lambda: command.resize(*_terminal_size()))

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        stack.callback(_restore_terminal, termios.tcgetattr(_STDIN))
        tty.setraw(_STDIN, termios.TCSADRAIN)  # Keep what was typed ahead.
        resize()
        yield


def _restore_terminal(modes: list[Any]) -> None:
    with suppress(termios.error):  # The terminal has hung up.
        termios.tcsetattr(_STDIN, termios.TCSADRAIN, modes)


def _in_background(action: Callable[[], None]) -> None:
    def act() -> None:
        with suppress(FireyardError):  # The command has ended, or its events report the error.
            action()

    threading.Thread(target=act, daemon=True).start()


def _terminal_size() -> tuple[int, int]:
    cols, rows = os.get_terminal_size(_STDIN) if os.isatty(_STDIN) else (0, 0)
    return cols or 80, rows or 24


def _is_null(descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(os.devnull))
    except OSError:  # The descriptor is closed.
        return True
