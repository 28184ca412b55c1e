"""The guest bundle: Debian's runtime, with the agent and its start-up scripts added."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

from fireyard.guest.trust import TRUST_ENVIRONMENT
from fireyard.images.cache import BuildCache
from fireyard.images.pins import DATA
from fireyard.images.runtime import DRIVE_FOLDER, compile_python, guest_runtime, standard_library
from fireyard.model import limits
from fireyard.model.bundle import (
    AGENT_DRIVE_FILE,
    BUNDLE_FILES,
    BUNDLE_MANIFEST_FILE,
    INITRAMFS_FILE,
    KERNEL_FILE,
    GuestBundle,
)
from fireyard.system import ext4
from fireyard.system.files import remove_tree, sha256_of
from fireyard.system.programs import run

_AGENT_SOURCES = sorted((Path(__file__).parents[1] / "guest").glob("*.py"))
_INIT = DATA / "init.sh"
_DRIVE_SCRIPTS = {
    name: DATA / f"{Path(name).name}.sh"
    for name in ("supervise", "modprobe", "python", "containers/runc")
}
_BOOT_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "virtio-rng",
    "virtio_balloon",
)


def guest_bundle(cache: BuildCache) -> Path:
    """Return the folder with the kernel, initramfs and agent drive, building it if needed."""
    runtime = guest_runtime(cache)
    inputs: list[Path | str] = [runtime.name, Path(__file__), _INIT]
    inputs += [*_DRIVE_SCRIPTS.values(), *_AGENT_SOURCES]
    return cache.get("bundle", inputs, "Packing the guest agent", partial(_build, runtime))


def _build(runtime: Path, folder: Path) -> None:
    shutil.copy(runtime / KERNEL_FILE, folder)
    _build_initramfs(runtime / DRIVE_FOLDER, folder)
    _build_agent_drive(runtime / DRIVE_FOLDER, folder)
    hashes = "".join(sha256_of(folder / name) for name in BUNDLE_FILES)
    manifest = GuestBundle(
        digest=hashlib.sha256(hashes.encode()).hexdigest(),
        kernel_version=_modules_folder(runtime / DRIVE_FOLDER).name,
    )
    (folder / BUNDLE_MANIFEST_FILE).write_text(manifest.model_dump_json())


def _build_initramfs(runtime_drive: Path, folder: Path) -> None:
    tree = folder / "tree"
    (tree / "modules").mkdir(parents=True)
    shutil.copy(runtime_drive / "busybox", tree)
    _install_script(_INIT, tree / "init")
    for number, module in enumerate(_in_loading_order(_modules_folder(runtime_drive))):
        shutil.copy(module, tree / "modules" / f"{number:02}-{module.name}")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = run(tree / "busybox", "cpio", "-o", "-H", "newc", stdin=names.encode(), cwd=tree)
    (folder / INITRAMFS_FILE).write_bytes(archive)
    remove_tree(tree)


def _modules_folder(runtime_drive: Path) -> Path:
    (folder,) = (runtime_drive / "lib/modules").iterdir()
    return folder


def _in_loading_order(modules: Path) -> list[Path]:
    """List the boot modules and their dependencies, each after the modules that it needs."""
    needs = {}
    for line in (modules / "modules.dep").read_text().splitlines():
        module, _, dependencies = line.partition(":")
        needs[Path(module).stem] = [*reversed(dependencies.split()), module]
    ordered = dict.fromkeys(path for name in _BOOT_MODULES for path in needs[name])
    return [modules / path for path in ordered]


def _build_agent_drive(runtime_drive: Path, folder: Path) -> None:
    tree = folder / "tree"
    shutil.copytree(runtime_drive, tree, symlinks=True)
    package = standard_library(tree) / "fireyard_agent"
    package.mkdir()
    for source in _AGENT_SOURCES:
        shutil.copyfile(source, package / source.name)
    compile_python(tree, package)
    for name, script in _DRIVE_SCRIPTS.items():
        _install_script(script, tree / name)
    variables = (json.dumps(f"{name}={value}") for name, value in TRUST_ENVIRONMENT.items())
    (tree / "containers/variables").write_text(",".join(variables) + "\n")
    content_mib = sum(path.lstat().st_blocks for path in tree.rglob("*")) * 512 // limits.MIB
    ext4.make_ext4(tree, folder / AGENT_DRIVE_FILE, content_mib + 16, "-O", "^has_journal")
    remove_tree(tree)


def _install_script(source: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, destination)
    destination.chmod(0o755)
