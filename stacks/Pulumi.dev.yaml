# A cheap stack for trying Fireyard: one small host with nested virtualisation.
# Every setting is described in docs/reference/stack-settings.md.
config:
  aws:region: us-east-1
  aws:defaultTags:
    tags:
      fireyard-stack: dev
  fireyard:hostGroups:
    main:
      instanceType: m8id.2xlarge
      minSize: 1
      maxSize: 2
  fireyard:control:
    instanceType: t3.medium
  fireyard:database:
    instanceClass: db.t4g.small
