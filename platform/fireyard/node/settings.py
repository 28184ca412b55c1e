"""The node set-up's settings, which the Kubernetes stack sets."""

from pathlib import Path

from pydantic import PositiveInt

from fireyard.serving.kubernetes import KubernetesSettings


class NodeSettings(KubernetesSettings):
    """Where the data disk comes from, and which objects show that the platform still exists."""

    host_name: str
    platform_name: str
    """The platform's namespace. The data disk is labelled with this name."""
    node_dir: Path
    """A folder that has the same path on the node, and whose mounts propagate to the node."""
    data_device: Path | None = None
    data_file_gib: PositiveInt
    """The size of the loop file, if there is no `data_device`."""
    kvm_check: Path
    ready_port: int
    installed_objects: list[str]
    """API paths. The platform has been removed when none of these objects is left."""
