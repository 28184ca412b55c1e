"""The MCP tools for the command log and for history. The agent reads these docstrings."""

from collections import deque
from contextlib import aclosing
from typing import Annotated

from pydantic import BaseModel, Field

from fireyard.cli.mcp.excerpts import OUTPUT_BYTES
from fireyard.cli.mcp.ownership import Agent, SandboxId
from fireyard.model.history import FileChange, Step

_MAX_LISTED = 50
_MAX_CHANGES = 200
_STEP_OUTPUT_CHARACTERS = 400
_LONGEST_CHECK_SECONDS = 3600

StepNumber = Annotated[int, Field(ge=0, description="A step's number, from list_steps.")]


class PastCommand(BaseModel):
    """A command that was run. A command with no exit code is still running, or was lost."""

    command: str
    cwd: str
    exit_code: int | None


class PastCommands(BaseModel):
    """The latest commands, oldest first."""

    commands: list[PastCommand]


class StepSummary(BaseModel):
    """The saved state after one command. Step 0 is the new sandbox."""

    step: int
    command: str | None
    exit_code: int | None
    end_of_output: str | None
    status: str = Field(description="Only `pending`, `uploading` and `stored` can be restored.")
    is_abandoned: bool = Field(description="Whether a rollback has undone this step.")


class Steps(BaseModel):
    """Steps, oldest first."""

    steps: list[StepSummary]


class Changes(BaseModel):
    """Files that differ between two steps."""

    changes: list[FileChange]
    has_more: bool = Field(description="Whether changes were left out. If so, give a `path`.")


class Culprit(BaseModel):
    """Where a check began to fail."""

    first_failing: StepSummary | None = Field(description="Null if the last step passes.")
    last_passing: int | None = Field(description="Null if even the first step fails.")


class HistoryTools:
    """The tools that read a sandbox's past. None of them changes the sandbox."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    async def list_commands(self, sandbox_id: SandboxId) -> PastCommands:
        """List the last 50 commands that were run in a sandbox, including in earlier sessions."""
        latest: deque[PastCommand] = deque(maxlen=_MAX_LISTED)
        async for entry in (await self._agent.connect(sandbox_id)).command_log():
            latest.append(PastCommand(**vars(entry)))
        return PastCommands(commands=list(latest))

    async def list_steps(
        self,
        sandbox_id: SandboxId,
        before: Annotated[
            int | None, Field(description="List the steps before this number instead.")
        ] = None,
    ) -> Steps:
        """List a sandbox's last 50 steps. A step is the saved state after one command.

        fork_sandbox and rollback_sandbox restore a step, with its files and running processes.
        """
        latest: deque[Step] = deque(maxlen=_MAX_LISTED)
        async for step in (await self._agent.connect(sandbox_id)).history.list():
            if before is None or step.step < before:
                latest.append(step)
        return Steps(steps=list(map(_summary_of, latest)))

    async def diff_steps(
        self,
        sandbox_id: SandboxId,
        from_step: StepNumber,
        to_step: StepNumber,
        path: Annotated[str, Field(description="Compare only this file or directory.")] = "/",
        patch: Annotated[bool, Field(description="Show the changes to text files.")] = False,
    ) -> Changes:
        """List the files that were added, modified or removed between two steps."""
        history = (await self._agent.connect(sandbox_id)).history
        changes: list[FileChange] = []
        room = OUTPUT_BYTES
        async with aclosing(history.diff(from_step, to_step, path=path, patch=patch)) as found:
            async for change in found:
                if room <= 0 or len(changes) == _MAX_CHANGES:
                    return Changes(changes=changes, has_more=True)
                if change.patch and len(change.patch) > room:
                    cut = {"patch": change.patch[:room], "note": "the patch is cut short"}
                    change = change.model_copy(update=cut)
                room -= len(change.path) + len(change.patch or "")
                changes.append(change)
        return Changes(changes=changes, has_more=False)

    async def bisect_steps(
        self,
        sandbox_id: SandboxId,
        command: Annotated[str, Field(description="Shell text that exits with 0 if all is well.")],
        good_step: Annotated[
            int | None, Field(ge=0, description="A step at which the check is known to pass.")
        ] = None,
        timeout: Annotated[
            float, Field(gt=0, le=_LONGEST_CHECK_SECONDS, description="Seconds for each check.")
        ] = 120,
    ) -> Culprit:
        """Find the first step at which a check fails. The check runs in copies with no network."""
        history = (await self._agent.connect(sandbox_id)).history
        found = await history.bisect(command, good=good_step, timeout=timeout)
        failing, passing = found.first_failing, found.last_passing
        return Culprit(
            first_failing=_summary_of(failing) if failing else None,
            last_passing=passing.step if passing else None,
        )


def _summary_of(step: Step) -> StepSummary:
    ending = step.output and step.output[-_STEP_OUTPUT_CHARACTERS:]
    return StepSummary(**vars(step), end_of_output=ending)
