# What each Pulumi resource type and look-up needs from IAM. `policies.py` turns this into policies.
#
#   arns    The resources, as SERVICE:RESOURCE. The partition, region and account are filled in.
#           A pattern is left out if its {value} was not given on the command line.
#   list    Read actions that AWS cannot limit to a resource. They are limited to the region.
#   read    Read actions on `arns`. These have no tag condition, because a deleted resource has no
#           tags, and a refresh must get "not found" instead of "denied".
#   create  Write actions on `arns`, if the request tags the new resource with this stack.
#   change  Write actions on `arns`, if the resource is tagged with this stack.
#   write   Write actions on `arns`, with or without a tag.
#   when    Names of further conditions, which apply to every action beside them.
#   also    More permissions, on other resources.
#
# An action without a service belongs to the service of the first pattern.

conditions:
  region: {StringEquals: {aws:RequestedRegion: "{region}"}}
  new-tag: {StringEquals: {aws:RequestTag/fireyard-stack: "{stack}"}}
  own-tag: {StringEquals: {aws:ResourceTag/fireyard-stack: "{stack}"}}
  cluster-firewall: {StringEquals: {aws:ResourceTag/aws:eks:cluster-name: "fireyard-{stack}"}}
  cluster-nodes: {StringEquals: {aws:ResourceTag/eks:cluster-name: "fireyard-{stack}"}}
  boundary: {ArnEquals: {iam:PermissionsBoundary: "{boundary}"}}
  during-creation: {"Null": {ec2:CreateAction: "false"}}
  from-template: {ArnLike: {ec2:LaunchTemplate: "arn:{partition}:ec2:{region}:{account}:launch-template/*"}}
  through-secrets-manager: {StringEquals: {kms:ViaService: "secretsmanager.{region}.amazonaws.com"}}
  role-users:
    StringEquals:
      iam:PassedToService: >-
        ec2.amazonaws.com eks.amazonaws.com eks-nodegroup.amazonaws.com pods.eks.amazonaws.com
        imagebuilder.amazonaws.com
  linked-services:
    StringEquals:
      iam:AWSServiceName: >-
        autoscaling.amazonaws.com eks.amazonaws.com eks-nodegroup.amazonaws.com
        elasticloadbalancing.amazonaws.com imagebuilder.amazonaws.com rds.amazonaws.com
        scraper.aps.amazonaws.com spot.amazonaws.com
  known-policies:
    ArnEquals:
      iam:PolicyARN: >-
        arn:{partition}:iam::aws:policy/AmazonEC2ContainerRegistryPullOnly
        arn:{partition}:iam::aws:policy/AmazonEKSClusterPolicy
        arn:{partition}:iam::aws:policy/AmazonEKSWorkerNodePolicy
        arn:{partition}:iam::aws:policy/AmazonEKS_CNI_Policy
        arn:{partition}:iam::aws:policy/AmazonSSMManagedInstanceCore
        arn:{partition}:iam::aws:policy/EC2InstanceProfileForImageBuilder
        arn:{partition}:iam::aws:policy/EC2InstanceProfileForImageBuilderECRContainerBuilds

shared:
  ec2-tags:
    arns: &ec2-resources >-
      ec2:elastic-ip/* ec2:internet-gateway/* ec2:launch-template/* ec2:natgateway/* ec2:route-table/*
      ec2:security-group/* ec2:security-group-rule/* ec2:subnet/* ec2:vpc/* ec2:vpc-endpoint/*
    list: DescribeTags
    change: CreateTags DeleteTags
    also:
      - {arns: *ec2-resources, write: CreateTags, when: during-creation}
  # A service creates its own role the first time that an account uses the service.
  service-linked-roles:
    arns: iam:role/aws-service-role/*
    write: CreateServiceLinkedRole
    when: linked-services
  state:
    arns: s3:{state_bucket}
    read: ListBucket GetBucketLocation
    also:
      - {arns: "s3:{state_bucket}/{stack}/*", read: GetObject, write: PutObject DeleteObject}
      - {arns: "{state_key}", read: kms:Decrypt, write: kms:Encrypt}

resources:
  # Network
  aws:ec2/vpc:Vpc:
    arns: ec2:vpc/*
    list: DescribeVpcs DescribeNetworkAcls DescribeRouteTables DescribeSecurityGroups
    read: DescribeVpcAttribute
    create: CreateVpc
    change: ModifyVpcAttribute DeleteVpc
  aws:ec2/subnet:Subnet:
    arns: ec2:subnet/*
    list: DescribeSubnets DescribeNetworkInterfaces
    create: CreateSubnet
    change: ModifySubnetAttribute DeleteSubnet
    also:
      - {arns: ec2:vpc/*, change: CreateSubnet}
  aws:ec2/internetGateway:InternetGateway:
    arns: ec2:internet-gateway/*
    list: DescribeInternetGateways
    create: CreateInternetGateway
    change: AttachInternetGateway DetachInternetGateway DeleteInternetGateway
    also:
      - {arns: ec2:vpc/*, change: AttachInternetGateway DetachInternetGateway}
  aws:ec2/eip:Eip:
    arns: ec2:elastic-ip/*
    list: DescribeAddresses DescribeAddressesAttribute
    create: AllocateAddress
    change: ReleaseAddress
    also:
      # `destroy` ends the deleted NAT gateway's association, which has no tag to match.
      - {arns: "*", write: ec2:DisassociateAddress}
  aws:ec2/natGateway:NatGateway:
    arns: ec2:natgateway/*
    list: DescribeNatGateways
    create: CreateNatGateway
    change: DeleteNatGateway
    also:
      - {arns: ec2:subnet/* ec2:elastic-ip/* ec2:vpc/*, change: CreateNatGateway}
  aws:ec2/routeTable:RouteTable:
    arns: ec2:route-table/*
    list: DescribeRouteTables
    create: CreateRouteTable
    change: DeleteRouteTable
    also:
      - {arns: ec2:vpc/*, change: CreateRouteTable}
  aws:ec2/route:Route:
    arns: ec2:route-table/*
    list: DescribeRouteTables
    change: CreateRoute ReplaceRoute DeleteRoute
  aws:ec2/routeTableAssociation:RouteTableAssociation:
    arns: ec2:route-table/* ec2:subnet/*
    list: DescribeRouteTables
    change: AssociateRouteTable ReplaceRouteTableAssociation DisassociateRouteTable
  aws:ec2/vpcEndpoint:VpcEndpoint:
    arns: ec2:vpc-endpoint/*
    list: DescribeVpcEndpoints DescribePrefixLists DescribeNetworkInterfaces
    create: CreateVpcEndpoint
    change: ModifyVpcEndpoint DeleteVpcEndpoints
    also:
      - {arns: ec2:vpc/*, change: CreateVpcEndpoint}
      - arns: ec2:route-table/* ec2:security-group/* ec2:subnet/*
        change: CreateVpcEndpoint ModifyVpcEndpoint
      # An endpoint's private DNS name is in a zone that AWS owns.
      - {arns: route53:hostedzone/*, write: AssociateVPCWithHostedZone}
  aws:ec2/securityGroup:SecurityGroup:
    arns: ec2:security-group/*
    list: DescribeSecurityGroups DescribeNetworkInterfaces
    create: CreateSecurityGroup
    change: RevokeSecurityGroupEgress DeleteSecurityGroup # The provider revokes the default rule.
    also:
      - {arns: ec2:vpc/*, change: CreateSecurityGroup}
      - {arns: "ec2:vpc/{vpc}", write: CreateSecurityGroup}
  aws:vpc/securityGroupIngressRule:SecurityGroupIngressRule:
    arns: ec2:security-group/*
    list: DescribeSecurityGroupRules
    change: &ingress AuthorizeSecurityGroupIngress ModifySecurityGroupRules RevokeSecurityGroupIngress
    also:
      - {arns: ec2:security-group/*, write: *ingress, when: cluster-firewall}
      - {arns: "ec2:security-group/{database_security_group}", write: *ingress}
      - {arns: ec2:security-group-rule/*, create: AuthorizeSecurityGroupIngress, change: ModifySecurityGroupRules}
  aws:vpc/securityGroupEgressRule:SecurityGroupEgressRule:
    arns: ec2:security-group/*
    list: DescribeSecurityGroupRules
    change: AuthorizeSecurityGroupEgress ModifySecurityGroupRules RevokeSecurityGroupEgress
    also:
      - {arns: ec2:security-group-rule/*, create: AuthorizeSecurityGroupEgress, change: ModifySecurityGroupRules}

  # Roles
  aws:iam/role:Role:
    arns: &roles iam:role{role_path}fireyard-*
    read: GetRole ListRolePolicies GetRolePolicy ListAttachedRolePolicies ListInstanceProfilesForRole
    write: TagRole UntagRole DeleteRole
    also:
      # The stack never edits a trust policy, so the deployer cannot make an existing role trust it.
      - {arns: *roles, write: CreateRole PutRolePermissionsBoundary, when: boundary}
      - {arns: *roles, write: PassRole, when: role-users}
  aws:iam/rolePolicy:RolePolicy:
    arns: *roles
    read: GetRolePolicy
    write: DeleteRolePolicy
    also:
      - {arns: *roles, write: PutRolePolicy, when: boundary}
  aws:iam/rolePolicyAttachment:RolePolicyAttachment:
    arns: *roles
    read: ListAttachedRolePolicies
    write: DetachRolePolicy
    also:
      - {arns: *roles, write: AttachRolePolicy, when: known-policies boundary}
  aws:iam/instanceProfile:InstanceProfile:
    arns: iam:instance-profile/fireyard-*
    read: GetInstanceProfile
    write: >-
      CreateInstanceProfile AddRoleToInstanceProfile RemoveRoleFromInstanceProfile
      TagInstanceProfile UntagInstanceProfile DeleteInstanceProfile

  # Data
  aws:kms/key:Key:
    arns: kms:key/*
    read: DescribeKey GetKeyPolicy GetKeyRotationStatus ListResourceTags
    create: TagResource
    # RDS, EKS and Secrets Manager use the key with the caller's permissions.
    change: >-
      EnableKeyRotation UpdateKeyDescription TagResource UntagResource ScheduleKeyDeletion
      CreateGrant Decrypt GenerateDataKey
    also:
      - {arns: "*", create: kms:CreateKey}
      - {arns: "{key}", read: kms:DescribeKey, write: kms:CreateGrant kms:Decrypt kms:GenerateDataKey}
  aws:secretsmanager/secret:Secret:
    arns: &secrets secretsmanager:secret:fireyard-*
    read: DescribeSecret GetResourcePolicy
    create: CreateSecret TagResource
    change: UpdateSecret TagResource UntagResource DeleteSecret
  aws:secretsmanager/secretVersion:SecretVersion:
    arns: *secrets
    read: GetSecretValue ListSecretVersionIds
    change: PutSecretValue UpdateSecretVersionStage
    also:
      - {arns: *secrets, read: GetSecretValue}
      - {arns: kms:key/*, read: Decrypt, when: own-tag through-secrets-manager}
      - {arns: "{key}", read: kms:Decrypt, when: through-secrets-manager}
  aws:rds/subnetGroup:SubnetGroup:
    arns: rds:subgrp:fireyard-*
    read: DescribeDBSubnetGroups ListTagsForResource
    write: CreateDBSubnetGroup ModifyDBSubnetGroup AddTagsToResource RemoveTagsFromResource DeleteDBSubnetGroup
  aws:rds/instance:Instance:
    arns: rds:db:fireyard-*
    read: ListTagsForResource
    write: CreateDBInstance ModifyDBInstance AddTagsToResource RemoveTagsFromResource DeleteDBInstance
    also:
      # The provider finds the instance with a filter, not by its name.
      - {arns: "rds:db:*", read: DescribeDBInstances}
      - {arns: rds:subgrp:fireyard-* rds:og:default* rds:pg:default*, write: CreateDBInstance ModifyDBInstance}
      - {arns: rds:db:fireyard-* rds:snapshot:fireyard-*, write: CreateDBSnapshot AddTagsToResource}
      # RDS creates the owner's password with the caller's permissions.
      - {arns: "secretsmanager:secret:rds!db-*", write: CreateSecret TagResource}
  aws:s3/bucket:Bucket:
    arns: &buckets s3:fireyard-objects-* s3:fireyard-sources-*
    read: >-
      ListBucket GetAccelerateConfiguration GetBucketAcl GetBucketCORS GetBucketLogging
      GetBucketObjectLockConfiguration GetBucketPolicy GetBucketRequestPayment GetBucketTagging
      GetBucketVersioning GetBucketWebsite GetEncryptionConfiguration GetLifecycleConfiguration
      GetReplicationConfiguration ListTagsForResource
    write: CreateBucket PutBucketTagging TagResource UntagResource ListBucketVersions DeleteBucket
    also:
      # `destroy` empties a bucket first.
      - {arns: s3:fireyard-objects-*/* s3:fireyard-sources-*/*, write: DeleteObject DeleteObjectVersion}
  aws:s3/bucketLifecycleConfiguration:BucketLifecycleConfiguration:
    {arns: *buckets, read: GetLifecycleConfiguration, write: PutLifecycleConfiguration}
  aws:s3/bucketPolicy:BucketPolicy:
    {arns: *buckets, read: GetBucketPolicy, write: PutBucketPolicy DeleteBucketPolicy}
  aws:s3/bucketPublicAccessBlock:BucketPublicAccessBlock:
    {arns: *buckets, read: GetBucketPublicAccessBlock, write: PutBucketPublicAccessBlock}
  aws:s3/bucketServerSideEncryptionConfiguration:BucketServerSideEncryptionConfiguration:
    {arns: *buckets, read: GetEncryptionConfiguration, write: PutEncryptionConfiguration}
  aws:s3/bucketVersioning:BucketVersioning:
    {arns: *buckets, read: GetBucketVersioning, write: PutBucketVersioning}
  aws:s3/bucketObjectv2:BucketObjectv2:
    arns: s3:fireyard-sources-*/*
    read: GetObject GetObjectTagging
    write: PutObject PutObjectTagging DeleteObjectTagging AbortMultipartUpload DeleteObject

  # Images
  aws:ecr/repository:Repository:
    arns: &repository ecr:repository/fireyard-*
    read: DescribeRepositories ListTagsForResource
    # `destroy` keeps the repository, so nothing here deletes it.
    write: CreateRepository PutImageScanningConfiguration PutImageTagMutability TagResource UntagResource
  aws:ecr/repositoryPolicy:RepositoryPolicy:
    {arns: *repository, read: GetRepositoryPolicy, write: SetRepositoryPolicy DeleteRepositoryPolicy}
  aws:imagebuilder/component:Component:
    arns: imagebuilder:component/fireyard-{stack}-*
    read: GetComponent
    write: CreateComponent TagResource UntagResource DeleteComponent
  aws:imagebuilder/imageRecipe:ImageRecipe:
    arns: imagebuilder:image-recipe/fireyard-{stack}-*
    list: ec2:DescribeImages
    read: GetImageRecipe
    write: CreateImageRecipe TagResource UntagResource DeleteImageRecipe
  aws:imagebuilder/containerRecipe:ContainerRecipe:
    arns: imagebuilder:container-recipe/fireyard-{stack}-*
    read: GetContainerRecipe
    write: CreateContainerRecipe TagResource UntagResource DeleteContainerRecipe
  aws:imagebuilder/distributionConfiguration:DistributionConfiguration:
    arns: imagebuilder:distribution-configuration/fireyard-{stack}-*
    read: GetDistributionConfiguration
    write: >-
      CreateDistributionConfiguration UpdateDistributionConfiguration TagResource UntagResource
      DeleteDistributionConfiguration
  aws:imagebuilder/infrastructureConfiguration:InfrastructureConfiguration:
    arns: imagebuilder:infrastructure-configuration/fireyard-*
    read: GetInfrastructureConfiguration
    write: >-
      CreateInfrastructureConfiguration UpdateInfrastructureConfiguration TagResource UntagResource
      DeleteInfrastructureConfiguration
  aws:imagebuilder/image:Image:
    arns: imagebuilder:image/fireyard-{stack}-*
    read: GetImage
    write: CreateImage TagResource UntagResource DeleteImage
    also:
      - {arns: "arn:{partition}:imagebuilder:{region}:*:workflow/*", read: imagebuilder:GetWorkflow}
  aws:ec2/amiLaunchPermission:AmiLaunchPermission:
    arns: arn:{partition}:ec2:{region}::image/*
    read: ec2:DescribeImageAttribute
    change: ec2:ModifyImageAttribute
  aws:ssm/parameter:Parameter:
    arns: ssm:parameter/fireyard/releases/{stack}/*
    list: DescribeParameters
    read: GetParameter GetParameters ListTagsForResource
    write: PutParameter AddTagsToResource RemoveTagsFromResource DeleteParameter

  # Cluster and hosts
  aws:eks/cluster:Cluster:
    arns: &cluster eks:cluster/fireyard-{stack}
    read: DescribeCluster DescribeUpdate
    write: UpdateClusterConfig UpdateClusterVersion TagResource UntagResource DeleteCluster
    also:
      - {arns: "*", create: eks:CreateCluster eks:TagResource}
  aws:eks/accessEntry:AccessEntry:
    arns: &access-entries eks:access-entry/fireyard-{stack}/*
    read: DescribeAccessEntry
    write: UpdateAccessEntry TagResource UntagResource DeleteAccessEntry
    also:
      - {arns: *cluster, write: CreateAccessEntry}
  aws:eks/accessPolicyAssociation:AccessPolicyAssociation:
    arns: *access-entries
    read: ListAssociatedAccessPolicies
    write: AssociateAccessPolicy DisassociateAccessPolicy
  aws:eks/addon:Addon:
    arns: eks:addon/fireyard-{stack}/*
    read: DescribeAddon DescribeUpdate
    write: UpdateAddon TagResource UntagResource DeleteAddon
    also:
      - {arns: *cluster, write: CreateAddon}
  aws:eks/podIdentityAssociation:PodIdentityAssociation:
    arns: eks:podidentityassociation/fireyard-{stack}/*
    read: DescribePodIdentityAssociation
    write: UpdatePodIdentityAssociation TagResource UntagResource DeletePodIdentityAssociation
    also:
      - {arns: *cluster, write: CreatePodIdentityAssociation}
  aws:eks/nodeGroup:NodeGroup:
    arns: eks:nodegroup/fireyard-{stack}/*
    read: DescribeNodegroup DescribeUpdate
    write: UpdateNodegroupConfig UpdateNodegroupVersion TagResource UntagResource DeleteNodegroup
    also:
      - {arns: *cluster, write: CreateNodegroup}
      - {arns: iam:role/aws-service-role/*, read: GetRole}
  aws:ec2/launchTemplate:LaunchTemplate:
    arns: ec2:launch-template/*
    list: DescribeLaunchTemplates DescribeLaunchTemplateVersions DescribeInstanceTypes
    create: CreateLaunchTemplate
    # Auto Scaling and EKS check that the caller could launch the template's instances itself.
    change: CreateLaunchTemplateVersion ModifyLaunchTemplate DeleteLaunchTemplate RunInstances
    also:
      - arns: >-
          ec2:instance/* ec2:volume/* ec2:network-interface/* ec2:security-group/*
          ec2:spot-instances-request/* resource-groups:group/* arn:{partition}:ec2:{region}:*:subnet/*
          arn:{partition}:ec2:{region}:*:capacity-reservation/* arn:{partition}:ec2:{region}::image/*
        write: RunInstances
        when: from-template
      - arns: ec2:instance/* ec2:volume/* ec2:network-interface/* ec2:spot-instances-request/*
        write: CreateTags
        when: during-creation
  aws:autoscaling/group:Group:
    arns: &host-groups autoscaling:autoScalingGroup:*:autoScalingGroupName/fireyard-*
    list: DescribeAutoScalingGroups DescribeScalingActivities DescribeTrafficSources DescribeWarmPool
    # Deleting a group first removes its hosts' scale-in protection.
    write: >-
      CreateAutoScalingGroup UpdateAutoScalingGroup SuspendProcesses ResumeProcesses
      CreateOrUpdateTags DeleteTags SetInstanceProtection DeleteAutoScalingGroup
  aws:autoscaling/lifecycleHook:LifecycleHook:
    {arns: *host-groups, list: DescribeLifecycleHooks, write: PutLifecycleHook DeleteLifecycleHook}
  aws:autoscaling/attachment:Attachment:
    arns: autoscaling:autoScalingGroup:*:autoScalingGroupName/eks-control-*
    write: AttachLoadBalancerTargetGroups DetachLoadBalancerTargetGroups
    when: cluster-nodes
    also:
      - {list: autoscaling:DescribeAutoScalingGroups autoscaling:DescribeLoadBalancerTargetGroups}
  aws:ssm/document:Document:
    arns: ssm:document/fireyard-{stack}-shell
    read: DescribeDocument GetDocument DescribeDocumentPermission ListTagsForResource
    write: >-
      CreateDocument UpdateDocument UpdateDocumentDefaultVersion AddTagsToResource
      RemoveTagsFromResource DeleteDocument

  # Endpoint
  aws:acm/certificate:Certificate:
    arns: acm:certificate/*
    read: DescribeCertificate ListTagsForCertificate
    create: ImportCertificate AddTagsToCertificate
    change: ImportCertificate AddTagsToCertificate RemoveTagsFromCertificate DeleteCertificate
    also:
      - {arns: "*", create: acm:RequestCertificate}
  aws:acm/certificateValidation:CertificateValidation:
    {arns: acm:certificate/*, read: DescribeCertificate}
  aws:route53/record:Record:
    arns: route53:hostedzone/{hosted_zone}
    read: GetHostedZone ListResourceRecordSets
    write: ChangeResourceRecordSets
    also:
      - {arns: route53:change/*, read: GetChange}
  aws:lb/loadBalancer:LoadBalancer:
    arns: &load-balancers elasticloadbalancing:loadbalancer/app/fireyard-*
    list: >-
      DescribeLoadBalancers DescribeLoadBalancerAttributes DescribeCapacityReservation DescribeTags
      ec2:DescribeAccountAttributes ec2:DescribeInternetGateways ec2:DescribeNetworkInterfaces
    write: >-
      CreateLoadBalancer ModifyLoadBalancerAttributes SetSecurityGroups SetSubnets AddTags RemoveTags
      DeleteLoadBalancer
  aws:lb/targetGroup:TargetGroup:
    arns: elasticloadbalancing:targetgroup/fireyard-*
    list: DescribeTargetGroups DescribeTargetGroupAttributes DescribeTags
    write: CreateTargetGroup ModifyTargetGroup ModifyTargetGroupAttributes AddTags RemoveTags DeleteTargetGroup
  aws:lb/listener:Listener:
    arns: &listeners elasticloadbalancing:listener/app/fireyard-*
    list: DescribeListeners DescribeListenerAttributes DescribeTags
    write: ModifyListener ModifyListenerAttributes AddTags RemoveTags DeleteListener
    also:
      - {arns: *load-balancers, write: CreateListener}
  aws:lb/listenerCertificate:ListenerCertificate:
    arns: *listeners
    list: DescribeListenerCertificates
    write: AddListenerCertificates RemoveListenerCertificates
  aws:lb/listenerRule:ListenerRule:
    arns: elasticloadbalancing:listener-rule/app/fireyard-*
    list: DescribeRules DescribeTags
    write: ModifyRule SetRulePriorities AddTags RemoveTags DeleteRule
    also:
      - {arns: *listeners, write: CreateRule}

  # Monitoring
  aws:cloudwatch/logGroup:LogGroup:
    arns: >-
      logs:log-group:/fireyard/{stack} logs:log-group:/fireyard/{stack}:* logs:log-group:/fireyard/{stack}/*
      logs:log-group:/aws/eks/fireyard-{stack}/* logs:log-group:/aws/vendedlogs/prometheus/fireyard-{stack}
      logs:log-group:/aws/vendedlogs/prometheus/fireyard-{stack}:*
    list: DescribeLogGroups
    read: ListTagsForResource
    write: >-
      CreateLogGroup PutRetentionPolicy AssociateKmsKey DisassociateKmsKey TagLogGroup TagResource
      UntagResource DeleteLogGroup
  aws:cloudwatch/metricAlarm:MetricAlarm:
    arns: cloudwatch:alarm:fireyard-{stack}-*
    read: DescribeAlarms ListTagsForResource
    write: PutMetricAlarm TagResource UntagResource DeleteAlarms
  aws:sns/topic:Topic:
    arns: &topics sns:fireyard-*
    read: GetTopicAttributes ListTagsForResource
    write: CreateTopic SetTopicAttributes TagResource UntagResource DeleteTopic
  aws:sns/topicPolicy:TopicPolicy:
    {arns: *topics, read: GetTopicAttributes, write: SetTopicAttributes}
  aws:sns/topicSubscription:TopicSubscription:
    arns: *topics
    list: GetSubscriptionAttributes
    read: ListSubscriptionsByTopic
    write: Subscribe
    also:
      - {arns: "*", write: sns:SetSubscriptionAttributes sns:Unsubscribe}
  aws:amp/workspace:Workspace:
    arns: &workspaces aps:workspace/*
    list: logs:DescribeResourcePolicies
    read: DescribeWorkspace DescribeLoggingConfiguration ListTagsForResource
    change: >-
      UpdateWorkspaceAlias CreateLoggingConfiguration UpdateLoggingConfiguration
      DeleteLoggingConfiguration TagResource UntagResource DeleteWorkspace
    also:
      - {arns: "*", create: aps:CreateWorkspace aps:TagResource}
      # The workspace sets up the delivery of its logs with the caller's permissions.
      - arns: "*"
        write: >-
          logs:CreateLogDelivery logs:GetLogDelivery logs:ListLogDeliveries logs:UpdateLogDelivery
          logs:DeleteLogDelivery logs:PutResourcePolicy
  aws:amp/workspaceConfiguration:WorkspaceConfiguration:
    {arns: *workspaces, read: DescribeWorkspaceConfiguration, change: UpdateWorkspaceConfiguration}
  aws:amp/alertManagerDefinition:AlertManagerDefinition:
    arns: *workspaces
    read: DescribeAlertManagerDefinition
    change: CreateAlertManagerDefinition PutAlertManagerDefinition DeleteAlertManagerDefinition
  aws:amp/ruleGroupNamespace:RuleGroupNamespace:
    arns: aps:rulegroupsnamespace/*/fireyard
    read: DescribeRuleGroupsNamespace ListTagsForResource
    write: CreateRuleGroupsNamespace PutRuleGroupsNamespace TagResource UntagResource DeleteRuleGroupsNamespace
    also:
      - {arns: *workspaces, change: CreateRuleGroupsNamespace}
  aws:amp/scraper:Scraper:
    arns: aps:scraper/*
    read: DescribeScraper ListTagsForResource
    create: CreateScraper
    change: UpdateScraper TagResource UntagResource DeleteScraper
    also:
      - {arns: *workspaces, change: CreateScraper UpdateScraper}
      - {arns: *cluster, write: aps:CreateScraper}

look-ups:
  get_availability_zones: {list: ec2:DescribeAvailabilityZones}
  get_caller_identity: {} # Needs no permission.
  get_default_tags: {} # Makes no request.
  get_region: {} # Makes no request.
  ebs.get_default_kms_key: {list: ec2:GetEbsDefaultKmsKeyId}
  ec2.get_ami_ids: {list: ec2:DescribeImages}
  ec2.get_eips: {list: ec2:DescribeAddresses}
  ec2.get_instance_type: {list: ec2:DescribeInstanceTypes}
  ec2.get_instance_type_offerings: {list: ec2:DescribeInstanceTypeOfferings}
  ec2.get_instances: {list: ec2:DescribeInstances}
  ec2.get_network_interfaces: {list: ec2:DescribeNetworkInterfaces}
  ec2.get_prefix_list: {list: ec2:DescribePrefixLists}
  ec2.get_route_table: {list: ec2:DescribeRouteTables}
  ec2.get_route_tables: {list: ec2:DescribeRouteTables}
  ec2.get_subnet: {list: ec2:DescribeSubnets}
  ec2.get_vpc: {arns: "ec2:vpc/{vpc}", list: DescribeVpcs DescribeRouteTables, read: DescribeVpcAttribute}
  ec2.get_vpcs: {list: ec2:DescribeVpcs}
  ecr.get_image: {arns: *repository, read: DescribeImages DescribeRepositories}
  ecr.get_images: {arns: *repository, read: ListImages DescribeImages}
  eks.get_addon_version: {list: eks:DescribeAddonVersions}
  eks.get_cluster: {arns: *cluster, read: DescribeCluster}
  eks.get_clusters: {list: eks:ListClusters}
  eks.get_node_group: {arns: "eks:nodegroup/fireyard-{stack}/*", read: DescribeNodegroup}
  eks.get_node_groups: {arns: *cluster, read: ListNodegroups}
  iam.get_session_context: {arns: iam:role/*, read: GetRole} # The caller's own role, whatever its name.
  kms.get_key: {arns: kms:key/*, read: DescribeKey}
  route53.get_zone: {arns: "route53:hostedzone/{hosted_zone}", read: GetHostedZone ListTagsForResource}
  s3.get_bucket: {arns: "s3:{bucket}", read: ListBucket GetBucketLocation GetBucketWebsite}
  servicequotas.get_service_quota:
    list: servicequotas:GetServiceQuota servicequotas:GetAWSDefaultServiceQuota
  ssm.get_parameter:
    {arns: "arn:{partition}:ssm:{region}:*:parameter/aws/service/eks/*", read: ssm:GetParameter}
