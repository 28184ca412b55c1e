"""Release 0.1.0's rate of single creates, measured by that release's own code and method."""

import os
import subprocess
import sys
from pathlib import Path

from fireyard.bench.results import Figure
from fireyard.bench.target import Effort
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from fireyard.system.programs import HostError, last_lines

# Simulated hosts never read the base template, so the release need not build its own.
_PROGRAM = """
import sys
from pathlib import Path
from types import SimpleNamespace

from fireyard.bench.suites import scale
from fireyard.model.templates import BuiltTemplate

scratch, template, effort, hosts, places = sys.argv[1:]
scale.base_template = lambda cache: BuiltTemplate.read(Path(template))
machine = SimpleNamespace(scratch=Path(scratch))
with scale._fleet(machine, scale.Effort(effort == "quick", 0), int(hosts), 0, int(places)) as fleet:
    print(next(scale._sustained_creates(fleet)).value)
"""


def measure_single_creates(
    checkout: Path, scratch: Path, effort: Effort, hosts: int, places: int
) -> Figure:
    """Run the checkout's control plane on a fleet of empty simulated hosts."""
    template = base_template(BuildCache(default_cache_dir())).disk.parent
    arguments = [scratch, template, "quick" if effort.is_quick else "full", hosts, places]
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(checkout.resolve() / "platform")},
        capture_output=True,
    )
    if done.returncode:
        raise HostError(f"{checkout} did not run as release 0.1.0:\n{last_lines(done.stderr)}")
    return Figure(name="0.1.0's single creates", value=float(done.stdout))
