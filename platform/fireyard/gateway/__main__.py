"""The entry point, `python -m fireyard.gateway`. It runs one process for each shard."""

import asyncio
import ctypes
import encodings.idna  # noqa: F401
import logging
import multiprocessing
import os
import signal
import ssl
import sys
import time
from concurrent.futures import thread  # noqa: F401
from multiprocessing import popen_fork  # noqa: F401
from multiprocessing.connection import wait

import aiohttp
import dns.asyncbackend
import dns.rdata
import dns.update
import idna.uts46data  # noqa: F401
import uvloop
from prometheus_client import REGISTRY

from fireyard.gateway.metrics import DecisionCounts
from fireyard.gateway.outbound.dialer import Dialer
from fireyard.gateway.quotas.heap import prepare_heap
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.shard import GatewayShard
from fireyard.serving.certificates import Issuer, new_private_key
from fireyard.serving.metrics import serve_metrics
from fireyard.serving.process import prepare_process

log = logging.getLogger("fireyard.gateway")

_PR_SET_PDEATHSIG = 1
_RESTART_SECONDS = 0.5


def main() -> None:
    """Drop root, fork the shards, and restart any shard that exits."""
    prepare_process()
    settings = GatewaySettings.load_for_program()
    try:
        dialer = Dialer(settings)
    except (OSError, ssl.SSLError) as error:
        raise SystemExit(f"FIREYARD_EGRESS_CA_FILE: {error}") from error
    _drop_root(settings.gateway_uid)
    prepare_heap()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    counts = DecisionCounts(settings.gateway_processes)

    def start(shard: int) -> multiprocessing.process.BaseProcess:
        process = multiprocessing.get_context("fork").Process(
            target=_run_shard, args=(settings, dialer, counts, shard), daemon=True
        )
        process.start()
        return process

    shards = [start(shard) for shard in range(settings.gateway_processes)]
    while True:
        wait([process.sentinel for process in shards])
        time.sleep(_RESTART_SECONDS)
        for shard, process in enumerate(shards):
            if not process.is_alive():
                log.error("shard %d exited with code %s; restarting it", shard, process.exitcode)
                shards[shard] = start(shard)


def _drop_root(uid: int) -> None:
    if os.geteuid() != 0:
        return
    # The installation may be readable only by root, so load every lazy import now. The
    # unused imports above are here for the same reason.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    Issuer.new_root("first use", new_private_key())
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


def _run_shard(
    settings: GatewaySettings, dialer: Dialer, counts: DecisionCounts, shard: int
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # An orphaned shard would keep its sandboxes' listeners, which the next gateway needs.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    if parent is None or os.getppid() != parent.pid:
        return
    if shard == 0:  # The parent forks, so it must not run the metrics thread.
        REGISTRY.register(counts)
        serve_metrics()

    async def serve() -> None:
        connector = aiohttp.TCPConnector(ssl=settings.control_tls())
        async with aiohttp.ClientSession(connector=connector) as control:
            gateway = GatewayShard(settings, dialer, control, counts, shard)
            await asyncio.gather(gateway.serve_worker(), dialer.platform.watch())

    uvloop.run(serve())


if __name__ == "__main__":
    main()
