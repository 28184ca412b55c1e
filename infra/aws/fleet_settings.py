"""The control plane's settings for the fleet: host groups, pools and the scaling policy."""

import json
from collections.abc import Mapping

import pulumi

from fireyard.control.cloud.provider import GroupSettings
from infra.aws.hosts import plan_memory
from infra.aws.preflight import Account
from infra.config.schema import StackConfig


def fleet_settings(
    config: StackConfig, account: Account, scaling_groups: Mapping[str, pulumi.Output[str]]
) -> dict[str, pulumi.Input[str]]:
    """Return the fleet's settings as environment variables for the control plane."""
    policy = config.autoscaling.model_dump(mode="json", exclude_unset=True)
    settings: dict[str, pulumi.Input[str]] = {
        f"FIREYARD_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in policy.items()
    }
    settings["FIREYARD_HOST_GROUPS"] = pulumi.Output.all(**scaling_groups).apply(
        lambda names: _host_groups(config, account, names)
    )
    if pools := config.pools_json:
        settings["FIREYARD_POOLS"] = pools
    return settings


def _host_groups(config: StackConfig, account: Account, scaling_groups: Mapping[str, str]) -> str:
    groups = []
    # Pulumi does not keep the order of a map, so names break ties.
    for name, group in sorted(config.host_groups.items(), key=lambda it: (-it[1].priority, it[0])):
        planned_mib = plan_memory(account.instance_specs[group.instance_type]).guests_mib
        real_mib = config.tuning.get("hostMemoryMib", planned_mib)
        settings = GroupSettings(
            name=name,
            scaling_group=scaling_groups[name],
            min_size=group.min_size,
            max_size=group.max_size,
            host_mib=int(real_mib * config.memory_overcommit),
        )
        groups.append(settings.model_dump())
    return json.dumps(groups)
