"""What both drivers must do. FIREYARD_TEST_VMM chooses which one this run holds to it."""

import asyncio
import json
import os
import signal
import subprocess
import time
import warnings
from pathlib import Path

import aiohttp
import pytest

from fireyard import ConflictError, GuestError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.model.volumes import Drive
from fireyard.packs.changes import NEW, find_changes
from fireyard.system.ext4 import make_ext4
from fireyard.system.extents import extents_of, unshared_ranges
from fireyard.system.files import sha256_of
from fireyard.system.programs import run
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.network import listeners_in, namespace_of
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.pages import disk_traffic_bytes, released_bytes, written_bytes
from fireyard.worker.vmm.vm import MEMORY_FILE, ROOT_DISK_FILE, VmmError
from harness.agent import SIZE, RunningVm
from harness.platform import VMM, is_alive
from harness.waiting import eventually, until


async def test_memory_disk_and_processes_survive_two_generations_of_snapshots(base, restore):
    guest = await restore(base)
    pid = await guest.sh("sleep 9999 >/dev/null & echo $!")
    for generation in ("one", "two"):
        await guest.sh(
            f"echo {generation} >>/dev/shm/memory; echo {generation} >>/root/disk;"
            f"head -c 2M /dev/urandom >/dev/shm/{generation}; cp /dev/shm/{generation} /root;"
            "sync; echo 3 >/proc/sys/vm/drop_caches"
        )
        hashes = await guest.sh("md5sum /dev/shm/* /root/*")
        snapshot = await guest.snapshot()
        await guest.sh("echo late | tee -a /dev/shm/memory /root/disk; sync")
        await guest.machines.destroy(guest.vm.id)

        guest = await restore(snapshot)

        assert await guest.sh("md5sum /dev/shm/* /root/*") == hashes
        assert await guest.sh(f"cat /proc/{pid}/comm") == "sleep"
    assert (await guest.sh("cat /dev/shm/memory /root/disk")).split() == ["one", "two"] * 2


async def test_a_second_snapshot_of_one_vm_keeps_the_changes_of_the_first(base, restore):
    guest = await restore(base)
    await guest.sh("echo early >/dev/shm/a")
    first = await guest.snapshot()
    await guest.sh("echo late >/dev/shm/b")
    second = await guest.snapshot()

    assert await (await restore(second)).sh("cat /dev/shm/*") == "early\nlate"
    assert await (await restore(first)).sh("cat /dev/shm/*") == "early"


async def test_a_snapshot_after_one_that_failed_lacks_nothing(base, restore):
    guest = await restore(base)
    await guest.sh("echo early >/dev/shm/a")
    await guest.snapshot()
    await guest.sh("echo late >/dev/shm/b")
    obstacle = guest.vm.jail / jail.SAVED_STATE_FILE
    obstacle.unlink()
    obstacle.mkdir()
    with pytest.raises(VmmError):
        await guest.snapshot()
    obstacle.rmdir()

    assert await (await restore(await guest.snapshot())).sh("cat /dev/shm/*") == "early\nlate"


async def test_a_volume_is_attached_to_a_running_vm_and_goes_into_its_snapshots(
    base, restore, machines
):
    guest = await restore(base)
    blank = guest.vm.folder / "blank"
    blank.touch()
    make_ext4(None, blank, 64)
    drives.load(guest.vm, 0, "first", blank)

    drive = Drive(path="/data", size_mib=64, read_only=False, version=None)
    await machines.mount(guest.vm, guest.channel, 0, drive, "root")
    await guest.sh("echo kept >/data/file; sync; echo 3 >/proc/sys/vm/drop_caches")
    snapshot = await guest.snapshot()

    assert await (await restore(snapshot)).sh("cat /data/file") == "kept"
    assert drives.versions_in(snapshot) not in ([], ["first"])


async def test_clones_share_one_memory_file_and_nothing_else(base, restore):
    before = sha256_of(base / "memory")
    first, second = await restore(base), await restore(base)
    await first.sh("echo mine >/root/note; echo mine >/dev/shm/note; sync")

    assert await second.sh("ls /root /dev/shm | grep -c note || true") == "0"
    identity = "uname -n; cat /etc/machine-id /proc/sys/kernel/random/{uuid,boot_id}"
    ours, theirs = (await first.sh(identity)).split(), (await second.sh(identity)).split()
    assert ours[0] == first.vm.id
    assert len({*ours, *theirs}) == 8
    for guest in (first, second):
        mapped = Path(f"/proc/{guest.vmm.pid}/maps").read_text().splitlines()
        inodes = {int(line.split()[4]) for line in mapped if line.endswith("/memory")}
        assert inodes == {(base / "memory").stat().st_ino}
    assert sha256_of(base / "memory") == before


async def test_a_restored_guest_has_the_hosts_time_and_the_size_that_was_asked(base, restore):
    snapshot = await (await restore(base)).snapshot()
    guest = await restore(snapshot)
    await guest.sh("date -s 2001-01-01")
    snapshot = await guest.snapshot()

    before = time.time()
    guest = await restore(snapshot)
    assert before <= float(await guest.sh("date +%s.%N")) <= time.time() + 1
    assert 1900 < int(await guest.sh("df -m --output=size / | tail -1")) <= 2048
    assert 200_000 < int(await guest.sh("awk '/MemTotal/ {print $2}' /proc/meminfo")) < 262_144
    assert await guest.sh("cd /sys/block; echo vd*") == "vda vdb vdc vdd vde vdf"
    drivers = await guest.sh("readlink /sys/bus/virtio/devices/*/driver")
    assert {"virtio_net", "virtio_rng", "virtio_balloon"} <= {Path(d).name for d in drivers.split()}


async def test_a_paused_vm_answers_only_once_it_is_resumed(base, restore, machines):
    guest = await restore(base)
    await machines.driver.pause(guest.vm)
    answer = asyncio.ensure_future(guest.sh("echo awake"))

    done, _ = await asyncio.wait([answer], timeout=2)
    assert not done
    await machines.driver.resume(guest.vm)
    assert await answer == "awake"


async def test_a_reader_gets_each_line_once_through_snapshots_and_dropped_channels(base, restore):
    guest = await restore(base)
    command = await guest.start("seq 300000")
    received, interruptions = b"", 0
    async for part in guest.output(command):
        received += part
        interruptions += 1
        if interruptions in (1, 3):
            await guest.snapshot()
        elif interruptions < 12:
            asyncio.get_running_loop().call_later(0.01, guest.channel.reconnect)

    assert interruptions > 3
    assert received.split() == [b"%d" % number for number in range(1, 300_001)]


async def test_a_new_driver_adopts_a_vm_even_if_it_was_left_paused(base, restore, worker_settings):
    guest = await restore(base)
    await guest.sh("echo kept >/dev/shm/note")
    await guest.machines.driver.pause(guest.vm)
    guest.channel.close("The first worker is gone.")

    successor = Machines(load_driver(worker_settings), worker_settings)
    vm = successor.locate(guest.vm.id, guest.vm.size, guest.vm.uid)
    await successor.set_paused(vm, is_paused=False)
    adopted = RunningVm(successor, vm, successor.open_channel(vm))
    try:
        assert await adopted.sh("cat /dev/shm/note") == "kept"
    finally:
        adopted.channel.close("The test is over.")


async def test_a_vmm_is_jailed(base, restore):
    guest, neighbour = await restore(base), await restore(base)
    process = Path(f"/proc/{guest.vmm.pid}")
    # Only Firecracker's musl builds, which its releases are, contain its seccomp filter.
    lacks_filter = VMM == "firecracker" and b"GLIBC_TUNABLES" in (process / "exe").read_bytes()
    if lacks_filter:
        warnings.warn("SECCOMP WAS NOT TESTED: this Firecracker is a glibc build.", stacklevel=1)

    for thread in (process / "task").iterdir():
        status = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
        assert status["Uid"].split() == status["Gid"].split() == [str(guest.vm.uid)] * 4
        assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
        assert int(status["Seccomp"]) == 2 or lacks_filter
    assert guest.vmm.uids().real not in (0, neighbour.vmm.uids().real)
    assert "--no-seccomp" not in guest.vmm.cmdline()
    assert set(guest.vmm.environ()) <= {"PWD"}
    assert os.getsid(guest.vmm.pid) != os.getsid(0)

    assert f":/{guest.vm.cgroup.name}\n" in (process / "cgroup").read_text()
    limits = {
        path.name: path.read_text().split()[0]
        for pattern in (guest.vm.cgroup.name, f"*/{guest.vm.cgroup.name}")
        for name in (
            "memory.max",
            "memory.limit_in_bytes",
            "cpu.max",
            "cpu.cfs_quota_us",
            "pids.max",
        )
        for path in Path("/sys/fs/cgroup").glob(f"{pattern}/{name}")
    }
    memory = (guest.vm.size.memory_mib + guest.machines.driver.overhead_mib(SIZE)) << 20
    assert sorted(map(int, limits.values())) == [128, 150_000, memory]

    assert (process / "root").samefile(guest.vm.jail)
    visible = {path.lstat().st_ino: path for path in (process / "root").rglob("*")}
    assert (neighbour.vm.jail / "root.ext4").stat().st_ino not in visible
    for path in neighbour.vm.jail.iterdir():
        if path.lstat().st_ino in visible:  # What clones share, neither may write.
            assert (path.stat().st_uid, path.stat().st_mode & 0o222) == (0, 0)


async def test_a_vms_network_is_its_own_and_leads_nowhere(base, restore):
    guest, neighbour = await restore(base), await restore(base)
    pids = (guest.vmm.pid, neighbour.vmm.pid, os.getpid())
    inside = ["nsenter", f"--net=/proc/{guest.vmm.pid}/ns/net"]

    assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in pids}) == 3
    links = json.loads(subprocess.check_output([*inside, "ip", "-j", "link"]))
    assert {link["ifname"] for link in links if "UP" in link["flags"]} == {"lo", "tap0"}
    routes = json.loads(subprocess.check_output([*inside, "ip", "-j", "route"]))
    assert {(route["dst"], route["dev"]) for route in routes} == {
        ("192.0.0.0/30", "tap0"),
        ("default", "lo"),
    }

    # Even a server on the host's end of the tap is out of the guest's reach.
    server = "import socket; s = socket.create_server(('', 80)); print(flush=True); input()"
    with subprocess.Popen(
        [*inside, "python3", "-c", server], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as listener:
        listener.stdout.readline()
        dial = "(: </dev/tcp/192.0.0.1/80) 2>&1 && echo reached || true"
        from_host = subprocess.check_output([*inside, "bash", "-c", dial], text=True)
        from_guest = await guest.sh(dial)
        listener.communicate(b"\n")
    assert from_host == "reached\n"
    assert "Connection refused" in from_guest


async def test_a_guests_connections_reach_the_listeners_with_their_destination(base, restore):
    guest = await restore(base)

    with listeners_in(namespace_of(guest.vm)) as (_, connections):
        await guest.sh("echo hello >/dev/tcp/203.0.113.1/443")
        with connections.accept()[0] as accepted:
            assert (accepted.getsockname(), accepted.recv(9)) == (("203.0.113.1", 443), b"hello\n")


async def test_destroying_a_vm_leaves_nothing(base, restore, machines):
    guest = await restore(base)
    vmm = guest.vmm

    await machines.destroy(guest.vm.id)

    eventually(lambda: not is_alive(vmm))
    assert not guest.vm.folder.exists()
    assert not any(path.exists() for path in guest.vm.cgroup.member_files)


async def test_a_guests_panic_ends_its_calls_with_a_reason(base, restore):
    guest = await restore(base)

    with pytest.raises(ConflictError, match="kernel panicked"):
        await guest.sh("echo c >/proc/sysrq-trigger")


async def test_a_damaged_snapshot_is_an_error_and_never_a_cold_boot(base, restore):
    snapshot = await (await restore(base)).snapshot()
    (snapshot / "state").write_bytes(b"not a snapshot")

    with pytest.raises(VmmError, match=r"(?i)snapshot|migration"):
        await restore(snapshot)


async def test_a_vmm_that_stops_working_is_not_waited_for(base, restore, worker_settings):
    guest = await restore(base)
    impatient = load_driver(worker_settings.model_copy(update={"save_stall_seconds": 0.5}))
    guest.vmm.send_signal(signal.SIGSTOP)

    with pytest.raises(VmmError, match="neither answered nor wrote"):
        await impatient.pause(guest.vm)


async def test_a_write_that_the_disk_lost_fails_the_flush(base, restore, machines):
    guest = await restore(base)
    blank = guest.vm.folder / "blank"
    blank.touch()
    make_ext4(None, blank, 64, "-O", "^has_journal")
    drives.load(guest.vm, 0, "first", blank)
    drive = Drive(path="/my data", size_mib=64, read_only=False, version=None)
    await machines.mount(guest.vm, guest.channel, 0, drive, "root")
    await guest.sh("cd '/my data'; head -c 1M /dev/zero >first; sync")

    os.truncate(guest.vm.jail / "volume0", 6 << 20)
    await machines.driver.announce_size(guest.vm, "volume0")
    await guest.sh("head -c 8M /dev/zero >'/my data/second'")

    with pytest.raises(GuestError, match="writes were lost on /my data"):
        await guest.channel.call(MachineFlush())


@pytest.mark.slow
async def test_a_large_vm_is_saved_whole_and_its_disk_grows_without_being_written(boot, restore):
    # Memory beyond 3 GiB lies above the hole that x86 keeps for devices, and is used first.
    size = SIZE.model_copy(update={"memory_mib": 4096, "disk_mib": 65_536})
    large = await boot(size=size)
    guest = await restore(large, size)
    written = await guest.sh("head -c 8M /dev/urandom | tee /dev/shm/data | md5sum")

    clone = await restore(await guest.snapshot(), size)

    assert await clone.sh("md5sum </dev/shm/data") == written
    assert int(await clone.sh("df -m --output=size / | tail -1")) > 64_000
    assert "noinit_itable" in await clone.sh("cat /proc/fs/ext4/vda/options")
    # The file's size would not show this under QEMU, which turns zeroing into holes.
    groups = run("dumpe2fs", large / ROOT_DISK_FILE).decode()
    assert groups.count("ITABLE_ZEROED") < 32 < groups.count("INODE_UNINIT")


async def test_a_snapshot_writes_no_more_than_was_estimated(base, restore, machines):
    guest = await restore(base)
    await guest.sh("yes | head -c 80M >/dev/shm/big")
    peak = written_bytes(guest.vmm.pid)
    await guest.sh("rm /dev/shm/big")
    if VMM == "firecracker":  # Only Firecracker takes back the memory that a guest frees.
        await until(lambda: written_bytes(guest.vmm.pid) < peak - (32 << 20))
    await machines.driver.pause(guest.vm)
    estimate = written_bytes(guest.vmm.pid) + released_bytes(guest.vm)

    writer = guest.vmm.pid if VMM == "firecracker" else os.getpid()
    before = disk_traffic_bytes(writer)
    await machines.snapshot(guest.vm, None, guest.vm.folder / "snapshot")

    assert 80 << 20 < disk_traffic_bytes(writer) - before < estimate + (4 << 20)


def changed_bytes(new, old, name):
    with (new / name).open("rb") as file, (old / name).open("rb") as parent:
        changes = find_changes(file.fileno(), parent.fileno())
        unshared = unshared_ranges(extents_of(file.fileno()), extents_of(parent.fileno()))
        with_data = sum(end - start for start, end, part, _ in changes if part == NEW)
        return with_data, sum(end - start for start, end in unshared)


async def test_a_snapshot_shares_with_the_last_and_drops_what_was_deleted(base, restore):
    guest = await restore(base)
    await guest.sh("yes | head -c 64M >/dev/shm/big; yes | head -c 20M >/root/big; sync")
    peak, first = written_bytes(guest.vmm.pid), await guest.snapshot()
    second = await guest.snapshot()
    await guest.sh("rm /dev/shm/big /root/big")
    await guest.channel.call(MachineFlush())
    if VMM == "firecracker":
        await until(lambda: written_bytes(guest.vmm.pid) < peak - (48 << 20))
    third = await guest.snapshot()

    assert changed_bytes(second, first, MEMORY_FILE)[1] < 16 << 20
    assert changed_bytes(first, base, ROOT_DISK_FILE)[0] > 20 << 20
    if await guest.sh("cat /sys/block/vda/queue/discard_max_bytes") != "0":
        assert changed_bytes(third, base, ROOT_DISK_FILE)[0] < 2 << 20
    else:
        assert VMM == "firecracker"
        warnings.warn("This Firecracker cannot discard, so trimming is untested.", stacklevel=1)
    if VMM == "firecracker":
        before, after = (changed_bytes(it, base, MEMORY_FILE)[0] for it in (first, third))
        assert after < before - (32 << 20)
    clone = await restore(third)
    assert await clone.sh("yes | head -c 64M | tee /dev/shm/big | wc -c") == str(64 << 20)


if VMM == "firecracker":

    async def test_a_fault_includes_what_firecracker_logged(base, restore, machines):
        guest = await restore(base)

        guest.vmm.send_signal(signal.SIGBUS)

        assert "intercepting signal 7" in await until(lambda: machines.find_fault(guest.vm))

    async def test_a_restored_vm_gets_its_new_hosts_rate_limits(base, restore, worker_settings):
        changes = {"vm_disk_operations_per_second": 7000, "vm_network_mib_per_second": 3}
        machines = Machines(
            load_driver(worker_settings.model_copy(update=changes)), worker_settings
        )
        vm = machines.locate("limited", SIZE, worker_settings.first_uid + 100)
        try:
            (await machines.restore(vm, base, as_new_sandbox=True)).close("It is not needed.")
            with jail.socket_path(vm, "api.sock") as path:
                async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as api:
                    config = await (await api.get("http://vmm/vm/config")).json()
        finally:
            await machines.destroy(vm.id)

        buckets = [drive["rate_limiter"]["ops"] for drive in config["drives"]]
        assert [1000 * b["size"] / b["refill_time"] for b in buckets] == [7000] * 6
        assert config["network-interfaces"][0]["tx_rate_limiter"]["bandwidth"]["size"] == 3 << 20
