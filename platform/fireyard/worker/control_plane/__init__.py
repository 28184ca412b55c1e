"""The worker's calls to the control plane: registration and heartbeats."""
