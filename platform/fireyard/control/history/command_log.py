"""Running a user's command, and recording its start and its end.

Control records an end before it shows that end to any client. In a sandbox with history, the same
transaction adds a pending step, whose capture the sandbox's next request waits for.
"""

import asyncio
import shlex
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fireyard.control.egress.credential_choice import placeholders
from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest import commands
from fireyard.control.guest.access import GuestAccess
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.control.sandboxes.history import History
from fireyard.guest.masking import masked
from fireyard.model import limits
from fireyard.model.commands import CommandInfo, Exit, RunCommand
from fireyard.model.errors import (
    FireyardError,
    ForbiddenError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.guest_protocol.commands import CommandList, CommandSummarise
from fireyard.model.ids import redact_api_keys
from fireyard.store.database import Database
from fireyard.store.history import command_log, steps
from fireyard.store.history.command_log import NewEntry
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_REASONS = ("exited", "signalled", "timed_out", "out_of_memory")
_EXIT_CODES = range(256)
_STARTING_SECONDS = 60
_REFRESH_SECONDS = 5
_REFUSALS = (InvalidRequestError, ForbiddenError, NotFoundError, RateLimitError)


@dataclass(frozen=True)
class CommandLog:
    """Starts and follows users' commands. Fireyard's own commands use `guest.commands` directly."""

    database: Database
    egress: Egress
    guests: GuestAccess
    history: History

    async def start(
        self,
        guest: Guest,
        key_id: str,
        request: RunCommand,
        idempotency_key: str | None,
        reader: Stream | None,
        note: dict[str, Any] | None = None,
    ) -> CommandInfo:
        """Log a command, and then start it."""
        sandbox, credentials = guest.sandbox, await self.egress.credentials_of(guest.sandbox)
        call = commands.describe_start(
            guest, request, placeholders(credentials), idempotency_key, reader, note
        )
        line = call.program if isinstance(call.program, str) else shlex.join(call.program)
        text = masked(line.encode(), sandbox.env | request.env, 0, limits.LOGGED_COMMAND_BYTES)
        entry = NewEntry(
            id=call.command_id,
            key_id=key_id,
            command=_storable(text, limits.LOGGED_COMMAND_BYTES),
            user=call.user,
            cwd=redact_api_keys(call.cwd or "~"),
            env_names=list(request.env),
        )
        await command_log.add(self.database, sandbox, entry)
        try:
            return await guest.call(call)
        except _REFUSALS:
            await command_log.end(self.database, sandbox.id, entry.id, "not_started")
            raise

    async def follow(
        self, stream: Stream, command_id: str, offset: int
    ) -> AsyncIterator[commands.Event]:
        """Like `commands.follow`, and record the command's end."""
        async for following, event in commands.follow(stream, command_id, offset):
            if isinstance(event, Exit):
                # The client still gets its result, and a later refresh records the end.
                with suppress(UnavailableError):
                    await self._record_end(stream.guest, command_id, event, ended_at=None)
            yield following, event

    async def note_ends(self, guest: Guest, listed: Iterable[CommandInfo]) -> None:
        """Record the ends that a guest has reported, and that the log still lacks."""
        if not (ended := {command.id: command for command in listed if command.exit}):
            return
        unrecorded = {it.id for it in await command_log.list_open(self.database, guest.sandbox.id)}
        found = [ended[command_id] for command_id in unrecorded & ended.keys()]
        for command in sorted(found, key=_end_of):
            assert command.exit is not None
            await self._record_end(guest, command.id, command.exit, _end_of(command))

    async def refresh(self, sandbox: SandboxRow) -> None:
        """Ask a running guest about the commands that the log has no end for."""
        if sandbox.is_awake and await command_log.list_open(self.database, sandbox.id):
            guest = self.guests.client_for(sandbox)
            if listed := await guest.call_if_awake(CommandList()):
                await self.note_ends(guest, listed.items)
                present = [it.id for it in listed.items if it.id.isalnum()]
                await command_log.note_present(self.database, sandbox, present, _STARTING_SECONDS)

    async def try_refresh(self, sandbox: SandboxRow) -> None:
        """Like `refresh`, for a reader who wants the log even if the guest does not answer."""
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                await self.refresh(sandbox)

    async def _record_end(
        self, guest: Guest, command_id: str, ending: Exit, ended_at: datetime | None
    ) -> None:
        sandbox = guest.sandbox
        if ending.reason not in _REASONS or ending.exit_code not in _EXIT_CODES:
            return  # Only an altered agent reports this, and the command then counts as lost.
        end = (sandbox.id, command_id, ending.reason, ending.exit_code, ended_at)
        if not sandbox.history:
            await command_log.end(self.database, *end)
            return
        if not (entries := await command_log.list_open(self.database, sandbox.id, command_id)):
            return
        output = await _summarise(guest, command_id, [*sandbox.env, *entries[0].env_names])
        async with self.database.transaction() as transaction:
            if number := await command_log.end(transaction, *end, is_durable=True):
                await steps.add(transaction, sandbox.id, number, output)
        self.history.save_soon(sandbox.id)


async def _summarise(guest: Guest, command_id: str, hidden_names: list[str]) -> str | None:
    try:
        call = CommandSummarise(command_id=command_id, hidden_names=hidden_names)
        summary = await guest.call_if_awake(call)
    except (GuestError, NotFoundError):  # The agent is from release 0.1.0, or has restarted.
        return None
    return _storable(summary.text, 2 * limits.STEP_OUTPUT_BYTES) if summary else None


def _end_of(command: CommandInfo) -> datetime:
    ended_at = command.ended_at
    return ended_at if ended_at and ended_at.tzinfo else datetime.now(UTC)


def _storable(text: str, most_characters: int) -> str:
    return redact_api_keys(text[:most_characters]).replace("\0", "\ufffd")
