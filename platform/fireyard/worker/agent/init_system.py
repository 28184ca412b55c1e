"""Starting systemd in a VM that has just booted, and waiting for its enabled services."""

from fireyard.model import limits
from fireyard.model.errors import Code, GuestError
from fireyard.model.guest_protocol.machine import MachineStartSystemd
from fireyard.model.templates import TemplateVersion
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.start_command import run_to_end

# A service that fails leaves the system `degraded`, which is still a finished boot.
_WAIT_FOR_BOOT = """case $(systemctl is-system-running --wait) in
    running | degraded) ;; *) exit 1 ;;
esac"""


async def start_systemd(channel: GuestChannel, template: TemplateVersion) -> None:
    """Make systemd process 1 if the template asks for that, and wait until the boot is complete."""
    if template.init is None:
        return
    if not (await channel.call(MachineStartSystemd())).is_installed:
        if template.init == "auto":
            return
        detail = "The image has no systemd. Install it in a step, or build with `--init none`."
        raise GuestError(Code.GUEST_ERROR, detail)
    as_root = template.model_copy(update={"user": "root", "workdir": "/", "env": None})
    exit_code, _ = await run_to_end(channel, as_root, _WAIT_FOR_BOOT, limits.READY_SECONDS)
    if exit_code:
        _, jobs = await run_to_end(channel, as_root, "systemctl list-jobs", limits.READY_SECONDS)
        detail = f"systemd did not finish booting within {limits.READY_SECONDS} seconds.\n{jobs}"
        raise GuestError(Code.GUEST_ERROR, detail)
