"""What a build tells whoever is watching."""

from fireyard.model import limits
from fireyard.store.database import Database
from fireyard.store.images import builds
from fireyard.store.images.builds import BuildRow

# So that a flood of tiny writes is bounded in rows too.
_LEAST_ENTRY_BYTES = 128


class BuildLog:
    def __init__(self, database: Database, build: BuildRow) -> None:
        self._database = database
        self._build = build
        self._room = limits.BUILD_LOG_BYTES

    async def step(self, text: str) -> None:
        await builds.log(self._database, self._build, "step", text)

    async def note(self, text: str) -> None:
        await builds.log(self._database, self._build, "note", text)

    async def output(self, data: bytes) -> None:
        if self._room > 0:
            await builds.log(self._database, self._build, "output", data.decode(errors="replace"))
            self._room -= max(len(data), _LEAST_ENTRY_BYTES)
            if self._room <= 0:
                await self.note("The log is full. Only a failed step's last output will be kept.")
