"""The typed calls against the agent's handlers, and against what is already on the wire."""

import dataclasses
import importlib
import inspect
import pkgutil
from types import SimpleNamespace, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest

from fireyard import GuestError
from fireyard.control.guest import commands, files
from fireyard.control.guest.client import Guest
from fireyard.guest.dispatch import Dispatcher
from fireyard.guest.framing import Message
from fireyard.model import guest_protocol
from fireyard.model.guest_protocol.call import Call
from fireyard.model.guest_protocol.files import DownloadRead, FileDescribeInDetail, UploadWrite
from fireyard.model.guest_protocol.machine import Hello, MachineUsage, MachineUseGateway
from fireyard.model.ids import derived_id

for module in pkgutil.iter_modules(guest_protocol.__path__):
    importlib.import_module(f"{guest_protocol.__name__}.{module.name}")

CALLS = Call.__subclasses__()


@pytest.fixture(scope="module")
def agent():
    return Dispatcher("serial")


def wire_types(annotation):
    if get_origin(annotation) is Literal:
        return {type(value) for value in get_args(annotation)}
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(wire_types, get_args(annotation)))
    return {annotation}


def test_the_calls_cover_every_handler_and_every_parameter(agent):
    declared = {call.method: set() for call in CALLS}
    for call in CALLS:
        declared[call.method] |= {field.name for field in dataclasses.fields(call)}

    assert declared == {
        method: set(inspect.signature(handler).parameters)
        for method, handler in agent.handlers.items()
    }


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_call_has_its_handlers_types_and_defaults(agent, call):
    fields = {field.name: field for field in dataclasses.fields(call)}

    for name, parameter in inspect.signature(agent.handlers[call.method]).parameters.items():
        if name not in fields:
            assert parameter.default is not parameter.empty, name
            continue
        assert wire_types(fields[name].type) == wire_types(parameter.annotation), name
        if fields[name].init and fields[name].default is not dataclasses.MISSING:
            assert fields[name].default == parameter.default, name


@pytest.mark.parametrize("call", [Hello(), MachineUsage()], ids=repr)
def test_the_agents_reply_has_the_declared_fields(agent, call):
    reply = agent.answer(Message(*call.to_wire()))

    assert call.parse_reply(reply.header["result"], b"").model_dump() == reply.header["result"]


def test_a_default_is_not_sent_but_a_fixed_argument_is():
    def arguments(call):
        return call.to_wire()[0]["arguments"]

    given = {"resolver": "r", "authority": "a"}
    assert arguments(MachineUseGateway(**given)) == given
    assert arguments(MachineUseGateway(**given, is_renewal=True)) == given | {"is_renewal": True}
    assert arguments(FileDescribeInDetail(path="/", user="u"))["in_detail"] is True


def test_bulk_data_is_not_copied_and_cannot_come_from_the_header():
    window = bytes(range(256)) * 1024

    header, data = UploadWrite(stream="s", offset=0, data=window).to_wire()
    reply = DownloadRead(stream="s", offset=0, length=1).parse_reply({"data": "other"}, window)

    assert header == {"method": "upload.write", "arguments": {"stream": "s", "offset": 0}}
    assert data is window
    assert reply.data is window


def test_an_invalid_reply_is_a_guest_error():
    with pytest.raises(GuestError, match="invalid reply"):
        MachineUsage().parse_reply({"now": float("nan"), "samples": []}, b"")


async def test_deduplication_keys_match_those_of_older_replicas():
    keys = []

    async def relay(sandbox, message):
        keys.append(Message.decode(message).header["once"])
        return Message({"result": {}}).encode()

    sandbox = SimpleNamespace(release=SimpleNamespace(user="user", workdir=None), is_awake=True)
    guest = Guest(sandbox, None, None, SimpleNamespace(relay=relay), outage_seconds=1)
    await files.remove(guest, "/a", None, True, "key")
    await commands.write_stdin(guest, "c", b"text", False, "key")
    await commands.send_signal(guest, "c", "SIGINT", "key")

    assert keys == [
        derived_id("key", "file.remove", "{'path': '/a', 'user': 'user', 'recursive': True}"),
        derived_id("key", "command.input", "{'command_id': 'c', 'close': False, 'wait': 5}"),
        derived_id("key", "command.signal", "{'command_id': 'c', 'name': 'SIGINT'}"),
    ]
