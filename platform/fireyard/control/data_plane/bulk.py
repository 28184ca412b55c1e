"""Recognising the requests that carry a guest's data.

This only chooses a process. Either process authorises and serves any request in the same way.
"""

import re

from fireyard.model import e2b, ports

_SANDBOX = r"/v1/sandboxes/[^/ ]+"
_PATTERNS = (
    rf"^(GET|PUT) {_SANDBOX}/files(/archive)?[? ]",
    rf"^POST {_SANDBOX}/commands(/[^/ ]+/stdin)?[? ]",
    rf"^GET {_SANDBOX}/(commands/[^/ ]+/events|tunnels/)",
    r"^(GET|PUT) /volumecontent/[^/ ]+/file[? ]",
    r"^(GET|POST) /(files[? ]|process\.Process/)",
    rf"\n(?i:host: *[0-9]+-[a-z0-9]+\.|{ports.SANDBOX_HEADER}:|{e2b.SANDBOX_HEADER}:)",
)
_BULK = re.compile("|".join(_PATTERNS).encode())


def is_bulk(head: bytes) -> bool:
    """Return whether the request with this line and these headers is for a data process."""
    return _BULK.search(head) is not None
