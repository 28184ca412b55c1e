"""The guest calls that prepare for a snapshot, and that let the guest continue afterwards."""

import asyncio
import secrets
import time
from contextlib import suppress
from functools import partial

from fireyard.guest.framing import WRITES_LOST
from fireyard.model.errors import FireyardError, GuestError
from fireyard.model.guest_protocol.machine import MachineFlush, MachineFreeze, MachineRefresh, Ping
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.stall_timeout import stall_timeout
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, VOLUME_FILES, Vm, VmmError

_ENTROPY_BYTES = 64


class QuiesceError(VmmError):
    """A guest did not flush its disks, or did not freeze its processes."""


class LostWritesError(QuiesceError):
    """A write to one of a guest's disks has failed. Linux reports that to only one flush."""


async def flush(vm: Vm, channel: GuestChannel, stall_seconds: float) -> None:
    """Have the guest write out its page cache, and wait while its disks are being written.

    A guest can write for ever, so the caller must also limit the total time.
    """
    try:
        async with stall_timeout(partial(_last_disk_write, vm), stall_seconds):
            await channel.in_order("flush", partial(channel.call, MachineFlush()))
    except TimeoutError:
        raise QuiesceError(
            f"its guest did not finish flushing its disks, and wrote nothing for {stall_seconds:g} "
            "seconds"
        ) from None
    except FireyardError as error:
        kind = LostWritesError if WRITES_LOST in error.detail else QuiesceError
        raise kind(f"its guest did not flush its disks: {_cause(error)}") from error


async def freeze(channel: GuestChannel, seconds: float, lease_seconds: float) -> None:
    """Stop the guest's user processes until `refresh`, or until it has run for `lease_seconds`."""
    call = partial(channel.call, MachineFreeze(lease_seconds=lease_seconds))
    try:
        async with asyncio.timeout(seconds):
            await channel.in_order("freezer", call)
    except TimeoutError:
        detail = f"its guest did not freeze its processes within {seconds:g} seconds"
        raise QuiesceError(detail) from None
    except FireyardError as error:
        # A snapshot keeps its agent, and the agent of fc98081 cannot freeze.
        if not (isinstance(error, GuestError) and "has no call" in error.detail):
            detail = f"its guest did not freeze its processes: {_cause(error)}"
            raise QuiesceError(detail) from error


def refresh(channel: GuestChannel) -> asyncio.Future[None]:
    """Set the guest's clock, reseed its kernel, and then thaw its user processes.

    The call goes on even if the caller does not wait for it.
    """

    async def send() -> None:
        # The first call after a restore is slow, and would deliver a time that is already old.
        await channel.call(Ping())
        entropy = secrets.token_bytes(_ENTROPY_BYTES)
        await channel.call(MachineRefresh(time_ns=time.time_ns(), data=entropy))

    return channel.in_order("freezer", send)


def _last_disk_write(vm: Vm) -> int:
    """Return when the VMM last wrote to any drive. The guest cannot forge this."""
    with suppress(FileNotFoundError):
        return max((vm.jail / name).lstat().st_mtime_ns for name in (ROOT_DISK_FILE, *VOLUME_FILES))
    return 0


def _cause(error: FireyardError) -> str:
    return error.detail.rstrip(".")
