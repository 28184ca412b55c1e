# A cheap stack for trying Fireyard: small hosts with nested virtualisation, and none while idle.
# Every setting is described in docs/reference/stack-settings.md.
config:
  aws:region: us-east-1
  aws:defaultTags:
    tags:
      fireyard-stack: dev
  fireyard:hostGroups:
    main:
      instanceType: m8id.2xlarge
      minSize: 0
      maxSize: 2
  fireyard:pools:
    default:
      minSize: 0 # A standby VM would keep a host running.
  fireyard:control:
    instanceType: t3.medium
  fireyard:database:
    instanceClass: db.t4g.small
