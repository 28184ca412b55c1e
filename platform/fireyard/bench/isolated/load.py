"""Send requests to the origin through a proxy, using h2load."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fireyard.bench.isolated import origin
from fireyard.system.programs import HostError, run

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1}


@dataclass(frozen=True)
class LoadGenerator:
    """An h2load client that runs in `namespace`, and connects to `proxy`."""

    h2load: str
    namespace: Path
    proxy: str

    def seconds_for(self, path: str, requests: int, connections: int = 1) -> float:
        """Return the time that the requests took. Raise `HostError` if any request failed."""
        output = run(*self._command(path, f"-n{requests}", f"-c{connections}")).decode()
        took = re.search(r"finished in ([\d.]+)(\w+)", output)
        if not took or f" {requests} succeeded" not in output or f" {requests} 2xx" not in output:
            raise HostError(f"Some requests through {self.proxy} failed:\n{output}")
        return float(took[1]) * _SECONDS[took[2]]

    @contextmanager
    def flooding(self, path: str, connections: int) -> Iterator[None]:
        """Send requests as fast as possible until the block ends."""
        command = self._command(path, "--duration=600", f"-c{connections}")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.kill()

    def _command(self, path: str, *options: str) -> list[str]:
        return [
            *("nsenter", f"--net={self.namespace}", self.h2load, "--h1", *options),
            *(f"--connect-to={self.proxy}", f"https://{origin.NAME}{path}"),
        ]
