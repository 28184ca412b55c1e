"""The parts of the guest bundle that come from Debian: kernel, modules, busybox, Python, CAs."""

import re
import shutil
import struct
from pathlib import Path

from fireyard.images import debian
from fireyard.images.cache import BuildCache
from fireyard.images.pins import pins
from fireyard.model.bundle import KERNEL_FILE
from fireyard.system.files import remove_tree
from fireyard.system.programs import HostError, run

DRIVE_FOLDER = "drive"

_LOADER = "ld-linux-x86-64.so.2"
_LIBRARIES = "lib/x86_64-linux-gnu"
_UNUSED_MODULES = ("test", "unittest", "lib2to3", "pydoc_data", "config-*", "sitecustomize.py")
_EXTENSIONS = ("_ctypes", "_json", "_queue", "_ssl", "_typing", "resource", "termios")


def guest_runtime(cache: BuildCache) -> Path:
    """Return the folder with the kernel and the agent drive's files, building it if needed."""
    inputs: list[Path | str] = [pins().debian.model_dump_json(), Path(__file__)]
    return cache.get("runtime", inputs, "Building the guest kernel and runtime", _build)


def standard_library(drive: Path) -> Path:
    """Return the folder of Python's standard library on the agent drive."""
    return drive / "lib" / pins().debian.python


def compile_python(drive: Path, folder: Path) -> None:
    """Compile `folder` with the drive's own Python. The guest cannot: the drive is read-only."""
    run(
        *(drive / "lib" / _LOADER, "--library-path", drive / "lib", drive / "bin/python"),
        *("-I", "-S", "-B", "-m", "compileall", "-q", "-f", "-s", drive, "-p", "/.fireyard"),
        *("--invalidation-mode", "unchecked-hash", folder),
    )


def _build(folder: Path) -> None:
    root, drive = folder / "root", folder / DRIVE_FOLDER
    python = pins().debian.python
    packages = ["linux-image-cloud-amd64", "kmod", "busybox-static", "ca-certificates", python]
    debian.bootstrap(root, "extract", packages)
    (kernel,) = (root / "boot").glob("vmlinuz-*")
    (folder / KERNEL_FILE).write_bytes(_unpack_kernel(kernel.read_bytes()))

    version = kernel.name.removeprefix("vmlinuz-")
    shutil.copytree(root / "lib/modules" / version, drive / "lib/modules" / version)
    shutil.copy(root / "bin/busybox", drive)
    run(*_loader_of(root), "--argv0", "depmod", root / "bin/kmod", "-b", drive, version)

    public_roots = sorted((root / "usr/share/ca-certificates/mozilla").glob("*.crt"))
    (drive / "public-roots.crt").write_bytes(b"".join(map(Path.read_bytes, public_roots)))

    _copy_python(root, drive, python)
    compile_python(drive, standard_library(drive))
    remove_tree(root)


def _loader_of(root: Path) -> tuple[Path, str, str]:
    """Return the command prefix that runs a program of `root` with that root's libraries."""
    search_path = f"{root / _LIBRARIES}:{root / 'usr' / _LIBRARIES}"
    return root / _LIBRARIES / _LOADER, "--library-path", search_path


def _unpack_kernel(bzimage: bytes) -> bytes:
    """Take the ELF kernel, which both VMMs boot directly, out of its self-extracting wrapper."""
    # The offsets are those of the x86 boot protocol's setup header.
    setup_sectors = bzimage[0x1F1]
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    # The payload's last four bytes give its unpacked size, and are not LZ4.
    return run("lz4", "-dc", stdin=bzimage[start : start + length - 4])


def _copy_python(root: Path, drive: Path, python: str) -> None:
    library = standard_library(drive)
    skipped = shutil.ignore_patterns(*_UNUSED_MODULES, "*.so")
    shutil.copytree(root / "usr/lib" / python, library, ignore=skipped, symlinks=True)
    (drive / "bin").mkdir()
    binaries = [Path(shutil.copy(root / "usr/bin" / python, drive / "bin/python"))]
    for extension in (root / "usr/lib" / python / "lib-dynload").iterdir():
        if extension.name.partition(".")[0] in _EXTENSIONS:
            binaries.append(Path(shutil.copy(extension, library / "lib-dynload")))

    # libgcc is loaded on demand, when a thread ends.
    needed = {root / _LIBRARIES / _LOADER, root / _LIBRARIES / "libgcc_s.so.1"}
    for binary in binaries:
        listing = run(*_loader_of(root), "--list", binary).decode()
        needed.update(map(Path, re.findall(r"=> (/.*) \(0x", listing)))
    for shared in needed:
        if not shared.is_relative_to(root):
            raise HostError(f"The guest's Python needs {shared.name}, which no package brought.")
        shutil.copy(shared, drive / "lib")
