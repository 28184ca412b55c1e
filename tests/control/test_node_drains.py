"""What control does when Kubernetes cordons a node. The rehearsal runs a real `kubectl drain`."""

import dataclasses

import pytest

from fireyard.control.controllers.evacuation import evacuate_hosts
from fireyard.control.controllers.node_drains import follow_node_drains


class Cluster:
    def __init__(self):
        self.cordoned = {"host-1": False, "host-2": False, "has-no-worker": False}
        self.pods = {}

    async def list(self, path, labels):
        if path.endswith("/pods"):
            return [*self.pods.values()]
        assert labels == "fireyard/host-group"
        nodes = self.cordoned.items()
        return [{"metadata": {"name": name}, "spec": {"unschedulable": it}} for name, it in nodes]

    async def find(self, path):
        return {"metadata": {"uid": "1"}, "template": {"metadata": {"labels": {}}, "spec": {}}}

    async def create(self, path, pod):
        assert pod["metadata"]["name"] not in self.pods
        self.pods[pod["metadata"]["name"]] = pod | {"status": {"phase": "Running"}}

    async def delete(self, path):
        del self.pods[path.rpartition("/")[2]]

    @property
    def guarded(self):
        return sorted(pod["spec"]["nodeName"] for pod in self.pods.values())


@pytest.fixture
def cluster(control):
    cluster = Cluster()
    settings = control.settings.model_copy(update={"drain_guard_namespace": "fireyard"})
    control.services = dataclasses.replace(control.services, kubernetes=cluster, settings=settings)
    return cluster


async def status_of(control, name):
    return (await control.client.fleet.host(name)).status


async def test_the_guard_stays_until_the_sandboxes_have_moved(control, cluster):
    box = await control.create()
    await control.client.fleet.cordon("host-2")
    cluster.cordoned["host-1"] = True

    await control.reconcile(follow_node_drains, evacuate_hosts, follow_node_drains)
    assert cluster.guarded == ["host-1", "host-2"], "no host has room"

    await control.client.fleet.uncordon("host-2")
    await control.reconcile(evacuate_hosts, evacuate_hosts, follow_node_drains)
    assert ((await box.refresh()).host, box.info.state) == ("host-2", "running")
    assert cluster.guarded == ["host-2"]

    cluster.cordoned["host-1"] = False
    await control.reconcile(follow_node_drains)
    assert cluster.guarded == ["host-1", "host-2"]
    assert await status_of(control, "host-1") == "in_service"


async def test_an_empty_host_keeps_its_guard_until_it_can_get_no_sandbox(control, cluster):
    cluster.cordoned["host-1"] = True

    await control.reconcile(follow_node_drains)
    assert (await status_of(control, "host-1"), cluster.guarded) == (
        "draining",
        ["host-1", "host-2"],
    )

    await control.reconcile(follow_node_drains)
    assert cluster.guarded == ["host-2"]


async def test_an_operators_cordon_outlasts_the_nodes_drain(control, cluster):
    box = await control.create()
    await control.client.fleet.cordon("host-1")
    cluster.cordoned["host-1"] = True

    await control.reconcile(follow_node_drains, *[evacuate_hosts] * 3, follow_node_drains)
    assert ((await box.refresh()).host, cluster.guarded) == ("host-2", ["host-2"])

    cluster.cordoned["host-1"] = False
    await control.reconcile(follow_node_drains)
    assert await status_of(control, "host-1") == "cordoned"


async def test_a_guard_that_a_shutdown_ended_is_made_again(control, cluster):
    await control.reconcile(follow_node_drains)
    cluster.pods["drain-guard-host-1"]["status"]["phase"] = "Failed"

    await control.reconcile(follow_node_drains, follow_node_drains)

    assert [pod["status"]["phase"] for pod in cluster.pods.values()] == ["Running"] * 2
