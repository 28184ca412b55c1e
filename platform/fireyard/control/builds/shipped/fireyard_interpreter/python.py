"""Python, as an IPython kernel that is driven through Jupyter's protocol."""

import queue
import subprocess
import tempfile
from typing import Any

from jupyter_client.manager import AsyncKernelManager

from . import events
from .events import Event, Send
from .kernel import KernelEndedError

_START_SECONDS = 240
_LIVENESS_SECONDS = 0.5
_ARGUMENTS = [
    f"--ext={__package__}.extension",
    "--InteractiveShell.colors=nocolor",
    "--HistoryManager.enabled=False",
]


class PythonKernel:
    """A `Kernel` that runs cells in IPython."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        self._manager = AsyncKernelManager(
            transport="ipc",
            ip=f"{self._folder.name}/socket",
            connection_file=f"{self._folder.name}/connection.json",
        )
        self._client: Any = None

    async def start(self, cwd: str) -> None:
        """Start IPython in `cwd`, and wait until it is ready."""
        await self._manager.start_kernel(
            cwd=cwd, extra_arguments=_ARGUMENTS, stdout=subprocess.DEVNULL
        )
        self._client = self._manager.client()
        # With a limit, ZeroMQ would drop output, and even a cell's end, behind a slow reader.
        self._client.context.rcvhwm = 0
        self._client.start_channels(stdin=False, hb=False, control=False)
        try:
            await self._client.wait_for_ready(_START_SECONDS)
        except RuntimeError as error:
            raise KernelEndedError(f"Python did not start: {error}.") from error

    async def is_alive(self) -> bool:
        """Return whether IPython is running."""
        return bool(await self._manager.is_alive())

    async def run(self, code: str, env: dict[str, str], send: Send) -> None:
        """Run a cell and send its events."""
        await self._execute(code, env, send, is_counted=True)

    async def warm_up(self) -> None:
        """Load what a first table and chart need, without defining any variable."""

        async def require_success(event: Event) -> None:
            if event["type"] == "error":
                raise KernelEndedError(event["traceback"])

        code = f"__import__('{__package__}.warm_up');"
        await self._execute(code, {}, require_success, is_counted=False)

    async def signal(self, number: int) -> None:
        """Send a signal to IPython, if it is running."""
        if await self.is_alive():
            await self._manager.signal_kernel(number)

    async def close(self) -> None:
        """Kill IPython, and remove its sockets."""
        if self._client:
            self._client.stop_channels()
        if self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)
        self._folder.cleanup()

    async def _execute(self, code: str, env: dict[str, str], send: Send, is_counted: bool) -> None:
        content = {
            "code": code,
            "silent": False,
            "store_history": is_counted,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        request = self._client.session.msg("execute_request", content, metadata={"env": env})
        self._client.shell_channel.send(request)
        while True:
            message = await self._next_message()
            if message["parent_header"].get("msg_id") != request["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if event := _as_event(message["msg_type"], message["content"]):
                await send(event)
        # Replies say nothing new, but would pile up.
        while await self._client.shell_channel.msg_ready():
            await self._client.shell_channel.get_msg()

    async def _next_message(self) -> dict[str, Any]:
        while True:
            try:
                return dict(await self._client.get_iopub_msg(timeout=_LIVENESS_SECONDS))
            except queue.Empty:
                if not await self.is_alive():
                    cause = "Python exited, was killed, or ran out of memory."
                    raise KernelEndedError(cause) from None


def _as_event(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "execute_input":
            return events.count(content["execution_count"])
        case "stream":
            return events.output(content["name"], content["text"])
        case "execute_result" | "display_data" | "update_display_data":
            return events.result(content["data"], is_main=kind == "execute_result")
        case "error":
            return events.error(
                content["ename"], content["evalue"], "\n".join(content["traceback"])
            )
    return None
