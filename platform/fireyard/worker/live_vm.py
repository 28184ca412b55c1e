"""Whether one VM is running, held or paused, and getting its guest ready for a snapshot."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

from fireyard.model.errors import Code
from fireyard.worker import quiesce
from fireyard.worker.channel import GuestChannel
from fireyard.worker.machines import Machines
from fireyard.worker.quiesce import LostWritesError, QuiesceError
from fireyard.worker.vmm.vm import Vm

log = logging.getLogger(__name__)

PAUSED = "The VM is paused."

_SLOWEST_FLUSH_MIB_PER_SECOND = 50


class LiveVm:
    """A VM and the channel to its guest. Only `hurry_flush` may overlap another method.

    There is a channel exactly while the VM is meant to be running. A held VM keeps its channel:
    its processors are stopped to protect the host, and calls to its guest wait.
    """

    def __init__(self, vm: Vm, machines: Machines, on_lost_writes: Callable[[], None]) -> None:
        self.channel: GuestChannel | None = None
        self._vm = vm
        self._machines = machines
        self._on_lost_writes = on_lost_writes
        self._tuning = machines.tuning
        self._hold: ExitStack | None = None
        self._flush_timeout: asyncio.Timeout | None = None

    @property
    def is_held(self) -> bool:
        return self._hold is not None

    def find_fault(self) -> str | None:
        return (self.channel and self.channel.fault) or self._machines.find_fault(self._vm)

    async def pause(self) -> None:
        if channel := self.channel:
            self._end_hold()
            self.channel = None
            channel.close(PAUSED, Code.SANDBOX_ASLEEP)
        await self._machines.driver.pause(self._vm)

    async def unpause(self) -> None:
        await self._machines.driver.resume(self._vm)
        channel = self._machines.adopt(self._vm)
        await self._machines.thaw(channel)
        self.channel = channel

    async def hold(self) -> None:
        if self.channel and not self._hold:
            log.warning("holding sandbox %s", self._vm.id)
            self._hold = ExitStack()
            self._hold.enter_context(self.channel.excusing_silence())
            await self._machines.settle(self._vm, is_paused=True)

    async def let_go(self) -> None:
        if self._hold and self.channel:
            self._end_hold()
            await self._machines.settle(self._vm, is_paused=False)
            await self._machines.thaw(self.channel)

    async def flush(self, is_brief: bool) -> None:
        """Get all that the guest has written onto its disks, or raise `QuiesceError`."""
        async with self._running(is_brief) as channel:
            await self._flush(channel, is_brief)

    async def quiesce(self, flushes: bool, is_required: bool) -> bool:
        """Flush the guest's disks if asked, and freeze its user processes.

        If that `is_required`, a failure raises `QuiesceError`. Otherwise the guest has only a
        short time, and the result says whether it did everything.
        """
        is_brief, errors = not is_required, []
        try:
            async with self._running(is_brief) as channel:
                try:
                    if flushes:
                        await self._flush(channel, is_brief)
                except QuiesceError as error:
                    if is_required:
                        raise
                    errors.append(error)
                await self._machines.freeze(channel, is_brief)
        except QuiesceError as error:
            if is_required:
                raise
            errors.append(error)
        if errors:
            log.warning("sandbox %s is being stopped, but %s", self._vm.id, errors[0])
        return not errors

    @asynccontextmanager
    async def thawing_on_error(self) -> AsyncIterator[None]:
        """If the block fails, let a VM that is meant to be running carry on."""
        try:
            yield
        except BaseException:
            if self.channel and not self._hold:
                await self._machines.thaw(self.channel)
            raise

    def hurry_flush(self, at_once: bool = False) -> None:
        """Make a flush that is under way fail soon, unless it finishes first."""
        if (timeout := self._flush_timeout) and not timeout.expired():
            seconds = 0 if at_once else self._machines.brief_seconds
            deadline = asyncio.get_running_loop().time() + seconds
            timeout.reschedule(min(deadline, timeout.when() or deadline))

    @asynccontextmanager
    async def _running(self, is_brief: bool) -> AsyncIterator[GuestChannel]:
        """Run the guest's kernel and agent. User processes that were stopped stay frozen."""
        if self.channel and not self._hold:
            yield self.channel
            return
        self._end_hold()
        channel = self.channel or self._machines.adopt(self._vm)
        try:
            await self._machines.driver.resume(self._vm)
            await self._machines.freeze(channel, is_brief, self._flush_seconds(is_brief))
            yield channel
        finally:
            if not self.channel:
                channel.close(PAUSED, Code.SANDBOX_ASLEEP)
                await self._machines.driver.pause(self._vm)

    async def _flush(self, channel: GuestChannel, is_brief: bool) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(self._flush_seconds(is_brief)) as self._flush_timeout:
                await quiesce.flush(self._vm, channel, self._tuning.flush_stall_seconds)
        except TimeoutError:
            detail = f"its guest was still flushing its disks after {clock() - started:.0f} seconds"
            raise QuiesceError(detail) from None
        except LostWritesError:
            self._on_lost_writes()
            raise
        finally:
            self._flush_timeout = None

    def _flush_seconds(self, is_brief: bool) -> float:
        if is_brief:
            return self._machines.brief_seconds
        return self._tuning.flush_seconds + self._vm.size.memory_mib / _SLOWEST_FLUSH_MIB_PER_SECOND

    def _end_hold(self) -> None:
        if self._hold:
            self._hold.close()
            self._hold = None
