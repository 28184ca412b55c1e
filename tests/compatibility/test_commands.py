import asyncio

import pytest

from fireyard import Sandbox
from harness.waiting import eventually


def test_commands_run_fail_and_time_out(e2b, create):
    commands = create(envs={"A": "sandbox", "B": "sandbox"}).commands
    euros = 'for byte in e2 82 ac; do printf "\\x$byte"; sleep 0.2; done'

    done = commands.run("echo $A $B $USER $PWD; echo no >&2", envs={"B": "own"}, cwd="/tmp")
    with pytest.raises(e2b.CommandExitException) as failed:
        commands.run("echo why >&2; exit 3")
    with pytest.raises(e2b.TimeoutException):
        # Longer than a heartbeat, because an old SDK also applies this timeout to each read.
        commands.run("sleep 1000", timeout=3)
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        commands.run("true", user="nobody-here")

    assert (done.stdout, done.stderr) == ("sandbox own user /tmp\n", "no\n")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "why\n")
    assert commands.run(f"whoami; {euros}", user="root").stdout == "root\n€"
    assert len(commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
    eventually(lambda: commands.list() == [])


def test_a_command_is_logged_without_the_values_of_its_variables(platform, create):
    sandbox = create()
    sandbox.commands.run("echo $TOKEN", envs={"TOKEN": "private-value"})

    (logged,) = Sandbox.connect(sandbox.sandbox_id, client=platform.client).command_log()

    assert "echo $TOKEN" in logged.command
    assert (logged.exit_code, "TOKEN" in logged.env_names) == (0, True)
    assert "private-value" not in logged.model_dump_json()


def test_a_background_command_is_listed_fed_rejoined_and_killed(e2b, create):
    sandbox = create()
    started = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "b"})
    sandbox.commands.send_stdin(started.pid, "before\n")
    assert next(iter(started))[0] == "before\n"
    started.disconnect()

    commands = e2b.Sandbox.connect(sandbox.sandbox_id).commands
    (listed,) = commands.list()
    rejoined = commands.connect(started.pid)
    commands.send_stdin(started.pid, "after\n")
    with pytest.raises(e2b.CommandExitException) as killed:
        rejoined.wait(on_stdout=lambda _: commands.kill(started.pid))

    assert (listed.pid, listed.args[-1], listed.envs) == (started.pid, "cat", {"A": "b"})
    assert (killed.value.stdout, killed.value.error) == ("after\n", "signal: killed")
    assert not commands.kill(started.pid)


@pytest.mark.slow
def test_a_terminal_is_typed_into_and_resized(e2b, create):
    pty, shown = create().pty, []
    terminal = pty.create(e2b.PtySize(rows=24, cols=80))

    pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=113))
    pty.send_stdin(terminal.pid, b"stty size; exit\n")

    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"31 113" in b"".join(shown)


def test_closing_stdin_ends_a_command(create):
    command = create().commands.run("wc -c", background=True, stdin=True)

    for _ in range(3):
        command.send_stdin("x" * 400_000)
    command.close_stdin()

    assert command.wait().stdout == "1200000\n"


@pytest.mark.slow
def test_git_commits(create):
    sandbox = create()
    sandbox.git.init("repo", initial_branch="trunk")
    sandbox.files.write("repo/file", "content")
    sandbox.git.add("repo")

    assert sandbox.git.status("repo").staged_count == 1
    sandbox.git.commit("repo", "First", author_name="A", author_email="a@example.test")
    assert sandbox.git.branches("repo").branches == ["trunk"]


async def test_the_async_client_streams_output_and_changes(e2b):
    heard, changes = [], asyncio.Queue()
    async with await e2b.AsyncSandbox.create() as sandbox:
        watch = await sandbox.files.watch_dir("/tmp", changes.put_nowait)
        await sandbox.commands.run("echo hello; mkdir /tmp/made", on_stdout=heard.append)
        change = await changes.get()
        await watch.stop()
        await sandbox.files.write("note", b"\xff\0")

        assert await sandbox.files.read("note", format="bytes") == b"\xff\0"
    assert (heard, change.name, change.type.value) == (["hello\n"], "made", "create")
