"""One whole deployment: its components, how they connect, and its outputs."""

import secrets

import pulumi
from pulumi.runtime import config as runtime_config

from infra.aws.access import Access
from infra.aws.cluster import Cluster
from infra.aws.data import Data
from infra.aws.endpoint import Endpoint
from infra.aws.hosts import Hosts
from infra.aws.network import Network
from infra.aws.permissions import secrets_prefix
from infra.aws.preflight import inspect_account
from infra.aws.sessions import Sessions
from infra.aws.workloads import Workloads
from infra.config.reader import ConfigError, read_config
from infra.images.image_builder import Images
from infra.k8s.template_builds import plan_builds
from infra.monitoring.alerting import Alerting
from infra.monitoring.dashboard import Dashboard
from infra.monitoring.log_shipper import LogShipper
from infra.monitoring.metrics import Metrics


def deploy() -> None:
    """Validate the settings and the AWS account, then declare every resource of the stack."""
    try:
        # pulumi.Config cannot list its keys, so it would not reveal a misspelt key.
        config = read_config(runtime_config.get_config_env() | runtime_config.CONFIG.get())
        builds = plan_builds(config.templates)
        account = inspect_account(config)
    except ConfigError as error:
        raise pulumi.RunError(str(error)) from None

    network = Network(config.network, account, config.production)
    data = Data(config, network)
    images = Images(config.release, account, network, config.production)
    sessions = Sessions(config)
    cluster = Cluster(config, account, network, data.key_arn, sessions)
    hosts = Hosts(config, account, network, cluster, images.host_ami, sessions)
    endpoint = Endpoint(config.api, config.ports, account, network, cluster)
    metrics = Metrics(config.monitoring, account, network, cluster)
    access = Access(config, account, cluster, data, hosts, metrics)
    if config.monitoring.ship_logs:
        LogShipper(account, cluster, access, data.logs.name)
    if config.monitoring.grafana:
        password = data.add_secret("grafana-password", secrets.token_urlsafe())
        Dashboard(account, cluster, access, metrics, password)
        pulumi.export("grafanaPassword", pulumi.Output.secret(password))
    workloads = Workloads(
        config,
        account,
        cluster=cluster,
        access=access,
        data=data,
        image=images.container,
        endpoint=endpoint,
        scaling_groups=hosts.scaling_groups,
        builds=builds,
        smoke_test_after=[hosts, endpoint],
    )
    alerting = Alerting(config.monitoring, account, metrics, watched=[workloads])
    if config.production and not config.monitoring.page_to:
        pulumi.log.warn(
            "Alerts page nobody. Run `pulumi config set --secret --path "
            "'fireyard:monitoring.pageTo[0]' URL_OR_EMAIL`, then `pulumi up`."
        )

    pulumi.export("apiUrl", endpoint.url)
    pulumi.export("apiKey", pulumi.Output.secret(data.operator_key))
    if endpoint.ca_certificate is not None:
        pulumi.export("caCertificate", endpoint.ca_certificate)
    pulumi.export("loadBalancer", endpoint.dns_name)
    pulumi.export("secretsPrefix", secrets_prefix())
    pulumi.export("hostAmi", images.host_ami)
    pulumi.export("image", images.container)
    pulumi.export("clusterName", cluster.eks.name)
    pulumi.export("hostGroups", hosts.scaling_groups)
    pulumi.export("controlNodeGroup", cluster.control_node_group)
    pulumi.export("region", account.region)
    pulumi.export("imageRepository", images.repository_name)
    pulumi.export("objectBucket", data.bucket.bucket)
    pulumi.export("keyArn", data.key_arn)
    pulumi.export("databaseInstance", data.database_id)
    pulumi.export("databaseUrl", data.database_url)
    pulumi.export("databaseSecretArn", data.database_secret_arn)
    pulumi.export("databaseSubnetGroup", data.database_subnet_group)
    pulumi.export("databaseSecurityGroup", data.firewall.id)
    pulumi.export("logGroup", data.logs.name)
    pulumi.export("sessionDocument", sessions.document_name)
    pulumi.export("sessionLogGroup", sessions.log_group)
    pulumi.export("metricsWorkspace", metrics.workspace.id)
    pulumi.export("metricsUrl", metrics.url)
    pulumi.export("scraper", metrics.scraper.id)
    pulumi.export("alertingLogGroup", metrics.error_log_group)
    pulumi.export("pageTopic", alerting.topics["page"].arn)
    pulumi.export("ticketTopic", alerting.topics["ticket"].arn)
    pulumi.export("heartbeatTopic", alerting.topics["heartbeat"].arn)
    pulumi.export("heartbeatAlarm", alerting.alarm.name)
