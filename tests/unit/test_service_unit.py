"""The systemd unit, as systemd's own parser reads it. Nothing is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fireyard.local import systemd
from fireyard.local.layout import DataDir
from fireyard.system.programs import HostError


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("folder", ["/var/lib/fireyard", "/srv/a b; %h ${HOME} \"c\" 'd' \\n é"])
def test_systemd_reads_the_folders_name_as_text(tmp_path, folder):
    (unit := tmp_path / systemd.UNIT).write_text(systemd.render_unit(DataDir(Path(folder))))

    def verify(log_level):
        env = os.environ | {"SYSTEMD_LOG_LEVEL": log_level}
        command = ["systemd-analyze", "verify", "--man=no", unit]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    assert systemd.UNIT not in verify("info").stderr
    parsed = verify("debug").stdout
    assert f"RequiresMountsFor: {folder}/volume (" in parsed
    assert f"AssertPathExists: {folder}/settings.json " in parsed
    # systemd prints each command with a shell's quoting.
    commands = [
        subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
        for line in re.findall(r"Command Line: (.*)", parsed)
    ]
    fireyard, where = [sys.executable, "-P", "-m", "fireyard"], ["--data-dir", folder]
    up = [*fireyard, "up", "--restart", *where]
    assert commands == [up, up, [*fireyard, "down", *where]]


def test_a_path_that_would_add_a_line_is_rejected():
    with pytest.raises(HostError, match="unprintable"):
        systemd.render_unit(DataDir(Path("/srv/a\nExecStartPre=/bin/false")))


def test_the_service_of_another_folder_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(systemd, "UNIT_FILE", tmp_path / systemd.UNIT)
    own, other = DataDir(Path("/srv/fireyard")), DataDir(Path("/srv/fire"))
    assert not systemd.is_installed_for(own)

    systemd.UNIT_FILE.write_text(systemd.render_unit(own))

    assert systemd.is_installed_for(own)
    with pytest.raises(HostError, match="is not for /srv/fire,"):
        systemd.require_no_other_service(other)
