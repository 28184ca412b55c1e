"""Runs the code that the manual shows: the tutorial, the Python snippets and examples/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import e2b_clients
from harness.platform import REPOSITORY

pytestmark = pytest.mark.slow

EXAMPLE_OUTPUT = {
    "async_sandboxes.py": [
        "echo $((6 * 7)) -> 42",
        "seq -s + 4 -> 1+2+3+4",
        "exit 3 -> exited with code 3",
    ],
    "commands_and_files.py": [
        "Adding tea",
        "Adding cake",
        "Total: 7",
        "Exit code of a failed command: 1",
    ],
    "e2b_client.py": ["Hello from E2B's client"],
    "egress_policy.py": [
        "Not on the allowlist: 403",
        "With no network: 403",
        "Denied: dns tracker.example.test no entry of the sandbox's policy allows it",
        "Denied: http tracker.example.test no entry of the sandbox's policy allows it",
        "Denied: dns uploads.example.test the sandbox's policy has the mode `none`",
        "Denied: http uploads.example.test the sandbox's policy has the mode `none`",
    ],
    "fork.py": ["width - height: fails", "width * height: passes", "The parent is unchanged: True"],
    "suspend_and_resume.py": [
        "State: suspended",
        "State: running",
        "written after the resume",
        "written before the suspend",
    ],
}
# A block of commands, and the block of output that directly follows it, if there is one.
TUTORIAL_STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
END_OF_STEP = "--- end of step ---"


def run_python(*arguments, cwd, env):
    done = subprocess.run(
        [sys.executable, *arguments], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), arguments
    return done.stdout


def sandbox_ids(platform):
    return {info.id for info in platform.client.list_sandboxes()}


@pytest.mark.parametrize("name", sorted(path.name for path in REPOSITORY.glob("examples/*.py")))
def test_an_example_prints_its_result_and_leaves_no_sandbox(platform, name, tmp_path):
    before = sandbox_ids(platform)

    with e2b_clients.aimed_at(platform):
        env = os.environ | {"FIREYARD_DATA_DIR": str(platform.data_dir)}
    output = run_python(REPOSITORY / "examples" / name, cwd=tmp_path, env=env)

    assert output.splitlines() == EXAMPLE_OUTPUT[name]
    assert sandbox_ids(platform) <= before


@pytest.mark.parametrize("page", ["README.md", "docs/guides/python.md"])
def test_the_python_snippets_of_a_page_run(platform, page, tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    assert snippets

    for snippet in snippets:
        run_python("-W", "error", "-c", snippet, cwd=tmp_path, env=platform.env)


def stable_words(output):
    """Return the words of the output, with placeholders for ids and times."""
    # A timeline's first events depend on whether the pool had a VM ready.
    output = re.sub(r"(?m)^[\d :-]+ (created|started) .*", "", output)
    output = re.sub(r"\b[0-9a-z]{20}\b", "ID", output)
    return re.sub(r"\d{4}-\d\d-\d\d[ T][\d:.+Z]+", "TIME", output).split()


def test_the_tutorials_commands_print_what_the_tutorial_shows(platform, tmp_path):
    # The fixture starts and stops the platform. Other tests cover the quickstart and `down`.
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    lessons = page[page.index("## Run a command") : page.index("## Stop the platform")]
    steps = TUTORIAL_STEP.findall(lessons.replace("/tmp/", f"{tmp_path}/"))
    script = "".join(f"{commands}echo {END_OF_STEP}\n" for commands, _ in steps)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(
        ["bash", "-c", script],
        env=platform.env | {"PATH": path},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    assert steps
    outputs = done.stdout.split(f"{END_OF_STEP}\n")[:-1]
    for (commands, shown), output in zip(steps, outputs, strict=True):
        assert stable_words(output) == stable_words(shown), f"{commands}\n{output}"
