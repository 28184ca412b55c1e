"""The Pulumi program: read the stack's settings, deploy to their target, and export the outputs."""

from collections.abc import Mapping

import pulumi
from pulumi.runtime import config as runtime_config

from infra.component import Scope
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import read_config
from infra.k8s.platform import Platform
from infra.k8s.preflight import ClusterAccess, inspect_cluster


def deploy() -> None:
    """Validate the settings and the account or cluster, then declare every resource."""
    # pulumi.Config cannot list its keys, so it would not reveal a misspelt key.
    config = read_config(runtime_config.get_config_env() | runtime_config.CONFIG.get())
    outputs: Mapping[str, object]
    if isinstance(config, KubernetesConfig):
        cluster = inspect_cluster(config, ClusterAccess.of_stack())
        outputs = Platform(Scope(), config, cluster).outputs
    else:
        from infra.aws.stack import deploy_on_aws  # A Kubernetes stack loads nothing of AWS.

        outputs = deploy_on_aws(Scope(), config)
    for name, value in outputs.items():
        pulumi.export(name, value)
