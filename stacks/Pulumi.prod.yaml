# A production stack: redundant, backed up and protected from deletion.
# Every setting is described in docs/reference/stack-settings.md.
config:
  aws:region: us-east-1
  aws:defaultTags:
    tags:
      fireyard-stack: prod
  fireyard:production: true
  fireyard:hostGroups:
    main:
      instanceType: m6id.metal
      minSize: 2
      maxSize: 6
  fireyard:control:
    nodes: 3
    minReplicas: 3
