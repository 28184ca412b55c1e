"""A Debian stand-in for Amazon's EKS image, and the host image that is baked on top of it."""

import dataclasses
import gzip
import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

from fireyard.images import debian
from fireyard.system import ext4
from fireyard.system.files import remove_tree
from fireyard.system.programs import run
from harness.servers import conda_environment
from infra.config.builds import BakeConfig
from infra.images.recipes import host_recipe
from rehearsal.machine import DISK_MODEL, Machine
from stand_in.pulumi_tools import TOOLS

_NODE_PROGRAMS = ("kubernetes-node=1.34", "cni-plugins=1.3")
_PACKAGES = """btrfs-progs conntrack containerd curl dbus iproute2 iptables kmod linux-image-amd64
    openssh-server procps python3 systemd-sysv udev""".split()  # noqa: SIM905
_UNITS = {
    "kubelet": "kubelet --config /etc/kubernetes/kubelet.json $KUBELET_FLAGS",
    "kube-proxy": "kube-proxy --kubeconfig /etc/kubernetes/kube-proxy.kubeconfig",
}
_UNIT = """[Unit]
After=containerd.service
[Service]
EnvironmentFile=/etc/kubernetes/environment
ExecStart=/usr/local/bin/{}
Restart=always
RestartSec=5
[Install]
WantedBy=multi-user.target
"""
# Its packages are in the parent already, as the builder reaches no mirror.
_DISTRIBUTION_STEP = f"""
echo 'FIREYARD_INSTANCE_DISK_MODEL={DISK_MODEL}' >/etc/default/fireyard
grep -v '^#' kernel-arguments | xargs >/boot/arguments
"""
_BUILDER = 9


def node_image():
    inputs = [*_PACKAGES, *_NODE_PROGRAMS, *_UNITS.values(), _UNIT]
    return TOOLS.get("node", inputs, "Building a node's image", _build_node)


def host_image(firecracker_dir, scratch):
    """Run Image Builder's document on a builder. One step, and Firecracker's address, differ."""
    parent = node_image()
    recipe = host_recipe(parent.name, BakeConfig())
    version, release = _as_release(firecracker_dir)
    pins = {
        "VERSION": version,
        "URL": "file:///tmp/release",
        "SHA256": hashlib.sha256(release).hexdigest(),
    }
    pinned = "".join(f"FIRECRACKER_{name}={value}\n" for name, value in pins.items())
    ours = {
        "hostimage/ami/steps/10-distribution.sh": _DISTRIBUTION_STEP.encode(),
        "hostimage/ami/pins.env": pinned.encode(),
    }
    assert ours.keys() <= recipe.files.keys()
    recipe = dataclasses.replace(recipe, files=recipe.files | ours)

    def bake(folder):
        download, build = json.loads(recipe.component("", ""))["phases"][0]["steps"]
        with Machine(scratch, parent, _BUILDER, memory_gib=2) as builder:
            builder.boot(has_kvm=False)
            builder.run("cat >/tmp/release", release)
            builder.run(f"cat >{download['inputs'][0]['destination']}", recipe.archive)
            builder.run("\n".join(build["inputs"]["commands"]))
            (folder / "arguments").write_text(builder.run("cat /boot/arguments"))
            builder.shut_down()
            run("cp", "--sparse=always", builder.folder / "root.ext4", folder)
        for name in ("vmlinuz", "initrd.img", "key"):
            shutil.copy(parent / name, folder)

    return TOOLS.get("baked-host", [recipe.hash], "Baking the host's image", bake)


def _as_release(folder):
    """Its version, and an archive that is laid out as Firecracker's releases are."""
    version = run(Path(folder, "firecracker"), "--version").decode().split()[1]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for program in ("firecracker", "jailer"):
            member = tarfile.TarInfo(f"release-{version}-x86_64/{program}-{version}-x86_64")
            content = Path(folder, program).read_bytes()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return version, gzip.compress(packed.getvalue(), compresslevel=1, mtime=0)


def _build_node(folder):
    root, programs = folder / "root", conda_environment(*_NODE_PROGRAMS) / "bin"
    debian.bootstrap(root, "minbase", _PACKAGES)
    for name, command in _UNITS.items():
        shutil.copy(programs / name, root / "usr/local/bin")
        (root / f"etc/systemd/system/{name}.service").write_text(_UNIT.format(command))
    (root / "opt/cni/bin").mkdir(parents=True, exist_ok=True)
    for plugin in ("host-local", "loopback", "ptp"):
        shutil.copy(programs.parent / "lib/cni" / plugin, root / "opt/cni/bin")
    (root / "etc/hostname").unlink()
    (root / "etc/resolv.conf").write_text("")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    (root / "root/.ssh").mkdir(mode=0o700, exist_ok=True)
    shutil.copy(folder / "key.pub", root / "root/.ssh/authorized_keys")
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(next((root / "boot").glob(f"{name}-*")), folder / name)
    (folder / "arguments").write_text("quiet")
    ext4.make_ext4(root, folder / "root.ext4", 12 * 1024)
    remove_tree(root)
