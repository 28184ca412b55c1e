"""Making ext4 images without mounting them."""

from pathlib import Path

from fireyard.system.programs import run

BLOCK_BYTES = 4096
BYTES_PER_INODE = 16_384

# Every feature is named, so that an image does not depend on the host's mke2fs.conf.
_FEATURES = (
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,"
    "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)


def mkfs_command(root: Path | None, image: Path, size_mib: int, *options: str) -> list[str]:
    """Return the command that makes an ext4 image, filled from the folder `root` if given."""
    return [
        *("mkfs.ext4", "-q", "-b", str(BLOCK_BYTES), "-I", "256", "-i", str(BYTES_PER_INODE)),
        *("-m", "0", "-O", _FEATURES, *options),
        *(("-d", str(root)) if root else ()),
        *(str(image), f"{size_mib}M"),
    ]


def make_ext4(root: Path | None, image: Path, size_mib: int, *options: str) -> None:
    """Make an ext4 image, filled from the folder `root` if given. This blocks."""
    program, *arguments = mkfs_command(root, image, size_mib, *options)
    run(program, *arguments)
