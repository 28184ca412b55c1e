"""The guest bundle: the kernel, initramfs and agent drive that every VM boots with."""

from pathlib import Path
from typing import Literal, Self

from fireyard.model.fields import Model

KERNEL_FILE = "vmlinux"
INITRAMFS_FILE = "initramfs"
AGENT_DRIVE_FILE = "agent.ext4"
BUNDLE_FILES = (KERNEL_FILE, INITRAMFS_FILE, AGENT_DRIVE_FILE)
BUNDLE_MANIFEST_FILE = "bundle.json"


class GuestBundle(Model):
    """The manifest of a guest bundle. The bundle is the same for every template."""

    format_version: Literal[1] = 1
    digest: str
    kernel_version: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest of the bundle in `folder`."""
        return cls.model_validate_json((folder / BUNDLE_MANIFEST_FILE).read_bytes())
