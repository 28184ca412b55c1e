"""A loopback gateway in a process of its own, so that its resident memory can be measured."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop

from fireyard.gateway.quotas.heap import prepare_heap
from fireyard.model.gateway import EgressSettings
from fireyard.serving.certificates import Issuer, private_key_pem
from harness.gateway import Guest, authority, running_gateway


class GatewayProcess:
    def __init__(self, process):
        self._process = process

    async def attach(self, sandbox_id, settings, port):
        address = await self._call("attach", sandbox_id, settings.model_dump(), port)
        return Guest(sandbox_id, address, port)

    async def detach(self, guest):
        await self._call("detach", guest.id)

    def mib(self, field="VmRSS"):
        """Resident memory; or with "VmHWM", its peak."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def forget_peak(self):
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    async def _call(self, *order):
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        return json.loads(await self._process.stdout.readline())


@asynccontextmanager
async def gateway_process(control_url=""):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__),
        *(control_url, authority().certificate, private_key_pem(authority().key)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        yield GatewayProcess(process)
    finally:
        process.kill()
        await process.wait()


async def _obey(control_url, certificate, key):
    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin
    )
    async with running_gateway(control_url, Issuer.load(certificate, key)) as gateway:
        async for line in orders:
            match json.loads(line):
                case ["attach", sandbox_id, settings, port]:
                    guest = await gateway.attach(sandbox_id, EgressSettings(**settings), port)
                    answer = guest.address
                case ["detach", sandbox_id]:
                    answer = await gateway.detach(sandbox_id)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    prepare_heap()
    uvloop.run(_obey(*sys.argv[1:]))
