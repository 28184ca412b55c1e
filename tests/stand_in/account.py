"""An imaginary AWS account. It accepts anything, and invents the attributes that AWS would.

It knows nothing of what is valid: other tests ask Terraform's provider and Kubernetes about that.
"""

import hashlib
import json
import os
from fnmatch import fnmatchcase

ACCOUNT = "123456789012"
DEPLOYER = f"arn:aws:iam::{ACCOUNT}:role/deployer"

# vCPUs, MiB, instance storage, nested virtualisation. A test holds these to moto's copy of AWS's.
INSTANCE_TYPES = {
    "c6id.metal": (128, 262_144, True, False),
    "c8id.2xlarge": (8, 16_384, True, True),
    "c8id.large": (2, 4096, True, True),
    "i7i.metal-24xl": (96, 786_432, True, False),
    "m6i.2xlarge": (8, 32_768, False, False),
    "m6i.metal": (128, 524_288, False, False),
    "m6id.metal": (128, 524_288, True, False),
    "m6idn.metal": (128, 524_288, True, False),
    "m7g.metal": (64, 262_144, False, False),
    "m7i.large": (2, 8192, False, True),
    "m8id.2xlarge": (8, 32_768, True, True),
    "r6id.metal": (128, 1_048_576, True, False),
    "t3.medium": (2, 4096, False, False),
}

_DEFAULTS = {
    "region": "us-east-1",
    "vcpu_quota": 4096,
    "endpoint": "https://127.0.0.1:9",
    "ca": "",
    "failing": None,  # The kind of resource whose creates and updates fail.
    "cli_principal": DEPLOYER,  # The AWS CLI's own identity. The provider's is always DEPLOYER.
    "hosts": {},  # The Name tag of each running host, by instance id.
    "default_tags": {"cost-centre": "agents"},
    "ebs_key": "alias/aws/ebs",  # The default key for EBS. Any other key is the customer's.
    "elastic_ips": 0,
    "vpc_is_broken": False,  # The existing VPC has every fault that the stack looks for.
    "secrets_manager": None,  # The URL of a mock that also gets every secret.
    "image_digest": None,
    "outputs": {},  # By kind, what real servers have in place of the invented.
    "pod_environment": {},  # By service account, what takes the place of Pod Identity.
}


def setting(name):
    return (_DEFAULTS | json.loads(os.environ.get("STAND_IN", "{}")))[name]


def _hex(text, length=17):
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def look_up(token, arguments, existing=lambda kind: []):
    """Answer a data source. `existing` lists the account's resources of one kind."""
    region = setting("region")
    zones, is_broken = [region + letter for letter in "abcd"], setting("vpc_is_broken")
    match token.rpartition(":")[2]:
        case "getCallerIdentity":
            return {"accountId": ACCOUNT, "arn": f"arn:aws:sts::{ACCOUNT}:assumed-role/deployer/me"}
        case "getSessionContext":
            return {"issuerArn": DEPLOYER}
        case "getRegion":
            return {"region": region}
        case "getAvailabilityZones":
            return {"names": zones}
        case "getInstanceTypeOfferings":
            (name,) = arguments["filters"][0]["values"]
            # Metal is often missing from a zone.
            return {"locations": zones[".metal" in name :] if name in INSTANCE_TYPES else []}
        case "getInstanceType":
            return describe_instance_type(arguments["instanceType"])
        case "getServiceQuota":
            return {"value": 5 if arguments["quotaCode"] == "L-0263D0A3" else setting("vcpu_quota")}
        case "getDefaultTags":
            return {"tags": setting("default_tags")}
        case "getDefaultKmsKey":
            return {"keyArn": setting("ebs_key")}
        case "getKey":
            return {"keyManager": "CUSTOMER"}
        case "getBucket":
            return {"bucketRegion": "eu-west-1" if "abroad" in arguments["bucket"] else region}
        case "getZone":
            return {"privateZone": "PRIVATE" in arguments["zoneId"]}
        case "getAddonVersion":
            return {"version": f"v{arguments['kubernetesVersion']}.0-eksbuild.1"}
        case "getPrefixList":
            return {
                "cidrBlocks": [
                    "52.216.0.0/15" if arguments["name"][-2:] == "s3" else "52.94.0.0/22"
                ]
            }
        case "getEips":
            return {
                "allocationIds": ["eipalloc-1"] * (setting("elastic_ips") + len(existing("Eip")))
            }
        case "getNetworkInterfaces":
            return {"ids": []}
        case "getVpcs":
            return {
                "ids": [it.id for it in existing("Vpc") if it.inputs["tags"] == arguments["tags"]]
            }
        case "getCluster":
            (found,) = [it for it in existing("Cluster") if it.inputs["name"] == arguments["name"]]
            return {"version": found.inputs["version"], "tags": found.inputs.get("tags", {})}
        case "getRouteTables":
            return {"ids": ["rtb-1"] * (arguments["filters"][0]["name"] == "association.main")}
        case "getRouteTable":
            way_out = {"gatewayId": "igw-1"} if is_broken else {"natGatewayId": "nat-1"}
            return {"routes": [{"cidrBlock": "0.0.0.0/0", **way_out}]}
        case "getParameter":
            return {"insecureValue": f"ami-{_hex(arguments['name'])}"}
        case "getImage":
            invented = f"sha256:{_hex(arguments['imageTag'], 64)}"
            return {"imageDigest": setting("image_digest") or invented}
        case "getImages":
            hashes = [name.rpartition("-")[2] for name in _baked(existing)]
            return {"imageIds": [{"imageTag": tag} for tag in hashes]}
        case "getAmiIds":
            (pattern,) = arguments["filters"][0]["values"]
            names = [f"{name}-2031-01-01" for name in _baked(existing)]
            return {"ids": [f"ami-{_hex(name)}" for name in names if fnmatchcase(name, pattern)]}
        case "getClusters":
            return {"names": [found.outputs["name"] for found in existing("Cluster")]}
        case "getNodeGroups":
            return {
                "names": [
                    it.id
                    for it in existing("NodeGroup")
                    if it.inputs["clusterName"] == arguments["clusterName"]
                ]
            }
        case "getNodeGroup":
            (found,) = [it for it in existing("NodeGroup") if it.id == arguments["nodeGroupName"]]
            return {key: found.outputs[key] for key in ("status", "releaseVersion")}
        case "getInstances":
            (patterns,) = [it["values"] for it in arguments["filters"] if it["name"] == "tag:Name"]
            hosts = setting("hosts").items()
            return {"ids": [i for i, name in hosts if any(fnmatchcase(name, p) for p in patterns)]}
        case "getVpc":
            dns = {"enableDnsSupport": True, "enableDnsHostnames": not is_broken}
            return {"cidrBlockAssociations": [{"cidrBlock": "10.9.0.0/16"}], **dns}
        case "getSubnet":
            return {
                "vpcId": "vpc-1",
                "availabilityZone": region + arguments["id"][-1],
                "availabilityZoneId": "use1-az3" if is_broken else "use1-az1",
                "availableIpAddressCount": 5 if is_broken else 4000,
            }
    raise NotImplementedError(f"the stand-in cannot answer {token}")


def _baked(existing):
    return [image.name for image in existing("Image") if image.outputs["outputResources"]]


def describe_instance_type(name):
    vcpus, memory_mib, has_storage, can_nest = INSTANCE_TYPES[name]
    return {
        "defaultVcpus": vcpus,
        "memorySize": memory_mib,
        "bareMetal": ".metal" in name,
        "instanceStorageSupported": has_storage,
        "supportedArchitectures": ["arm64" if name.startswith("m7g") else "x86_64"],
        "supportedCpuFeatures": ["nested-virtualization"] * can_nest,
    }


def create(kind, name, inputs, earlier=None):
    """Return a resource's id and outputs. `earlier` is its outputs before an update."""
    unique = _hex(kind + name)
    physical = inputs.get("name") or f"{name}-{unique[:7]}"
    if kind.startswith("kubernetes:"):
        metadata = {"name": physical} | inputs.get("metadata", {})
        return metadata["name"], inputs | {"metadata": metadata}

    region = setting("region")
    service, short = kind.split(":")[1].partition("/")[0], kind.rpartition(":")[2]

    def arn(service, path, region=region):
        return f"arn:aws:{service}:{region}:{ACCOUNT}:{path}"

    prefixes = {"Vpc": "vpc", "Subnet": "subnet", "SecurityGroup": "sg", "LaunchTemplate": "lt"}
    resource_id = f"{prefixes[short]}-{unique}" if short in prefixes else physical
    outputs = {"name": physical, "arn": arn(service, f"{short.lower()}/{physical}")}
    match service, short:
        case "iam", _:
            outputs["arn"] = arn("iam", f"{short.lower()}/{physical}", region="")
        case "s3", "Bucket":
            outputs |= {"bucket": physical, "arn": f"arn:aws:s3:::{physical}"}
        case "ec2", "LaunchTemplate":
            outputs["latestVersion"] = (earlier or {}).get("latestVersion", 0) + 1
        case "ecr", "Repository":
            outputs["repositoryUrl"] = f"{ACCOUNT}.dkr.ecr.{region}.amazonaws.com/{physical}"
        case "eks", "Cluster":
            vpc = inputs.get("vpcConfig", {}) | {"clusterSecurityGroupId": f"sg-{unique}"}
            authority = {"data": setting("ca")}
            outputs |= {"endpoint": setting("endpoint"), "certificateAuthority": authority}
            return resource_id, outputs | inputs | {"vpcConfig": vpc}
        case "eks", "NodeGroup":
            outputs["resources"] = [{"autoscalingGroups": [{"name": f"eks-{physical}"}]}]
            outputs |= {"nodeGroupName": physical, "status": "ACTIVE"}
        case "rds", "Instance":
            secret = {"secretArn": arn("secretsmanager", f"secret:rds!db-{unique}")}
            outputs |= {"endpoint": f"{physical}.example:5432", "masterUserSecrets": [secret]}
            outputs["identifier"] = physical
        case "lb", "LoadBalancer":
            outputs |= {"dnsName": f"{physical}.{region}.elb.amazonaws.com", "zoneId": "Z1"}
            outputs["arnSuffix"] = f"app/{physical}/{unique}"
        case "lb", "TargetGroup":
            outputs["arnSuffix"] = f"targetgroup/{physical}/{unique}"
        case "secretsmanager", "Secret":
            outputs["arn"] = arn("secretsmanager", f"secret:{physical}")
        case "cloudwatch", "LogGroup":
            outputs["arn"] = arn("logs", f"log-group:{physical}")
        case "sns", "Topic":
            outputs["arn"] = arn("sns", physical)
        case "amp", "Workspace":
            resource_id, api = f"ws-{unique}", f"https://aps-workspaces.{region}.amazonaws.com"
            outputs["arn"] = arn("aps", f"workspace/{resource_id}")
            outputs["prometheusEndpoint"] = f"{api}/workspaces/{resource_id}/"
        case "route53", "Record":
            outputs["fqdn"] = physical
        case "acm", "Certificate":
            challenge = {"Name": "_a.example", "Type": "CNAME", "Value": "_b.example"}
            record = {f"resourceRecord{key}": value for key, value in challenge.items()}
            outputs["domainValidationOptions"] = [record]
        case "imagebuilder", _:
            path = {
                "ImageRecipe": f"image-recipe/{physical}/1.0.0",
                "ContainerRecipe": f"container-recipe/{physical}/1.0.0",
                "InfrastructureConfiguration": f"infrastructure-configuration/{physical}",
                "DistributionConfiguration": f"distribution-configuration/{physical}",
            }.get(short, f"{short.lower()}/{physical}/1.0.0/1")
            is_container = "containerRecipeArn" in inputs
            ami, container = {"image": f"ami-{unique}"}, {"region": region}
            built = [{"containers": [container]} if is_container else {"amis": [ami]}]
            outputs |= {"arn": arn(service, path), "outputResources": built}
    return resource_id, outputs | inputs | setting("outputs").get(kind, {})
