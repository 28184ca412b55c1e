"""How long a worker waits for a flush, against scripted agents."""

import asyncio
import socket

import pytest

from fireyard.guest.framing import FrameDecoder, Message, encode_frame
from fireyard.model.sandboxes import MachineSize
from fireyard.system.cgroups import Cgroup
from fireyard.worker.agent import quiesce
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.quiesce import QuiesceError
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, VOLUME_FILES, Vm
from harness.waiting import until


class Agent:
    """Greets its worker, and answers any other call only when the test says so."""

    def __init__(self):
        self.calls = []

    async def connect(self):
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=theirs)
        self.serving = asyncio.create_task(self._serve(reader))
        return await asyncio.open_connection(sock=ours)

    async def answer(self, method, header=None):
        await until(lambda: self.calls)
        call_id, called = self.calls.pop(0)
        assert called == method
        self._writer.write(encode_frame(call_id, Message(header or {"result": {}}).encode()))

    async def _serve(self, reader):
        decoder = FrameDecoder()
        try:
            while received := await reader.read(1 << 16):
                for call_id, call in decoder.feed(received):
                    self.calls.append((call_id, Message.decode(call).header["method"]))
                    if self.calls[-1][1] == "hello":
                        await self.answer("hello", {"result": {"version": 1}})
        finally:
            self._writer.transport.abort()


@pytest.fixture
def vm(tmp_path):
    size = MachineSize(vcpus=1, memory_mib=256, disk_mib=1024)
    vm = Vm("test", size, 0, tmp_path, Cgroup("unused"), "")
    vm.jail.mkdir()
    for name in (ROOT_DISK_FILE, *VOLUME_FILES):
        (vm.jail / name).touch()
    return vm


@pytest.fixture
def agent():
    return Agent()


@pytest.fixture
async def channel(agent):
    channel = GuestChannel(agent.connect, lambda: None, silence_seconds=600)
    yield channel
    channel.close("The test is over.")
    await asyncio.gather(agent.serving, return_exceptions=True)


async def test_a_flush_is_waited_for_while_a_drive_is_being_written(vm, channel, agent):
    flushing = asyncio.ensure_future(quiesce.flush(vm, channel, stall_seconds=0.4))
    for _ in range(60):
        (vm.jail / VOLUME_FILES[1]).write_bytes(b"more")
        await asyncio.sleep(0.01)

    await agent.answer("machine.flush")
    await flushing


async def test_a_retry_needs_a_flush_of_its_own_and_sends_it_after_the_first(vm, channel, agent):
    for _ in range(2):
        with pytest.raises(QuiesceError, match="wrote nothing"):
            await quiesce.flush(vm, channel, stall_seconds=0.02)
    await until(lambda: agent.calls)
    assert len(agent.calls) == 1

    await agent.answer("machine.flush")
    await until(lambda: agent.calls)
    with pytest.raises(QuiesceError, match="wrote nothing"):
        await quiesce.flush(vm, channel, stall_seconds=0.02)


async def test_a_thaw_never_overtakes_a_freeze_that_timed_out(channel, agent):
    with pytest.raises(QuiesceError, match="did not freeze"):
        await quiesce.freeze(channel, seconds=0.02, lease_seconds=60)
    thawing = quiesce.refresh(channel)
    await asyncio.sleep(0.05)
    assert len(agent.calls) <= 1

    for method in ("machine.freeze", "ping", "machine.refresh"):
        await agent.answer(method)
    await thawing


async def test_only_an_agent_that_predates_freezing_may_skip_it(channel, agent):
    async def freeze(detail):
        await asyncio.gather(
            quiesce.freeze(channel, seconds=600, lease_seconds=60),
            agent.answer("machine.freeze", {"error": {"code": "guest_error", "detail": detail}}),
        )

    await freeze("This sandbox's agent has no call machine.freeze.")
    with pytest.raises(QuiesceError, match="Read-only"):
        await freeze("The sandbox's agent failed in machine.freeze: Read-only file system")
