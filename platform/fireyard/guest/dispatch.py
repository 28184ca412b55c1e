"""Routing each call to its handler, and turning the result or the error into a reply."""

import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import attributes, files, machine, root, stale_connections, systemd, trust, volumes
from .activity import ACTIVITY
from .commands import Commands
from .disk_pair import DiskPair
from .errors import CallError, printable
from .framing import PROTOCOL_VERSION, Message
from .freezer import FREEZER
from .ports import Ports
from .streams import Streams
from .transfers import Transfers
from .usage import Usage
from .watches import Watches

_REMEMBERED_CALLS = 1024

Handler = Callable[..., Message | dict[str, Any] | None]


class Dispatcher:
    """Owns the agent's state. `handlers` maps each call's name to its function."""

    def __init__(self, channel: str) -> None:
        streams = Streams()
        commands, transfers, watches = Commands(streams), Transfers(streams), Watches(streams)
        ports, usage, disks = Ports(streams), Usage(), DiskPair()

        def become(*, hostname: str, machine_id: str) -> None:
            """Give a clone its own identity, and drop the state of its parent's clients."""
            streams.close_all()
            commands.forget_finished()
            usage.forget()
            machine.rename(hostname=hostname, machine_id=machine_id)

        self.handlers: dict[str, Handler] = {
            "hello": lambda: {"version": PROTOCOL_VERSION},
            "ping": lambda: None,
            "machine.refresh": machine.refresh,
            "machine.activity": ACTIVITY.report,
            "machine.adjust_clock": machine.adjust_clock,
            "machine.become": become,
            "machine.end_connections": stale_connections.end_all,
            "machine.flush": machine.flush,
            "machine.freeze": FREEZER.freeze,
            "machine.grow": machine.grow_root_filesystem,
            "machine.mount_root": root.mount,
            "machine.unmount_root": root.unmount,
            "machine.start_systemd": lambda: systemd.start(channel),
            "machine.use_gateway": trust.use_gateway,
            "machine.usage": usage.read,
            "machine.warm_up": machine.warm_up,
            "volume.mount": volumes.mount,
            "disk.mount_pair": disks.mount,
            "disk.compare": disks.compare,
            "disk.read_changes": disks.read_changes,
            "stream.renew": streams.renew,
            "stream.release": streams.release,
            "command.start": commands.start,
            "command.warm_up": commands.warm_up,
            "command.read": commands.read,
            "command.describe": commands.describe,
            "command.summarise": commands.summarise,
            "command.await_unread_end": commands.unread_ends.await_change,
            "command.list": commands.list_all,
            "command.list_running": commands.list_running,
            "command.select": commands.select,
            "command.is_keeping_awake": commands.is_keeping_awake,
            "command.input": commands.write_input,
            "command.signal": commands.send_signal,
            "command.resize": commands.resize,
            "file.describe": files.describe,
            "file.resolve": attributes.resolve,
            "file.change": attributes.change,
            "file.list": files.list_directory,
            "file.make_directory": files.make_directory,
            "file.make_symlink": files.make_symlink,
            "file.move": files.move,
            "file.remove": files.remove,
            "download.open": transfers.open_download,
            "download.read": transfers.download,
            "upload.open": transfers.open_upload,
            "upload.write": transfers.upload,
            "upload.commit": transfers.commit_upload,
            "watch.open": watches.open,
            "watch.read": watches.read,
            "watch.take": watches.take,
            "port.open": ports.open,
            "port.listen": ports.listen,
            "port.accept": ports.accept,
            "port.end_input": ports.end_input,
            "port.read": ports.read,
            "port.write": ports.write,
        }
        self._replies: OrderedDict[str, Future[Message]] = OrderedDict()
        self._replies_lock = threading.Lock()

    def answer(self, call: Message) -> Message:
        """Run a call. Calls with the same `once` key take effect once, and share a reply."""
        key = call.header.get("once")
        if key is None:
            return self._run(call)
        ours: Future[Message] = Future()
        with self._replies_lock:
            reply = self._replies.setdefault(key, ours)
            if len(self._replies) > _REMEMBERED_CALLS:
                self._replies.popitem(last=False)
        if reply is ours:
            ours.set_result(self._run(call))
            # After an error nothing has happened, and a reply with data was only a read.
            if "error" in ours.result().header or ours.result().data:
                with self._replies_lock:
                    self._replies.pop(key, None)
        return reply.result()

    def _run(self, call: Message) -> Message:
        method = call.header["method"]
        arguments = call.header.get("arguments", {}) | ({"data": call.data} if call.data else {})
        try:
            if method not in self.handlers:
                raise CallError("guest_error", f"This sandbox's agent has no call {method}.")
            result = self.handlers[method](**arguments)
        except CallError as failure:
            return error_reply(failure.code, failure.detail, failure.field)
        except Exception as error:  # noqa: BLE001 - one failed call must not end the others
            traceback.print_exc()
            return error_reply("guest_error", f"The sandbox's agent failed in {method}: {error!r}")
        if isinstance(result, Message):
            return Message({"result": result.header}, result.data)
        return Message({"result": result or {}})


def error_reply(code: str, detail: str, field: str | None = None) -> Message:
    """Return the reply for a call that failed."""
    return Message({"error": {"code": code, "detail": printable(detail), "field": field}})
