"""One whole deployment on AWS: its components, how they connect, and its outputs."""

import secrets

from infra.aws.access import Access
from infra.aws.cluster import Cluster
from infra.aws.data import Data
from infra.aws.endpoint import Endpoint
from infra.aws.hosts import Hosts
from infra.aws.network import Network
from infra.aws.permissions import monitoring_statements, secrets_prefix, statements_by_app
from infra.aws.preflight import inspect_account
from infra.aws.sessions import Sessions
from infra.aws.workloads import workloads_on_aws
from infra.component import Scope
from infra.config.aws import AwsConfig
from infra.images.expiry import ImageExpiry, expiry_statements
from infra.images.image_builder import Images
from infra.k8s.template_builds import plan_builds
from infra.k8s.workloads import Workloads
from infra.monitoring.alerting import Alerting
from infra.monitoring.dashboard import Dashboard
from infra.monitoring.log_shipper import LogShipper
from infra.monitoring.metrics import Metrics


def deploy_on_aws(scope: Scope, config: AwsConfig) -> dict[str, object]:
    """Check the AWS account, declare every resource of a deployment, and return its outputs."""
    builds = plan_builds(config.templates)
    account = inspect_account(scope, config)
    monitoring = config.monitoring

    network = Network(config.network, account, config.production)
    data = Data(config, account, network)
    images = Images(config, account, network)
    sessions = Sessions(config, account)
    cluster = Cluster(config, account, network, data.key_arn, sessions)
    hosts = Hosts(config, account, network, cluster, images.host_ami, sessions)
    endpoint = Endpoint(config.api, config.ports, account, network, cluster)
    metrics = Metrics(monitoring, account, network, cluster) if monitoring.managed else None

    permissions = statements_by_app(data, account, hosts.scaling_groups.values())
    permissions |= monitoring_statements(monitoring, data, metrics)
    permissions |= expiry_statements(account, images) if config.expires_images else {}
    access = Access(config, account, cluster, data.database, permissions)
    arguments = workloads_on_aws(
        config,
        account,
        cluster=cluster,
        access=access,
        data=data,
        hosts=hosts,
        endpoint=endpoint,
        image=images.container,
        builds=builds,
    )
    workloads = Workloads(scope, arguments, [cluster, access, data], cluster.kubernetes)
    routes = endpoint.add_routes(after=workloads.control)
    alerting = Alerting(monitoring, account, metrics, endpoint, watched=[workloads, *routes])

    # A pod that starts within seconds of its Pod Identity association never gets credentials.
    # Nothing waits for these pods, so they start after the migration has shown that it works.
    has_credentials = [access, workloads.migration]
    outputs: dict[str, object] = {}
    if monitoring.ship_logs:
        LogShipper(account, cluster, data.logs.name, after=has_credentials)
    if metrics and monitoring.grafana:
        password = data.add_secret("grafana-password", secrets.token_urlsafe()).value
        Dashboard(account, cluster, metrics, password, after=has_credentials)
        outputs["grafanaPassword"] = password
    if config.expires_images:
        ImageExpiry(config.release, account, cluster, images, after=has_credentials)

    database = data.database
    outputs |= {
        "apiUrl": endpoint.url,
        "apiKey": data.operator_key,
        "loadBalancer": endpoint.dns_name,
        "secretsPrefix": secrets_prefix(account),
        "hostAmi": images.host_ami,
        "image": images.container,
        "clusterName": cluster.eks.name,
        "hostGroups": hosts.scaling_groups,
        "controlNodeGroup": cluster.control_node_group,
        "region": account.region,
        "imageRepository": images.repository.name,
        "objectBucket": data.bucket_name,
        "keyArn": data.key_arn,
        "databaseUrl": database.url(database.owner, ssl_mode="require"),
        "databaseSecretArn": database.owner_secret_arn,
        "logGroup": data.logs.name,
        "sessionDocument": sessions.document_name,
        "sessionLogGroup": sessions.log_group,
        "heartbeatAlarm": alerting.alarm.name,
        **{f"{severity}Topic": topic.arn for severity, topic in alerting.topics.items()},
    }
    if endpoint.ca_certificate is not None:
        outputs["caCertificate"] = endpoint.ca_certificate
    if database.instance and database.firewall:
        outputs["databaseInstance"] = database.instance.identifier
        outputs["databaseSubnetGroup"] = database.instance.db_subnet_group_name
        outputs["databaseSecurityGroup"] = database.firewall.id
    if metrics:
        outputs["metricsWorkspace"] = metrics.workspace.id
        outputs["metricsUrl"] = metrics.url
        outputs["scraper"] = metrics.scraper.id
        outputs["alertingLogGroup"] = metrics.error_log_group
    return outputs
