"""E2B's own clients, aimed at a platform of ours and never at E2B's cloud."""

import importlib
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

from harness.platform import REPOSITORY
from stand_in.pulumi_tools import TOOLS

OLDEST = "2.21.1"

_OLDEST_PACKAGES = [f"e2b=={OLDEST}", "dockerfile-parse==2.0.1"]  # The newest has the rest.
_JAVASCRIPT = ["e2b@2.62.1", "@e2b/code-interpreter@2.9.1"]
_ADDRESSES = {"E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN"}
_oldest_modules = {}


@cache
def variables_of(platform):
    exported = dict(word.split("=") for word in shlex.split(platform.cli("env").stdout)[1::2])
    assert exported.keys() >= _ADDRESSES
    return {name: value for name, value in exported.items() if name.startswith("E2B_")}


@contextmanager
def aimed_at(platform):
    others = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
    direct = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost,.localhost")
    with mock.patch.dict(os.environ, others | direct | variables_of(platform), clear=True):
        yield


@contextmanager
def oldest_sdk():
    """For the block, `e2b` means that release. It imports parts of itself as it goes."""

    def install(folder):
        uv = [REPOSITORY / ".tools/bin/uv", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*uv, "--target", folder, *_OLDEST_PACKAGES], check=True)

    def take_modules():
        names = [name for name in sys.modules if name.split(".")[0] in ("e2b", "e2b_connect")]
        return {name: sys.modules.pop(name) for name in names}

    folder = TOOLS.get("e2b-python", _OLDEST_PACKAGES, f"Installing e2b {OLDEST}", install)
    newest = take_modules()
    sys.modules.update(_oldest_modules)
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            sdk = importlib.import_module("e2b")
            assert sdk.__file__.startswith(str(folder))
            yield sdk
    finally:
        _oldest_modules.update(take_modules())
        sys.modules.update(newest)


def javascript_sdk():
    """A folder in which Node finds it."""

    def install(folder):
        npm = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*npm, *_JAVASCRIPT], check=True)

    return TOOLS.get("e2b-javascript", _JAVASCRIPT, "Installing E2B's JavaScript SDK", install)
