"""A simulated worker whose guests run commands. `exit N` ends at once, and `wait` on request."""

from collections import defaultdict
from datetime import UTC, datetime

from fireyard.guest.framing import Message
from fireyard.model.history import COMMANDS_ENDED_PATH
from harness.control import ScriptedWorker


class CommandWorker(ScriptedWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.commands = defaultdict(dict)
        """The commands of each VM, by id."""

    async def end_unread(self, vm_id, command_id, exit_code):
        """End a command that nobody reads, and tell control as the real worker does."""
        self.commands[vm_id][command_id]["exit"] = {"exit_code": exit_code, "reason": "exited"}
        report = {"host": self.name, "sandbox_id": vm_id}
        async with self._control.post(COMMANDS_ENDED_PATH, json=report, raise_for_status=True):
            pass

    async def _on_call_guest(self, request):
        self._require_running(request)
        header = Message.decode(await request.read()).header
        commands, arguments = self.commands[request.match_info["id"]], header["arguments"]
        command = commands.get(arguments.get("command_id"))
        match header["method"]:
            case "command.start" if arguments["program"] == ["missing"]:
                error = {"code": "program_not_found", "detail": "No such program.", "field": None}
                return Message({"error": error}).encode()
            case "command.start":
                result = commands.setdefault(arguments["command_id"], _started(arguments))
            case "command.read":
                result = {"offset": 0, "chunks": [], "exit": command["exit"]}
            case "command.describe":
                result = command
            case "command.list":
                result = {"items": list(commands.values())}
            case "command.summarise":
                result = {"text": f"output of {command['command']}"}
            case _:
                result = {}
        return Message({"result": result}).encode()


def _started(arguments):
    word, *rest = arguments["program"].split()
    return {
        "id": arguments["command_id"],
        "pid": 1,
        "command": arguments["program"],
        "user": arguments["user"],
        "pty": False,
        "started_at": datetime.now(UTC).isoformat(),
        "exit": {"exit_code": int(rest[0]), "reason": "exited"} if word == "exit" else None,
    }
