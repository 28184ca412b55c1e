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
    zones = [region + letter for letter in "abcd"]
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
            return {"value": setting("vcpu_quota")}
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
            return {"names": [found.id for found in existing("NodeGroup")]}
        case "getNodeGroup":
            (found,) = [it for it in existing("NodeGroup") if it.id == arguments["nodeGroupName"]]
            return {"status": found.outputs["status"]}
        case "getInstances":
            (patterns,) = [it["values"] for it in arguments["filters"] if it["name"] == "tag:Name"]
            hosts = setting("hosts").items()
            return {"ids": [i for i, name in hosts if any(fnmatchcase(name, p) for p in patterns)]}
        case "getVpc":
            return {"cidrBlockAssociations": [{"cidrBlock": "10.9.0.0/16"}]}
        case "getSubnet":
            return {"vpcId": "vpc-1", "availabilityZone": region + arguments["id"][-1]}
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
