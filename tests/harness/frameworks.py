"""Harbor, Inspect and deepagents, installed with Fireyard's extras in a Python of their own."""

import os
import subprocess

from harness.e2b_clients import variables_of
from harness.platform import REPOSITORY
from harness.servers import conda_environment
from stand_in.pulumi_tools import TOOLS

_PACKAGES = [
    *("harbor[e2b]==0.26.0", "inspect-ai==0.3.299", "deepagents==0.7.32"),
    *("langchain-tests==1.1.9", "mypy", "types-pyyaml"),
]
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HARBOR_TELEMETRY": "0",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


def frameworks_bin():
    def install(folder):
        uv, python = REPOSITORY / ".tools/bin/uv", conda_environment("python=3.12") / "bin/python"
        subprocess.run(
            [uv, "venv", "-q", "--relocatable", "-p", python, folder / "env"], check=True
        )
        project = ["--editable", f"{REPOSITORY}[harbor,inspect,deepagents]"]
        installing = [uv, "pip", "install", "-q", "--compile-bytecode", "-p", folder / "env"]
        subprocess.run([*installing, *project, *_PACKAGES], check=True, cwd=folder)

    inputs = [*_PACKAGES, str(REPOSITORY), REPOSITORY / "pyproject.toml"]
    return TOOLS.get("frameworks", inputs, "Installing the frameworks", install) / "env/bin"


def start(world, folder, program, *arguments, api_key=None):
    """Start a framework's program in the sealed network, so that it can reach only the platform."""
    platform, _, namespace = world
    key = api_key or platform.api_key
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    env |= _OFFLINE | variables_of(platform) | {"HOME": str(folder), "COLUMNS": "200"}
    env |= {"FIREYARD_URL": platform.url, "FIREYARD_API_KEY": key, "E2B_API_KEY": key}
    command = [*namespace.prefix, frameworks_bin() / program, *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=env, cwd=folder, stdin=subprocess.DEVNULL, **output)


def run(*arguments, **options):
    """Like `start`. Returns the output of a program that succeeded."""
    with start(*arguments, **options) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output[-8000:]
    return output
