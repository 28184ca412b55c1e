"""Debian's servers, unpacked rather than installed, since installing one would start it."""

import subprocess

from stand_in.pulumi_tools import TOOLS


def debian_program(package, name):
    def unpack(folder):
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        (archive,) = folder.glob("*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
        archive.unlink()

    return TOOLS.get("debian", [package], f"Unpacking {package}", unpack) / "usr/bin" / name
