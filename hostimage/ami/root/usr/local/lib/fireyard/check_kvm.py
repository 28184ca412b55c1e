"""Check at boot that KVM runs guest code. Uses only the standard library of Python 3.9."""

import ctypes
import fcntl
import mmap
import os
import struct
import subprocess
from pathlib import Path

MODULES = {"vmx": "kvm_intel", "svm": "kvm_amd"}

KVM_CREATE_VM = 0xAE01
KVM_GET_VCPU_MMAP_SIZE = 0xAE04
KVM_CREATE_VCPU = 0xAE41
KVM_SET_USER_MEMORY_REGION = 0x4020AE46
KVM_SET_TSS_ADDR = 0xAE47
KVM_RUN = 0xAE80
KVM_EXIT_HLT = 5

# A CPU starts 16 bytes below 4 GiB, so the guest's only page goes there.
PAGE_ADDRESS = 2**32 - mmap.PAGESIZE
RESET_VECTOR = mmap.PAGESIZE - 16
# mov byte [cs:0xf000], 42 (the page's first byte); hlt
GUEST_CODE = b"\x2e\xc6\x06\x00\xf0\x2a\xf4"


def find_module(cpuinfo: str) -> str:
    """Return the KVM kernel module for this CPU, or exit if the CPU has no virtualisation flag.

    /dev/kvm can exist on a CPU without these flags, but then cannot run a stock kernel.
    """
    words = set(cpuinfo.split())
    for flag, module in MODULES.items():
        if flag in words:
            return module
    raise SystemExit(
        "KVM does not work: the CPU shows neither vmx nor svm. Use metal, or nested virtualisation."
    )


def run_guest() -> None:
    """Run a two-instruction guest, and exit unless the guest writes to memory and halts."""
    kvm = os.open("/dev/kvm", os.O_RDWR)
    vm = fcntl.ioctl(kvm, KVM_CREATE_VM, 0)
    # Intel needs three unused pages to run real-mode code. Any address off the guest's page works.
    fcntl.ioctl(vm, KVM_SET_TSS_ADDR, 0x1000_0000)
    page = mmap.mmap(-1, mmap.PAGESIZE)
    page[RESET_VECTOR : RESET_VECTOR + len(GUEST_CODE)] = GUEST_CODE
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    region = struct.pack("IIQQQ", 0, 0, PAGE_ADDRESS, mmap.PAGESIZE, address)
    fcntl.ioctl(vm, KVM_SET_USER_MEMORY_REGION, region)

    vcpu = fcntl.ioctl(vm, KVM_CREATE_VCPU, 0)
    shared = mmap.mmap(vcpu, fcntl.ioctl(kvm, KVM_GET_VCPU_MMAP_SIZE, 0))
    fcntl.ioctl(vcpu, KVM_RUN, 0)
    (exit_reason,) = struct.unpack_from("I", shared, 8)
    if (exit_reason, page[0]) != (KVM_EXIT_HLT, 42):
        raise SystemExit(f"KVM did not run a trivial guest: it stopped for reason {exit_reason}.")


def main() -> None:
    """Load the KVM module and run the test guest."""
    module = find_module(Path("/proc/cpuinfo").read_text())
    try:
        if subprocess.run(["modprobe", module]).returncode != 0:
            raise OSError(f"the kernel module {module} cannot be loaded")
        run_guest()
    except OSError as error:
        raise SystemExit(f"KVM does not work: {error}.") from error
    print(f"KVM works, with {module}.")


if __name__ == "__main__":
    main()
