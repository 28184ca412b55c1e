"""What is stored for a sandbox that was made through E2B's API, and that API's fixed names."""

from typing import Literal

from fireyard.model.fields import Model

SANDBOX_HEADER = "E2b-Sandbox-Id"
PORT_HEADER = "E2b-Sandbox-Port"
TRAFFIC_TOKEN_HEADER = "E2b-Traffic-Access-Token"
DAEMON_PORT = 49983
INTERPRETER_PORT = 49999
DEFAULT_TIMEOUT_SECONDS = 300

DAEMON_PATHS = ("/health", "/files", "/process.Process/*", "/filesystem.Filesystem/*")
"""Those that E2B serves from inside a sandbox."""
PATHS = (
    *DAEMON_PATHS,
    *("/sandboxes*", "/v2/sandboxes*", "/templates*", "/v2/templates*", "/v3/templates*"),
    *("/snapshots*", "/secrets*", "/volumes*", "/volumecontent/*"),
)


class E2bSettings(Model):
    """The database's trigger `restart_clock` reads and writes these too."""

    format_version: Literal[1] = 1
    timeout: int = DEFAULT_TIMEOUT_SECONDS
    """What it is given when it runs again and nobody says for how long."""
    pauses: bool = False
    """At its time-out. Otherwise it is deleted."""
    wakes: bool = False
    paused_retention: int | None = None
    boots_after_timeout: bool = False
    boots: bool = False
    """Its present or coming pause keeps only its disk."""
    is_public: bool = True
    host_mask: str | None = None
    allows_internet: bool = True
    allow_out: list[str] = []
    deny_out: list[str] = []
