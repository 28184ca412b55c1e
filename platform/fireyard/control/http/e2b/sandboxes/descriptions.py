"""Sandboxes in E2B's response format."""

from datetime import timedelta
from urllib.parse import urlsplit

from fireyard.control.http.e2b.common import timeouts, tokens
from fireyard.control.http.e2b.common.wire import ENVD_VERSION, Json
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.templates import bare_name
from fireyard.store.e2b.tokens import note_issued
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

_NEVER = timedelta(seconds=limits.IDLE_SECONDS)


def describe(services: Services, sandbox: SandboxRow) -> Json:
    """Return a sandbox in E2B's format, without tokens."""
    settings, is_paused = sandbox.e2b, timeouts.is_paused(sandbox)
    return {
        "sandboxID": sandbox.id,
        "templateID": bare_name(sandbox.template),
        "alias": bare_name(sandbox.template),
        "clientID": "fireyard",
        "envdVersion": ENVD_VERSION,
        "domain": urlsplit(services.settings.ports_url or "").netloc or None,
        "state": "paused" if is_paused else "running",
        "startedAt": sandbox.created_at,
        "endAt": timeouts.deadline_of(sandbox) or sandbox.created_at + _NEVER,
        "expiresAt": sandbox.expires_at if is_paused else None,
        "pausedRetentionSeconds": settings.paused_retention if settings else None,
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
        "diskSizeMB": sandbox.disk_mib,
        "metadata": sandbox.metadata,
        "volumeMounts": [{"name": volume.name, "path": volume.path} for volume in sandbox.volumes],
        **_settings_of(sandbox),
    }


async def describe_with_tokens(services: Services, caller: Caller, sandbox: SandboxRow) -> Json:
    """Return a sandbox in E2B's format, with access tokens for the caller's key."""
    await note_issued(services.database, sandbox.id, caller.id)
    return describe(services, sandbox) | {
        "envdAccessToken": tokens.issue(services, "sandbox", sandbox.id, caller.id),
        "trafficAccessToken": tokens.issue(services, "traffic", sandbox.id, caller.id),
    }


def _settings_of(sandbox: SandboxRow) -> Json:
    """Return the network and lifecycle settings. Header rules are secret, so they are omitted."""
    if (settings := sandbox.e2b) is None:
        return {"allowInternetAccess": sandbox.network.mode == "internet"}
    network = {
        "allowOut": settings.allow_out,
        "denyOut": settings.deny_out,
        "allowPublicTraffic": settings.is_public,
    }
    return {
        "allowInternetAccess": settings.allows_internet,
        "network": network
        | ({"maskRequestHost": settings.host_mask} if settings.host_mask else {}),
        "lifecycle": {
            "onTimeout": "pause" if settings.pauses else "kill",
            "autoResume": settings.wakes,
        },
        **(
            {"pauseMode": "filesystem" if settings.boots else "full"}
            if sandbox.has_timed_out
            else {}
        ),
    }
