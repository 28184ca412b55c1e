"""Building the template named `base`, which sandboxes use by default."""

import shlex
import tomllib
from pathlib import Path

import zstandard

from fireyard.images import debian
from fireyard.images.cache import BuildCache
from fireyard.images.pins import DATA, pins
from fireyard.model import limits
from fireyard.model.templates import PACKED_DISK_FILE, RELEASE_FILE, BuiltTemplate, TemplateVersion
from fireyard.system import ext4
from fireyard.system.files import remove_tree, sha256_of

_RECIPE = DATA / "base.toml"
_SETUP = DATA / "base.sh"


def base_template(cache: BuildCache) -> BuiltTemplate:
    """Return the `base` template's disk and description, building them if needed."""
    inputs: list[Path | str] = [pins().debian.suite, _RECIPE, _SETUP]
    inputs += [Path(__file__), Path(debian.__file__), Path(ext4.__file__)]
    return BuiltTemplate.read(cache.get("base", inputs, "Building the base template", _build))


def _build(folder: Path) -> None:
    recipe = tomllib.loads(_RECIPE.read_text())
    root, image = folder / "root", folder / "disk.ext4"
    debian.bootstrap(
        root,
        "minbase",
        recipe["packages"],
        "--dpkgopt=path-exclude=/usr/share/man/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        f'--customize-hook=chroot "$1" sh <{shlex.quote(str(_SETUP))}',
    )
    # This is the smallest disk that a sandbox may have. The guest grows the filesystem.
    ext4.make_ext4(root, image, limits.MIN_DISK_MIB)
    remove_tree(root)
    with image.open("rb") as raw, (folder / PACKED_DISK_FILE).open("wb") as packed:
        zstandard.ZstdCompressor(threads=-1).copy_stream(raw, packed)
    image.unlink()
    release = TemplateVersion(
        disk_sha256=sha256_of(folder / PACKED_DISK_FILE), user=recipe["user"], size=recipe["size"]
    )
    (folder / RELEASE_FILE).write_text(release.model_dump_json(exclude_none=True))
