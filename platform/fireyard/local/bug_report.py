"""`fireyard doctor --bundle`: a redacted archive of logs and state for a bug report.

The command runs when the platform is broken, so collecting any part may fail or hang.
"""

import io
import json
import os
import tarfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fireyard.client import AsyncClient, bridge
from fireyard.client.transport import Call
from fireyard.local import machine_facts
from fireyard.local.doctor import examine_host
from fireyard.local.layout import DataDir
from fireyard.local.redaction import Redactor, describe_settings, secrets_among
from fireyard.local.saved_settings import read_saved_settings
from fireyard.local.service import Service
from fireyard.model import limits
from fireyard.model.connection import Connection
from fireyard.system.programs import HostError

MAX_LOGS = 64
LOG_BYTES = 256 * limits.KIB
PART_BYTES = 2 * limits.MIB

_COLLECT_SECONDS = 20
_FOLDER = "fireyard-report"
_FORMAT_VERSION = 1

Parts = dict[str, Callable[[], str]]


@dataclass(frozen=True)
class Subject:
    """The platform to report on: its data folder, if local, and its API, if known."""

    data: DataDir | None
    url: str | None
    api_key: str | None

    @classmethod
    def find(cls, data: DataDir, is_named: bool) -> "Subject":
        """Choose between the platform in `data` and the platform at $FIREYARD_URL.

        `is_named` means that the user passed --data-dir, which takes priority over the variable.
        """
        url, key = (os.environ.get(f"FIREYARD_{name}", "").strip() for name in ("URL", "API_KEY"))
        local = Connection.read(data.root)
        if url and not is_named and not (local and local.url == url.rstrip("/")):
            return cls(None, url, key)
        if local is None:
            return cls(data, None, None)
        return cls(data, local.url, key if key and not is_named else local.api_key)


def write_bundle(file: Path, subject: Subject, included: Sequence[Path]) -> dict[str, str]:
    """Write the bundle to a new file, and return each missing part with the reason."""
    if len(included) > MAX_LOGS:
        raise HostError(
            f"A bundle can include at most {MAX_LOGS} files. Pass fewer --include options."
        )
    if os.path.lexists(file):
        raise HostError(f"{file} exists already. Run `fireyard doctor --bundle OTHER_FILE`.")
    parts = _machine_parts() | _api_parts(subject) | _data_dir_parts(subject.data)
    for number, path in enumerate(included, 1):
        parts[f"included/{number}-{path.name}"] = partial(_read_tail, path)
    redactor = Redactor(_known_secrets(subject))
    texts, missing = _collect(parts)
    missing = {name: redactor.clean(reason) for name, reason in missing.items()}
    texts = {name: _tail(redactor.clean(_tail(text))) for name, text in texts.items()}
    made_at = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = {"format_version": _FORMAT_VERSION, "made_at": made_at, "missing": missing}
    with (
        open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as output,
        tarfile.open(fileobj=output, mode="w:gz") as archive,
    ):
        for name, text in ({"manifest.json": json.dumps(manifest, indent=2)} | texts).items():
            content = text.encode(errors="replace")
            member = tarfile.TarInfo(f"{_FOLDER}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            archive.addfile(member, io.BytesIO(content))
    return missing


def _machine_parts() -> Parts:
    def checks() -> str:
        found = examine_host(not os.environ.get("FIREYARD_DATABASE_URL"), needs_qemu=False)
        return json.dumps([finding.model_dump() for finding in found], indent=2)

    return {
        "machine/versions.txt": machine_facts.describe_versions,
        "machine/checks.json": checks,
        "machine/kernel.txt": machine_facts.describe_kernel,
        "machine/cgroups.txt": machine_facts.describe_cgroups,
        "settings/shell.txt": partial(describe_settings, os.environ),
    }


def _api_parts(subject: Subject) -> Parts:
    def get(path: str) -> str:
        if not subject.url:
            raise HostError("No platform is known. Set FIREYARD_URL, or use sudo.")
        client = AsyncClient(subject.url, subject.api_key, retry_seconds=0)
        return bridge.wait(client.transport.send(Call("GET", path))).text

    def get_json(path: str, member: str | None = None) -> str:
        document = json.loads(get(path))
        return json.dumps(document[member] if member else document, indent=1)

    return {
        "api/ready.txt": partial(get, "/readyz"),
        "api/version.json": partial(get_json, "/openapi.json", "info"),
        "api/fleet.json": partial(get_json, "/v1/fleet"),
        "api/keys.json": partial(get_json, "/v1/fleet/keys"),
        "api/snapshot-groups.json": partial(get_json, "/v1/snapshot-groups"),
        **({"api/metrics.txt": partial(get, "/metrics")} if subject.data else {}),
    }


def _data_dir_parts(data: DataDir | None) -> Parts:
    if data is None:
        return {}

    def last_start() -> str:
        if (config := data.read_config()) is None:
            raise HostError(f"No platform has started in {data.root}.")
        return config.model_dump_json(indent=2, exclude={"database_url"})

    def services() -> str:
        return "".join(
            f"{name} {'runs' if Service(data, name).is_running() else 'is down'}\n"
            for name in sorted(file.stem for file in data.pid_files.iterdir())
        )

    logs: list[Path] = []
    with suppress(OSError):  # The other parts report the error.
        logs = sorted(data.logs.glob("*.log"), key=lambda log: -log.stat().st_mtime)
    return {
        "machine/btrfs.txt": partial(machine_facts.describe_btrfs, data),
        "machine/dmesg.txt": machine_facts.read_kernel_warnings,
        "machine/programs.txt": services,
        "settings/platform.json": last_start,
        "settings/saved.txt": lambda: describe_settings(read_saved_settings(data)),
        "settings/control.txt": lambda: describe_settings(_control_environment(data)),
        **{f"logs/{log.name}": partial(_read_tail, log) for log in logs[:MAX_LOGS]},
    }


def _control_environment(data: DataDir) -> dict[str, str]:
    """Return the control plane's environment, which has every setting that `up` was given."""
    control = Service(data, "control")
    if not control.is_running():
        raise HostError("The control plane is not running.")
    return control.read_environment()


def _known_secrets(subject: Subject) -> set[str]:
    found = secrets_among(os.environ)
    if data := subject.data:
        with suppress(OSError, HostError, ValueError):
            found |= secrets_among(_control_environment(data))
        with suppress(OSError, HostError):
            found |= secrets_among(read_saved_settings(data))
        with suppress(OSError, HostError):
            config = data.read_config()
            found |= secrets_among({"url": (config and config.database_url) or ""})
        for file in (data.master_key, data.worker_token):
            with suppress(OSError, ValueError):
                found.update(file.read_text("utf-8-sig").split())
    return found


def _collect(parts: Mapping[str, Callable[[], str]]) -> tuple[dict[str, str], dict[str, str]]:
    """Collect the parts in parallel, and return their texts and their errors.

    The threads are daemons, because a thread that waits on a dead disk never ends.
    """
    results: dict[str, str | Exception] = {}

    def collect_one(name: str) -> None:
        try:
            results[name] = parts[name]()
        except Exception as error:  # noqa: BLE001 - the failure is itself part of the report
            results[name] = error

    threads = [threading.Thread(target=collect_one, args=[name], daemon=True) for name in parts]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _COLLECT_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    timeout = TimeoutError(f"There was no answer within {_COLLECT_SECONDS} seconds.")
    final = {name: results.get(name, timeout) for name in parts}
    return (
        {name: text for name, text in final.items() if isinstance(text, str)},
        {name: str(error) for name, error in final.items() if not isinstance(error, str)},
    )


def _read_tail(path: Path) -> str:
    """Return the last lines of a file or a pipe."""
    end = b""
    with path.open("rb") as file:
        if file.seekable():
            file.seek(max(0, os.fstat(file.fileno()).st_size - 2 * LOG_BYTES))
        while block := file.read(LOG_BYTES):
            end = (end + block)[-2 * LOG_BYTES :]
    if len(end) == 2 * LOG_BYTES:
        end = end.partition(b"\n")[2]
    # Crashes and UTF-16 both put NULs in a log, and NULs would hide secrets from the redactor.
    return _tail(end.replace(b"\0", b"").decode(errors="replace"), LOG_BYTES)


def _tail(text: str, max_bytes: int = PART_BYTES) -> str:
    """Return the last whole lines. The redactor could not recognise a secret that was cut."""
    raw = text.encode(errors="replace")
    if len(raw) <= max_bytes:
        return text
    lines = raw[-max_bytes:].decode(errors="ignore").split("\n")[1:]
    while lines and lines[0].startswith("\t"):  # The rest of an entry in PostgreSQL's log.
        del lines[0]
    return "\n".join(lines)
