"""The simulator's instance types agree with the stack and the manual."""

import re

import pytest

from fireyard.simulation.host_types import DEFAULT_MAX_SANDBOXES, HOST_TYPES
from fireyard.worker.settings import WorkerTuning
from harness.platform import REPOSITORY
from infra.aws.account import InstanceSpec
from infra.aws.hosts import plan_memory


@pytest.mark.parametrize(
    ("name", "vcpus", "gib"), [("m6id.metal", 128, 512), ("m8id.2xlarge", 8, 32)]
)
def test_an_instance_type_is_as_the_stack_plans_it_and_the_manual_prices_it(name, vcpus, gib):
    machine = InstanceSpec(name, vcpus, gib * 1024, True, True, True, True, ())
    page = (REPOSITORY / "docs/reference/aws.md").read_text()
    price = float(re.search(rf"{name} \$([\d.]+)/h", page)[1])

    assert HOST_TYPES[name] == (plan_memory(machine).guests_mib, price)
    assert WorkerTuning.model_fields["max_sandboxes"].default == DEFAULT_MAX_SANDBOXES
