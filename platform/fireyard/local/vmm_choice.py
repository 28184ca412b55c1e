"""The choice between Firecracker and QEMU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fireyard.model.sandboxes import VmmName
from fireyard.system.programs import HostError

_NO_FALLBACK = (
    "A platform that serves other machines does not fall back to QEMU, which is not a security "
    "boundary. To use QEMU anyway, set --vmm (FIREYARD_VMM) to qemu."
)


@dataclass(frozen=True)
class VmmChoice:
    """The chosen VMM, with the reason if `auto` fell back to QEMU."""

    vmm: VmmName
    firecracker_dir: Path | None = None
    why_not_firecracker: str | None = None


def choose_vmm(
    requested: VmmName | None,
    find_kvm_problem: Callable[[], str | None],
    get_firecracker: Callable[[], Path],
    boot_once: Callable[[Path], None],
    may_fall_back: bool = True,
) -> VmmChoice:
    """Return the requested VMM. For None (`auto`), use Firecracker only if a test VM boots.

    Without `may_fall_back`, `auto` fails instead of choosing QEMU.
    `get_firecracker` and `boot_once` raise HostError when they fail.
    """
    if requested == "qemu":
        return VmmChoice("qemu")
    try:
        if problem := find_kvm_problem():
            raise HostError(problem)
        firecracker_dir = get_firecracker()
        if requested is None:
            boot_once(firecracker_dir)
    except HostError as error:
        if requested is None and may_fall_back:
            return VmmChoice("qemu", why_not_firecracker=str(error))
        advice = "" if requested else f"\n{_NO_FALLBACK}"
        raise HostError(f"Firecracker cannot run here. {error}{advice}") from error
    return VmmChoice("firecracker", firecracker_dir)
