"""Pausing and freezing one VM, and preparing its guest for a snapshot."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

from fireyard.model.errors import Code, ConflictError, FireyardError, GuestError
from fireyard.model.guest_protocol.machine import MachineActivity
from fireyard.worker.agent import quiesce
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.clock import correct_drift
from fireyard.worker.agent.quiesce import LostWritesError, QuiesceError
from fireyard.worker.machines import Machines
from fireyard.worker.vmm.vm import Vm

log = logging.getLogger(__name__)

PAUSED = "The VM is paused."

_SLOWEST_FLUSH_MIB_PER_SECOND = 50


class LiveVm:
    """A VM and the channel to its guest. Only `shorten_flush` may overlap another method.

    A VM is running, paused or frozen. A paused VM was stopped on request and has no channel, so
    calls to its guest fail. A frozen VM had its vCPUs stopped to protect the host and keeps its
    channel, so calls wait. Separately, a snapshot freezes only the guest's user processes.
    """

    def __init__(
        self, vm: Vm, machines: Machines, on_lost_writes: Callable[[], Awaitable[None]]
    ) -> None:
        self.channel: GuestChannel | None = None
        self._vm = vm
        self._machines = machines
        self._on_lost_writes = on_lost_writes
        self._tuning = machines.tuning
        self._frozen: ExitStack | None = None
        self._flush_timeout: asyncio.Timeout | None = None

    @property
    def is_frozen(self) -> bool:
        """Whether the vCPUs are stopped because the host is under pressure."""
        return self._frozen is not None

    def find_fault(self) -> str | None:
        """Return why the VM or its channel has died, or None if both are alive."""
        return (self.channel and self.channel.fault) or self._machines.find_fault(self._vm)

    async def pause(self) -> None:
        """Close the channel, and stop the vCPUs."""
        if channel := self.channel:
            self._clear_frozen()
            self.channel = None
            channel.close(PAUSED, Code.SANDBOX_ASLEEP)
        await self._machines.driver.pause(self._vm)

    async def unpause(self) -> None:
        """Run the vCPUs, open a new channel, and thaw the guest's user processes."""
        await self._machines.driver.resume(self._vm)
        channel = self._machines.open_channel(self._vm)
        await self._machines.thaw_processes(channel)
        self.channel = channel

    async def freeze_vcpus(self) -> None:
        """Stop the vCPUs of a running VM, and keep the channel open."""
        if self.channel and not self._frozen:
            log.warning("freezing sandbox %s to relieve the host", self._vm.id)
            self._frozen = ExitStack()
            self._frozen.enter_context(self.channel.expecting_silence())
            await self._machines.set_paused(self._vm, is_paused=True)

    async def thaw_vcpus(self) -> None:
        """Run the vCPUs again, if they are frozen, and correct the guest's clock."""
        if self._frozen and self.channel:
            self._clear_frozen()
            await self._machines.set_paused(self._vm, is_paused=False)
            await self._machines.thaw_processes(self.channel)

    async def flush(self, is_urgent: bool) -> None:
        """Write the guest's page cache to its disks, or raise `QuiesceError`."""
        async with self._running(is_urgent) as channel:
            await self._flush(channel, is_urgent)

    async def quiesce(self, flushes: bool, is_required: bool) -> bool:
        """Flush the guest's disks if asked, and freeze its user processes.

        If that `is_required`, a failure raises `QuiesceError`. Otherwise the guest has only a
        short time, and the result says whether it did everything.
        """
        is_urgent, errors = not is_required, []
        try:
            async with self._running(is_urgent) as channel:
                try:
                    if flushes:
                        await self._flush(channel, is_urgent)
                except QuiesceError as error:
                    if is_required:
                        raise
                    errors.append(error)
                await self._machines.freeze_processes(channel, is_urgent)
        except QuiesceError as error:
            if is_required:
                raise
            errors.append(error)
        if errors:
            log.warning("sandbox %s is being stopped, but %s", self._vm.id, errors[0])
        return not errors

    @asynccontextmanager
    async def thawing_on_error(self) -> AsyncIterator[None]:
        """If the block fails, thaw the user processes of a VM that should be running."""
        try:
            yield
        except BaseException:
            if self.channel and not self._frozen:
                await self._machines.thaw_processes(self.channel)
            raise

    async def has_run(self) -> bool:
        """Return False only if no user process has run since the guest was last frozen."""
        if self.channel and not self._frozen:
            # The agent in a snapshot of release 0.1.0 does not have this call.
            with suppress(FireyardError, TimeoutError):
                async with asyncio.timeout(self._machines.short_timeout):
                    return (await self.channel.call(MachineActivity())).has_run
        return True

    async def correct_clock(self) -> None:
        """Correct the drift of the guest's clock, if the VM is running."""
        if self.channel and not self._frozen:
            # The agent in a snapshot of release 0.1.0 does not have this call.
            with suppress(FireyardError, TimeoutError):
                async with asyncio.timeout(self._machines.short_timeout):
                    await correct_drift(self.channel)

    async def grow_disk(self, size_mib: int) -> None:
        """Grow the root disk and its filesystem."""
        if self.channel is None:
            raise ConflictError(Code.SANDBOX_ASLEEP, PAUSED)
        await self.thaw_vcpus()
        try:
            await self._machines.grow_disk(self._vm, self.channel, size_mib)
        except TimeoutError:
            raise GuestError(Code.GUEST_ERROR, "The guest did not grow its filesystem.") from None

    def shorten_flush(self, at_once: bool = False) -> None:
        """Cut the timeout of a flush in progress to the short timeout, or to zero if `at_once`."""
        if (timeout := self._flush_timeout) and not timeout.expired():
            seconds = 0 if at_once else self._machines.short_timeout
            deadline = asyncio.get_running_loop().time() + seconds
            timeout.reschedule(min(deadline, timeout.when() or deadline))

    @asynccontextmanager
    async def _running(self, is_urgent: bool) -> AsyncIterator[GuestChannel]:
        """Run the guest's kernel and agent. User processes that were stopped stay frozen."""
        if self.channel and not self._frozen:
            yield self.channel
            return
        self._clear_frozen()
        channel = self.channel or self._machines.open_channel(self._vm)
        try:
            await self._machines.driver.resume(self._vm)
            await self._machines.freeze_processes(
                channel, is_urgent, self._flush_seconds(is_urgent)
            )
            yield channel
        finally:
            if not self.channel:
                channel.close(PAUSED, Code.SANDBOX_ASLEEP)
                await self._machines.driver.pause(self._vm)

    async def _flush(self, channel: GuestChannel, is_urgent: bool) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(self._flush_seconds(is_urgent)) as self._flush_timeout:
                await quiesce.flush(self._vm, channel, self._tuning.flush_stall_seconds)
        except TimeoutError:
            detail = f"its guest was still flushing its disks after {clock() - started:.0f} seconds"
            raise QuiesceError(detail) from None
        except LostWritesError:
            await self._on_lost_writes()
            raise
        finally:
            self._flush_timeout = None

    def _flush_seconds(self, is_urgent: bool) -> float:
        if is_urgent:
            return self._machines.short_timeout
        return self._tuning.flush_seconds + self._vm.size.memory_mib / _SLOWEST_FLUSH_MIB_PER_SECOND

    def _clear_frozen(self) -> None:
        if self._frozen:
            self._frozen.close()
            self._frozen = None
