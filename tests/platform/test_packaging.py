"""Fireyard as users install it: away from the checkout, with only what it declares."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.platform import REPOSITORY, VMM

UV = [sys.executable, "-m", "uv", "--quiet"]


def check(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git repository, both of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("sources")
    clone = folder / "repository"
    listed = check(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY
    )
    for name in filter(None, listed.split("\0")):
        if (REPOSITORY / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, clone / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message=test"]):
        check(*git, *step, cwd=clone)
    check(*UV, "build", "--out-dir", folder, cwd=clone)
    locked = check(
        *UV,
        "export",
        "--frozen",
        "--extra=server",
        "--extra=mcp",
        "--extra=infra",
        "--no-hashes",
        "--no-emit-project",
        cwd=clone,
    )
    (folder / "constraints.txt").write_text(locked)
    return {
        "wheel": next(folder.glob("*.whl")).as_uri(),
        "git": f"git+{clone.as_uri()}",
        "constraints": folder / "constraints.txt",
    }


def install(sources, requirement, folder):
    check(*UV, "venv", "--python", sys.executable, folder)
    check(
        *UV,
        "pip",
        "install",
        "--python",
        folder,
        "-c",
        sources["constraints"],
        requirement,
        cwd="/",
    )
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_and_run_work_from_an_installed_package(sources, source, tmp_path, spare_platform):
    programs = install(sources, f"fireyard[server] @ {sources[source]}", tmp_path / "venv")
    platform = spare_platform(program=[programs / "fireyard"])

    platform.up()

    assert platform.cli("run", "--", "uname", "-r").stdout.endswith("-cloud-amd64\n")
    assert platform.process("control").cmdline()[0].startswith(str(programs))


def test_the_sdk_and_cli_need_no_server_dependency(sources, tmp_path, platform):
    programs = install(sources, f"fireyard @ {sources['wheel']}", tmp_path / "venv")
    example = "import fireyard\nwith fireyard.Sandbox.create() as b: print(b.run('id -un').stdout)"
    options = {"env": platform.env, "cwd": "/"}

    assert check(programs / "python", "-W", "error", "-c", example, **options) == "user\n\n"
    assert check(programs / "fireyard", "run", "-n", "echo", "hi", **options) == "hi\n"
    refusal = subprocess.run(
        [programs / "fireyard", "up"], capture_output=True, text=True, **options
    )
    assert refusal.returncode == 1
    assert "`server` extra" in refusal.stderr
    refusal = subprocess.run(
        [programs / "fireyard", "mcp"], capture_output=True, text=True, **options
    )
    assert refusal.returncode == 1
    assert "`mcp` extra" in refusal.stderr


def test_the_wheel_has_every_recipe_and_the_files_that_they_copy(sources):
    root = REPOSITORY / "platform"
    shipped = {
        str(path.relative_to(root))
        for path in (root / "fireyard/control/builds/shipped").rglob("*.*")
        if path.suffix != ".pyc"
    }

    with zipfile.ZipFile(sources["constraints"].with_name(Path(sources["wheel"]).name)) as wheel:
        assert shipped - set(wheel.namelist()) == set()
    assert {"browser.toml", "code-interpreter-v1.toml"} <= {Path(name).name for name in shipped}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_quickstart_on_a_fresh_clone_ends_with_output_from_a_vm(sources, tmp_path, spare_platform):
    check("git", "clone", "--quiet", sources["git"].removeprefix("git+"), tmp_path / "clone")
    platform = spare_platform(cache_dir=tmp_path / "empty-cache")
    quickstart = [tmp_path / "clone/scripts/quickstart", "--port", str(platform.port), "--vmm", VMM]

    output = check(*quickstart, env=platform.env)

    assert output.splitlines()[-1].endswith("-cloud-amd64.")
    assert platform.cli("run", "true").returncode == 0
