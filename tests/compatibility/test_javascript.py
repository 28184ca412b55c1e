import json
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.e2b_clients import aimed_at, javascript_sdk


@pytest.mark.slow
def test_a_javascript_program_runs_unchanged(platform, tmp_path):
    (tmp_path / "node_modules").symlink_to(javascript_sdk() / "node_modules")
    (tmp_path / "context").write_text("from a context")
    program = shutil.copy(Path(__file__).with_name("program.mjs"), tmp_path)

    with aimed_at(platform):
        command = ["node", program, f"js-{secrets.token_hex(4)}"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "command": "node\nfrom a volume",
        "exitCode": 4,
        "timeout": "TimeoutError",
        "stdin": "typed",
        "terminal": True,
        "change": "é",
        "listed": [["two", 3, "user"]],
        "signed": "one",
        "missing": "FileNotFoundError",
        "paused": [False, ["paused"]],
        "resumed": "two",
        "cpus": 1,
        "built": "from a context",
    }
