"""The AWS stack, from first boot to reboot. Each test carries on from the one before."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from fireyard import Client, Sandbox
from harness.emulated_host import require_firecracker
from harness.waiting import eventually
from rehearsal.cluster import is_ready
from rehearsal.stage import SMOKE_HOST, TIMEOUT_SECONDS, say, set_stage

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

COUNT = "n=0; until [ -e stop ]; do n=$((n+1)); echo $n; sleep 2; done"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    with set_stage(folder, require_firecracker()) as stage:
        stage.foreign_disk = digest_of(stage.host.folder / "foreign.img")
        yield stage
        say(f"The logs of every program, node and pod are in {folder}.")


@pytest.fixture(scope="module")
def client(stage):
    """It reaches control through its Service."""
    key = stage.outputs["apiKey"]
    (service,) = stage.list("services", fieldSelector="metadata.name=control")
    (port,) = [it["nodePort"] for it in service["spec"]["ports"] if it["name"] == "http"]
    return Client(f"http://{stage.control_node.address}:{port}", key, retry_seconds=TIMEOUT_SECONDS)


def digest_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def ready_pods(stage, program):
    return {pod["metadata"]["name"] for pod in stage.pods_of(program) if is_ready(pod)}


def test_without_kvm_a_host_does_not_join(stage):
    say("Booting a control node, and the host on a CPU with no virtualisation.")
    with ThreadPoolExecutor() as threads:
        booting = threads.submit(stage.control_node.boot)
        stage.host.boot(has_kvm=False)
        booting.result()
        list(threads.map(stage.join, (stage.control_node, stage.host)))

    eventually(lambda: stage.ready_nodes(), TIMEOUT_SECONDS)
    assert [node["metadata"]["name"] for node in stage.list("nodes")] == [stage.control_node.name]
    assert "neither vmx nor svm" in stage.host.run("journalctl -u fireyard-kvm")
    assert stage.host.run("systemctl is-active kubelet || true") == "inactive"


def test_the_units_make_the_volume_from_the_blank_disks(stage):
    shown = stage.host.run("btrfs filesystem show /var/lib/fireyard; stat -fc %T /sys/fs/cgroup")

    assert "Total devices 2 " in shown
    assert shown.endswith("cgroup2fs")
    stage.host.run("echo first boot >/var/lib/fireyard/note")


def test_pulumi_up_ends_with_a_smoke_test_on_firecracker(stage):
    def reboot_with_kvm():
        stage.host.shut_down()
        stage.host.boot()
        say("The host has booted with KVM.")

    say("pulumi up")
    with ThreadPoolExecutor() as threads:
        rebooting = threads.submit(reboot_with_kvm)
        stage.outputs = stage.project.run("up")["outputs"]
        rebooting.result()

    log = stage.control_node.run("cut -d ' ' -f 4- /var/log/pods/*_smoke-*/smoke/*.log")
    say(f"The smoke Job said:\n{log}")
    assert "FAILED" not in log, "it should pass at its first try"
    assert f"from a pool, on host {stage.host.name} under firecracker" in log
    assert [job["status"].get("succeeded") for job in stage.list("jobs")] == [1, 1]
    assert stage.ready_nodes() == {stage.control_node.name, stage.host.name}
    counts = [len(ready_pods(stage, program)) for program in ("control", "worker", "gateway")]
    assert counts == [2, 1, 1]
    for pod in stage.list("pods"):
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0, pod["metadata"]["name"]
    arrived = [it for it in stage.internet.web.requests if it.host == SMOKE_HOST]
    assert [len(it.headers.get("x-fireyard-smoke", "")) for it in arrived] == [0, 32]
    assert len(arrived) == len(stage.internet.web.requests)


def test_control_knows_the_hosts_instance_and_its_vms_are_jailed(stage, client):
    status = eventually(
        lambda: (it := client.fleet.status()).hosts[0].instance_id and it, TIMEOUT_SECONDS
    )

    assert (status.hosts[0].instance_id, status.alerts) == (stage.instance_id, {})
    with Sandbox.create(client=client) as box:
        facts = stage.host.run(
            f"""for pid in $(cat /sys/fs/cgroup/fireyard/{box.id}/cgroup.procs); do
                if grep -qx firecracker /proc/$pid/comm; then
                    grep -E '^(Uid|CapEff)' /proc/$pid/status; ls /proc/$pid/root/
                fi
            done"""
        ).split()
    assert int(facts[1]) > 65_535
    assert "0" * 16 in facts
    assert "root.ext4" in facts
    assert "usr" not in facts


def test_memory_that_a_guest_frees_goes_back_to_the_host(stage, client):
    with Sandbox.create(client=client) as box:

        def held_mib():
            statuses = f"sed 's,.*,/proc/&/status,' /sys/fs/cgroup/fireyard/{box.id}/cgroup.procs"
            return int(stage.host.run(f"grep -h RssAnon $({statuses})").split()[1]) // 1024

        box.run("head -c 128M /dev/zero >/dev/shm/held; echo kept >/dev/shm/note")
        peak = held_mib()
        box.run("rm /dev/shm/held")

        assert peak > 128
        eventually(lambda: held_mib() < peak - 64, 300, held_mib)
        say(f"Its VMM held {peak} MiB, and now holds {held_mib()}.")
        box.suspend()
        assert box.run("cat /dev/shm/note").stdout == "kept\n"


def test_a_counter_outlives_its_workers_pod_and_a_roll_of_every_program(stage, client):
    box = Sandbox.create(client=client, network={"allow": [SMOKE_HOST]})
    counter = box.start(COUNT)
    processes = f"cat /sys/fs/cgroup/fireyard/{box.id}/cgroup.procs"
    vmm = stage.host.run(processes)

    say("Deleting the worker's pod.")
    (worker,) = stage.pods_of("worker")
    path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**worker["metadata"])
    stage.kubernetes.api.delete(path).raise_for_status()
    eventually(lambda: ready_pods(stage, "worker") - {worker["metadata"]["name"]}, TIMEOUT_SECONDS)
    assert box.run("echo back").stdout == "back\n"

    say("pulumi up, with a change that rolls control, the worker and the gateway.")
    programs = {"control": 2, "worker": 1, "gateway": 1}
    before = {program: ready_pods(stage, program) for program in programs}

    def count_new_pods():
        return {name: len(ready_pods(stage, name) - before[name]) for name in programs}

    changes = {"reattachSeconds": 11, "maxSandboxes": 500, "egressConnections": 200}
    stage.project.edit_settings(lambda config: config["fireyard:tuning"].update(changes))
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(counter.wait)
        try:
            stage.project.run("up")
            eventually(lambda: count_new_pods() == programs, TIMEOUT_SECONDS, count_new_pods)
            assert box.run(f"curl -sS https://{SMOKE_HOST}/").stdout == "hello\n"
        finally:
            box.run("touch stop")

    numbers = reading.result().stdout.split()
    say(f"It counted to {len(numbers)}.")
    assert numbers == [str(number + 1) for number in range(len(numbers))]
    assert (reading.result().exit_code, stage.host.run(processes)) == (0, vmm)
    assert stage.project.run("preview", "expect-no-changes")["steps"] == []
    box.delete()


def test_a_reboot_keeps_the_volume_and_the_foreign_disk_is_as_it_was(stage, client):
    box = Sandbox.create(client=client)
    box.run("echo kept >/dev/shm/note")
    box.suspend()

    say("Rebooting the host.")
    stage.host.keep_logs()
    stage.host.shut_down()
    stage.host.boot()

    assert stage.host.run("cat /var/lib/fireyard/note") == "first boot"
    assert box.run("cat /dev/shm/note").stdout == "kept\n"
    assert digest_of(stage.host.folder / "foreign.img") == stage.foreign_disk
