"""How many data processes a replica keeps, and which process gets a connection."""

import asyncio

import pytest

from fireyard.control.data_plane import pool
from fireyard.control.data_plane.process import Report
from fireyard.control.runtime import metrics
from fireyard.serving.handover import Link

DOWNLOAD = b"GET /v1/sandboxes/abc/files?path=a HTTP/1.1"


class Forks:
    """Keeps the far end of each link, in place of a process."""

    def __init__(self):
        self.ends = []

    def start(self, end):
        self.ends.append(end.dup())

    def report(self, number, cpu_share=0, connections=0):
        load = {"cpu_share": cpu_share, "connections": connections, "requests": connections}
        Link(self.ends[number]).send_report(Report(pid=0, tally=metrics.Tally(), **load))

    def is_closed(self, number):
        self.ends[number].setblocking(False)
        try:
            return self.ends[number].recv(1) == b""
        except BlockingIOError:
            return False


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def replica(monkeypatch):
    monkeypatch.setattr(pool, "REPORT_SECONDS", 0)
    forks = Forks()
    data = pool.DataProcesses(forks, most=3)
    scaling = asyncio.create_task(data.scale_forever(adopt=None))
    await settle()
    yield data, forks
    scaling.cancel()
    for end in forks.ends:
        end.close()
    await settle()


async def test_a_process_is_added_only_while_all_are_busy_and_up_to_the_limit(replica):
    _, forks = replica

    for number, cpu_share, expected in [
        (0, 0.5, 1),
        (0, 0.9, 2),
        (1, 0.1, 2),
        (1, 1, 3),
        (2, 1, 3),
    ]:
        forks.report(number, cpu_share)
        await settle()
        assert len(forks.ends) == expected


async def test_a_connection_goes_to_a_ready_process_that_is_not_busy(replica):
    data, forks = replica
    assert data.route(DOWNLOAD) is None

    forks.report(0, cpu_share=0.9)
    await settle()
    busy = data.route(DOWNLOAD)
    forks.report(1, connections=50)
    await settle()

    assert busy is not None
    assert data.route(DOWNLOAD) not in (None, busy)
    assert data.route(b"GET /v1/sandboxes HTTP/1.1") is None


async def test_an_idle_process_is_stopped_but_the_first_is_kept(replica, monkeypatch):
    _, forks = replica
    forks.report(0, cpu_share=0.9)
    await settle()
    forks.report(0)
    await settle()
    assert not forks.is_closed(1)

    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
    await settle()

    assert [forks.is_closed(number) for number in range(len(forks.ends))] == [False, True]
