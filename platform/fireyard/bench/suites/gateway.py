"""The gateway's memory, its speed against mitmproxy, and how one sandbox slows another.

The suite runs its own platform in an isolated network. An emulated guest is too slow to load a
gateway, so the client runs on the host, in the sandbox's network namespace.
"""

import json
import time
from collections.abc import Sequence
from functools import partial

from fireyard.bench.isolated import origin
from fireyard.bench.isolated.load import LoadGenerator
from fireyard.bench.isolated.platform import IsolatedPlatform, open_isolated_platform
from fireyard.bench.isolated.unread import unread_downloads
from fireyard.bench.processes import footprint_of
from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.scratch import start_server
from fireyard.bench.target import Effort, Target
from fireyard.bench.timing import milliseconds, percentile, sample_interleaved
from fireyard.local.layout import gateway_name
from fireyard.local.service import Service
from fireyard.model import limits
from fireyard.worker.network import inside

_CONNECTIONS = 8
_MITMPROXY_PORT = 8443
_UNREAD_DOWNLOADS = 250
_SETTLE_SECONDS = 2
# The allocator keeps some partly used pages, which the next sandbox uses again.
_KEPT_MIB = 6


def measure(target: Target) -> Rows:
    """Measure memory and isolation with the default rate limit, then throughput without it."""
    machine, effort = target.require_machine(), target.effort
    h2load = machine.find_tool("h2load")
    with open_isolated_platform(machine, "gateway") as platform:
        with platform.up():
            yield from _memory(effort, platform)
            if h2load:
                yield _slowdown(effort, _new_load(platform, h2load), _new_load(platform, h2load))
        if h2load:
            # This comes last, because the platform saves the setting.
            with platform.up(FIREYARD_EGRESS_MIB_PER_SECOND="1e6"):
                ours, theirs = _new_load(platform, h2load), _mitmproxy(platform, h2load)
                yield from _throughput(effort, ours, theirs)
                yield _cost_of_rules(effort, platform, h2load)


def _memory(effort: Effort, platform: IsolatedPlatform) -> Rows:
    """Measure sandboxes one at a time. Each leaves its downloads unread, and is then deleted."""

    def resident_mib_during(downloads: int) -> float:
        sandbox_id = _new_sandbox(platform)
        with unread_downloads(platform.open_namespace_of(sandbox_id), downloads):
            time.sleep(_SETTLE_SECONDS)
            resident = _resident_mib(platform)
            platform.fireyard("sandbox", "delete", sandbox_id)
        time.sleep(_SETTLE_SECONDS)
        return resident

    resident_mib_during(1)  # The first connection loads code that all sandboxes share.
    before = _resident_mib(platform)
    peak = max(resident_mib_during(_UNREAD_DOWNLOADS) for _ in range(effort.of(4, quick=1)))
    yield Row(
        measure=f"Gateway memory for a sandbox with {_UNREAD_DOWNLOADS} unread downloads",
        value=peak - before,
        unit="MiB",
        at_most=limits.GATEWAY_MEMORY_BYTES / limits.MIB,
        needs_baseline=False,
    )
    yield Row(
        measure="Gateway memory kept once those sandboxes are deleted",
        value=_resident_mib(platform) - before,
        unit="MiB",
        at_most=_KEPT_MIB,
        needs_baseline=False,
    )


def _resident_mib(platform: IsolatedPlatform) -> float:
    parent = int((platform.data.pid_files / f"{gateway_name(1)}.pid").read_text())
    return footprint_of([parent]).pss_mib


def _throughput(effort: Effort, *proxies: LoadGenerator | None) -> Rows:
    pages, files = effort.of(10_000, quick=100), effort.of(5, quick=1)
    for name, unit, amount, work in (
        ("requests of 1 KiB", "per s", pages, ("/page", pages, _CONNECTIONS)),
        ("bulk", "MB/s", files * origin.BULK_MIB * limits.MIB / 1e6, ("/bulk", files, 1)),
    ):

        def rate(samples: Sequence[float], amount: float = amount) -> float:
            return amount / percentile(samples)

        probes = (partial(proxy.seconds_for, *work) if proxy else None for proxy in proxies)
        ours, theirs = sample_interleaved(effort.of(3, quick=1), *probes)
        yield Row(
            measure=f"Gateway, {name}",
            value=rate(ours),
            unit=unit,
            baseline=figure("mitmproxy", theirs, rate),
            at_least=None if name == "bulk" else 3,
        )


def _cost_of_rules(effort: Effort, platform: IsolatedPlatform, h2load: str) -> Row:
    """Compare one entry with full lists, all for the same host. The last entry allows the page."""
    pages, needed = effort.of(10_000, quick=100), f"--allow=GET {origin.NAME}/page"
    largest = [
        f"--{option}=GET,POST {origin.NAME}/{option}{number}/*/files"
        for option in ("allow", "deny", "ask")
        for number in range(limits.POLICY_ENTRIES - (option == "allow"))
    ]
    largest += [f"--passthrough=*.host{number}.test" for number in range(limits.POLICY_ENTRIES)]
    loads = (_new_load(platform, h2load, *options) for options in ([*largest, needed], [needed]))
    with_all, with_one = sample_interleaved(
        effort.of(7, quick=1),
        *(partial(load.seconds_for, "/page", pages, _CONNECTIONS) for load in loads),
    )

    def rate(samples: Sequence[float]) -> float:
        return pages / percentile(samples)

    return Row(
        measure="Gateway, requests under the largest policy",
        value=rate(with_all),
        unit="per s",
        baseline=figure("one entry", with_one, rate),
        at_least=0.9,
    )


def _slowdown(effort: Effort, quiet: LoadGenerator, noisy: LoadGenerator) -> Row:
    requests = 200  # Few enough to stay within the sandbox's rate limit.

    def alone() -> float:
        return quiet.seconds_for("/page", requests) / requests

    def beside() -> float:
        with noisy.flooding("/page", 4 * _CONNECTIONS), noisy.flooding("/bulk", _CONNECTIONS):
            time.sleep(1)
            return alone()

    disturbed, undisturbed = sample_interleaved(
        effort.of(7, quick=1), beside, alone, rest_seconds=1
    )
    return Row(
        measure="A request, beside a sandbox that floods the gateway",
        value=milliseconds(disturbed),
        unit="ms",
        baseline=figure("alone", undisturbed, milliseconds),
    )


def _new_sandbox(platform: IsolatedPlatform, *policy: str) -> str:
    options = policy or ("--allow", origin.NAME)
    return str(json.loads(platform.fireyard("sandbox", "create", "--json", *options))["id"])


def _new_load(platform: IsolatedPlatform, h2load: str, *policy: str) -> LoadGenerator:
    namespace = platform.open_namespace_of(_new_sandbox(platform, *policy))
    return LoadGenerator(h2load, namespace, f"{origin.ADDRESS}:{origin.PORT}")


def _mitmproxy(platform: IsolatedPlatform, h2load: str) -> LoadGenerator | None:
    """Start mitmproxy with its fastest settings: no output, and streamed bodies."""
    if not (mitmdump := platform.machine.find_tool("mitmdump")):
        return None
    settings = {
        "confdir": platform.data.root / "mitmproxy",
        "stream_large_bodies": "1m",
        "ssl_insecure": "true",
    }
    command = [mitmdump, "--quiet", f"--listen-port={_MITMPROXY_PORT}"]
    command += [f"--mode=reverse:https://{origin.ADDRESS}"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    with inside(platform.namespace):
        start_server(Service(platform.data, "mitmproxy", command), _MITMPROXY_PORT)
    return LoadGenerator(h2load, platform.namespace, f"127.0.0.1:{_MITMPROXY_PORT}")
