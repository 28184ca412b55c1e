import asyncio
import base64
import hashlib
import os
import random
import subprocess

import pytest

from fireyard import (
    AsyncClient,
    AsyncSandbox,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    Output,
    TooLargeError,
)
from fireyard.model import limits
from harness.http import assert_problem, commands_of
from harness.waiting import eventually


def test_a_command_runs_in_a_vm_with_its_own_kernel(api, shared_box):
    body = {"command": "uname -r; echo oops >&2; exit 7"}

    result = api.post(commands_of(shared_box), json=body).json()

    assert (result["exit_code"], result["stderr"], result["reason"]) == (7, "oops\n", "exited")
    assert result["stdout"].endswith("-cloud-amd64\n")
    boot_id = "/proc/sys/kernel/random/boot_id"
    assert shared_box.files.read_text(boot_id) != open(boot_id).read()  # noqa: SIM115


def test_the_base_template_has_its_tools_and_a_user_with_sudo(shared_box):
    script = """set -e; . /etc/os-release; echo $ID; whoami; pwd; sudo -n whoami
        command -v bash python3 python pip git curl ps ip >/dev/null
        python -c 'print(6 * 7)'"""

    result = shared_box.run(script)

    assert (result.stdout.split(), result.stderr) == (
        ["debian", "user", "/home/user", "root", "42"],
        "",
    )
    assert shared_box.run("echo $HOME; id -u", user="root").stdout == "/root\n0\n"


def test_arguments_and_environment_stay_text(shared_box):
    nasty = "a b; $(reboot) `id` 'q' \"d\" \\ * \n é 你"

    result = shared_box.run(["printf", "%s|", nasty, ""], cwd="/etc")
    variable = shared_box.run('printf %s "$X"; pwd', env={"X": nasty}, cwd="/etc")

    assert result.stdout == f"{nasty}||"
    assert variable.stdout == f"{nasty}/etc\n"


def test_a_command_may_reopen_its_own_streams(shared_box):
    result = shared_box.run("cat /dev/stdin >/dev/stdout; echo e >/dev/stderr", stdin="in")

    assert (result.stdout, result.stderr) == ("in", "e\n")


@pytest.mark.parametrize(
    ("command", "options", "code", "field"),
    [
        (["no-such-program"], {}, "program_not_found", "argv"),
        (["/etc/passwd"], {}, "program_not_runnable", "argv"),
        ("true", {"user": "nobody-here"}, "user_not_found", "user"),
        ("true", {"cwd": "/missing"}, "invalid_path", "cwd"),
        ("true", {"cwd": "/root"}, "invalid_path", "cwd"),
    ],
)
def test_a_command_that_cannot_start_says_why(shared_box, command, options, code, field):
    with pytest.raises(InvalidRequestError) as refusal:
        shared_box.run(command, **options)

    assert (refusal.value.code, refusal.value.field) == (code, field)


def test_a_child_left_behind_neither_delays_the_reply_nor_dies(box):
    assert box.run("sleep 9999 & echo ok").stdout == "ok\n"
    box.run("(sleep 1; seq 100000; touch ~/survived) & true")

    assert box.run("pgrep -fc 'sleep 9999$'").stdout == "1\n"
    eventually(lambda: box.files.exists("survived"))


def test_cat_with_no_stdin_asked_for_exits_at_once(shared_box):
    result = shared_box.run("cat", timeout=60)

    assert (result.exit_code, result.stdout) == (0, "")


@pytest.mark.parametrize(("signal", "exit_code"), [("SIGKILL", 137), ("SIGTERM", 143)])
def test_killing_a_command_leaves_none_of_its_processes(shared_box, signal, exit_code):
    command = shared_box.start("sleep 300 & setsid sleep 300 & wait")
    eventually(lambda: shared_box.run("pgrep -xc sleep").stdout == "2\n")

    command.kill(signal)

    result = command.wait()
    assert (result.exit_code, result.reason) == (exit_code, "signalled")
    eventually(lambda: shared_box.run("pgrep -xc sleep").stdout == "0\n")


def test_a_time_out_kills_the_command_and_keeps_its_output(shared_box):
    result = shared_box.run("echo begun; trap '' TERM; sleep 300 & sleep 300", timeout=3)

    assert (result.stdout, result.exit_code, result.reason) == ("begun\n", 137, "timed_out")
    eventually(lambda: shared_box.run("pgrep -xc sleep").stdout == "0\n")


def test_a_character_that_is_written_in_two_parts_arrives_whole(shared_box):
    script = r"printf 'a%.0s' {1..8191}; printf '\xe2'; sleep 1; printf '\x82\xac'"

    pieces = [event for event in shared_box.stream(script) if isinstance(event, Output)]

    assert "".join(piece.text for piece in pieces) == "a" * 8191 + "€"
    assert not any(piece.base64 for piece in pieces)


def test_output_that_is_not_utf8_is_available_byte_for_byte(api, shared_box):
    script = r"printf 'a\xff\x00\r\n\xe2\x82'"

    buffered = api.post(commands_of(shared_box), json={"command": script}).json()

    assert base64.b64decode(buffered["stdout_base64"]) == b"a\xff\x00\r\n\xe2\x82"
    assert buffered["stdout"] == "a\ufffd\x00\r\n\ufffd"
    assert shared_box.run(script).stdout_bytes == b"a\xff\x00\r\n\xe2\x82"


def test_unicode_line_breaks_do_not_break_the_event_stream(shared_box):
    text = "a\u2028b\x85c\x0bd\n\ndata: {}\r\re"

    assert shared_box.run("cat", stdin=text).stdout == text


@pytest.mark.parametrize("script", ["cat <<EOF\none\ntwo\nEOF", "cat <<EOF\none\ntwo"])
def test_a_here_document_with_no_last_newline_ends_as_in_bash(shared_box, script):
    expected = subprocess.run(["bash", "-c", script], capture_output=True, text=True)

    result = shared_box.run(script)

    assert (result.stdout, result.exit_code) == (expected.stdout, expected.returncode)


def test_input_larger_than_every_buffer_reaches_a_command_that_reads_late(shared_box):
    data = random.Random(1).randbytes(3_000_000)
    command = shared_box.start("sleep 7; sha256sum", stdin=True)

    command.write(data)
    command.close_stdin()

    assert command.wait().stdout.split()[0] == hashlib.sha256(data).hexdigest()
    with pytest.raises(ConflictError, match="input is closed"):
        command.write("more")


def test_a_terminal_has_a_size_and_ctrl_c(shared_box):
    script = """stty size; read -r; stty size; trap 'echo interrupted; exit 9' INT; echo go
        while :; do sleep 0.2; done"""
    command = shared_box.start(script, pty={"cols": 100, "rows": 30})
    events = (event.text for event in command.events() if isinstance(event, Output))
    screen = ""

    def read_until(text):
        nonlocal screen
        while text not in screen:
            screen += next(events)

    read_until("30 100\r\n")
    command.resize(cols=120, rows=40)
    command.write("\n")
    read_until("40 120\r\ngo\r\n")
    command.write("\x03")
    read_until("interrupted")
    assert command.wait().exit_code == 9


def test_input_that_ends_in_mid_line_still_ends_on_a_terminal(shared_box):
    assert shared_box.run("wc -c", pty={}, stdin="abc", timeout=60).stdout == "abc3\r\n"


@pytest.mark.slow
def test_a_long_command_is_remembered_after_many_short_ones(box):
    long = box.start("cat", stdin=True)
    first = box.start("true")
    for _ in range(limits.FINISHED_OUTPUT_BYTES // limits.RETAINED_OUTPUT_BYTES + 2):
        short = box.start(f"head -c {limits.RETAINED_OUTPUT_BYTES} /dev/zero")
        eventually(lambda short=short: short.info().exit)
    long.write("result")
    long.close_stdin()
    eventually(lambda: long.info().exit)

    box.run("true", stdin="unread")

    assert long.wait().stdout == "result"
    with pytest.raises(NotFoundError):
        first.info()


def test_background_commands_are_listed_and_can_be_found_again(platform, box):
    waiting = box.start("echo first; read -r; echo second", stdin=True)
    box.run(["true"])

    listed = {command.command: command for command in box.list_commands()}

    assert listed["true"].exit.exit_code == 0
    assert listed["echo first; read -r; echo second"].exit is None
    again = box.connect(box.id, client=platform.client).command(waiting.id)
    assert box.files.read_text(f"/proc/{again.info().pid}/comm") == "bash\n"
    again.write("\n")
    assert again.wait().stdout == "first\nsecond\n"


def test_a_repeated_request_runs_its_command_once(api, shared_box):
    key = {"Idempotency-Key": os.urandom(8).hex()}
    body = {"command": "echo run >>/tmp/once; cat /tmp/once"}

    replies = [api.post(commands_of(shared_box), json=body, headers=key).json() for _ in range(2)]
    other = api.post(commands_of(shared_box), json={"command": "true"}, headers=key)

    assert replies[0] == replies[1]
    assert shared_box.files.read_text("/tmp/once") == "run\n"
    assert_problem(other, 409, "idempotency_key_reused")


def test_repeated_input_is_delivered_once(api, shared_box):
    command = shared_box.start("cat", stdin=True)
    path = f"{commands_of(shared_box)}/{command.id}/stdin"

    for key in ("a", "a", "b"):
        api.post(path, content=key, headers={"Idempotency-Key": key}).raise_for_status()
    command.close_stdin()

    assert command.wait().stdout == "ab"


@pytest.mark.slow
async def test_many_commands_run_at_once_and_keep_their_own_output(platform, box):
    client = AsyncClient(platform.url, platform.api_key)
    sandbox = await AsyncSandbox.connect(box.id, client=client)
    # None can end until all have begun.
    script = ": >/tmp/$N.here; echo $N; flock --shared /tmp/gate true"
    gate = box.start("flock /tmp/gate cat", stdin=True)
    eventually(lambda: box.run("pgrep -x cat").exit_code == 0)

    results = asyncio.gather(*(sandbox.run(script, env={"N": str(n)}) for n in range(50)))
    while len([entry async for entry in sandbox.files.list("/tmp")]) < 51:
        await asyncio.sleep(0.5)
    gate.close_stdin()

    assert [result.stdout for result in await results] == [f"{n}\n" for n in range(50)]


@pytest.mark.slow
def test_endless_buffered_output_is_refused_and_its_command_killed(api, box):
    reply = api.post(commands_of(box), json={"command": "yes"})

    assert_problem(reply, 413, "output_too_large")
    with pytest.raises(TooLargeError, match="stream the output"):
        box.run("yes")
    eventually(lambda: box.run("pgrep -x yes").exit_code == 1)
