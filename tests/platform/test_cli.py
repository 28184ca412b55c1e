import json
import os
import random
import re
import signal
import subprocess
from importlib.metadata import version

import pexpect
import pytest

from harness.waiting import PATIENCE_SECONDS, eventually


def test_run_gives_the_commands_streams_and_exit_code_and_deletes_its_sandbox(platform):
    done = platform.cli("run", "-e", "A=b=c", "--", "echo $A; uname -n >&2; exit 42", check=False)

    assert (done.stdout, done.returncode) == ("b=c\n", 42)
    assert "was deleted" in platform.cli("sandbox", "show", done.stderr.strip(), check=False).stderr


@pytest.mark.slow
def test_run_that_is_interrupted_while_it_creates_leaves_no_sandbox(platform):
    def ours():
        return [info for info in platform.client.list_sandboxes() if info.disk_mib == 1104]

    command = [*platform.program, "run", "--disk-mib", "1104", "-n", "true"]
    with subprocess.Popen(command, env=platform.env) as cli:
        eventually(ours)
        cli.terminate()

    assert (cli.returncode, ours()) == (143, [])


@pytest.mark.slow
def test_smoke_passes_on_a_working_platform_and_fails_on_one_that_runs_nothing(platform):
    report = json.loads(platform.cli("smoke", "--json", "--pool").stdout)
    assert (report["ok"], len(report["steps"])) == (True, 8)
    assert "from a pool" in report["steps"][0]["step"]

    with platform.without("worker-1"):
        platform.sql("UPDATE hosts SET last_heartbeat_at = now() - interval '20 s'")
        failed = platform.cli("smoke", "--wait", 0, check=False)

    assert (failed.returncode, "FAILED: There is no room" in failed.stderr) == (1, True)
    assert platform.cli("smoke", "--release", version("fireyard")).returncode == 0
    stale = platform.cli("smoke", "--release", "newer", "--wait", 0, check=False)
    assert (stale.returncode, "not ['newer']" in stale.stderr) == (1, True)


def test_exec_pipes_any_bytes_in_and_out(platform, shared_box):
    data = random.Random(3).randbytes(1_500_000)

    assert (
        platform.cli("sandbox", "exec", shared_box.id, "cat", input=data, text=False).stdout == data
    )


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--", "missing", "argument"], 127, "Cannot run 'missing'"),
        (["--user", "ghost", "true"], 125, "no user named 'ghost'"),
        (["--timeout", "1", "sleep 99"], 137, "time limit"),
        (["--env", "A", "true"], 2, "NAME=VALUE"),
    ],
)
def test_exec_tells_its_own_failures_from_the_commands(
    platform, shared_box, arguments, exit_code, message
):
    done = platform.cli("sandbox", "exec", shared_box.id, *arguments, check=False)

    assert done.returncode == exit_code
    assert message in done.stderr


def start_exec(platform, box, script):
    command = [*platform.program, "sandbox", "exec", "-n", box.id, script]
    return subprocess.Popen(command, env=platform.env, stdout=subprocess.PIPE, text=True)


def test_a_signal_reaches_the_command(platform, shared_box):
    with start_exec(
        platform, shared_box, "trap 'echo bye; exit 5' TERM; echo hi; sleep 99 & wait"
    ) as cli:
        assert cli.stdout.readline() == "hi\n"
        cli.send_signal(signal.SIGTERM)

        assert (cli.stdout.read(), cli.wait()) == ("bye\n", 5)


def test_a_closed_pipe_ends_the_command(platform, shared_box):
    with start_exec(platform, shared_box, "yes") as cli:
        cli.stdout.readline()

    assert cli.returncode == 141
    eventually(lambda: shared_box.run("pgrep -x yes").exit_code == 1)


def test_shell_feels_like_ssh(platform, box):
    program, *arguments = platform.program
    shell = pexpect.spawn(
        program,
        [*arguments, "sandbox", "shell", box.id],
        env=platform.env | {"TERM": "vt100"},
        dimensions=(30, 100),
        encoding="utf-8",
        timeout=PATIENCE_SECONDS,
    )

    def type_line(line, expected):
        shell.expect_exact(f"user@{box.id}:~$ ")
        shell.send(line + "\r")
        shell.expect_exact(expected)

    type_line("echo $TERM-$(stty size)-é", "vt100-30 100-é")
    shell.setwinsize(50, 132)
    type_line("until stty size | grep 132; do sleep 0.1; done", "50 132")
    type_line("bash -c 'echo $((6 * 7)); exec sleep 999'", "42")
    shell.sendcontrol("z")
    type_line("jobs", "Stopped")
    type_line("kill -9 %1; bash -c 'echo $((7 * 8)); exec cat'", "56")
    shell.sendcontrol("c")
    type_line("cat /etc/os-rel\t", "Debian")
    type_line("exit 3", pexpect.EOF)
    shell.close()
    assert shell.exitstatus == 3


@pytest.mark.slow
def test_background_commands_can_be_listed_attached_to_and_killed(platform, box):
    command_id = platform.cli("sandbox", "exec", box.id, "-b", "echo up; sleep 99").stdout.strip()
    eventually(lambda: box.run("pgrep -x sleep").exit_code == 0)
    assert re.search(
        f"{command_id} .* echo up; sleep 99", platform.cli("sandbox", "commands", box.id).stdout
    )

    platform.cli("sandbox", "kill", box.id, command_id, "--signal", "term")

    attached = platform.cli("sandbox", "attach", box.id, command_id, check=False)
    assert (attached.stdout, attached.returncode) == ("up\n", 143)


@pytest.mark.slow
def test_cp_copies_a_tree_in_and_out(platform, box, tmp_path):
    tree = tmp_path / "tree"
    (tree / "deep/er/empty").mkdir(parents=True)
    (tree / "deep/数据 100%.bin").write_bytes(random.Random(4).randbytes(700_000))
    (tree / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (tree / "run.sh").chmod(0o750)
    (tree / "nothing").touch()
    (tree / "link").symlink_to("deep/missing")
    (tree / "deep").chmod(0o500)
    os.mkfifo(tree / "pipe")
    survey = (
        r"find . ! -type p -printf '%p %y %m %l\n' | sort; find . -type f -exec md5sum {} + | sort"
    )

    def survey_of(folder):
        return subprocess.check_output(survey, shell=True, cwd=folder, env={"LANG": "C"}, text=True)

    copied_in = platform.cli("sandbox", "cp", tree, f"{box.id}:")
    platform.cli("sandbox", "cp", f"{box.id}:tree", tmp_path / "back")
    platform.cli("sandbox", "cp", f"{box.id}:tree/run.sh", tmp_path)
    platform.cli("sandbox", "cp", tmp_path / "run.sh", f"{box.id}:/tmp/new/name")

    assert "skipped" in copied_in.stderr
    assert box.run(survey, cwd="tree").stdout == survey_of(tree) == survey_of(tmp_path / "back")
    assert box.run(["/tmp/new/name"]).stdout == "ran\n"
    missing = platform.cli("sandbox", "cp", tmp_path / "absent", f"{box.id}:", check=False)
    assert (missing.returncode, "absent" in missing.stderr, "Traceback" in missing.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.slow
def test_lists_are_json_on_request_and_otherwise_safe_for_a_terminal(platform):
    note = "\x1b]0;owned\x07[bold]"
    sandbox_id = platform.cli("sandbox", "create", "-m", f"note={note}").stdout.strip()

    (listed,) = json.loads(platform.cli("sandbox", "list", "--json", "-m", f"note={note}").stdout)
    table = platform.cli("sandbox", "list").stdout

    assert (listed["id"], listed["metadata"]) == (sandbox_id, {"note": note})
    assert r"note=\x1b]0;owned\x07[bold]" in table
    assert "a=b" in platform.cli("sandbox", "update", sandbox_id, "-m", "a=b").stdout
    platform.cli("sandbox", "delete", sandbox_id)
    assert sandbox_id not in platform.cli("sandbox", "list").stdout


@pytest.mark.slow
def test_an_operator_sets_up_a_tenant(platform):
    platform.cli("org", "create", "acme", "--max-sandboxes", 5, "--max-vcpus", 8)
    platform.cli("org", "quota", "acme", "--max-vcpus", "none")
    platform.cli("project", "create", "agents", "--org", "acme")
    made = platform.cli("key", "create", "ci", "--org", "acme", "--project", "agents", "--json")
    key = json.loads(made.stdout)
    theirs = {"FIREYARD_API_KEY": key["key"] + "\r\n"}

    shown = json.loads(platform.cli("org", "show", "--json", env=theirs).stdout)

    assert (shown["name"], shown["max_sandboxes"], shown["max_vcpus"]) == ("acme", 5, None)
    assert "acme" in platform.cli("org", "list").stdout
    assert "agents" in platform.cli("project", "list", "--org", "acme").stdout
    assert key["id"] in platform.cli("key", "list", "--org", "acme").stdout
    platform.cli("key", "revoke", key["id"])
    assert "revoked" in platform.cli("sandbox", "list", env=theirs, check=False).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"FIREYARD_DATA_DIR": "/nowhere"}, "fireyard up"),
        ({"FIREYARD_URL": "http://127.0.0.1:9"}, "FIREYARD_API_KEY"),
        ({"FIREYARD_URL": "localhost:7720", "FIREYARD_API_KEY": "k"}, "is not a URL"),
        ({"FIREYARD_API_KEY": "“key”"}, "Copy it again"),
    ],
)
def test_a_client_that_is_set_up_wrongly_is_told_so(platform, settings, message):
    done = platform.cli("sandbox", "list", env=settings, check=False)

    assert done.returncode == 1
    assert message in done.stderr
