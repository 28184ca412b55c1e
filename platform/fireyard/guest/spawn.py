"""Starting one process: as its user, in its cgroup, on pipes or on a terminal."""

import errno
import fcntl
import os
import signal
import struct
import subprocess
import termios
from contextlib import ExitStack
from dataclasses import dataclass

from .accounts import Account
from .cgroups import CommandGroup
from .errors import CallError
from .java import keeping_trust
from .trust import TRUST_ENVIRONMENT

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_IUTF8 = 0o40000


@dataclass(frozen=True)
class Process:
    """A child process, and the agent's ends of its pipes or terminal."""

    child: subprocess.Popen[bytes]
    outputs: dict[int, str]  # descriptor -> "stdout" or "stderr"
    input: int | None


def shell_argv(command: str) -> list[str]:
    """Return the argv that runs a command in bash, or in sh if the image has no bash."""
    return ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", command]


def spawn(
    argv: list[str],
    account: Account,
    *,
    cwd: str | None,
    env: dict[str, str],
    group: CommandGroup,
    open_input: bool,
    terminal: dict[str, int] | None,
) -> Process:
    """Start a process as `account`, in its own session and in the command's cgroup."""

    def become_the_command() -> None:
        # This runs between fork and exec, so it takes no lock that another thread might hold.
        for path in (group.members_file, "/proc/self/oom_score_adj"):
            os.write(os.open(path, os.O_WRONLY), b"0")
        if terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)

    directory = _working_directory(account, cwd)
    with ExitStack() as theirs, ExitStack() as ours:

        def pair(our_end: int, their_end: int) -> tuple[int, int]:
            ours.callback(os.close, our_end)
            theirs.callback(os.close, their_end)
            os.set_blocking(our_end, False)
            # Otherwise the user could not reopen the descriptor as /dev/stdout.
            os.fchown(their_end, account.uid, -1)
            return our_end, their_end

        writer: int | None = None
        if terminal:
            master, stdin = pair(*os.openpty())
            stdout = stderr = stdin
            resize_terminal(master, **terminal)
            _use_utf8(stdin)
            outputs, writer = {master: "stdout"}, os.dup(master)
            ours.callback(os.close, writer)
        else:
            (out, stdout), (err, stderr) = pair(*os.pipe()), pair(*os.pipe())
            outputs, stdin = {out: "stdout", err: "stderr"}, subprocess.DEVNULL
            if open_input:
                writer, stdin = pair(*reversed(os.pipe()))
        try:
            child = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=directory,
                env=keeping_trust(_environment(account, on_terminal=bool(terminal)) | env),
                start_new_session=True,
                preexec_fn=become_the_command,
            )
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOMEM):
                raise
            detail = f"Cannot run {argv[0][:200]!r}: {error.strerror}."
            code = "program_not_found" if error.errno == errno.ENOENT else "program_not_runnable"
            raise CallError(code, detail, "argv") from error
        ours.pop_all()
    return Process(child, outputs, writer)


def resize_terminal(descriptor: int, cols: int, rows: int) -> None:
    """Set a terminal's size."""
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", rows, cols, 0, 0))


def _use_utf8(terminal: int) -> None:
    modes = termios.tcgetattr(terminal)
    modes[0] |= _IUTF8
    termios.tcsetattr(terminal, termios.TCSANOW, modes)


def _working_directory(account: Account, cwd: str | None) -> str:
    if cwd is None:
        return account.home if os.path.isdir(account.home) else "/"
    directory = account.resolve(cwd)
    try:
        with account.accessing_files():
            os.stat(os.path.join(directory, "."))
    except OSError as error:
        detail = f"Cannot work in {directory}: {error.strerror}."
        raise CallError("invalid_path", detail, "cwd") from error
    return directory


def _environment(account: Account, on_terminal: bool) -> dict[str, str]:
    environment = {
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": account.shell,
        "LANG": "C.UTF-8",
        "PATH": f"{os.path.join(account.home, '.local/bin')}:{_SYSTEM_PATH}",
        **TRUST_ENVIRONMENT,
    }
    if on_terminal:
        environment["TERM"] = "xterm-256color"
    return environment
