"""The sandboxes on this host.

`host` admits them, `sandbox_vm` is the lifecycle of each, and `saver` pauses and saves a VM.
"""
