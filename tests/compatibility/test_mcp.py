"""`fireyard mcp`, as the protocol's own client sees it."""

import asyncio
import base64
import hashlib
from contextlib import asynccontextmanager

import psutil
import pytest
from mcp import Client, StdioServerParameters

from fireyard import Sandbox
from harness.waiting import eventually

MARK = {"made-by": "mcp"}


class Agent:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def refusal(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def run(self, sandbox_id, command, **options):
        return await self.call("run_command", sandbox_id=sandbox_id, command=command, **options)

    async def listed(self):
        return [each["sandbox_id"] for each in (await self.call("list_sandboxes"))["sandboxes"]]


@asynccontextmanager
async def agent_of(platform, *options, mode="auto"):
    program, *arguments = platform.program
    env = platform.env | {"FIREYARD_URL": platform.url, "FIREYARD_API_KEY": platform.api_key}
    server = StdioServerParameters(command=program, args=[*arguments, "mcp", *options], env=env)
    async with Client(server, mode=mode) as client:
        yield Agent(client)


@pytest.fixture(scope="module")
def marked(platform):
    with platform.create(metadata=MARK) as box:
        yield box


async def test_an_agent_takes_a_sandbox_through_its_life(platform):
    async with agent_of(platform, "--allow", "allowed.test", "--delete-after", "2h") as agent:
        parent = (await agent.call("create_sandbox", env={"WHO": "agent"}))["sandbox_id"]
        await agent.call("write_file", sandbox_id=parent, path="a/b.json", content='{"é": 1}')
        ran = await agent.run(parent, "cat b.json; echo $WHO >&2; exit 3", cwd="a")
        assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ('{"é": 1}', "agent\n", 3)

        suspended = await agent.call("suspend_sandbox", sandbox_id=parent)
        assert suspended["state"] == "suspended"
        assert (await agent.call("resume_sandbox", sandbox_id=parent))["state"] == "running"
        (forked,) = (await agent.call("fork_sandbox", sandbox_id=parent))["sandboxes"]
        child = forked["sandbox_id"]
        await agent.call("delete_sandbox", sandbox_id=parent)

        read = await agent.call("read_file", sandbox_id=child, path="a/b.json")
        assert read == {"content": '{"é": 1}', "offset": 0, "next_offset": None, "size": 9}
        assert {parent, child} & set(await agent.listed()) == {child}
        assert "sandbox_not_found" in await agent.refusal("suspend_sandbox", sandbox_id=parent)

    with Sandbox.connect(child, client=platform.client) as left:
        assert (left.info.idle.suspend_after, left.info.idle.delete_after) == (900, 7200)
        assert left.info.network.allow == ["allowed.test"]


@pytest.mark.slow
async def test_output_and_files_come_in_bounded_pieces_and_refusals_say_why(platform, marked):
    numbers = "".join(f"{number}\n" for number in range(1, 100_001))
    text, binary = "a" + "€" * 25_000, bytes(range(256)) * 200
    marked.files.write("text", text)
    marked.files.write("empty", b"")
    here = {"sandbox_id": marked.id}

    async def pieces(**arguments):
        found, offset = [], 0
        while offset is not None:
            piece = await agent.call("read_file", **here, offset=offset, **arguments)
            found.append(piece["content"])
            offset = piece["next_offset"]
        return found

    async with agent_of(platform, mode="legacy") as agent:
        ran = await agent.run(marked.id, "seq 100000; printf 'a\\377' >&2")
        start, note, end = ran["stdout"][:8192], ran["stdout"][8192:-8192], ran["stdout"][-8192:]
        assert (start, end) == (numbers[:8192], numbers[-8192:])
        assert ran["cut_bytes"] == len(numbers) - 16_384
        assert f"{ran['cut_bytes']} bytes cut" in note
        assert ran["stderr"] == "a\ufffd"
        assert (await agent.run(marked.id, "sleep 99", timeout=0.2))["reason"] == "timed_out"

        read = await pieces(path="text")
        assert ("".join(read), len(read)) == (text, 3)
        within = await agent.call("read_file", **here, path="text", offset=2, max_bytes=6)
        assert (within["content"], within["offset"], within["next_offset"]) == ("€", 4, 7)
        assert await pieces(path="empty") == [""]
        assert await pieces(path="/proc/sys/kernel/ostype") == ["Linux\n"]

        encoded = base64.encodebytes(binary).decode()
        await agent.call("write_file", **here, path="binary", content=encoded, encoding="base64")
        assert hashlib.sha256(binary).hexdigest() in marked.run("sha256sum binary").stdout
        read = await pieces(path="binary", encoding="base64")
        assert b"".join(map(base64.b64decode, read)) == binary

        assert "encoding `base64`" in await agent.refusal("read_file", **here, path="binary")
        assert "file_not_found" in await agent.refusal("read_file", **here, path="missing")
        assert "32768" in await agent.refusal("read_file", **here, path="text", max_bytes=10**9)
        assert "'nowhere'" in await agent.refusal("create_sandbox", template="nowhere")
        garbled = {"path": "text", "content": "???", "encoding": "base64"}
        assert "not base64" in await agent.refusal("write_file", **here, **garbled)

        marked.update(metadata={})
        try:
            assert "not made by these tools" in await agent.refusal("delete_sandbox", **here)
            assert marked.id not in await agent.listed()
        finally:
            marked.update(metadata=MARK)


async def test_an_agent_finishes_a_coding_task_inside_the_allowed_folders(platform, tmp_path):
    for folder in ("work/repo/.git", "reference", "private"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "work/repo/app.py").write_bytes(b"a = 6\r\nprint(a - 7)\r\n")
    (tmp_path / "work/repo/plot.png").write_bytes(png := b"\x89PNG\r\n\x1a\npixels")
    (tmp_path / "work/link").symlink_to(tmp_path / "private")
    folders = "--folder", f"{tmp_path}/work", "--read-only-folder", f"{tmp_path}/reference"

    async with agent_of(platform, *folders) as agent:
        here = {"sandbox_id": (await agent.call("create_sandbox"))["sandbox_id"]}
        app = here | {"path": "repo/app.py"}
        for _ in range(2):  # A repeated copy must not nest.
            await agent.call(
                "upload_files", **here, local_path="repo", path="repo", exclude=[".git"]
            )
        await agent.call("create_checkpoint", **here, name="clean")
        await agent.call("edit_file", **app, old_text="6", new_text="0")
        await agent.call("rollback_sandbox", **here, checkpoint="clean")
        assert "2 times" in await agent.refusal("edit_file", **app, old_text="a ", new_text="")
        await agent.call("edit_file", **app, old_text="6\nprint(a -", new_text="6\nprint(a *")
        ran = await agent.run(here["sandbox_id"], "python app.py; ls -A", cwd="repo")
        assert ran["stdout"] == "42\napp.py\nplot.png\n"

        (image,) = (
            await agent.client.call_tool("view_image", here | {"path": "repo/plot.png"})
        ).content
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", png)
        assert "not a PNG" in await agent.refusal("view_image", **app)
        assert "fireyard_token=" in (await agent.call("expose_port", **here, port=8000))["url"]

        await agent.call("download_files", **here, path="repo", local_path="repo")
        for outside in ("link", "../private", f"{tmp_path}/private", "../reference"):
            assert "may not" in await agent.refusal("download_files", **app, local_path=outside)
        assert "may not" in await agent.refusal("upload_files", **app, local_path="link")
        unknown = await agent.refusal("run_command", **here, command="true", background=True)
        assert "no argument 'background'" in unknown
        await agent.call("delete_sandbox", **here)

    assert (tmp_path / "work/repo/app.py").read_bytes() == b"a = 6\r\nprint(a * 7)\r\n"
    assert [*(tmp_path / "private").iterdir(), *(tmp_path / "reference").iterdir()] == []
    assert list(platform.client.list_checkpoints(sandbox=here["sandbox_id"])) == []


def test_sandboxes_cannot_be_kept_for_ever(platform):
    refusal = platform.cli("mcp", "--delete-after", "never", check=False)

    assert (refusal.returncode, "--delete-after" in refusal.stderr) == (2, True)


@pytest.mark.slow
async def test_a_cancelled_call_kills_its_command(platform, marked):
    def is_running():
        return marked.run(["pgrep", "-f", "sleep 4321"]).exit_code == 0

    async with agent_of(platform) as agent:
        call = asyncio.create_task(agent.run(marked.id, "sleep 4321", timeout=3600))
        await asyncio.to_thread(eventually, is_running)
        call.cancel()

        assert await asyncio.to_thread(eventually, lambda: not is_running())


@pytest.mark.slow
async def test_the_server_does_not_hold_a_commands_output(platform, marked):
    def peak_mib():
        (server,) = [each for each in psutil.Process().children() if "mcp" in each.cmdline()]
        with open(f"/proc/{server.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024

    async with agent_of(platform) as agent:
        await agent.run(marked.id, "true")
        before = peak_mib()
        ran = await agent.run(marked.id, "head -c 24M /dev/zero | tr '\\0' x", timeout=500)

        assert ran["cut_bytes"] == 24 * 2**20 - 16_384
        assert peak_mib() - before < 12


@pytest.mark.slow
async def test_an_agent_finds_the_step_that_broke_a_check_and_forks_from_before_it(platform):
    async with agent_of(platform, "--history") as agent:
        box = {"sandbox_id": (await agent.call("create_sandbox"))["sandbox_id"]}
        commands = ["echo good >state", "echo bad >state", "true"]
        for command in commands:
            await agent.run(**box, command=command)

        logged = await agent.call("list_commands", **box)
        steps = await agent.call("list_steps", **box, before=3)
        found = await agent.call("bisect_steps", **box, command="grep good state", good_step=1)
        diff = await agent.call("diff_steps", **box, from_step=1, to_step=2, patch=True)
        (fork,) = (await agent.call("fork_sandbox", **box, step=1))["sandboxes"]

        assert [entry["command"] for entry in logged["commands"]] == commands
        assert [step["command"] for step in steps["steps"]] == [None, *commands[:2]]
        assert (found["last_passing"], found["first_failing"]["step"]) == (1, 2)
        assert "-good\n+bad" in diff["changes"][0]["patch"]
        assert (await agent.run(fork["sandbox_id"], "cat state"))["stdout"] == "good\n"
        for sandbox_id in (box["sandbox_id"], fork["sandbox_id"]):
            await agent.call("delete_sandbox", sandbox_id=sandbox_id)
