"""Runbooks, read as an SRE reads them: by section, pasting the commands into a shell."""

import re
import subprocess
import sys
from pathlib import Path

from harness.platform import REPOSITORY

FOLDER = REPOSITORY / "runbooks"
INCIDENT_SECTIONS = ["Symptom", "Impact", "Diagnosis", "Fix", "Verify"]
PROCEDURE_SECTIONS = ["Impact", "Before you start", "Steps", "Verify", "Roll back"]
_FENCE = re.compile(r"^ *```sh( aws)?\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Runbook:
    def __init__(self, name):
        self.text = (FOLDER / f"{name}.md").read_text()
        parts = re.split(r"^## (.*)\n", self.text, flags=re.MULTILINE)
        self.sections = dict(zip(parts[1::2], parts[2::2], strict=True))
        steps = re.findall(r"^### (.*?)\n(.*?)(?=^###? |\Z)", self.text, re.MULTILINE | re.DOTALL)
        self._parts = dict(steps) | self.sections

    def blocks(self, section=None, with_aws=False):
        """A fence marked `sh aws` needs an account or a cluster."""
        text = self._parts[section] if section else self.text
        return [script for is_aws, script in _FENCE.findall(text) if with_aws or not is_aws]

    def run(self, section, platform, **variables):
        """Paste the commands under a heading, or several, into a shell that stops at a failure."""
        headings = [section] if isinstance(section, str) else section
        assert all(map(self.blocks, headings)), f"{section} has nothing to run here"
        blocks = [block for heading in headings for block in self.blocks(heading)]
        path = f"{Path(sys.executable).parent}:{platform.env['PATH']}"
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", "\n".join(blocks)],
            env=platform.env | {"PATH": path, "COLUMNS": "200"} | variables,
            cwd=platform.data_dir.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


class Drill:
    """What an SRE has at night: an alert, the page that it names, and a shell."""

    def __init__(self, platform, prometheus, alert, **variables):
        self._platform, self._prometheus, self._alert = platform, prometheus, alert
        self.labels, page = prometheus.until_firing(alert)
        self._runbook = Runbook(page)
        self._variables = {name.upper(): value for name, value in self.labels.items()} | variables

    def paste(self, *headings, **variables):
        return self._runbook.run(headings, self._platform, **self._variables, **variables)

    def until_clear(self):
        self._prometheus.until_clear(self._alert)

    def see_it_clear(self):
        self.until_clear()
        return self.paste("Verify")
