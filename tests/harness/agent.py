"""Driving a VM through its driver and channel alone, with no control plane."""

from dataclasses import dataclass

from fireyard.model.guest_protocol.commands import CommandRead, CommandStart
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import MachineSize
from fireyard.serving.certificates import Issuer, new_private_key
from harness.platform import vmm_among
from harness.waiting import PATIENCE_SECONDS

AUTHORITY = Issuer.new_root("Contract", new_private_key()).certificate
SIZE = MachineSize(vcpus=1, memory_mib=256, disk_mib=2048)

_LIMITS = {
    "retained_output_bytes": 1 << 20,
    "running_commands": 16,
    "finished_commands": 16,
    "finished_output_bytes": 1 << 22,
}


@dataclass
class RunningVm:
    machines: object
    vm: object
    channel: object

    @property
    def vmm(self):
        return vmm_among(self.vm.cgroup.pids())

    async def start(self, text):
        command_id = new_id()
        await self.channel.call(
            CommandStart(
                command_id=command_id,
                fingerprint="",
                program=text,
                user="root",
                cwd=None,
                env={},
                timeout=None,
                stdin="none",
                pty=None,
                limits=_LIMITS,
                stream=command_id,
                lease_seconds=PATIENCE_SECONDS,
            )
        )
        return command_id

    async def output(self, command_id):
        offset = 0
        while True:
            reply = await self.channel.call(
                CommandRead(
                    command_id=command_id,
                    stream=command_id,
                    lease_seconds=PATIENCE_SECONDS,
                    offset=offset,
                    wait=5,
                )
            )
            assert reply.offset == offset, "output was dropped"
            offset += len(reply.data)
            yield reply.data
            if ending := reply.exit:
                assert ending.exit_code == 0, reply.data
                return

    async def sh(self, text):
        parts = [part async for part in self.output(await self.start(text))]
        return b"".join(parts).decode().strip()

    async def snapshot(self):
        folder = self.vm.folder.parents[2] / "snapshots" / new_id()
        await self.machines.freeze_processes(self.channel)
        await self.machines.snapshot(self.vm, self.channel, folder)
        return folder
