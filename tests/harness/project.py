"""Running the real Pulumi engine on the real program. The AWS provider is the stand-in."""

import json
import os
import shutil
import subprocess
import sys

import yaml

from harness.platform import REPOSITORY
from stand_in import engine
from stand_in.resources import Resources


class Project:
    """A copy of the project, which a test may edit."""

    def __init__(self, folder, stack, **stand_ins):
        self.folder, self.stack = folder, stack
        for name in ("infra", "hostimage", "platform"):
            shutil.copytree(REPOSITORY / name, folder / name)
        for name in ("pyproject.toml", "uv.lock", "LICENSE", "hatch_build.py", "package-lock.json"):
            shutil.copy(REPOSITORY / name, folder)
        self.env = os.environ | engine.prepare(folder, **stand_ins)
        self.env["PYTHONPATH"] = f"{folder}:{folder / 'platform'}:{REPOSITORY / 'tests'}"
        self.account = Resources(folder / "resources")

    def fail(self, kind):
        """From now on, creates and updates of this kind of resource fail. None ends that."""
        self.env["STAND_IN"] = json.dumps(json.loads(self.env["STAND_IN"]) | {"failing": kind})

    def run(self, operation, *flags, check=True):
        command = [sys.executable, "-m", "stand_in.operate", self.stack, operation, *flags]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert (done.returncode == 0) == check, done.stderr
        return json.loads(done.stdout) if check else done.stderr

    def changes(self):
        """Deploy, and return what changed as {(kind, name)}."""
        return {(step["kind"], step["name"]) for step in self.run("up")["steps"]}

    def pulumi(self, *arguments):
        command = ["pulumi", "--non-interactive", "--stack", self.stack, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def append(self, path, text):
        with (self.folder / path).open("a") as file:
            file.write(text)

    def edit_settings(self, edit):
        path = self.folder / f"stacks/Pulumi.{self.stack}.yaml"
        settings = yaml.safe_load(path.read_text())
        edit(settings["config"])
        path.write_text(yaml.safe_dump(settings))
