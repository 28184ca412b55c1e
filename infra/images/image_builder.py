"""The host AMI and the container image: baked by EC2 Image Builder, unless the stack pins them.

Deleting an Image Builder image leaves its AMI or its ECR image behind, and that is how earlier
releases are kept for a rollback. `expiry.py` deletes them later.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account
from infra.aws.buckets import private_bucket
from infra.aws.firewall import Firewall
from infra.aws.iam import Role, allow, document
from infra.aws.network import Network
from infra.aws.preflight.instances import BUILDER_INSTANCE_TYPE
from infra.aws.retries import creation_failed, replacement_trigger
from infra.component import Component
from infra.config.aws import AwsConfig
from infra.config.section import port_of
from infra.images.recipes import Recipe, container_recipe, host_recipe
from infra.paths import ROOT

RELEASES_PATH = "/fireyard/releases"  # As in fireyard.control.cloud.expire_images.

_BAKE_TIME = "2h"
_BUILDER_POLICIES = (
    "AmazonSSMManagedInstanceCore",
    "EC2InstanceProfileForImageBuilder",
    "EC2InstanceProfileForImageBuilderECRContainerBuilds",
)
_PULL_ACTIONS = [
    "ecr:BatchCheckLayerAvailability",
    "ecr:BatchGetImage",
    "ecr:GetDownloadUrlForLayer",
]


class Images(Component):
    """The host AMI and the container image, with the ECR repository that holds the latter."""

    def __init__(self, stack: AwsConfig, account: Account, network: Network) -> None:
        super().__init__(account.scope, "images")
        self._stack, config = stack, stack.release
        self._account = account
        self._network = network
        # The repository is kept while the image is pinned, because the pin may point into it.
        self.repository = aws.ecr.Repository(
            "fireyard",
            # Pods name images by digest. An immutable tag would only stop old code being rebaked.
            image_tag_mutability="MUTABLE",
            image_scanning_configuration={"scan_on_push": True},
            # Another stack may pin an image here, so `destroy` keeps the repository, like the AMIs.
            opts=self.child(protect=stack.production, retain_on_delete=True),
        )
        if config.share_with_accounts:
            roots = [f"arn:{account.partition}:iam::{a}:root" for a in config.share_with_accounts]
            pull = {"Effect": "Allow", "Principal": {"AWS": roots}, "Action": _PULL_ACTIONS}
            aws.ecr.RepositoryPolicy(
                "shared", repository=self.repository.name, policy=document(pull), opts=self.child()
            )
        self.host_ami: pulumi.Input[str] = config.host_ami or self._bake_host()
        self.container: pulumi.Input[str] = config.image or self._bake_container()
        # Other stacks' expiry jobs read these, and keep the images that this stack runs.
        for kind, value in (("host-ami", self.host_ami), ("image", self.container)):
            aws.ssm.Parameter(
                f"release-{kind}",
                name=f"{RELEASES_PATH}/{account.scope.name}/{kind}",
                type="String",
                insecure_value=value,
                opts=self.child(),
            )
        self.register_outputs({})

    def _bake_host(self) -> pulumi.Output[str]:
        bakes, parameter = self._stack.bakes, self._stack.cluster.node_image_parameter
        parent = bakes.parent_ami or aws.ssm.get_parameter(name=parameter).insecure_value
        recipe = host_recipe(parent, bakes)
        name = self._name_of(recipe)
        image_recipe = aws.imagebuilder.ImageRecipe(
            name,
            name=name,
            version=recipe.version,
            parent_image=recipe.parent,
            components=[{"component_arn": self._add_component(recipe)}],
            systems_manager_agent={"uninstall_after_build": False},
            working_directory="/var/tmp",
            opts=self.child(),
        )
        tags = self._account.tags | {"Name": name}
        amis = aws.ec2.get_ami_ids(
            owners=["self"], filters=[{"name": "name", "values": [f"{name}-*"]}]
        )
        built = self._bake(
            name,
            pulumi.Output.from_input(bool(amis.ids)),
            {
                "region": self._account.region,
                "ami_distribution_configuration": {
                    "name": name + "-{{ imagebuilder:buildDate }}",
                    "ami_tags": tags,
                },
            },
            image_recipe_arn=image_recipe.arn,
        )
        ami = built.apply(lambda found: str((found.amis or [])[0].image))
        for account_id in self._stack.release.share_with_accounts:
            # Retained, because that account may still run this AMI after this stack upgrades.
            aws.ec2.AmiLaunchPermission(
                f"{name}-{account_id}",
                image_id=ami,
                account_id=account_id,
                opts=self.child(retain_on_delete=True),
            )
        return ami

    def _bake_container(self) -> pulumi.Output[str]:
        recipe = container_recipe(self._stack.bakes)
        name, repository = self._name_of(recipe), self.repository
        image_recipe = aws.imagebuilder.ContainerRecipe(
            name,
            name=name,
            version=recipe.version,
            container_type="DOCKER",
            parent_image=recipe.parent,
            platform_override="Linux",
            dockerfile_template_data=recipe.dockerfile,
            components=[{"component_arn": self._add_component(recipe)}],
            target_repository={"repository_name": repository.name, "service": "ECR"},
            opts=self.child(),
        )
        # The id is the name, but is unknown in a preview until the repository exists.
        images = aws.ecr.get_images_output(repository_name=repository.id).image_ids
        built = self._bake(
            name,
            images.apply(lambda found: recipe.hash in [image.image_tag for image in found]),
            {
                "region": self._account.region,
                "container_distribution_configuration": {
                    "target_repository": {"repository_name": repository.name, "service": "ECR"},
                    "container_tags": [recipe.hash],
                },
            },
            container_recipe_arn=image_recipe.arn,
        )
        # The tag is taken from the image's outputs, so that the look-up waits for the bake.
        pushed = aws.ecr.get_image_output(
            repository_name=repository.name,
            image_tag=built.apply(lambda _: recipe.hash),
        )
        return pulumi.Output.concat(repository.repository_url, "@", pushed.image_digest)

    def _name_of(self, recipe: Recipe) -> str:
        return f"{self._account.name}-{recipe.kind}-{recipe.hash}"

    def _add_component(self, recipe: Recipe) -> pulumi.Output[str]:
        name, account_id = self._name_of(recipe), self._account.id
        archive = ROOT / ".build" / f"{recipe.kind}-{recipe.hash}.tar"
        archive.parent.mkdir(exist_ok=True)
        archive.write_bytes(recipe.archive)
        uploaded = aws.s3.BucketObjectv2(
            name,
            bucket=self._sources.id,
            key=archive.name,
            source=pulumi.FileAsset(archive),
            opts=self.child(),
        )
        url = pulumi.Output.concat("s3://", uploaded.bucket, "/", uploaded.key)
        return aws.imagebuilder.Component(
            name,
            name=name,
            version=recipe.version,
            platform="Linux",
            data=url.apply(lambda found: recipe.component(found, account_id)),
            opts=self.child(),
        ).arn

    def _bake(
        self,
        name: str,
        is_baked: pulumi.Output[bool],
        distribution: aws.imagebuilder.DistributionConfigurationDistributionArgsDict,
        image_recipe_arn: pulumi.Output[str] | None = None,
        container_recipe_arn: pulumi.Output[str] | None = None,
    ) -> pulumi.Output[aws.imagebuilder.outputs.ImageOutputResource]:
        """Build an image and return its outputs. `is_baked` says whether the image exists."""
        destination = aws.imagebuilder.DistributionConfiguration(
            name, name=name, distributions=[distribution], opts=self.child()
        )
        image = aws.imagebuilder.Image(
            name,
            image_recipe_arn=image_recipe_arn,
            container_recipe_arn=container_recipe_arn,
            infrastructure_configuration_arn=self._builder.arn,
            distribution_configuration_arn=destination.arn,
            # The recipe checks itself, and the smoke test checks the result on a real host.
            image_tests_configuration={"image_tests_enabled": False},
            enhanced_image_metadata_enabled=False,
            opts=self.child(
                custom_timeouts=pulumi.CustomTimeouts(create=_BAKE_TIME),
                # A failed bake stays in the state, and its unchanged hash would never bake again.
                replacement_trigger=is_baked.apply(replacement_trigger),
            ),
        )

        def require_output(
            urn: str, found: Sequence[aws.imagebuilder.outputs.ImageOutputResource] | None
        ) -> aws.imagebuilder.outputs.ImageOutputResource:
            if not (found and (found[0].amis or found[0].containers)):
                raise creation_failed(urn, f"the image {name}")
            return found[0]

        return image.urn.apply(
            lambda urn: image.output_resources.apply(partial(require_output, urn))
        )

    @cached_property
    def _sources(self) -> aws.s3.Bucket:
        return private_bucket(self, "sources", key_arn=None, is_protected=False)

    @cached_property
    def _builder(self) -> aws.imagebuilder.InfrastructureConfiguration:
        read_sources = allow(["s3:GetObject"], pulumi.Output.concat(self._sources.arn, "/*"))
        role = Role(
            "builder", self._account, "ec2.amazonaws.com", _BUILDER_POLICIES, [read_sources]
        )
        profile = aws.iam.InstanceProfile("fireyard-builder", role=role.name, opts=self.child())
        firewall = Firewall.create(self, "builder", self._network.vpc_id)
        bakes = self._stack.bakes
        servers = filter(None, [bakes.proxy, *(line.split()[1] for line in bakes.debian_sources)])
        egress_rules = firewall.allow_out_to_anywhere(sorted({80, 443, *map(port_of, servers)}))
        zone = self._account.instance_specs[BUILDER_INSTANCE_TYPE].zones[0]
        return aws.imagebuilder.InfrastructureConfiguration(
            "fireyard",
            instance_profile_name=profile.name,
            instance_types=[BUILDER_INSTANCE_TYPE],
            subnet_id=self._network.private_subnets[zone],
            security_group_ids=[firewall.id],
            # The second hop is for the container being built, which downloads the sources.
            instance_metadata_options={"http_tokens": "required", "http_put_response_hop_limit": 2},
            terminate_instance_on_failure=True,
            # Image Builder reserves these two keys.
            resource_tags={
                k: v for k, v in self._account.tags.items() if k not in ("Name", "CreatedBy")
            },
            opts=self.child([role, self._network, *egress_rules]),
        )
