"""The fixed names of E2B's API, and the settings stored for a sandbox created through that API."""

from typing import Literal

from fireyard.model.fields import Model

SANDBOX_HEADER = "E2b-Sandbox-Id"
PORT_HEADER = "E2b-Sandbox-Port"
TRAFFIC_TOKEN_HEADER = "E2b-Traffic-Access-Token"
DAEMON_PORT = 49983
DEFAULT_TIMEOUT_SECONDS = 300

DAEMON_PATHS = ("/health", "/files", "/process.Process/*", "/filesystem.Filesystem/*")
"""The paths that E2B's in-sandbox daemon, envd, serves."""
PATHS = (
    *DAEMON_PATHS,
    *("/sandboxes*", "/v2/sandboxes*", "/templates*", "/v2/templates*", "/v3/templates*"),
    *("/snapshots*", "/secrets*", "/volumes*", "/volumecontent/*"),
)
"""Every path of E2B's API."""


class E2bSettings(Model):
    """The E2B-specific settings of a sandbox. The field names are stored in the database.

    The timeout fields are also read as `store.lifecycle.timeouts.TimeoutPolicy`.
    """

    format_version: Literal[1] = 1
    timeout: int = DEFAULT_TIMEOUT_SECONDS
    """The timeout in seconds that a resume sets, if the resume names no timeout."""
    pauses: bool = False
    """Whether the sandbox is paused at its timeout. Otherwise the sandbox is deleted."""
    wakes: bool = False
    """Whether activity resumes the paused sandbox (E2B's `autoResume`)."""
    paused_retention: int | None = None
    """Seconds for which the paused sandbox is kept."""
    boots_after_timeout: bool = False
    """Whether a pause at the timeout keeps only the disk, so that the resume is a cold boot."""
    boots: bool = False
    """Whether the current or next pause keeps only the disk."""
    is_public: bool = True
    """Whether the sandbox's ports need no token (E2B's `allowPublicTraffic`)."""
    host_mask: str | None = None
    """The Host header to send to the sandbox's ports (E2B's `maskRequestHost`)."""
    allows_internet: bool = True
    allow_out: list[str] = []
    deny_out: list[str] = []
