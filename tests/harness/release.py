"""The released commit, which the current code must be able to upgrade from."""

import subprocess

import pytest

from harness.platform import REPOSITORY

RELEASE = "fc98081"


def extract_release(folder, *paths):
    """Write the release's version of these paths into `folder`."""
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"This checkout does not have commit {RELEASE}. Run `git fetch --unshallow`.")
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output([*git, "archive", RELEASE, *paths])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
