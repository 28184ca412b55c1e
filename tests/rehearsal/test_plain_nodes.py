"""The Kubernetes stack on plain nodes, from `up` to `destroy`. The tests run in order."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fireyard import Client, Sandbox
from harness.emulated_host import require_firecracker
from harness.waiting import eventually
from rehearsal.cluster import is_ready
from rehearsal.plain_cluster import DEVICE, plain_cluster
from rehearsal.stage import TIMEOUT_SECONDS, say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

COUNT = "n=0; until [ -e stop ]; do n=$((n+1)); echo $n; sleep 2; done"
TRACES = """{ grep -i fireyard /proc/mounts; losetup --list --noheadings; pgrep -a firecracker
    find /var/lib /run /opt /etc /sys/fs/cgroup -maxdepth 1 -iname '*fire*'; } || true"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain-nodes")
    with plain_cluster(folder, require_firecracker()) as stage:
        yield stage
        say(f"The logs of every program, node and pod are in {folder}.")


@pytest.fixture
def client(stage):
    (pod,) = eventually(lambda: [*filter(is_ready, stage.pods_of("control"))], TIMEOUT_SECONDS)
    url = f"http://{pod['status']['podIP']}:7720"
    return Client(url, stage.outputs["apiKey"], retry_seconds=TIMEOUT_SECONDS)


def set_up_message(stage, node, expected):
    """Wait for the node's set-up to fail with the expected text, and return its whole message."""

    def message():
        for pod in stage.pods_of("node"):
            for status in pod["status"].get("containerStatuses", []):
                ended = status["state"].get("terminated") or status["lastState"].get("terminated")
                if pod["spec"]["nodeName"] == node.name and ended:
                    return ended.get("message", "")
        return ""

    eventually(lambda: expected in message(), TIMEOUT_SECONDS, message)
    return message()


def retry_set_up(stage):
    """Kubelet would retry by itself, after a backoff."""
    selector = "app.kubernetes.io/name=node,fireyard/host-group=device"
    stage.kubectl("--namespace=fireyard-hosts", "delete", "pod", f"--selector={selector}")


def test_a_cluster_that_is_not_prepared_is_refused_before_anything_is_made(stage):
    say("Booting two plain nodes.")
    nodes = stage.file_node, stage.device_node
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda node: (node.boot(), stage.join(node)), nodes))
    eventually(lambda: len(stage.ready_nodes()) == 2, TIMEOUT_SECONDS)

    refusal = stage.project.run("up", check=False)

    assert "kubectl label node NODE fireyard/host-group=" in refusal
    assert "needs a StorageClass" in refusal
    assert "fireyard" not in stage.kubectl("get", "namespaces")
    assert [node.run(TRACES) for node in nodes] == ["", ""]


def test_up_names_what_a_node_lacks_and_then_ends_with_a_smoke_test(stage):
    stage.add_storage_class()
    node = stage.device_node
    stage.kubectl("label", "node", stage.file_node.name, "fireyard/host-group=main")
    stage.kubectl("label", "node", node.name, "fireyard/host-group=device")
    modules = node.run("rmmod kvm_amd || true; modinfo --filename kvm_amd nft_tproxy").split()
    node.run("; ".join(f"mv {module} {module}.away" for module in modules))
    precious = node.run(f"head -c 64M {DEVICE} | md5sum")

    say("pulumi up, with one node that lacks KVM and a module.")
    with ThreadPoolExecutor() as threads:
        deploying = threads.submit(stage.project.run, "up", "emulated")
        try:
            message = set_up_message(stage, node, "cannot run sandboxes")
            say(message)
        finally:
            node.run("; ".join(f"mv {module}.away {module}" for module in modules))
        assert "KVM" in message
        assert "nft_tproxy" in message
        retry_set_up(stage)
        say(set_up_message(stage, node, "holds other data (ext4 labelled precious)"))
        assert node.run(f"head -c 64M {DEVICE} | md5sum") == precious
        node.run(f"dd if=/dev/zero of={DEVICE} bs=1M count=64 conv=fsync")
        retry_set_up(stage)
        report = deploying.result()

    stage.outputs = report["outputs"]
    logs = "cut -d ' ' -f 4- /var/log/pods/*_smoke-*/smoke/*.log 2>/dev/null || true"
    log = stage.file_node.run(logs) + node.run(logs)
    say(f"The smoke Job said:\n{log}")
    assert "FAILED" not in log, "it should pass at its first try"
    assert "from a pool" in log
    assert "under firecracker" in log
    assert f"Node {node.name} cannot run sandboxes" in "".join(report["messages"])
    sources = [
        it.run("findmnt -no SOURCE /var/lib/fireyard-node/disk") for it in (stage.file_node, node)
    ]
    assert sources == ["/dev/loop0", DEVICE]


def test_a_second_up_changes_nothing(stage):
    report = stage.project.run("up", "emulated")

    assert (report["steps"], report["outputs"]) == ([], stage.outputs)


def test_kubectl_drain_moves_a_running_sandbox(stage, client):
    source, target = stage.device_node.name, stage.file_node.name
    client.fleet.cordon(target)
    box = Sandbox.create(client=client)
    counter = box.start(COUNT)
    client.fleet.uncordon(target)
    assert (box.info.host, box.info.vmm) == (source, "firecracker")
    eventually(lambda: len([*filter(is_ready, stage.pods_of("drain-guard"))]) == 2, TIMEOUT_SECONDS)
    stage.box_id, stage.command_id = box.id, counter.id

    say("Replacing the set-up's pod, which must leave the VM alone.")
    retry_set_up(stage)
    assert box.run("echo alive").stdout == "alive\n"

    say("kubectl drain")
    stage.kubectl("drain", source, "--ignore-daemonsets", f"--timeout={TIMEOUT_SECONDS}s")
    stage.device_node.keep_logs()
    stage.device_node.shut_down()


def test_the_sandbox_outlives_the_drained_nodes_reboot(stage, client):
    box = Sandbox.connect(stage.box_id, client=client)
    assert (box.info.host, box.info.state) == (stage.file_node.name, "running")
    box.run("touch stop")
    result = box.command(stage.command_id).wait()
    numbers = result.stdout.split()
    say(f"It counted to {len(numbers)}.")
    assert (result.exit_code, numbers) == (0, [str(n + 1) for n in range(len(numbers))])

    stage.device_node.boot()
    stage.kubectl("uncordon", stage.device_node.name)

    def hosts():
        return [(host.is_ready, host.status) for host in client.list_hosts()]

    eventually(lambda: hosts() == [(True, "in_service")] * 2, TIMEOUT_SECONDS, hosts)


def test_destroy_leaves_the_nodes_clean(stage):
    nodes = stage.file_node, stage.device_node
    assert "firecracker" in stage.file_node.run(TRACES)
    # The set-up pod does the cleaning, and the rebooted node's pod may not have started yet.
    eventually(lambda: "btrfs" in stage.device_node.run(TRACES), TIMEOUT_SECONDS)
    for node in nodes:
        node.keep_logs()

    say("pulumi destroy")
    stage.project.run("destroy", "emulated")

    assert [node.run(TRACES) for node in nodes] == ["", ""]
    assert stage.device_node.run(f"wipefs {DEVICE}") == ""
    assert "fireyard" not in stage.kubectl("get", "namespaces,clusterroles,clusterrolebindings")
