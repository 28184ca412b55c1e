import signal
import time
from contextlib import ExitStack

import pytest

from fireyard import Gap, Output
from fireyard.model import limits
from harness.http import ACCEPT_EVENTS, assert_problem, commands_of, read_events, text_of
from harness.waiting import eventually


def stream(api, box, command):
    return api.stream("POST", commands_of(box), json={"command": command}, headers=ACCEPT_EVENTS)


def test_events_run_from_start_to_exit_with_heartbeats_in_the_silence(api, shared_box):
    with stream(api, shared_box, "echo out; sleep 3; echo err >&2; exit 2") as response:
        events = list(read_events(response))

    named = [event for event in events if event.name != "heartbeat"]
    assert [(event.name, event.id) for event in named] == [
        ("start", "0"),
        ("stdout", "4"),
        ("stderr", "8"),
        ("exit", "8"),
    ]
    assert (text_of(events), text_of(events, "stderr")) == ("out\n", "err\n")
    assert named[-1].data == {"exit_code": 2, "reason": "exited"}
    assert len(events) > len(named)


def test_a_client_resumes_from_its_last_event_id_and_misses_nothing(api, shared_box):
    with stream(api, shared_box, "for i in $(seq 30); do echo $i; sleep 0.05; done") as response:
        events = read_events(response)
        start = next(event for event in events if event.name == "start")
        last = next(event for event in events if event.name == "stdout")
    path = f"{commands_of(shared_box)}/{start.data['id']}/events"

    with api.stream("GET", path, headers={"Last-Event-ID": last.id}) as response:
        rest = text_of(read_events(response))

    assert (last.data["text"] + rest).split() == [str(number) for number in range(1, 31)]
    assert_problem(api.get(path, headers={"Last-Event-ID": "x"}), 400, "invalid_request")


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_back_its_own_command_only(platform, api, box):
    def written():
        return int(box.run("awk '/wchar/ {print $2}' /proc/$(pgrep -x yes)/io").stdout or 0)

    def has_stalled():
        before = written()
        time.sleep(2)
        return before > 0 and written() == before

    def memory():
        agent = box.run("ps -o rss= --ppid 1 | sort -n | tail -1").stdout
        servers = (platform.process(name).memory_info().rss for name in ("control", "worker-1"))
        return int(agent) * 1024 + sum(servers)

    before = memory()
    with stream(api, box, "yes") as response:
        eventually(has_stalled)
        # Longer than a stream's lease, which control must keep renewing for a client this slow.
        time.sleep(20)

        held_at = written()
        assert held_at < 32 * limits.MIB
        assert memory() - before < 32 * limits.MIB
        for event in read_events(response):
            assert event.name in ("start", "stdout", "heartbeat")
            if int(event.id or 0) > held_at:
                break
        assert int(event.id) > held_at


def test_a_chatty_command_with_no_client_never_blocks_and_its_gap_is_reported(shared_box):
    size = 5 * limits.RETAINED_OUTPUT_BYTES
    command = shared_box.start(f"head -c {size} /dev/zero; printf end")
    eventually(lambda: command.info().exit)

    _, gap, *output, _ = command.events()

    assert isinstance(gap, Gap)
    kept = b"".join(event.data for event in output)
    assert gap.dropped_bytes + len(kept) == size + 3
    assert kept.endswith(b"\0end")
    assert limits.RETAINED_OUTPUT_BYTES * 0.9 < len(kept) <= limits.RETAINED_OUTPUT_BYTES


@pytest.mark.slow
def test_a_command_that_its_client_abandons_runs_on_unblocked(api, shared_box):
    with stream(api, shared_box, "head -c 40M /dev/zero; touch /tmp/finished") as response:
        next(event for event in read_events(response) if event.name == "stdout")

    eventually(lambda: shared_box.files.exists("/tmp/finished"))


@pytest.mark.slow
def test_streams_past_the_cap_are_refused_and_none_holds_a_database_connection(platform, box):
    path = f"{commands_of(box)}/{box.start('sleep 9999').id}/events"
    with platform.http() as api, ExitStack() as stack:
        streams, processes = [], 3  # The API's process and each data process have their own cap.
        while (refused := stack.enter_context(api.stream("GET", path))).status_code == 200:
            streams.append(refused)
            assert len(streams) <= processes * limits.STREAMS_PER_SANDBOX

        assert len(streams) >= limits.STREAMS_PER_SANDBOX
        refused.read()
        assert_problem(refused, 429, "too_many_streams")
        assert refused.headers["retry-after"]
        connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'fireyard'"
        assert int(platform.sql(connections)) <= processes * 10
        for stream in streams[1:]:
            stream.close()
        eventually(lambda: api.post(commands_of(box), json={"command": "true"}).is_success)

        assert api.delete(f"/v1/sandboxes/{box.id}").status_code == 204
        *_, last = read_events(streams[0])
        assert (last.name, last.data["code"]) == ("error", "sandbox_not_found")


# After SIGKILL the reader's lease holds its place, so there can be more than the guest retains.
@pytest.mark.slow
@pytest.mark.parametrize(("how", "lines"), [(signal.SIGKILL, 400_000), (signal.SIGTERM, 100_000)])
def test_the_sdk_reads_each_line_once_through_a_restart_of_control(platform, box, how, lines):
    events = box.stream(f"echo 1; sleep 1; seq 2 {lines}")
    text = next(event for event in events if isinstance(event, Output)).text

    platform.kill("control", how)

    *output, ending = events
    assert (text + "".join(event.text for event in output)).split() == [
        str(number) for number in range(1, lines + 1)
    ]
    assert ending.exit_code == 0
