"""The steps of a sandbox with history: listing, comparing and searching them."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Unpack

from fireyard.client.commands import CommandOptions
from fireyard.client.network import Network
from fireyard.client.transport import Call, Transport
from fireyard.model.commands import CommandResult
from fireyard.model.errors import Code, InvalidRequestError, NotFoundError
from fireyard.model.fields import Model
from fireyard.model.history import KEPT_STATUSES, FileChange, Step

if TYPE_CHECKING:
    from fireyard.client.sandbox import AsyncSandbox

_CHECK_SECONDS = 600
_CHECK_OUTPUT_BYTES = 4096
_SPARE_SECONDS = 300


class Check(Model):
    """The result of running a check in a fork of one step."""

    step: int
    result: CommandResult


class Bisection(Model):
    """Where a check began to fail."""

    first_failing: Step | None
    """None if the check passes at the last step."""
    last_passing: Step | None
    """None if the check already fails at the first step."""
    unchecked: list[int]
    """The steps between those two, which were not kept. Any of them may be the real cause."""
    checks: list[Check]
    """Every check that was run, in order."""


class AsyncHistory:
    """The steps of a sandbox that was created with `history=True`.

    No method wakes the sandbox, and all work after the sandbox is deleted. A step that does not
    exist or was not kept raises `NotFoundError` (`step_not_found`).
    """

    def __init__(
        self,
        transport: Transport,
        sandbox_path: str,
        fork: Callable[..., Awaitable[Sequence["AsyncSandbox"]]],
    ) -> None:
        self._transport = transport
        self._path = sandbox_path
        self._fork = fork

    def list(self) -> AsyncGenerator[Step, None]:
        """Yield the steps, oldest first. Step 0 is the state at create."""
        return self._transport.each(Step, f"{self._path}/history")

    def diff(
        self, start: int = 0, end: int | None = None, *, path: str = "/", patch: bool = False
    ) -> AsyncGenerator[FileChange, None]:
        """Yield the files that were added, modified or removed from step `start` to step `end`.

        The default for `end` is the current step. `path` limits the diff to one file or directory.
        With `patch`, each text file has a unified diff.

        Raises `TooLargeError` past 100,000 files, and `ConflictError` (`diff_failed`) if a
        filesystem is corrupt.
        """
        query = {"from": start, "to": end, "path": path, "patch": patch}
        return self._transport.each(FileChange, f"{self._path}/diff", **query)

    async def bisect(
        self,
        command: str | Sequence[str],
        *,
        good: int | None = None,
        bad: int | None = None,
        network: Network | None = None,
        on_check: Callable[[Check], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> Bisection:
        """Find the first step at which `command` fails, by running it in forks of a few steps.

        The search covers the steps that led from `good` to `bad`, which default to the first and
        the current step. Both ends are checked too. The forks have no network unless `network` is
        given, and each is deleted after its check. A check that outlasts its `timeout`, which is
        600 seconds by default, fails. The sandbox itself is not changed.
        """
        line = _line_of_steps([step async for step in self.list()], good, bad)
        kept = [step for step in line if step.status in KEPT_STATUSES]
        timeout = options["timeout"] = options.get("timeout") or _CHECK_SECONDS
        checks: list[Check] = []

        async def passes(step: Step) -> bool:
            (fork,) = await self._fork(
                step=step.step,
                network=network or {"mode": "none"},
                history=False,
                lifetime=math.ceil(timeout) + _SPARE_SECONDS,  # In case this process is killed.
            )
            async with fork:
                result = await fork.run(command, max_output_bytes=_CHECK_OUTPUT_BYTES, **options)
            checks.append(Check(step=step.step, result=result))
            if on_check:
                on_check(checks[-1])
            return result.exit_code == 0

        low, high = 0, len(kept) - 1
        if await passes(kept[high]):
            return Bisection(
                first_failing=None, last_passing=kept[high], unchecked=[], checks=checks
            )
        if low == high or not await passes(kept[low]):
            return Bisection(first_failing=kept[0], last_passing=None, unchecked=[], checks=checks)
        while (middle := (low + high) // 2) > low:
            low, high = (middle, high) if await passes(kept[middle]) else (low, middle)
        between = [it.step for it in line if kept[low].step < it.step < kept[high].step]
        return Bisection(
            first_failing=kept[high], last_passing=kept[low], unchecked=between, checks=checks
        )

    async def delete(self) -> None:
        """Delete the snapshots and the output of the steps so far, which frees their storage."""
        await self._transport.send(Call("DELETE", f"{self._path}/history"))


def _line_of_steps(steps: Sequence[Step], good: int | None, bad: int | None) -> list[Step]:
    """Return the steps that led from `good` to `bad`, of which at least one can be restored."""
    by_number = {step.step: step for step in steps}
    kept = [step for step in steps if step.status in KEPT_STATUSES]
    if not (current := [step.step for step in kept if bad is not None or not step.is_abandoned]):
        detail = "The sandbox has no step that can be restored. Create a sandbox with `--history`."
        raise NotFoundError(Code.STEP_NOT_FOUND, detail)
    for name, number in (("good", good), ("bad", bad)):
        if number is not None and number not in (numbers := [step.step for step in kept]):
            nearest = min(numbers, key=lambda other: abs(other - (number or 0)))
            detail = f"Step {number} cannot be restored. The nearest step that can is {nearest}."
            raise NotFoundError(Code.STEP_NOT_FOUND, detail, name)
    line = [by_number[current[-1] if bad is None else bad]]
    while line[-1].step != good and (previous := line[-1].previous) in by_number:
        line.append(by_number[previous or 0])
    if good is not None and line[-1].step != good:
        detail = f"good: step {good} did not lead to step {line[0].step}."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "good")
    return line[::-1]
