"""Bash, as one shell that sources each cell."""

import asyncio
import codecs
import fcntl
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from . import events
from .events import Send
from .kernel import KernelEndedError
from .sandbox import SandboxWatch

_POLL_SECONDS = 0.02
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Without this an interrupt would end the shell, and not just the cell.
_ON_INTERRUPT = "trap 'return 130 2>/dev/null' INT\n"


class BashKernel:
    """A `Kernel` that runs cells in one long-lived Bash process."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        self._sandbox = SandboxWatch()
        self._commands, self._their_commands = socket.socketpair()
        self._outputs = {name: _Output(name) for name in ("stdout", "stderr")}
        self._shell: subprocess.Popen[bytes] | None = None
        self._count = 0

    async def start(self, cwd: str) -> None:
        """Start the shell in `cwd`."""
        self._shell = await asyncio.to_thread(
            subprocess.Popen,
            ["bash", "--norc", "--noprofile"],
            cwd=cwd,
            stdin=self._their_commands.fileno(),
            stdout=self._outputs["stdout"].their_end,
            stderr=self._outputs["stderr"].their_end,
            start_new_session=True,
        )
        self._commands.sendall(_ON_INTERRUPT.encode())

    async def is_alive(self) -> bool:
        """Return whether the shell is running."""
        return self._shell is not None and self._shell.poll() is None

    async def run(self, code: str, env: dict[str, str], send: Send) -> None:
        """Source one cell, and send its output and any non-zero exit status."""
        self._count += 1
        await send(events.count(self._count))
        cell, status = Path(self._folder.name, "cell"), Path(self._folder.name, "status")
        cell.write_text(code, errors="replace")
        status.write_text("")
        # Assignments before `source` last as long as it does.
        own = " ".join(
            f"{n}={shlex.quote(value)}" for n, value in env.items() if _NAME.fullmatch(n)
        )
        script = f"{self._catch_up()}\n{own} source {cell} </dev/null\necho $? >|{status}\n"
        await asyncio.to_thread(self._commands.sendall, script.encode())
        while True:
            ending, is_alive = status.read_text().strip(), await self.is_alive()
            had_output = [await output.forward(send) for output in self._outputs.values()]
            if ending:
                break
            if not is_alive:
                assert self._shell
                raise KernelEndedError(f"Bash ended with status {self._shell.returncode}.")
            await asyncio.sleep(0 if any(had_output) else _POLL_SECONDS)
        if ending != "0":
            await send(events.error("ExitStatus", ending))

    async def signal(self, number: int) -> None:
        """Send a signal to the shell's process group."""
        if self._shell and await self.is_alive():
            os.killpg(self._shell.pid, number)

    async def close(self) -> None:
        """Kill the shell, and release its pipes and files."""
        await self.signal(signal.SIGKILL)
        if self._shell:
            await asyncio.to_thread(self._shell.wait)
        self._commands.close()
        self._their_commands.close()
        for output in self._outputs.values():
            output.close()
        self._folder.cleanup()

    def _catch_up(self) -> str:
        lines = ["RANDOM=$SRANDOM"] if self._sandbox.was_cloned() else []
        lines += [
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in self._sandbox.env_changes().items()
            if _NAME.fullmatch(name)
        ]
        return "\n".join(lines)


class _Output:
    """A pipe that is never read to its end, since a cell's background jobs hold it open."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._our_end, self.their_end = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        os.set_blocking(self._our_end, False)

    async def forward(self, send: Send) -> bool:
        """Send everything that is in the pipe. Return whether there was any output."""
        data = b""
        with suppress(BlockingIOError):
            data = os.read(self._our_end, fcntl.fcntl(self._our_end, fcntl.F_GETPIPE_SZ))
        if text := self._decoder.decode(data):
            await send(events.output(self._name, text))
        return bool(data)

    def close(self) -> None:
        os.close(self._our_end)
        os.close(self.their_end)
