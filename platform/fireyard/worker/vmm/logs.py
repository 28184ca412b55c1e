"""A VMM's log files. A guest can provoke log messages, so the files' size is limited."""

import os
from contextlib import suppress

from fireyard.model import limits
from fireyard.system.programs import log_tail
from fireyard.worker.vmm.vm import Vm

_KEPT_BYTES = limits.MIB
_SHOWN_CHARACTERS = 1000
_BLOCK_BYTES = 512


def open_in_jail(vm: Vm) -> str:
    """Give the VMM an empty log, and return the log's name in the jail.

    The host reads the log through a link outside the jail, which the VMM cannot replace.
    """
    vm.vmm_messages.unlink(missing_ok=True)
    vm.vmm_messages.touch(mode=0o600)
    os.chown(vm.vmm_messages, vm.uid, vm.uid)
    os.link(vm.vmm_messages, vm.jail / vm.vmm_messages.name)
    return vm.vmm_messages.name


def tail(vm: Vm) -> str:
    """Return the VMM's last messages."""
    # After `trim` the VMM writes on at its old offset, which leaves a hole of NULs.
    tails = (log_tail(log).replace("\0", "") for log in (vm.vmm_messages, vm.vmm_log))
    return "\n".join(text[-_SHOWN_CHARACTERS:] for text in tails if text)


def trim(vm: Vm) -> None:
    """Empty any log that has grown past its limit."""
    for log in (vm.vmm_messages, vm.vmm_log):
        with suppress(FileNotFoundError):
            if log.stat().st_blocks * _BLOCK_BYTES > _KEPT_BYTES:
                os.truncate(log, 0)
