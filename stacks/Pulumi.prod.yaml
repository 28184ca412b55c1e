# A production stack: redundant, backed up and protected from deletion.
# Every setting is described in docs/reference/stack-settings.md.
config:
  aws:region: us-east-1
  aws:defaultTags:
    tags:
      fireyard-stack: prod
  fireyard:production: true
  # A production stack is refused until it has these three settings:
  # fireyard:cluster:
  #   adminArns: [arn:aws:iam::123456789012:role/deployer]
  #   allowedCidrs: [203.0.113.0/24] # Or `private: true`, in an existing VPC.
  # pulumi config set --secret --path 'monitoring.pageTo[0]' URL_OR_EMAIL
  fireyard:hostGroups:
    main:
      instanceType: m6id.metal
      minSize: 2
      maxSize: 6
  fireyard:control:
    nodes: 3
    minReplicas: 3
