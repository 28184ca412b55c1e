"""A build's log."""

from fireyard.model import limits
from fireyard.store.database import Database
from fireyard.store.images import builds
from fireyard.store.images.builds import BuildRow

# Each entry counts as at least this size, so that many tiny writes cannot add unlimited rows.
_MIN_ENTRY_BYTES = 128


class BuildLog:
    """Appends entries to a build's log, and limits how much command output is stored."""

    def __init__(self, database: Database, build: BuildRow) -> None:
        self._database = database
        self._build = build
        self._remaining_bytes = limits.BUILD_LOG_BYTES

    async def step(self, text: str) -> None:
        """Log the start of a step."""
        await builds.log(self._database, self._build, "step", text)

    async def note(self, text: str) -> None:
        """Log a message from Fireyard."""
        await builds.log(self._database, self._build, "note", text)

    async def output(self, data: bytes) -> None:
        """Log a command's output, unless the log is full."""
        if self._remaining_bytes > 0:
            await builds.log(self._database, self._build, "output", data.decode(errors="replace"))
            self._remaining_bytes -= max(len(data), _MIN_ENTRY_BYTES)
            if self._remaining_bytes <= 0:
                await self.note("The log is full. Only a failed step's last output will be kept.")
