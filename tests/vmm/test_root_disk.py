"""A VM from the generic boot snapshot runs any other disk, and keeps that disk in its snapshots."""

import shutil

from fireyard.model.hosts import StartVmRequest
from fireyard.system.ext4 import make_ext4
from fireyard.worker.boot.root_disk import replace_root
from harness.agent import AUTHORITY, SIZE


def busybox_disk(folder, disk, name):
    (folder / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", folder / "bin")
    for applet in ("sh", "cat", "ls", "df", "hostname"):
        (folder / "bin" / applet).symlink_to("busybox")
    (folder / "name").write_text(name)
    make_ext4(folder, disk, 64)
    return disk


async def test_clones_of_one_boot_run_different_disks(
    base, restore, machines, template, worker_settings, tmp_path
):
    guests = {}
    for name, disk_mib in (("smaller", 512), ("larger", 3072)):
        disk = busybox_disk(tmp_path / name, worker_settings.worker_dir / f"{name}.ext4", name)
        version = {"disk_sha256": name, "user": "root", "filesystem_mib": 64}
        request = StartVmRequest.model_construct(
            release=template.release.model_copy(update=version),
            size=SIZE.model_copy(update={"disk_mib": disk_mib}),
        )
        guest = guests[name] = await restore(base)
        assert await guest.sh("ls /usr/bin/apt-get")  # The old disk is now in the page cache.

        await replace_root(machines, guest.vm, guest.channel, request, disk, AUTHORITY)

        size_mib = int((await guest.sh("df -Pm /")).splitlines()[1].split()[1])
        assert 0.9 * disk_mib < size_mib <= disk_mib
        await guest.sh(f"! ls /usr/bin/apt-get && echo ' by {name}' >/note")

    for name, guest in guests.items():
        assert await guest.sh("cat /name /note") == f"{name} by {name}"
    clone = await restore(await guests["larger"].snapshot())
    assert await clone.sh("cat /name /note") == "larger by larger"
