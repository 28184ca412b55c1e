import subprocess
import sys
import zipfile

import pytest

from harness.platform import REPOSITORY


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_console(tmp_path):
    build = [sys.executable, "-m", "uv", "--quiet", "build", "--out-dir", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    root = REPOSITORY / "platform"
    static = (root / "fireyard/control/http/console/static").rglob("*.*")
    static = [*static, *(root / "fireyard/control/http/console/static").glob("runbooks/*")]
    files = {str(path.relative_to(root)) for path in static}

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
    assert "fireyard/control/http/console/static/index.html" in files
    assert "fireyard/control/http/console/static/vendor/xterm/xterm.mjs" in files
