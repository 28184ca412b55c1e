"""Telling control about commands that end while no client is reading them."""

import asyncio
import logging
from contextlib import suppress
from weakref import WeakSet

import aiohttp

from fireyard.model.errors import ConflictError, GuestError, RateLimitError
from fireyard.model.guest_protocol.commands import CommandAwaitUnreadEnd
from fireyard.model.history import COMMANDS_ENDED_PATH, CommandsEnded
from fireyard.model.hosts import POOLED_GENERATION
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.sandboxes.host import SandboxHost

log = logging.getLogger(__name__)

_WAIT_SECONDS = 300
_INTERVAL_SECONDS = 1


class CommandEnds:
    """Keeps one call waiting in each sandbox's agent. A guest gets one report a second at most."""

    def __init__(self, host: SandboxHost, control: ControlClient, host_name: str) -> None:
        self._host = host
        self._control = control
        self._host_name = host_name

    async def watch_forever(self) -> None:
        """Watch each channel that opens, until cancelled."""
        watched: WeakSet[GuestChannel] = WeakSet()
        async with asyncio.TaskGroup() as tasks:
            while True:
                for sandbox in self._host.list_sandboxes():
                    if (channel := sandbox.user_channel) and channel not in watched:
                        watched.add(channel)
                        # A rollback or a boot may have removed commands, which is worth a report.
                        seen = 0 if sandbox.record.generation == POOLED_GENERATION else None
                        tasks.create_task(self._watch(sandbox.vm.id, channel, seen))
                await asyncio.sleep(_INTERVAL_SECONDS)

    async def _watch(self, sandbox_id: str, channel: GuestChannel, seen: int | None) -> None:
        report = CommandsEnded(host=self._host_name, sandbox_id=sandbox_id)
        # The channel has closed, or the agent is from a snapshot of release 0.1.0.
        with suppress(ConflictError, GuestError):
            while True:
                try:
                    ends = await channel.call(CommandAwaitUnreadEnd(seen=seen, wait=_WAIT_SECONDS))
                    if ends.count != seen:
                        await self._control.post(COMMANDS_ENDED_PATH, report)
                        seen = ends.count
                except (aiohttp.ClientError, OSError, RateLimitError) as error:
                    log.debug("cannot report the commands of sandbox %s: %r", sandbox_id, error)
                await asyncio.sleep(_INTERVAL_SECONDS)
