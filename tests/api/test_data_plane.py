"""A guest's data passes through processes of its own, at the API's address."""

import os
import signal
from contextlib import closing

from fireyard.bench.plain_http import PlainHttp
from fireyard.model.limits import MIB
from harness.platform import is_alive
from harness.waiting import eventually


def data_processes(platform):
    helpers = platform.process("control").children()
    return [child for helper in helpers for child in helper.children() if is_alive(child)]


def holds(process, client):
    """Whether the process has the server's end of the client's connection."""
    address = client._connection.sock.getsockname()
    return any(each.raddr == address for each in process.net_connections())


def test_one_connection_moves_to_a_data_process_for_a_file_and_back_for_the_api(platform, box):
    content, path = os.urandom(3 * MIB), f"/v1/sandboxes/{box.id}"
    with closing(PlainHttp(platform.url, platform.api_key)) as client:

        def is_uploaded_by_a_data_process():
            assert client.timed("PUT", f"{path}/files?path=bulk", content)[1]["size"] == 3 * MIB
            return any(holds(process, client) for process in data_processes(platform))

        eventually(is_uploaded_by_a_data_process)
        assert not holds(platform.process("control"), client)

        assert client.timed("GET", path)[1]["id"] == box.id
        assert holds(platform.process("control"), client)
        assert client.open("GET", f"{path}/files?path=bulk").read() == content


def test_a_command_outlives_its_data_process_which_is_replaced(platform, box):
    command = box.start("echo before; until [ -e go ]; do sleep 0.1; done; echo after")
    killed = eventually(lambda: data_processes(platform))

    for process in killed:
        process.send_signal(signal.SIGKILL)

    box.files.write("go", "")
    assert command.wait().stdout == "before\nafter\n"
    assert not set(eventually(lambda: data_processes(platform))) & set(killed)


def test_no_data_process_outlives_its_api_process(platform):
    eventually(lambda: data_processes(platform))
    family = platform.process("control").children(recursive=True)

    platform.kill("control")

    eventually(lambda: not any(map(is_alive, family)))
    assert platform.client.identity()
