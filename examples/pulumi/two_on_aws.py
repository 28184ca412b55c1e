"""A Pulumi program that builds two networks, clusters and host fleets in one AWS account."""

import pulumi

from infra.aws.cluster import Cluster
from infra.aws.hosts import Hosts
from infra.aws.network import Network
from infra.aws.preflight import inspect_account
from infra.aws.sessions import Sessions
from infra.aws.stack import deploy_on_aws
from infra.component import Scope
from infra.config.aws import AwsConfig, HostGroupConfig

config = AwsConfig(host_groups={"main": HostGroupConfig(instance_type="m8id.2xlarge")})

# A whole deployment in one call.
pulumi.export("blueUrl", deploy_on_aws(Scope("blue"), config)["apiUrl"])

# Or only the parts that you want, with your own key and AMI.
key_arn = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
account = inspect_account(Scope("green"), config)
network = Network(config.network, account, is_production=False)
sessions = Sessions(config, account)
cluster = Cluster(config, account, network, key_arn, sessions)
hosts = Hosts(config, account, network, cluster, "ami-0123456789abcdef0", sessions)
pulumi.export("greenHosts", hosts.scaling_groups)
