"""The one-machine platform: `fireyard up`, `fireyard down` and `fireyard doctor`.

It runs the same control plane, workers and gateways as a cluster does, and provides their database,
data disk and object store.
"""
