"""SQL for snapshots, checkpoints, volumes and other stored objects."""
