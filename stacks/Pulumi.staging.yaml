# A staging stack: the same host type as prod, without the redundancy.
# Every setting is described in docs/reference/stack-settings.md.
config:
  aws:region: us-east-1
  aws:defaultTags:
    tags:
      fireyard-stack: staging
  fireyard:hostGroups:
    main:
      instanceType: m6id.metal
      minSize: 1
      maxSize: 2
  fireyard:database:
    instanceClass: db.t4g.small
