"""The worker's part of a template build: making disks from OCI images and from snapshots."""
