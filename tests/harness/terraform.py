"""Pulumi's AWS resources as the Terraform resources that they wrap."""

import json
import re
import subprocess
from functools import cached_property

from harness.servers import conda_prefix

# Where the Terraform name is not aws_<module>_<type> or aws_<type>.
_IRREGULAR = {
    "aws:lb/loadBalancer:LoadBalancer": "aws_lb",
    "aws:rds/instance:Instance": "aws_db_instance",
    "aws:rds/subnetGroup:SubnetGroup": "aws_db_subnet_group",
    "aws:s3/bucketObjectv2:BucketObjectv2": "aws_s3_object",
}
_RENAMED_INPUTS = {
    "aws_cloudwatch_metric_alarm": {"name": "alarmName"},
    "aws_sns_topic_subscription": {"topic": "topicArn"},
}


class Terraform:
    def __init__(self, folder):
        self._folder = folder
        prefix = conda_prefix()
        self._program = prefix / "bin/tofu"
        mirror = json.dumps(str(prefix / "plugins"))
        (folder / "rc").write_text(
            f"provider_installation {{\nfilesystem_mirror {{\npath = {mirror}\n}}\n}}"
        )
        provider = {"aws": {"source": "registry.terraform.io/hashicorp/aws"}}
        (folder / "versions.tf.json").write_text(
            json.dumps({"terraform": {"required_providers": provider}})
        )
        assert self._run("init").returncode == 0

    def validate(self, resources):
        """Return the provider's errors and warnings."""
        declared = {}
        for number, resource in enumerate(resources):
            name = self._name_of(resource.type)
            block = self._schemas[name]["block"]
            renamed = _RENAMED_INPUTS.get(name, {})
            body = _convert({renamed.get(k, k): v for k, v in resource.inputs.items()}, block)
            if block["attributes"].get("name", {}).get("required"):  # Pulumi makes one up.
                body.setdefault("name", resource.outputs["name"])
            if body not in declared.setdefault(name, {}).values():  # Stacks share most of them.
                declared[name][f"r{number}"] = body
        (self._folder / "main.tf.json").write_text(json.dumps({"resource": declared}, indent=1))
        findings = json.loads(self._run("validate", "-json").stdout)["diagnostics"]
        return [f"{f.get('address', '')}: {f['summary']}: {f['detail']}" for f in findings]

    @cached_property
    def _schemas(self):
        (schema,) = json.loads(self._run("providers", "schema", "-json").stdout)[
            "provider_schemas"
        ].values()
        return schema["resource_schemas"]

    def _name_of(self, token):
        module, kind = token.split(":")[1].partition("/")[0], _snake(token.rpartition(":")[2])
        names = (_IRREGULAR.get(token), f"aws_{module}_{kind}", f"aws_{kind}")
        return next(name for name in names if name in self._schemas)

    def _run(self, *arguments):
        env = {"TF_CLI_CONFIG_FILE": str(self._folder / "rc"), "HOME": str(self._folder)}
        return subprocess.run(
            [self._program, *arguments], cwd=self._folder, env=env, capture_output=True
        )


def _snake(name):
    return re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", name).lower()


def _convert(inputs, block):
    if isinstance(inputs, list):
        return [_convert(item, block) for item in inputs]
    blocks, converted = block.get("block_types", {}), {}
    for key, value in inputs.items():
        # Pulumi puts the names of lists in the plural. One that fits nothing is left to be refused.
        plural = _snake(key)
        names = [plural, plural.removesuffix("s"), plural.removesuffix("es")]
        name = next((n for n in names if n in blocks or n in block.get("attributes", {})), plural)
        converted[name] = (
            _convert(value, blocks[name]["block"]) if name in blocks else _literal(value)
        )
    return converted


def _literal(value):
    return json.loads(json.dumps(value).replace("${", "$${").replace("%{", "%%{"))
