"""Create the host's btrfs data disk from its blank disks, or mount the existing data disk.

Only a disk with no signature of any kind is ever formatted. Uses only the standard library of
Python 3.9.
"""

import json
import os
import subprocess
from dataclasses import dataclass

MOUNT_POINT = "/var/lib/fireyard"
LABEL = "fireyard"
INSTANCE_MODEL = os.environ.get("FIREYARD_INSTANCE_DISK_MODEL", "Amazon EC2 NVMe Instance Storage")
EBS_MODEL = "Amazon Elastic Block Store"


@dataclass(frozen=True)
class Disk:
    """A block device, and whether it is blank or already part of the data disk."""

    path: str
    model: str
    is_data_disk: bool
    is_blank: bool


def choose_disks_to_format(disks: "list[Disk]") -> "list[str]":
    """Return the blank instance disks, or the blank EBS disks if there is no instance storage.

    Return an empty list if the data disk already exists.
    """
    if any(disk.is_data_disk for disk in disks):
        return []
    has_instance_storage = any(disk.model == INSTANCE_MODEL for disk in disks)
    model = INSTANCE_MODEL if has_instance_storage else EBS_MODEL
    blank = [disk.path for disk in disks if disk.model == model and disk.is_blank]
    if not blank:
        raise SystemExit(
            f"Cannot create the data disk: there is no blank disk of model {model!r}. "
            "No disk was changed. Run `lsblk --fs` to see what the disks hold."
        )
    return blank


def find_disks() -> "list[Disk]":
    """List the machine's disks without changing them."""
    listing = run("lsblk", "--json", "--paths", "--tree", "--output", "NAME,TYPE,MODEL,MOUNTPOINT")
    disks = []
    for device in json.loads(listing)["blockdevices"]:
        if device["type"] != "disk" or not device["model"]:
            continue
        # Without --all or --offset, wipefs only lists what it recognises.
        found = run("wipefs", "--no-act", "--json", "--output", "TYPE,LABEL", device["name"])
        signatures = json.loads(found or "{}").get("signatures", [])
        is_in_use = bool(device.get("children") or device["mountpoint"])
        disks.append(
            Disk(
                path=device["name"],
                model=device["model"].strip(),
                is_data_disk={"type": "btrfs", "label": LABEL} in signatures,
                is_blank=not signatures and not is_in_use,
            )
        )
    return disks


def run(*command: str) -> str:
    """Run a command and return its output."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    """Mount the data disk, creating it first if necessary."""
    if os.path.ismount(MOUNT_POINT):
        return
    disks = find_disks()
    for disk in disks:
        if not disk.is_blank and not disk.is_data_disk:
            print(f"Skipping {disk.path}: the disk is in use or holds other data.")
    blank = choose_disks_to_format(disks)
    if blank:
        # Striped for speed: a host that loses a disk is replaced, not repaired.
        profiles = ["--data", "raid0", "--metadata", "raid1"] if len(blank) > 1 else []
        run("mkfs.btrfs", "--label", LABEL, *profiles, *blank)
    members = blank or [disk.path for disk in disks if disk.is_data_disk]
    options = ["noatime", "discard=async", *(f"device={path}" for path in members)]
    os.makedirs(MOUNT_POINT, exist_ok=True)
    run("mount", "-t", "btrfs", "-o", ",".join(options), members[0], MOUNT_POINT)
    print(f"Mounted {', '.join(members)} on {MOUNT_POINT}.")


if __name__ == "__main__":
    main()
