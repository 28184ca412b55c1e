"""A guest's root can replace the agent. These scripted agents say what a real one never would."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from fireyard import ConflictError, GuestError, RateLimitError
from fireyard.control.guest import commands, files
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.control.settings import ControlTuning
from fireyard.guest.framing import ESCAPE, FrameDecoder, Message, encode_frame
from fireyard.model.guest_protocol.machine import Ping
from fireyard.worker.agent.channel import GuestChannel


@pytest.fixture
async def channel_to():
    """Makes a channel to an agent that greets properly, and then does `misbehave` for each call."""
    channels, agents = [], []

    def make(misbehave, silence_seconds):
        async def agent(end):
            reader, writer = await asyncio.open_connection(sock=end)
            decoder = FrameDecoder()
            try:
                while received := await reader.read(1 << 20):
                    for call_id, call in decoder.feed(received):
                        is_hello = Message.decode(call).header["method"] == "hello"
                        hello = encode_frame(call_id, Message({"result": {"version": 1}}).encode())
                        writer.write(hello if is_hello else misbehave(call_id))
            finally:
                writer.transport.abort()

        async def connect():
            ours, theirs = socket.socketpair()
            agents.append(asyncio.create_task(agent(theirs)))
            return await asyncio.open_connection(sock=ours)

        channels.append(GuestChannel(connect, lambda: None, silence_seconds))
        return channels[-1]

    yield make
    for channel in channels:
        channel.close("The test is over.")
    await asyncio.gather(*agents, return_exceptions=True)


@pytest.mark.parametrize(
    "misbehave",
    [
        lambda call_id: b"",
        lambda call_id: encode_frame(call_id + 1, b"unasked"),
        lambda call_id: ESCAPE + b"B" + bytes(8 << 20),
        lambda call_id: bytes(8 << 20),
    ],
    ids=["silence", "unasked reply", "endless frame", "noise"],
)
async def test_a_guest_that_never_answers_properly_is_given_up_on(channel_to, misbehave):
    with pytest.raises(ConflictError, match="no answer"):
        await channel_to(misbehave, silence_seconds=0.5).call(Ping())


async def test_calls_that_a_guest_leaves_unanswered_cannot_pile_up(channel_to):
    channel = channel_to(lambda call_id: b"", silence_seconds=600)
    calls = [asyncio.ensure_future(channel.call(Ping())) for _ in range(1000)]

    with pytest.raises(RateLimitError):
        await calls[-1]
    channel.close("Enough.")
    await asyncio.gather(*calls, return_exceptions=True)


def guest_that_replies(encoded):
    async def relay(sandbox, message):
        return encoded

    sandbox = SimpleNamespace(release=SimpleNamespace(user="user", workdir=None), is_awake=True)
    return Guest(sandbox, None, None, SimpleNamespace(relay=relay), outage_seconds=1)


def raw(header, data=b""):
    return len(header).to_bytes(4) + header + data


@pytest.mark.parametrize(
    "reply",
    [
        b"junk",
        raw(b'{"result": {"size": -1}}'),
        raw(b'{"error": 7}'),
        raw(b'{"error": {"code": "unauthenticated", "detail": "log in again", "field": null}}'),
        raw(b'{"error": {"code": "file_not_found", "detail": "\\ud800", "field": null}}'),
    ],
)
async def test_control_passes_on_no_invalid_reply_and_no_forged_error(reply):
    with pytest.raises(GuestError) as failure:
        await files.describe(guest_that_replies(reply), "/", None)

    assert failure.value.code == "guest_error"


@pytest.mark.parametrize(
    "excerpt",
    [
        b'{"offset": 0, "chunks": [["stdout", 3]], "exit": null}',
        b'{"offset": 5, "chunks": [["stdout", 99]], "exit": null}',
        b'{"offset": 5, "chunks": [["exit", 3]], "exit": null}',
    ],
    ids=["goes backwards", "wrong length", "forged event name"],
)
async def test_control_checks_a_commands_output(excerpt):
    guest = guest_that_replies(raw(b'{"result": %s}' % excerpt, b"abc"))

    with pytest.raises(GuestError):
        await anext(commands.follow(Stream(guest, ControlTuning()), "command", offset=5))
