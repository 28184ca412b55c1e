"""Commands that run before a VM has a user: the start command, readiness checks and warm-up."""

import asyncio
import time
from contextlib import suppress

from fireyard.model.commands import AGENT_LIMITS, Exit
from fireyard.model.errors import Code, GuestError
from fireyard.model.guest_protocol.commands import (
    CommandDescribe,
    CommandRead,
    CommandStart,
    CommandWarmUp,
)
from fireyard.model.guest_protocol.ports import PortOpen
from fireyard.model.ids import new_id
from fireyard.model.templates import Start, TemplateVersion
from fireyard.system.programs import last_lines
from fireyard.worker.agent.channel import GuestChannel

_POLL_SECONDS = 0.2
_SETTLING_SECONDS = 1
_SHOWN_BYTES = 1500
_WARM_UP_SECONDS = 10


async def begin(channel: GuestChannel, template: TemplateVersion) -> str | None:
    """Start the template's start command and return its id, or None if there is no command."""
    command = template.start and template.start.command
    return await _spawn(channel, template, command, None) if command else None


async def run_until_ready(channel: GuestChannel, template: TemplateVersion, start: Start) -> None:
    """Run the start command and wait for the readiness checks, or raise `GuestError`.

    The command may exit with 0 after starting a daemon. With no readiness check, the command must
    only avoid failing for one second.
    """
    deadline = time.monotonic() + start.ready_seconds
    server = await begin(channel, template)
    if not (start.ready or start.ready_port):
        await asyncio.sleep(_SETTLING_SECONDS)
    while True:
        failure = await _check_readiness(channel, template, start, deadline)
        exited = await _exit_of(channel, server) if server else None
        if exited and exited.exit_code:
            cause = f"The start command exited with {exited.exit_code}."
        elif failure and time.monotonic() > deadline:
            cause = f"The template was not ready within {start.ready_seconds} seconds. {failure}"
        elif failure:
            await asyncio.sleep(_POLL_SECONDS)
            continue
        else:
            return
        if server and (printed := await _output_of(channel, server)):
            cause += f"\nThe start command printed:\n{printed}"
        raise GuestError(Code.GUEST_ERROR, cause)


async def warm_up(channel: GuestChannel, template: TemplateVersion) -> None:
    """Run a throwaway command, because a restored VM's first command is by far its slowest."""
    with suppress(GuestError, TimeoutError):  # The image may have no shell.
        async with asyncio.timeout(_WARM_UP_SECONDS):
            await channel.call(
                CommandWarmUp(
                    command_id=new_id(),
                    user=template.user,
                    cwd=template.workdir,
                    timeout=_WARM_UP_SECONDS,
                    limits=AGENT_LIMITS,
                )
            )


async def run_to_end(
    channel: GuestChannel, template: TemplateVersion, program: str | list[str], timeout: float
) -> tuple[int, str]:
    """Run a command as the template's user, and return its exit code and last lines of output."""
    command_id = await _spawn(channel, template, program, timeout)
    while (exited := await _exit_of(channel, command_id)) is None:
        await asyncio.sleep(_POLL_SECONDS / 4)
    return exited.exit_code, await _output_of(channel, command_id)


async def _check_readiness(
    channel: GuestChannel, template: TemplateVersion, start: Start, deadline: float
) -> str | None:
    """Run the readiness checks once. Return why one failed, or None if all passed."""
    if start.ready_port:
        try:
            await channel.call(
                PortOpen(
                    stream=new_id(),
                    lease_seconds=0,
                    port=start.ready_port,
                    addresses=["127.0.0.1", "::1"],
                    most=AGENT_LIMITS["running_commands"],
                )
            )
        except GuestError:
            return f"Nothing listens on port {start.ready_port}."
    if start.ready:
        seconds = max(deadline - time.monotonic(), _SETTLING_SECONDS)
        exit_code, printed = await run_to_end(channel, template, start.ready, seconds)
        if exit_code:
            return f"The check exited with {exit_code}.\n{printed}".strip()
    return None


async def _spawn(
    channel: GuestChannel,
    template: TemplateVersion,
    program: str | list[str],
    timeout: float | None,
) -> str:
    command_id = new_id()
    await channel.call(
        CommandStart(
            command_id=command_id,
            fingerprint="",
            program=program,
            user=template.user,
            cwd=template.workdir,
            env=template.env or {},
            timeout=timeout,
            stdin="none",
            pty=None,
            limits=AGENT_LIMITS,
        )
    )
    return command_id


async def _exit_of(channel: GuestChannel, command_id: str) -> Exit | None:
    return (await channel.call(CommandDescribe(command_id=command_id))).exit


async def _output_of(channel: GuestChannel, command_id: str) -> str:
    """Return the last lines of a command's output."""
    stream, offset, tail = new_id(), 0, b""
    while True:
        read = await channel.call(
            CommandRead(
                command_id=command_id, stream=stream, lease_seconds=0, offset=offset, wait=0
            )
        )
        tail = (tail + read.data)[-_SHOWN_BYTES:]
        if len(read.data) < _SHOWN_BYTES:
            return last_lines(tail)
        offset = read.offset + len(read.data)
