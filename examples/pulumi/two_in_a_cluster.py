"""A Pulumi program that runs two trials in the cluster of your kubeconfig, on different nodes."""

import pulumi

from infra.component import Scope
from infra.config.kubernetes import KubernetesConfig, NodeGroupConfig, TrialConfig
from infra.k8s.platform import Platform
from infra.k8s.preflight import ClusterAccess, inspect_cluster

images = pulumi.Config("images")

for team in ("evals", "agents"):
    # Each team's nodes have the label `TEAM/host-group=main`.
    config = KubernetesConfig(
        namespace=team,
        image=images.require("platform"),
        trial=TrialConfig(image=images.require("trial")),
        host_groups={"main": NodeGroupConfig(memory_mib=8192)},
    )
    platform = Platform(Scope(team), config, inspect_cluster(config, ClusterAccess()))
    pulumi.export(f"{team}Key", platform.outputs["apiKey"])
