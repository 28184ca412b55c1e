# Fireyard in the cluster of your kubeconfig. As it stands, this is a trial that runs its own
# PostgreSQL and object store. `scripts/images` builds the images, and prints their settings.
# Every setting is described in docs/reference/kubernetes.md.
config:
  pulumi:disable-default-providers: [aws]
  fireyard:target: kubernetes
  fireyard:hostGroups:
    # The nodes that have the label fireyard/host-group=main.
    main:
      memoryMib: 4096
      dataFileGib: 50
