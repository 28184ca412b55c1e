"""Run the benchmark suites, and delete each suite's sandboxes afterwards."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from platform import platform
from typing import TYPE_CHECKING

from fireyard import Client
from fireyard.bench.results import BenchReport, NotMeasurableError, Row
from fireyard.bench.target import Effort, Target
from fireyard.client.transport import find_platform
from fireyard.model.connection import Connection, default_data_dir
from fireyard.model.errors import FireyardError
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.bench.machine import LocalMachine

_NEED_LOCAL_MACHINE = (
    *("storage", "images", "gateway", "scale", "bursts"),
    *("noisy-tenants", "noisy-guests"),
)


def run_suites(
    names: Iterable[str], effort: Effort, progress: Callable[[str], AbstractContextManager[object]]
) -> BenchReport:
    """Run the named suites against the configured platform. A failed suite stops no other."""
    Client().identity()
    url, api_key = find_platform(None, None)
    connection = Connection(url=url, api_key=api_key)
    rows: list[Row] = []
    not_measured, failed = {}, {}
    with _local_machine(connection) as machine:
        target = Target(connection, effort, machine)
        if machine is None:
            not_measured["baselines"] = (
                "Most baselines need root, and a platform from `fireyard up`."
            )
        for name in names:
            try:
                if name in _NEED_LOCAL_MACHINE:
                    target.require_machine()
                with progress(f"Measuring {name}"):
                    suite = import_module(f"fireyard.bench.suites.{name.replace('-', '_')}")
                    rows.extend(suite.measure(target))
            except NotMeasurableError as error:
                not_measured[name] = str(error)
            except (FireyardError, HostError, OSError) as error:
                failed[name] = str(error)
            except KeyboardInterrupt:  # A whole run is slow, so keep what it has measured.
                failed[name] = "The run was interrupted."
                break
            finally:
                target.delete_all()
        return BenchReport(
            machine=machine.description if machine else f"a client on {platform()}",
            is_quick=effort.is_quick,
            rows=rows,
            not_measured=not_measured | (machine.missing if machine else {}),
            failed=failed,
        )


@contextmanager
def _local_machine(connection: Connection) -> Iterator["LocalMachine | None"]:
    root = default_data_dir().expanduser().resolve()
    local = Connection.read(root)
    if not (local and local.url == connection.url and os.geteuid() == 0 and find_spec("fastapi")):
        yield None
        return
    from fireyard.bench.machine import open_machine

    with open_machine(root) as machine:
        yield machine
